"""Gives every node one key that the coordinator lacks.

The first node of the roster draws it, seals it to each roster key, and signs each copy.
"""

from collections.abc import Collection

from covey.aggregate.member import Member
from covey.aggregate.plan import Manifest
from covey.core.errors import require
from covey.core.link import Exchange, Link
from covey.core.wire import Message, pack_rows
from covey.crypto.identity import SEAL_BYTES, SIGNATURE_BYTES, seal, verify
from covey.crypto.keys import KEY_BYTES, digest, new_secret

DEALER = 0
COPY_BYTES = SIGNATURE_BYTES + SEAL_BYTES + KEY_BYTES


def lead(link: Link, manifest: Manifest) -> Collection[int]:
    """Returns the nodes that the key did not reach."""
    reply = dict(link.exchange({DEALER: Message("deal key")})).get(DEALER)
    if reply is None or reply.kind != "copies":
        return [DEALER]
    copies = reply.array("rows", "|u1", len(manifest.names), COPY_BYTES)
    requests = {node: Message("take key", arrays={"row": row}) for node, row in enumerate(copies)}
    return requests.keys() - {n for n, reply in link.exchange(requests) if reply.kind == "ready"}


def deal(member: Member, _: Message) -> Exchange:
    require(member.node == DEALER, "this node does not deal the key")
    key, manifest = member.journal.shared_key or new_secret(), member.plan.manifest
    member.journal.keep_key(key)
    sealed = [seal(public, key) for public in manifest.public_keys]
    copies = [member.identity.sign(_statement(manifest, copy)) + copy for copy in sealed]
    yield Message("copies", arrays={"rows": pack_rows(copies)})


def take(member: Member, request: Message) -> Exchange:
    row, manifest = request.array("row", "|u1", COPY_BYTES).tobytes(), member.plan.manifest
    signature, sealed = row[:SIGNATURE_BYTES], row[SIGNATURE_BYTES:]
    verify(manifest.public_keys[DEALER], _statement(manifest, sealed), signature)
    member.journal.keep_key(member.identity.unseal(sealed))
    yield Message("ready")


def _statement(manifest: Manifest, sealed: bytes) -> bytes:
    return b"covey shared key" + digest(manifest.digest, sealed)
