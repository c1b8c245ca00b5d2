"""Random splits for private trees. They follow from noisy totals alone, and so cost no privacy."""

import numpy as np

from covey.core.wire import Array
from covey.learn.trees import ROOT, Bins, gains

MEMORY = 0.9  # of a column's gains, from one of its splits to the next
CURIOSITY = 0.3  # the share of draws that ignore them


def draw_splits(
    splits: Array,
    bins: Bins,
    shares: Array,
    worth: Array,
    least: float,
    random: np.random.Generator,
) -> Array:
    """Fills in `splits`, taking columns to be independent. No side is to hold under `least`.

    `shares` are of all rows, by cell. A column is drawn by its `worth`, and then a place in it.
    """
    every, columns = bins.every, np.repeat(np.arange(len(bins.sizes)), bins.sizes)
    chances = CURIOSITY / len(worth) + (1 - CURIOSITY) * worth / max(worth.sum(), 1e-300)
    nodes, held, sizes = np.array([ROOT]), shares[None], np.ones(1)
    while len(nodes) and nodes[0] < len(splits):
        left = bins.lefts(held, every)
        fair = np.minimum(left, 1 - left) * sizes[:, None] >= least
        odds = fair * held[:, bins.starts[every.feature] + every.stop - 1] ** 0.5
        by_column = np.add.reduceat(odds, np.searchsorted(every.feature, range(len(worth))), 1)
        odds = (odds * (chances / np.maximum(by_column, 1e-300))[:, every.feature]).cumsum(1)
        picks = (odds > random.random((len(nodes), 1)) * odds[:, -1:]).argmax(1)
        split = odds[:, -1] > 0
        left, chosen = left[split, picks[split]], every.take(picks[split])
        nodes, held, sizes = nodes[split], held[split], sizes[split]
        splits[nodes] = np.stack(chosen, 1)
        own = columns == chosen.feature[:, None]
        goes = bins.sends_left(chosen)[:, np.arange(bins.cells) - bins.starts[columns]]
        sides = ((goes, left), (~goes, 1 - left))
        held = np.vstack(
            [np.where(own, held * side / share[:, None], held) for side, share in sides]
        )
        nodes = np.append(2 * nodes, 2 * nodes + 1)
        sizes = np.append(sizes * left, sizes * (1 - left))
    return splits


def leaves_of(splits: Array) -> Array:
    """Whether each node is one."""
    inner = np.append(splits[:, 0] >= 0, np.zeros(len(splits), bool))
    reached = inner[np.arange(len(inner)) // 2] | (np.arange(len(inner)) == ROOT)
    return np.asarray(reached & ~inner)


def learn_worth(worth: Array, splits: Array, sums: Array, doubt: float, deviation: float) -> None:
    """Moves each column's `worth` towards what its splits gained, beyond what noise would."""
    outputs, leaves = sums.shape[1] // 2, leaves_of(splits).astype(float)
    inner = np.flatnonzero(splits[:, 0] >= 0)
    for node in inner[::-1]:
        sums[node] = sums[2 * node] + sums[2 * node + 1]
        leaves[node] = leaves[2 * node] + leaves[2 * node + 1]
    sums[:, outputs:] = np.maximum(sums[:, outputs:], 0)
    noise = deviation**2 * leaves * (1 / (sums[:, outputs:] + doubt)).sum(1)
    found = gains(sums[2 * inner], sums[inner], doubt)
    found -= noise[2 * inner] + noise[2 * inner + 1] - noise[inner]
    for feature, gain in zip(splits[inner, 0], found, strict=True):
        worth[feature] = max(MEMORY * worth[feature] + (1 - MEMORY) * gain, 0)
