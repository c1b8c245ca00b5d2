"""One column of a table: its cells, and what they are as numbers, dates or categories."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from covey.core.errors import UserError
from covey.core.values import Kind
from covey.core.wire import Array
from covey.data import dates
from covey.data.cells import FileCells, as_shown
from covey.data.text import names_an_id

CODES = 20  # up to this many different values can be codes rather than measures
FEWEST_ROWS = 5  # that must hold a category or class before its text leaves the sites
LARGEST = 1e15  # so that sums of squares stay within the top level of a sum


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    source: str  # the file, and the site if it holds several
    file_rows: Array  # each cell's row in the file
    file_cells: FileCells
    numbers: Array | None = None  # NaN where a cell is no number; None if none is
    days: Array | None = None
    placeholders: Array | None = None  # cells such as "-", which among numbers mean missing
    index: Array | None = None  # which of the file's cells are this column's; None for all

    @property
    def rows(self) -> Array:
        return self._own(self.file_rows)

    @property
    def filled(self) -> Array:
        """[rows] of bool."""
        return self._own(self.file_cells.filled)

    @cached_property
    def cells(self) -> pl.Series:
        """Null where missing. Picked on demand, since the text of numbers is seldom needed."""
        series = self.file_cells.series
        return series if self.index is None else series[self.index]

    def take(self, index: Array, source: str | None = None) -> Self:
        def pick(values: Array | None) -> Array | None:
            return None if values is None else values[index]

        return type(self)(
            self.name,
            source or self.source,
            self.file_rows,
            self.file_cells,
            pick(self.numbers),
            pick(self.days),
            pick(self.placeholders),
            index if self.index is None else self.index[index],
        )

    def with_cells(self, cells: pl.Series) -> Self:
        return replace(self, file_rows=self.rows, file_cells=FileCells(cells), index=None)

    def emptied(self, gaps: Array) -> Self:
        """With the cells at `gaps`, [rows] of bool, missing."""
        numbers, days = (
            None if values is None else np.where(gaps, np.nan, values)
            for values in (self.numbers, self.days)
        )
        cells = self.cells.set(pl.Series(gaps), None)
        return replace(self.with_cells(cells), numbers=numbers, days=days)

    @cached_property
    def kind(self) -> Kind | None:
        """What most cells are; None if all are missing."""
        if self._all_numbers:
            return "number"
        if not self.filled.any():
            return None
        candidates: dict[Kind, Array | None] = {"number": self.numbers, "date": self.days}
        for kind, values in candidates.items():
            if values is None:
                continue
            parsed, strays = np.count_nonzero(~np.isnan(values)), self._strays(values)
            if parsed > len(strays) and not self._codes_with_words(strays):
                return kind
        return "category"

    def values(self, kind: Kind) -> Array:
        """As numbers or days, NaN where missing. Any other cell is an error, never a gap."""
        values = self.days if kind == "date" else self.numbers
        if values is not None and kind == "number" and self._all_numbers:
            return values
        if values is None and kind == "date":  # 20240131 is a date only where one is asked for
            values = dates.from_digits(as_shown(self.cells)).to_numpy()
        elif values is None:
            values = np.full(len(self.rows), np.nan)
        if len(strays := self._strays(values)):
            raise self._fault(
                int(strays[0]),
                f"is not a {kind}. Correct the cell, add the text to data.missing, or make the "
                f'column a category with {self.name!r} = "category" under [data.columns].',
            )
        if len(huge := np.flatnonzero(np.abs(values) > LARGEST)):
            raise self._fault(int(huge[0]), "is infinite or above 1e15. Correct or empty the cell.")
        return values

    @cached_property
    def texts(self) -> tuple[list[str], Array]:
        """The different spellings, and each cell's index into them; -1 where missing."""
        spellings, codes = self.file_cells.spellings, self.file_cells.codes
        if self.index is None:
            return spellings, codes
        codes = codes[self.index]
        held = np.unique(codes)
        held = held[held >= 0]
        places = np.where(codes < 0, -1, held.searchsorted(codes))
        return [spellings[code] for code in held.tolist()], places

    def count_texts(self, index: Array) -> dict[str, int]:
        spellings, codes = self.texts
        counts, totals = dict[str, int](), np.bincount(codes[index] + 1)[1:].tolist()
        for text, total in zip(spellings, totals, strict=False):
            if total:
                counts[text] = counts.get(text, 0) + total
        return counts

    def lenient(self) -> Self:
        """A cell that is not of the kind asked for is then a gap, and never an error."""
        numbers = self.numbers
        if numbers is not None:
            numbers = np.where(np.abs(numbers) <= LARGEST, numbers, np.nan)
        return replace(self, numbers=numbers, placeholders=np.ones(len(self.rows), bool))

    @cached_property
    def only_placeholders(self) -> bool:
        held = self.placeholders
        return held is not None and np.count_nonzero(held) == np.count_nonzero(self.filled)

    def looks_like_an_id(self) -> bool:
        """By its name, as a row number, or as text that hardly ever repeats."""
        if names_an_id(self.name):
            return True
        if self.kind == "category":
            present = np.count_nonzero(self.filled)
            return bool(present >= 200 and self._distinct() > 0.9 * present)
        numbers = self.numbers
        if self.kind != "number" or numbers is None or len(numbers) <= CODES:
            return False
        with np.errstate(all="ignore"):  # a step from or to a gap is NaN, and fails each test
            steps = numbers[1:] - numbers[:-1]
            return bool(steps.min() >= 1 and np.median(steps) == 1 and not (steps % 1).any())

    @cached_property
    def _all_numbers(self) -> bool:
        """As most columns are: no cell is missing, stray or too large."""
        values = self.numbers
        return values is not None and len(values) > 0 and bool(np.abs(values).max() <= LARGEST)

    def _distinct(self) -> int:
        if self.index is None:
            return self.cells.drop_nulls().n_unique()
        return int(np.count_nonzero(np.unique(self.file_cells.codes[self.index]) >= 0))

    def _own(self, whole: Array) -> Array:
        return whole if self.index is None else whole[self.index]

    def _strays(self, values: Array) -> Array:
        """Indexes of cells that hold something, but did not parse."""
        stray = np.isnan(values)
        if stray.any():
            stray &= self.filled
        return np.flatnonzero(stray if self.placeholders is None else stray & ~self.placeholders)

    def _codes_with_words(self, strays: Array) -> bool:
        """As in 0, 1, 2, 3+: few values, and the words are too common to be slips."""
        return len(strays) >= FEWEST_ROWS and self.cells.n_unique() <= CODES

    def _fault(self, index: int, text: str) -> UserError:
        value = as_shown(self.cells)[index][:60]
        return UserError(
            f"{self.source}, row {self.rows[index]}, column {self.name!r}: {value!r} {text}"
        )
