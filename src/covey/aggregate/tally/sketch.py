"""An invertible Bloom lookup table of counted tags. The sum of two tables counts both."""

import hashlib
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from covey.core.wire import Array

# Four words under 2^31, so that count × word fits a signed 64-bit slot.
Tag = tuple[int, ...]
TAG_WORDS = 4
ROWS = 4  # a tag has one cell in each
CELL = 1 + TAG_WORDS + 2  # count, count × tag, count × checksum


def build(counts: Mapping[Tag, int], width: int) -> Array:
    return np.asarray(build_each([counts], width)[0])


def build_each(nodes: Sequence[Mapping[Tag, int]], width: int) -> Array:
    """[nodes, rows, width, cell]."""
    tables = np.zeros((len(nodes), ROWS, width, CELL), np.int64)
    if tags := {tag: place for place, tag in enumerate(set().union(*nodes))}:
        cells, places = map(np.array, zip(*(_locate(tag, width) for tag in tags), strict=True))
        held = [(n, tags[tag], count) for n, own in enumerate(nodes) for tag, count in own.items()]
        node, tag, count = np.array(held, np.int64).T
        added = cells[tag] * count[:, None]
        np.add.at(tables, (node[:, None], np.arange(ROWS), places[tag]), added[:, None])
    return tables


def peel(table: Array) -> dict[Tag, int] | None:
    """Every tag with its count, or None if the table is too full to list."""
    table, counts = table.copy(), dict[Tag, int]()
    while True:
        # A cell that holds a single tag is that tag's cell times its count.
        cells = table[table[..., 0] > 0]
        divisible = cells[(cells % cells[:, :1] == 0).all(1)]
        found = {}
        for count, cell in zip(divisible[:, 0], divisible // divisible[:, :1], strict=True):
            tag = tuple(cell[1 : 1 + TAG_WORDS].tolist())
            if tag not in counts and cell.tolist() == _locate(tag, 1)[0]:
                found[tag] = int(count)
        if not found:
            return None if table.any() else counts
        counts |= found
        table -= build(found, table.shape[1])


def words(data: bytes, count: int, key: bytes = b"") -> list[int]:
    stream = hashlib.blake2b(data, key=key, digest_size=4 * count).digest()
    return [word >> 1 for word in struct.unpack(f"<{count}I", stream)]


def _locate(tag: Tag, width: int) -> tuple[list[int], list[int]]:
    """A tag's cell at a count of one, and its place in each row."""
    hashed = words(repr(tag).encode(), 2 + ROWS)
    return [1, *tag, *hashed[:2]], [word % width for word in hashed[2:]]
