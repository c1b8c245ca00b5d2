"""What both sides of the masking protocol sign, derive and lay out alike."""

from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from covey.crypto.identity import SIGNATURE_BYTES
from covey.crypto.keys import KEY_BYTES, TAG_BYTES, KeyPair, derive, digest
from covey.crypto.shamir import SHARE_BYTES

ADVERT_BYTES = 3 * KEY_BYTES + SIGNATURE_BYTES
SEALED_BYTES = 2 * SHARE_BYTES + TAG_BYTES


class Advert(NamedTuple):
    channel_key: bytes
    mask_key: bytes
    seed_hash: bytes
    signature: bytes = b""

    @classmethod
    def parse(cls, row: bytes) -> Self:
        return cls(row[:32], row[32:64], row[64:96], row[96:])

    def statement(self, context: bytes) -> bytes:
        return b"covey keys" + context + self.channel_key + self.mask_key + self.seed_hash


def seed_hash(seed: bytes) -> bytes:
    return digest(b"covey seed", seed)


def view_of(context: bytes, adverts: dict[int, Advert]) -> bytes:
    """The list of keys as one party saw it."""
    return digest(context, *(node.to_bytes(8) + b"".join(a) for node, a in adverts.items()))


def counted_statement(view: bytes, counted: Collection[int]) -> bytes:
    return b"covey counted" + digest(view, np.array(sorted(counted), "<i8").tobytes())


def own_mask(seed: bytes, context: bytes) -> bytes:
    return derive(seed, b"covey own mask" + context)


def pair_key(node: int, keys: KeyPair, peer: int, public: bytes, purpose: bytes) -> bytes:
    """Bound to both numbers, since many byte strings are the same X25519 key.

    A colluder could otherwise advertise an alias of an honest key, and so cancel that pair's mask.
    """
    ends = sorted([node.to_bytes(8) + keys.public, peer.to_bytes(8) + public])
    return keys.agree(public, purpose + b"".join(ends))


def pair_masks(
    node: int, keys: KeyPair, peers: dict[int, Advert], context: bytes
) -> tuple[list[bytes], list[bytes]]:
    """The seeds that `node` adds, and those that it subtracts."""
    seeds = {
        peer: pair_key(node, keys, peer, advert.mask_key, b"covey pair mask" + context)
        for peer, advert in peers.items()
        if peer != node
    }
    return [seeds[p] for p in seeds if node < p], [seeds[p] for p in seeds if node > p]
