"""Reads a census in which no single bin can be trusted, by weighing whole shapes of column.

A column's bins add up to the rows, and its values crowd into a few powers of two. That tells far
more than a threshold on each bin does. It works on noisy totals alone, and so costs no privacy.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from covey.core.values import Kind
from covey.core.wire import Array
from covey.horizontal.private.histograms import (
    CENSUS,
    DATES,
    EDGES,
    GAP,
    NUMBERS,
    OCTAVES,
    TEXT,
)

FAINT = 12  # deviations of noise; a column with more rows than this shows bin by bin
SURE = 0.8  # the least chance of a kind
UNLIKELY = 1e-3  # a chance of text that counts as none
LEFT_OVER = 0.05  # the chance that a column reaches beyond an end
VAGUE = 16  # times the likeliest reach, beyond which a range is of no use
CROWDED = 5  # deviations, by which a run of slices must stand out
SAMPLED = 50  # columns, from which the rows are estimated

Ends = tuple[float, float]


class _Shape(NamedTuple):
    kind: Kind | None
    chance: float  # before any count is seen
    shares: Array  # of the rows, by bin
    low: float = 0.0
    high: float = 0.0


def likeliest_rows(censuses: Sequence[tuple[Array, float]]) -> float:
    """Where the columns are not faint, only some number that shows as much."""
    tried = max(deviation for _, deviation in censuses) * np.geomspace(0.5, 4 * FAINT, 40)
    evidence = sum(
        np.logaddexp.reduce(_evidence(*census, tried[:, None]), 1) for census in censuses[:SAMPLED]
    )
    return float(tried[np.argmax(evidence)])


def guess(
    counts: Array, deviation: float, rows: float, kind: Kind | None
) -> tuple[Kind | None, Ends | None]:
    """A column's kind, unless that is given, and its range. None for what is still in doubt."""
    kinds, _, _, lows, highs = _shapes()
    evidence = _evidence(counts, deviation, rows)
    chances = np.exp(evidence - np.logaddexp.reduce(evidence))
    options: list[Kind] = [kind] if kind else ["number", "date", "category"]
    best = max(options, key=lambda option: chances[kinds == option].sum())
    if (chances := chances * (kinds == best)).sum() < SURE:
        return kind, None
    if best == "category":
        return best, None
    # Too wide a range only weakens a column, but too narrow a one drowns the others.
    low, high = _quantile(lows, chances, LEFT_OVER), _quantile(highs, chances, 1 - LEFT_OVER)
    reach = _quantile(np.maximum(-lows, highs), chances, 0.5)
    return best, (low, high) if max(-low, high) <= VAGUE * reach else None


def may_be_text(counts: Array, deviation: float, rows: float) -> bool:
    """A column that is wrongly taken for numbers is a useless input, but a target spoils a run.

    Noise may have overstated the rows too, so fewer are tried.
    """
    tried = rows * np.geomspace(1 / 8, 1, 7)[:, None]
    evidence = np.logaddexp.reduce(_evidence(counts, deviation, tried))
    text = np.logaddexp.reduce(evidence[_shapes()[0] == "category"])
    return bool(np.exp(text - np.logaddexp.reduce(evidence)) > UNLIKELY)


def crowded(counts: Array, deviation: float) -> Array:
    """The run of slices that stands out most, with a margin for its tails; or none."""
    first, last = np.triu_indices(len(counts))
    totals = np.concatenate([[0], counts.cumsum()])
    strengths = (totals[last + 1] - totals[first]) / np.sqrt(last + 1 - first) / deviation
    low, high = first[best := strengths.argmax()], last[best] + 1
    margin = (high - low + 2) // 3
    run = np.arange(max(low - margin, 0), min(high + margin, len(counts)))
    return run if strengths[best] > CROWDED else run[:0]


def _evidence(counts: Array, deviation: float, rows: Array | float) -> Array:
    """The log of each shape's chance, up to a constant."""
    _, chances, shares, _, _ = _shapes()
    fit = rows * (shares @ counts) - rows**2 * np.einsum("sb,sb->s", shares, shares) / 2
    return np.asarray(np.log(chances) + fit / deviation**2)


def _quantile(values: Array, chances: Array, share: float) -> float:
    order = np.argsort(values)
    return float(values[order[np.searchsorted(chances[order].cumsum(), share * chances.sum())]])


@cache
def _shapes() -> tuple[Array, ...]:
    return tuple(map(np.array, zip(*_plain_shapes(), *_measures(), strict=True)))


def _plain_shapes() -> Iterator[_Shape]:
    yield _Shape(None, 0.05, np.eye(CENSUS)[GAP])
    yield _Shape("category", 0.2, np.eye(CENSUS)[TEXT])
    for ones in np.linspace(0.1, 0.9, 5):
        yield _Shape("number", 0.2 / 5, ones * _at(1) + (1 - ones) * _at(0), 0, 1)
    for day in (2.0**13, 2.0**14):  # from 1992 to 2059
        yield _Shape("date", 0.05 / 2, _at(day, DATES), day, 2 * day)


def _measures() -> Iterator[_Shape]:
    """Magnitudes are log-normal, some may be zero, and the signs are alike or evenly mixed."""
    powers, zero = np.log2(OCTAVES[:-1]) + 0.5, _at(0)
    first = int(zero.argmax())
    centres = np.arange(powers[0], powers[-1], 0.5)
    usual = 1 / (1 + ((centres - 4) / 6) ** 2) ** 2  # people pick units that keep numbers handy
    spreads, zeros = (0.3, 0.6, 1.2, 2.0), {0.0: 0.7, 0.25: 0.1, 0.5: 0.1, 0.75: 0.1}
    signs = {0.0: 0.8, 0.5: 0.17, 1.0: 0.03}  # the share of negatives, and its chance
    for (centre, chance), spread in itertools.product(
        zip(centres, 0.5 * usual / usual.sum() / len(spreads), strict=True), spreads
    ):
        bell = np.exp(-(((powers - centre) / spread) ** 2) / 2)
        above, below = np.zeros((2, CENSUS))
        above[first + 1 :][: len(bell)] = below[first - 1 :: -1][: len(bell)] = bell / bell.sum()
        near, far = 2 ** (centre - 2 * spread), min(2 ** (centre + 1.5 * spread + 0.5), OCTAVES[-1])
        for none, minus in itertools.product(zeros, signs):
            shares = none * zero + (1 - none) * (minus * below + (1 - minus) * above)
            inner = 0.0 if none else near
            ends = -far if minus else inner, far if minus < 1 else -inner
            yield _Shape("number", chance * zeros[none] * signs[minus], shares, *ends)


def _at(value: float, bins: slice = NUMBERS) -> Array:
    return np.asarray(
        np.arange(CENSUS) == bins.start + np.searchsorted(EDGES, value, "right"), float
    )
