"""Reads a table as people really save it. Where a file is ambiguous, it says so and stops."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from covey.core.errors import UserError, listing, suggest
from covey.core.job import Reading
from covey.core.wire import Array
from covey.data import dates, numbers
from covey.data.column import Column
from covey.data.files import Sheet, open_sheet
from covey.data.text import column_key, tidy

TOTALS = r"^(?i:(grand )?totals?|sum|summe|gesamt|合计|总计):?$"


@dataclass(frozen=True)
class Table:
    source: str
    rows: Array  # each row's number in the file
    columns: dict[str, Column]  # by key
    skipped: tuple[str, ...] = ()  # names of columns that were not asked for

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: Array, source: str | None = None) -> Self:
        columns = {key: column.take(index, source) for key, column in self.columns.items()}
        return type(self)(source or self.source, self.rows[index], columns, self.skipped)

    def require(self, name: str, role: str) -> Column:
        if column := self.columns.get(column_key(name)):
            return column
        names = [*(column.name for column in self.columns.values()), *self.skipped]
        hint = suggest(name, names) or f" Its columns are {listing(names, 20)}."
        raise UserError(
            f"{self.source} has no column {name!r} ({role}).{hint} "
            "Correct the name, or give the file a header row."
        )


def read_table(
    path: Path,
    expected: Collection[str],
    reading: Reading,
    notice: Callable[[str], None],
    wanted: Callable[[str], bool] = lambda key: True,
    as_text: Collection[str] = (),
) -> Table:
    """Parses the `wanted` columns, except those `as_text`. All three work on column keys."""
    sheet = open_sheet(path, expected, reading.encoding)
    cells = [_trim(series) for series in sheet.cells]
    keep = _data_rows(path, sheet, cells, notice)
    rows = keep + sheet.first_row
    named: dict[str, tuple[str, pl.Series]] = {}
    skipped = []
    for name, series in zip(map(tidy, sheet.names), cells, strict=False):
        key = column_key(name)
        if not key or not wanted(key):
            if key:
                skipped.append(name)
            elif series.null_count() < len(series):
                notice(f"{path}: a column has no name, and is left out.")
        elif key in named:
            raise UserError(f"{path} has two columns, {named[key][0]!r} and {name!r}. Rename one.")
        elif series.dtype.is_nested() or series.dtype == pl.Binary:
            raise UserError(f"{path}: column {name!r} holds lists or bytes. Put it in data.ignore.")
        else:
            named[key] = name, _drop_markers(series[keep], reading.missing)
    parser = _Parser(path, sheet, reading, [s for k, (_, s) in named.items() if k not in as_text])
    columns = {
        key: Column(name, str(path), rows, series, *parser.parse(name, series, key in as_text))
        for key, (name, series) in named.items()
    }
    return Table(str(path), rows, columns, tuple(skipped))


def _trim(series: pl.Series) -> pl.Series:
    if series.dtype in (pl.Categorical, pl.Enum, pl.Boolean, pl.Time, pl.Null):
        series = series.cast(pl.String)
    if series.dtype == pl.String:
        series = series.str.strip_chars().str.strip_chars("\0")
        return series.set((series == "").fill_null(False), None)
    return series.fill_nan(None) if series.dtype.is_float() else series


def _drop_markers(series: pl.Series, markers: Sequence[str]) -> pl.Series:
    if series.dtype == pl.String:
        found = series.str.to_lowercase().is_in([marker.lower() for marker in markers])
    elif series.dtype.is_numeric():
        codes = pl.Series(markers, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls()
        found = series.cast(pl.Float64).is_in(codes.to_list())
    else:
        return series
    return series.set(found.fill_null(False), None) if found.any() else series


def _data_rows(
    path: Path, sheet: Sheet, cells: Sequence[pl.Series], notice: Callable[[str], None]
) -> Array:
    """Indexes of the rows that are neither empty nor a closing row of totals."""
    if not cells:
        return np.zeros(0, np.int64)
    keep = np.flatnonzero(np.any([series.is_not_null().to_numpy() for series in cells], axis=0))
    if len(keep) > 1:
        last = int(keep[-1])
        label = next(series for series in cells if series[last] is not None)
        if label.dtype == pl.String and label.str.contains(TOTALS).arg_true().to_list() == [last]:
            notice(f"{path}: row {last + sheet.first_row} holds totals, and is left out.")
            keep = keep[:-1]
    return keep


class _Parser:
    """The decimal mark and the order of day and month are settled for the file as a whole."""

    def __init__(
        self, path: Path, sheet: Sheet, reading: Reading, columns: Sequence[pl.Series]
    ) -> None:
        self._path, self._separator, self._reading = path, sheet.separator, reading
        self._texts = [series for series in columns if series.dtype == pl.String]
        self._decimal: str | None = reading.decimal

    def parse(
        self, name: str, cells: pl.Series, as_text: bool
    ) -> tuple[Array | None, Array | None, Array | None]:
        """The column's numbers, days and placeholders."""
        if as_text:
            return None, None, None
        if cells.dtype.is_numeric() or cells.dtype == pl.Duration:
            return (
                _floats(cells if cells.dtype.is_numeric() else cells.dt.total_seconds()),
                None,
                None,
            )
        if cells.dtype.is_temporal():
            return None, _floats(dates.from_typed(cells)), None
        values = self._numbers(name, cells) if cells.str.contains(r"\d").any() else None
        if values is not None and values.null_count() == cells.null_count():
            return _floats(values), None, None
        days = self._days(name, cells) if cells.str.contains(dates.MAYBE).any() else None
        placeholders = cells.str.contains(numbers.NOTHING).fill_null(False).to_numpy()
        return _floats(values), _floats(days), placeholders

    def _numbers(self, name: str, cells: pl.Series) -> pl.Series:
        if self._decimal:
            return numbers.parse(cells, self._decimal)
        marks, doubtful = numbers.evidence([cells])
        if not marks and doubtful:
            marks, _ = numbers.evidence(self._texts)
            if not marks and (
                self._separator == "," or (self._separator != ";" and "." in doubtful)
            ):
                marks = {"."}
        if len(marks) > 1 and not doubtful:  # both marks, but no value can be read two ways
            return numbers.parse(cells, ".").fill_null(numbers.parse(cells, ","))
        if len(marks) != 1 and doubtful:
            raise UserError(
                f"{self._path}, column {name!r}: {doubtful!r} could hold a decimal mark or a "
                'thousands mark. Set decimal = "." or "," under [data] (to predict: --decimal).'
            )
        return numbers.parse(cells, marks.pop() if marks else ".")

    def _days(self, name: str, cells: pl.Series) -> pl.Series:
        if self._reading.day_first is not None:
            return dates.parse(cells, self._reading.day_first)
        day_first, month_first = dates.parse(cells, True), dates.parse(cells, False)
        if day_first.equals(month_first):
            return day_first
        for columns in ([cells], self._texts):
            dated = pl.concat(
                [series.filter(series.str.contains(dates.MAYBE)) for series in columns]
            )
            if lead := dates.parse(dated, True).count() - dates.parse(dated, False).count():
                return day_first if lead > 0 else month_first
        raise UserError(
            f"{self._path}, column {name!r}: {cells.filter(day_first != month_first)[0]!r} could "
            "have the day or the month first. Set day_first = true or false under [data] "
            "(to predict: --day-first or --month-first)."
        )


def _floats(values: pl.Series | None) -> Array | None:
    if values is None or values.null_count() == len(values):
        return None
    return values.cast(pl.Float64).to_numpy()
