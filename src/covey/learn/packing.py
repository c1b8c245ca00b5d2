"""Packs nodes into blocks. It looks only at sizes, so every machine packs them alike."""

from collections.abc import Mapping

STEP_VALUES = 1_500_000  # that a block's step touches; more would leave the cache
DATA_VALUES = 16_000_000  # of shuffled rows that a block holds
OUTSIZED = 4  # a node with this many times the rows of those that follow trains alone
WORTH_SPLITTING = 16  # nodes; for fewer, a second block costs more than a second core saves


def pack(
    rows: Mapping[int, int], row_values: int, step_values: int, looped: bool = False
) -> list[list[int]]:
    """Nodes of like size together, the largest first. `rows` is by node."""
    ranked = sorted(rows, key=lambda node: -rows[node])
    most = _most_nodes(len(rows), step_values, looped)
    blocks, start = [], 0
    while start < len(ranked):
        largest, third = (rows[ranked[min(start + skip, len(ranked) - 1)]] for skip in (0, 2))
        fitting = DATA_VALUES // max(1, largest * row_values)
        size = 1 if largest > OUTSIZED * third else max(1, min(most, fitting))
        blocks.append(ranked[start : start + size])
        start += size
    return blocks


def _most_nodes(nodes: int, step_values: int, looped: bool) -> int:
    if looped:  # small blocks share out evenly, and lose nothing
        return min(STEP_VALUES // step_values, nodes // 16)
    blocks = -(-nodes * step_values // STEP_VALUES)
    if nodes >= WORTH_SPLITTING:
        blocks += blocks % 2
    return -(-nodes // blocks)
