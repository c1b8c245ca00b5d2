"""A column's cells in a whole file, as arrays that each site's share is cut from.

A call to Polars costs more than a small site's rows do, so these are made once a file.
"""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from covey.core.wire import Array
from covey.data.text import tidy


@dataclass(frozen=True, eq=False)
class FileCells:
    series: pl.Series  # null where missing

    @cached_property
    def filled(self) -> Array:
        return self.series.is_not_null().to_numpy()

    @cached_property
    def spellings(self) -> list[str]:
        return [tidy(text) for text in self._distinct]

    @cached_property
    def codes(self) -> Array:
        """Each cell's index into `spellings`; -1 where missing."""
        coded = as_shown(self.series).cast(pl.Enum(self._distinct))
        return coded.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()

    @cached_property
    def _distinct(self) -> pl.Series:
        return as_shown(self.series).drop_nulls().unique(maintain_order=True)


def as_shown(cells: pl.Series) -> pl.Series:
    """A workbook stores the label 1 as 1.0, and shows it as 1."""
    texts = cells.cast(pl.String)
    return texts.str.strip_suffix(".0") if cells.dtype.is_float() else texts
