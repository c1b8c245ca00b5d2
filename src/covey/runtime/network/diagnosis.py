"""Why the coordinator is out of reach, in words that say what to do about it."""

import re

import grpc

# What gRPC's details hold; the message; whether to stop trying if nothing has ever got through.
CAUSES = [
    (
        r"resolv|resolution",
        "The name in {address} is not known to DNS. Check it, or give another with --address.",
        True,
    ),
    (
        r"hostname verification|peer name|not in peer certificate",
        "The coordinator's certificate does not cover {address}. Use a name or IP address that "
        "`covey init` was given, or have this one added to the federation's hosts.",
        True,
    ),
    (
        r"certificate has expired|not yet valid",
        "The certificate of {address} is not valid at this machine's time. Check both clocks.",
        True,
    ),
    (
        r"certificate_verify_failed|unknown_ca",
        "The server at {address} belongs to another authority than this site's invitation. Check "
        "the address and the invitation, and that no proxy opens the TLS connection.",
        True,
    ),
    (
        r"wrong_version_number|protocol_version",
        "Something other than a Covey coordinator answers at {address}. Check the port.",
        True,
    ),
    (
        r"connection refused",
        "Nothing listens at {address}: the port is closed. Is `covey serve` running there, and "
        "bound to that address, IPv4 or IPv6?",
        False,
    ),
    (
        r"unreachable|no route|cannot assign|address family",
        "There is no route to {address}. Check the address, and whether it is IPv4 or IPv6.",
        False,
    ),
    (
        r"timed? ?out|deadline",
        "{address} does not answer. The network is down, or a firewall drops the connection.",
        False,
    ),
]


def diagnose(error: Exception, address: str, ever_reached: bool) -> tuple[str, bool]:
    """The message, and whether trying again is pointless."""
    details = "timeout"
    if isinstance(error, grpc.aio.AioRpcError):
        details = (error.details() or "")[:1000]
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            return f"The coordinator at {address} refused: {details}.", True
    for pattern, text, lasting in CAUSES:
        if re.search(pattern, details, re.IGNORECASE):
            return text.format(address=address), lasting and not ever_reached
    return f"The connection to {address} was lost.", False
