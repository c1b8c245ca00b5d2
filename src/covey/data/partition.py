"""Splits one data set into nodes, for experiments. Each returns `[(x, y), ...]`.

`x` and `y` are tensors or arrays with a row in their first axis. Every row goes to one node.
"""

from typing import Any

import numpy as np

from covey.core.errors import UserError
from covey.core.wire import Array

Nodes = list[tuple[Any, Any]]


def iid(x: Any, y: Any, nodes: int, *, seed: int = 0) -> Nodes:
    """Shuffled, in equal parts."""
    _check(x, y, nodes)
    return _take(x, y, np.array_split(np.random.default_rng(seed).permutation(len(y)), nodes))


def dirichlet(
    x: Any, y: Any, nodes: int, alpha: float = 0.5, *, min_rows: int = 1, seed: int = 0
) -> Nodes:
    """Each class is spread by Dirichlet(alpha) shares: the smaller `alpha`, the more skewed.

    A node that would have under `min_rows` gets rows from the largest.
    """
    _check(x, y, nodes, min_rows)
    if not 0 < alpha < np.inf:
        raise UserError(f"alpha = {alpha} must be a number above 0.")
    rng, owners = np.random.default_rng(seed), np.zeros(len(y), np.int64)
    for rows in _group(_labels(y)):
        sizes = rng.multinomial(len(rows), rng.dirichlet(np.full(nodes, alpha)))
        owners[rng.permutation(rows)] = np.repeat(np.arange(nodes), sizes)
    order = rng.permutation(len(y))
    order = order[np.argsort(owners[order], kind="stable")]
    ends = np.cumsum(np.bincount(owners, minlength=nodes))
    parts = [rows.tolist() for rows in np.split(order, ends[:-1])]
    for part in parts:
        while len(part) < min_rows:
            part.append(max(parts, key=len).pop())
    return _take(x, y, [np.array(part, np.int64) for part in parts])


def shards(x: Any, y: Any, nodes: int, per_node: int = 2, *, seed: int = 0) -> Nodes:
    """Sorted by label, cut into shards, and `per_node` dealt to each (McMahan et al. 2017)."""
    _check(x, y, nodes, max(per_node, 1))
    pieces = np.array_split(np.argsort(_labels(y), kind="stable"), nodes * per_node)
    hands = np.random.default_rng(seed).permutation(len(pieces)).reshape(nodes, per_node)
    return _take(x, y, [np.concatenate([pieces[piece] for piece in hand]) for hand in hands])


def by_column(x: Any, y: Any, column: Any) -> Nodes:
    """A node for each different value, in sort order. `column` has a value for each row."""
    _check(x, y, 1)
    if np.shape(column) != (len(y),):
        raise UserError(f"column must hold one value for each of the {len(y):,} rows.")
    return _take(x, y, _group(np.asarray(column)))


def _labels(y: Any) -> Array:
    labels = np.asarray(y).reshape(len(y), -1)
    if labels.shape[1] != 1:
        raise UserError("y must hold one class label a row. For one-hot labels, use argmax.")
    return labels[:, 0]


def _group(values: Array) -> list[Array]:
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])


def _take(x: Any, y: Any, parts: list[Array]) -> Nodes:
    return [(x[rows], y[rows]) for rows in parts]


def _check(x: Any, y: Any, nodes: int, rows_each: int = 1) -> None:
    if len(x) != len(y):
        raise UserError(f"x has {len(x):,} rows and y has {len(y):,}. They must match.")
    if nodes < 1 or nodes * rows_each > len(y):
        raise UserError(f"{len(y):,} rows cannot give {nodes:,} nodes {rows_each} or more each.")
