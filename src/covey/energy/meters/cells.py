"""A table's columns before their meaning is known, and how they are read as numbers."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from covey.core.wire import Array
from covey.data import numbers
from covey.data.column import LARGEST
from covey.data.parsing import Parser
from covey.data.table import PADDING, codes_among, drop_markers
from covey.energy.meters.channel import Source

SAMPLE = 64
NUMBER = re.compile(r"[-+−(]?[\d.,][\d.,' eE+\xa0\u202f-]*")


@dataclass(frozen=True)
class Cells:
    source: Source
    names: list[str]
    columns: list[pl.Series]
    rows: Array | range  # as a spreadsheet numbers them
    units: dict[int, str | None]  # from a row of units, by column
    unit: str | None  # from a title
    separator: str | None

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def parser(self) -> Parser:
        texts = [cells for cells in self.columns if cells.dtype == pl.String]
        source = self.source
        return Parser(Path(source.name), self.separator, source.data, texts, source.notice)

    @cached_property
    def _codes(self) -> Array:
        return codes_among(self.source.data.missing)

    @cached_property
    def _samples(self) -> dict[int, list[str]]:
        return {}

    def sample(self, place: int) -> list[str]:
        """Some of a column's filled cells, as text. On so few, Python is quicker than Polars."""
        if place not in self._samples:
            cells = self.columns[place]
            head = cells.head(SAMPLE)
            head = cells.drop_nulls().head(SAMPLE) if head.null_count() == len(head) else head
            texts = (head if head.dtype == pl.String else head.cast(pl.String)).to_list()
            self._samples[place] = [text.strip(PADDING) for text in texts if text is not None]
        return self._samples[place]

    def all_match(self, place: int, pattern: str) -> bool:
        """Whether a column has a sample, and each text of that begins so."""
        texts = self.sample(place)
        return bool(texts) and all(re.match(pattern, text) for text in texts)

    def holds_text(self, place: int) -> bool:
        return isinstance(self.columns[place].dtype, pl.String | pl.Categorical)

    def holds_numbers(self, place: int) -> bool:
        if not self.holds_text(place):
            return (dtype := self.columns[place].dtype).is_numeric() or dtype == pl.Null
        words = [text for text in self.sample(place) if not NUMBER.fullmatch(text)]
        count = len(self.sample(place)) - len(words)
        return count >= len(words) or count >= self._unmarked(pl.Series(words)).count()

    def numbers(self, place: int) -> Array:
        """NaN where a cell is empty. Any other cell that is no number is an error."""
        cells = self.columns[place]
        if cells.dtype.is_numeric():
            values = cells if cells.dtype == pl.Float64 else cells.cast(pl.Float64)
        elif (plain := numbers.cast(cells := cells.cast(pl.String))) is not None:
            values = plain
        else:
            cells = self._unmarked(cells.str.strip_chars(PADDING))
            values = self.parser.numbers(self.names[place], cells)
            strays = values.is_null() & cells.is_not_null()
            self.refuse(place, strays, "is not a number. Correct it, or name it with --missing.")
        array = values.to_numpy()
        if max(np.fmax.reduce(array, initial=0), -np.fmin.reduce(array, initial=0)) > LARGEST:
            self.refuse(place, values.fill_nan(0).abs() > LARGEST, "is above 1e15. Correct it.")
        return np.where(np.isin(array, self._codes), np.nan, array) if len(self._codes) else array

    def refuse(self, place: int, faulty: pl.Series, text: str) -> None:
        if len(found := faulty.arg_true()):
            value = str(self.columns[place][found[0]] or "")[:60]
            where = f"row {self.rows[found[0]]}, column {self.names[place]!r}"
            raise self.source.fault(f"{value!r} {text}", where)

    def take(self, keep: Array) -> "Cells":
        if np.array_equal(keep, np.arange(len(self))):
            return self
        columns = [cells.gather(keep) for cells in self.columns]
        return replace(self, columns=columns, rows=np.asarray(self.rows)[keep])

    def _unmarked(self, texts: pl.Series) -> pl.Series:
        texts = drop_markers(texts, self.source.data.missing)
        return texts.set(texts.str.contains(numbers.NOTHING).fill_null(False), None)
