"""A node's side of a tally."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from covey.aggregate.tally import sketch
from covey.core.errors import require
from covey.core.task import Query
from covey.core.wire import Array, Arrays, checked
from covey.crypto.keys import derive, digest
from covey.crypto.masks import apply_masks

MAX_WIDTH = 1 << 16
MAX_REVEALED = 1 << 15
MAX_NODES = (1 << 16) - 1
PROOF_BYTES, TEXT_BYTES = 16, 256
TEXT_SLOTS = 1 + (PROOF_BYTES + TEXT_BYTES) // 2  # the number of holders, then two bytes a slot
# Claims and counts are under 2^31, so a false claim leaves noise in every bit from here up.
TEXT_SHIFT = 32


class Item(NamedTuple):
    """A text on one of a tally's lists. Spellings with the same key count together."""

    list: int
    topic: str  # what the list is of, such as one column's categories
    key: str
    spelling: str


def proof(shared_key: bytes, topic: str, key: str) -> bytes:
    """Revealed with a common text, so that the coordinator can later show it was not a guess."""
    return derive(shared_key, b"covey tally proof" + digest(topic.encode(), key.encode()))[
        :PROOF_BYTES
    ]


def answer(
    query: Query, items: Mapping[Item, int], fewest: int, key: bytes, node: int, nodes: int
) -> Arrays:
    return answers(query, [items], fewest, key, [node], nodes)[0]


def answers(
    query: Query,
    lists: Sequence[Mapping[Item, int]],
    fewest: int,
    key: bytes,
    block: Sequence[int],
    nodes: int,
) -> list[Arrays]:
    """Answers either step for each node of the `block`, which hashes a text once for them all.

    No text is given for a key whose total count is under `fewest`.
    """
    hash_key = derive(key, b"covey tally hash")
    tag_of = {item: _tag(item, hash_key) for item in set().union(*lists)}
    counts = [{tag_of[item]: count for item, count in items.items()} for items in lists]
    if (width := query.header.get("width")) is not None:
        require(type(width) is int and 1 <= width <= MAX_WIDTH, "the table's size is invalid")
        return [{"table": table} for table in sketch.build_each(counts, width)]

    # With any other shape, NumPy would spread one true claim over many texts.
    claims = checked(query.arrays, "claims", "<i8", -1)
    tags = checked(query.arrays, "tags", "<i8", len(claims), sketch.TAG_WORDS)
    require(len(tags) <= MAX_REVEALED, "too many texts were asked for")
    require(np.all((claims >= fewest) & (claims < 2**31)), "a rare text was asked for")
    asked, item_of = list(map(tuple, tags.tolist())), {tag: item for item, tag in tag_of.items()}
    texts, noise = np.zeros((2, len(asked), TEXT_SLOTS), np.uint64)
    for row, tag in enumerate(asked):
        if tag in item_of:
            texts[row] = _symbols(item_of[tag], key)
    texts <<= TEXT_SHIFT
    noise_key = derive(key, b"covey tally noise" + query.digest)
    apply_masks([noise.ravel()], [derive(noise_key, b"rho")])
    found = []
    for node, own in zip(block, counts, strict=True):
        by_key = Counter[sketch.Tag]()
        for tag, count in own.items():
            by_key[tag[:-1]] += count
        gaps = np.array([by_key.get(tag[:-1], 0) for tag in asked], np.int64) - claims * (node == 0)
        sent = noise * gaps.view(np.uint64)[:, None]
        held = np.array([t in own for t in asked], bool)
        sent[held] += texts[held]
        # These cancel only over all nodes. Without them, two groups' totals would give away ρ.
        mask, next_ = (derive(noise_key, (n % nodes).to_bytes(8)) for n in (node, node + 1))
        apply_masks([sent.ravel()], [mask], [next_])
        found.append({"texts": sent.view(np.int64)})
    return found


def _tag(item: Item, key: bytes) -> sketch.Tag:
    """The list in the clear, two words for the key, and one for the spelling."""
    hashed_key = sketch.words(ascii(item[:3]).encode(), 2, key)
    return item.list, *hashed_key, *sketch.words(ascii(item[:]).encode(), 1, key)


def _symbols(item: Item, key: bytes) -> Array:
    text = item.spelling.encode().ljust(TEXT_BYTES, b"\0")
    return np.frombuffer(b"\1\0" + proof(key, item.topic, item.key) + text, "<u2")
