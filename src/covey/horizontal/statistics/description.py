"""What a description holds. None stands for a figure that too few rows are behind."""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any, Literal

import numpy as np
import polars as pl

from covey.core.values import Kind, Section
from covey.core.wire import Array
from covey.data.text import Notice
from covey.horizontal.quantiles import roundest

QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
MOST_CORRELATED = 128  # numbers; their pairs grow as the square
EPOCH = date(1970, 1, 1)
NOTHING_LEFT = (
    "No column is left to describe. Give the columns the same names at every site, and see the "
    "notices for those left out."
)


class Cell(Section):
    """The rows with a value over `low`, up to and including `high`. None is an open end."""

    low: float | None
    high: float | None
    count: int | None


class Summary(Section):
    """Of one column. A date's figures are in days, counted from 1970."""

    kind: Kind
    count: int  # rows with a value
    missing: float  # the share of rows without
    mean: float | None = None
    std: float | None = None  # of a sample
    quantiles: dict[float, float] = {}  # noqa: RUF012
    histogram: tuple[Cell, ...] = ()
    categories: dict[str, int | None] = {}  # noqa: RUF012
    other: int | None = None  # rows with a value that is none of the categories
    noise: float = 0.0  # the deviation of the privacy noise in a category's or a cell's count
    within: tuple[float, float] | None = None  # under noise, values beyond count as these ends


class Description(Section):
    format: Literal[1] = 1
    sites: int
    rows: int
    unit: str | None = None  # what is counted under differential privacy, in place of rows
    columns: dict[str, Summary]
    correlations: dict[str, dict[str, float | None]] = {}  # noqa: RUF012

    def table(self) -> pl.DataFrame:
        """Every figure, one a row.

        `of` is the quantile, the cell, the category or the other column.
        """
        rows = [(None, "rows", None, self.rows), (None, "sites", None, self.sites)]
        figures = [(name, *figure) for name in self.columns for figure in self._figures(name)]
        dated = [
            (name, what, of, value, self._as_date(name, what, value))
            for name, what, of, value in (*rows, *figures)
        ]
        texts = dict.fromkeys(("column", "statistic", "of"), pl.String)
        return pl.DataFrame(dated, {**texts, "value": pl.Float64, "date": pl.String}, orient="row")

    def _figures(self, name: str) -> Iterator[tuple[str, str | None, float | None]]:
        own = self.columns[name]
        yield from (("count", None, own.count), ("missing", None, own.missing))
        if own.kind == "category":
            yield from (("category", text, count) for text, count in own.categories.items())
            yield "other", None, own.other
        else:
            yield from (("mean", None, own.mean), ("std", None, own.std))
        yield from (("quantile", f"{share:g}", value) for share, value in own.quantiles.items())
        yield from (("histogram", span(cell, own.kind), cell.count) for cell in own.histogram)
        yield from (("correlation", *pair) for pair in self.correlations.get(name, {}).items())
        if self.unit:
            yield "noise", None, own.noise
        yield from (
            ("within", *end) for end in zip(("low", "high"), own.within or (), strict=False)
        )

    def _as_date(self, name: str | None, what: str, value: float | None) -> str | None:
        dated = name and self.columns[name].kind == "date" and what in ("mean", "quantile")
        return spelled(value, "date") if dated and value is not None else None


def spelled(value: float, kind: Kind, digits: int = 15) -> str:
    if kind == "date" and (date.min - EPOCH).days <= value <= (date.max - EPOCH).days:
        return (EPOCH + timedelta(days=value)).isoformat()
    return f"{float(f'{value:.{digits}g}'):.15g}"  # rounded, with no exponent unless it is vast


def span(cell: Cell, kind: Kind) -> str:
    ends = (("over", cell.low), ("up to", cell.high))
    return ", ".join(f"{word} {spelled(end, kind)}" for word, end in ends if end is not None)


def round_edges(low: float, high: float, kind: Kind) -> Array:
    """Up to a dozen, in even steps of 1, 2 or 5 times a power of ten, that lie from low to high."""
    least = max((high - low) / 11, 1e-12 * max(abs(low), abs(high)), float(kind == "date"), 1e-200)
    power = 10.0 ** np.floor(np.log10(least))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= least)
    edges = step * np.arange(np.ceil(low / step - 1e-9), np.floor(high / step + 1e-9) + 1)
    return (
        roundest(edges - step / 100, edges + step / 100)
        if high > low and len(edges)
        else np.array([low])
    )


def cells_of(edges: Array, counts: list[int | None]) -> tuple[Cell, ...]:
    ends = [None, *edges.tolist(), None]
    return tuple(Cell(low=ends[i], high=ends[i + 1], count=count) for i, count in enumerate(counts))


def correlations_of(names: list[str], matrix: Array) -> dict[str, dict[str, float | None]]:
    """NaN marks a pair that is not shown."""
    return {
        name: {
            other: float(np.clip(r, -1, 1)) if np.isfinite(r) else None
            for other, r in zip(names, row, strict=True)
            if other != name
        }
        for name, row in zip(names, matrix, strict=True)
        if len(names) > 1
    }


def few_enough(numbers: list[Any], notice: Notice) -> list[Any]:
    """Those to correlate."""
    if len(numbers) > MOST_CORRELATED:
        notice(
            f"Correlations are of the first {MOST_CORRELATED} numbers by name. For others, put "
            "some in data.ignore."
        )
    return numbers[:MOST_CORRELATED]
