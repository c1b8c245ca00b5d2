"""Reads columns of text as numbers or dates, and settles what 1,234 and 01/02/2024 mean.

The column's other values decide, then the file's other columns, then the job's setting. So one
setting can serve a job whose sites follow different conventions.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl

from covey.core.errors import UserError, listing
from covey.core.sections import Reading
from covey.data import dates, numbers
from covey.data.text import Notice


@dataclass(frozen=True)
class Parser:
    path: Path
    separator: str | None
    reading: Reading
    texts: Sequence[pl.Series]  # the file's columns of text
    notice: Notice

    def numbers(self, name: str, cells: pl.Series) -> pl.Series:
        return _by_spelling(cells, lambda texts: self._numbers(name, texts))

    def days(self, name: str, cells: pl.Series) -> pl.Series:
        return _by_spelling(cells, lambda texts: self._days(name, texts))

    def _numbers(self, name: str, texts: pl.Series) -> pl.Series:
        point, comma = numbers.parse(texts, "."), numbers.parse(texts, ",")
        if len(money := numbers.currencies(texts.filter(point.fill_null(comma).is_not_null()))) > 1:
            self.notice(
                f"{self.path}, column {name!r}: amounts in {listing(money)} are taken as they are. "
                "If the currencies differ, convert them."
            )
        doubtful = texts.filter(point != comma)
        if not len(doubtful) or 2 * point.fill_null(comma).count() < len(texts):
            return point.fill_null(comma)
        marks = numbers.proven_marks(texts) or self._marks
        mark = next(iter(marks)) if len(marks) == 1 else self.reading.decimal
        # Plain 1.234 needs no proof, unless semicolons hint at a land of decimal commas.
        if not (mark or marks or self.separator == ";" or doubtful.str.contains(",").any()):
            mark = "."
        if not mark:
            raise UserError(
                f"{self.path}, column {name!r}: {doubtful[0]!r} could hold a decimal mark or a "
                'thousands mark. Set decimal = "." or "," under [data] (to predict: --decimal).'
            )
        return point.fill_null(comma) if mark == "." else comma.fill_null(point)

    def _days(self, name: str, texts: pl.Series) -> pl.Series:
        days, other = dates.parse(texts, True), dates.parse(texts, False)
        doubtful = texts.filter(days != other)
        lead = days.count() - other.count()
        if not lead and len(doubtful) and 2 * days.count() >= len(texts):
            lead = self._day_first_lead or {True: 1, False: -1, None: 0}[self.reading.day_first]
            if not lead:
                raise UserError(
                    f"{self.path}, column {name!r}: {doubtful[0]!r} could have the day or the "
                    "month first. Set day_first = true or false under [data] (to predict: "
                    '--day-first or --month-first), or declare a column of codes a "category".'
                )
        days = other if lead < 0 else days
        if len(
            ahead := texts.filter((days > time.time() / 86_400) & ~texts.str.contains(r"\d{4}"))
        ):
            self.notice(
                f"{self.path}, column {name!r}: {ahead[0]!r} is read as a date in the future. "
                "If it is in the past, write years with four digits."
            )
        return days

    @cached_property
    def _marks(self) -> set[str]:
        return {mark for cells in self.texts for mark in numbers.proven_marks(cells.unique())}

    @cached_property
    def _day_first_lead(self) -> int:
        """How many more of the file's dates are valid with the day first than the month first."""
        texts = pl.concat([cells.filter(cells.str.contains(dates.MAYBE)) for cells in self.texts])
        return dates.parse(texts, True).count() - dates.parse(texts, False).count()


def _by_spelling(cells: pl.Series, parse: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Parses each different text once."""
    texts = cells.drop_nulls().unique(maintain_order=True)
    texts = texts.filter(~texts.str.contains(numbers.NOTHING))
    return cells.replace_strict(texts, parse(texts), default=None, return_dtype=pl.Float64)
