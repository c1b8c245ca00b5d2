"""Where a column's values lie, from summed counts of rows between cuts. No value is ever sent.

The search halves ranges of floats in their order, and not by their size, so skew and outliers cost
it nothing. Each pass also tries the roundest number in a range, which is where ties usually are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.core.errors import require
from covey.core.task import Query
from covey.core.wire import Array, Arrays, checked
from covey.data.column import LARGEST

WAYS = 4  # that a pass cuts a range
# Enough to narrow 64 bits to one float. Each has a name, so that a site answers it once.
PASSES = tuple(f"cuts {number}" for number in range(34))
MOST_CUTS = 1 << 24
SIGN = np.int64(-(2**63))


class Sorted:
    """A site's side: its columns in order, without their gaps."""

    def __init__(self, raw: Array, weights: Array | None = None) -> None:
        """`raw` is [columns, rows]. Under noise, rows count by their `weights`."""
        self._weights: list[Array] | None = None
        self._columns = [np.sort(values[~np.isnan(values)]) for values in raw]
        if weights is not None:
            self._weights = [np.append(0, weights[values.argsort()].cumsum()) for values in raw]

    def count(self, query: Query) -> Arrays:
        """Under noise, a row adds to one cell a column, and all of them together have length 1."""
        counts = []
        for place, cuts in enumerate(unpack_cuts(query.arrays, len(self._columns))):
            values = self._columns[place]
            ends = np.concatenate([[0], values.searchsorted(cuts, "right"), [len(values)]])
            counts.append(np.diff(self._weights[place][ends] if self._weights else ends))
        joined = np.concatenate(counts)
        return {"counts": joined / len(counts) ** 0.5 if self._weights else joined}


def pack_cuts(cuts: Sequence[Array]) -> Arrays:
    sizes = np.array([len(own) for own in cuts], np.int64)
    return {"cuts": np.concatenate(cuts, dtype=np.float64), "sizes": sizes}


def unpack_cuts(arrays: Arrays, columns: int) -> list[Array]:
    cuts, sizes = checked(arrays, "cuts", "<f8", -1), checked(arrays, "sizes", "<i8", columns)
    fit = columns and 0 <= sizes.min() <= sizes.max() <= len(cuts) <= MOST_CUTS
    require(fit and sizes.sum() == len(cuts) and np.isfinite(cuts).all(), "the cuts are malformed")
    pieces = np.split(cuts, sizes.cumsum()[:-1])
    require(all((own[1:] >= own[:-1]).all() for own in pieces), "the cuts are not in order")
    return pieces


def count_between(
    sums: Sum, name: str, cuts: Sequence[Array], header: dict[str, Any] | None = None
) -> tuple[list[Array], float]:
    """For each column, the rows up to each cut and beyond the last; and their noise's deviation."""
    private, sizes = sums.plan.manifest.job.private, [len(own) + 1 for own in cuts]
    parts = {"counts": Part("statistic" if private else "count", (sum(sizes),))}
    total = sums.total(Query(name, 0, header or {}, pack_cuts(cuts)), parts)
    scale = len(cuts) ** 0.5
    counts = total.parts["counts"].astype(np.float64) * (scale if private else 1)
    return np.split(counts, np.cumsum(sizes)[:-1]), total.deviation * scale


@dataclass(frozen=True)
class Cells:
    """What is known of a column. Cell i holds the values over `cuts[i]`, up to `cuts[i + 1]`."""

    cuts: Array
    below: Array  # rows up to each cut

    @property
    def counts(self) -> Array:
        return np.diff(self.below)

    def finer(self, wanted: Array) -> Array:
        """New cuts within the cells that are `wanted`."""
        low, high = self.cuts[:-1][wanted], self.cuts[1:][wanted]
        start, step = _order(low), np.maximum((_order(high) - _order(low)) // WAYS, 1)
        even = _from_order(start + step * np.arange(1, WAYS)[:, None])
        ties = roundest(low, high)
        cuts = np.vstack([even, ties, np.nextafter(ties, -np.inf)])
        return np.unique(cuts[(cuts > low) & (cuts < high)])

    def knowing(self, cuts: Array, counts: Array) -> "Cells":
        merged = np.concatenate([self.cuts, cuts])
        below = np.concatenate([self.below[:-1], [counts.sum()], counts.cumsum()[:-1]])
        return Cells(np.sort(merged), below[merged.argsort()])


def search(
    sums: Sum,
    columns: int,
    coarse: Callable[[int, Cells], Array],
    header: dict[str, Any] | None = None,
) -> list[Cells]:
    """Cuts each column's cells for as long as `coarse` marks any that could hold two values."""
    found = [Cells(np.array([-2 * LARGEST, 2 * LARGEST]), np.zeros(2))] * columns
    cuts = [np.array([np.nextafter(0, -1), 0])] * columns
    for name in PASSES:
        counts = count_between(sums, name, cuts, header)[0]
        found = [cells.knowing(*new) for cells, *new in zip(found, cuts, counts, strict=True)]
        cuts = [cells.finer(coarse(place, cells)) for place, cells in enumerate(found)]
        if not any(map(len, cuts)):
            break
    return found


def roundest(low: Array, high: Array) -> Array:
    """A number of few decimal digits that is over `low`, and at most `high`."""
    found, middle = high, low / 2 + high / 2
    with np.errstate(all="ignore"):  # a range among the tiniest floats has none
        for power in np.floor(np.log10(high - low)) + np.arange(2)[:, None]:
            step = 10.0 ** np.abs(power)  # dividing by 10 is exact where multiplying by 0.1 is not
            tried = np.where(
                power < 0, np.rint(middle * step) / step, np.rint(middle / step) * step
            )
            found = np.where((tried > low) & (tried <= high), tried, found)
    return np.asarray(found + 0.0)


def _order(values: Array) -> Array:
    """Integers in the same order, one apart where the floats are neighbours."""
    bits = values.view(np.int64)
    return np.where(bits < 0, -(bits & ~SIGN), bits)


def _from_order(places: Array) -> Array:
    return np.where(places < 0, -places | SIGN, places).view(np.float64)
