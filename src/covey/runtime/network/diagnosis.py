"""Why the coordinator is out of reach, in words that say what to do about it."""

import re

import grpc

# What gRPC's details hold; the message; whether to stop trying if nothing has ever got through.
# The details quote the address, so each pattern has a space, which no name can hold.
CAUSES = [
    (
        r"name not found|no data|service not known",
        "The name in {address} is not known to DNS. Check it, or give another with --address.",
        True,
    ),
    (
        r"errors? resolving|resolution failed",
        "DNS does not answer for {address}. Check this machine's network, or give an IP address "
        "with --address.",
        False,
    ),
    (
        r"http proxy",
        "This machine's HTTP proxy will not connect to {address}. Have it allow that address, or "
        "go round it by naming the host in the variable no_proxy.",
        False,
    ),
    (
        r"hostname verification|not in peer certificate",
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
        r"handshake failed.*:certificate_verify_failed",
        "The server at {address} belongs to another authority than this site's invitation. Check "
        "the address and the invitation, and that no proxy opens the TLS connection.",
        True,
    ),
    (
        r"handshake failed.*(wrong_version_number|protocol_version)|method not found",
        "Something other than a Covey coordinator answers at {address}. Check the port.",
        True,
    ),
    (
        r"ipv6:(?!.*ipv4:).*connection refused",
        "Nothing listens at {address} over IPv6. Is `covey serve` running there? If it is bound "
        "to IPv4 alone, give its IPv4 address with --address.",
        False,
    ),
    (
        r"connection refused",
        "Nothing listens at {address}: the port is closed. Is `covey serve` running there, and "
        "bound to that address?",
        False,
    ),
    (
        r"is unreachable|no route|cannot assign|address family",
        "There is no route to {address}. Check the address, and whether it is IPv4 or IPv6.",
        False,
    ),
    (
        r"timed out| timeout\b(?![.:-])|deadline exceeded",
        "{address} does not answer. The network is down, or a firewall drops the connection.",
        False,
    ),
    (
        r"failed to connect",
        "{address} hangs up while connecting. If that lasts, look for a proxy in the way, and "
        "check that this site's certificate is valid at the coordinator's time.",
        False,
    ),
]


def diagnose(error: Exception, address: str, ever_reached: bool) -> tuple[str, bool]:
    """The message, and whether trying again is pointless."""
    details = "timed out"
    if isinstance(error, grpc.aio.AioRpcError):
        details = (error.details() or "")[:1000]
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            return f"The coordinator at {address} refused: {details}.", True
    for pattern, text, lasting in CAUSES:
        if re.search(pattern, details, re.IGNORECASE):
            return text.format(address=address), lasting and not ever_reached
    return f"The connection to {address} was lost.", False
