"""Reads a table as people really save it. Where a file is ambiguous, it says so and stops."""

import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from covey.core.crew import cores
from covey.core.errors import UserError, listing, suggest
from covey.core.sections import Reading
from covey.core.wire import Array
from covey.data import dates, numbers
from covey.data.cells import FileCells
from covey.data.column import Column
from covey.data.files import open_sheet
from covey.data.parsing import Parser
from covey.data.rows import data_rows
from covey.data.text import Notice, column_key, tidy

LONG = 50_000  # rows, past which columns are cast on every core
NAMELESS = r"|unnamed:\d+|indexlevel\d+"  # keys; the others are what pandas calls its index
GUARDED = r"""^="([^"]*)"$|^'([0-9]+)$"""  # as exports keep a spreadsheet from dropping zeros
PADDING = " \t\n\0\xa0\u2009\u202f\u3000\u200b\ufeff"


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

    def require(self, name: str, role: str, remedy: str = "Correct the name") -> Column:
        if column := self.columns.get(column_key(name)):
            return column
        names = [*(column.name for column in self.columns.values()), *self.skipped]
        hint = suggest(name, names) or f" Its columns are {listing(names, 20)}."
        raise UserError(
            f"{self.source} has no column {name!r} ({role}).{hint} {remedy}, or give the file a "
            "header row."
        )


def read_table(
    path: Path,
    expected: Collection[str],
    reading: Reading,
    notice: Notice,
    wanted: Callable[[str], bool] = lambda key: True,
    as_text: Collection[str] = (),
    by_row: bool = False,
) -> Table:
    """Parses the `wanted` columns, except those `as_text`. All three work on column keys.

    With `by_row`, no row decides how another is decoded or whether it is kept, and it is left to
    the caller to match markers by value, or in columns `as_text`.
    """
    sheet = open_sheet(path, expected, reading.encoding, notice, by_row)
    with ThreadPoolExecutor(cores()) as pool:  # it starts no thread for a small table
        long = any(len(cells) > LONG for cells in sheet.cells)
        trimmed = list((pool.map if long else map)(_trim, sheet.cells))
    sheet = replace(sheet, cells=[cells for cells, _ in trimmed])
    keep = data_rows(path, sheet, notice, by_row, reading.missing)
    rows = keep + sheet.first_row
    columns, skipped = dict[str, Column](), list[str]()
    for name, (cells, floats) in zip(map(tidy, sheet.names), trimmed, strict=True):
        key = column_key(name)
        if re.fullmatch(NAMELESS, key) and key not in expected:
            if cells.count():
                notice(f"{path}: a column has no name, and is left out.")
        elif not wanted(key):
            skipped.append(name)
        elif key in columns:
            raise UserError(
                f"{path} has two columns, {columns[key].name!r} and {name!r}. Rename one."
            )
        elif cells.dtype.is_nested() or cells.dtype == pl.Binary:
            raise UserError(f"{path}: column {name!r} holds lists or bytes. Put it in data.ignore.")
        else:
            if len(keep) < len(cells):
                cells, floats = cells[keep], None if floats is None else floats[keep]
            if cells.dtype == pl.String and floats is None:
                cells = cells if by_row and key in as_text else drop_markers(cells, reading.missing)
            columns[key] = Column(name, str(path), rows, FileCells(cells), _array(floats))
    texts = [c.cells for k, c in columns.items() if k not in as_text and c.cells.dtype == pl.String]
    parser = Parser(path, sheet.separator, reading, texts, notice)
    codes = codes_among(() if by_row else reading.missing)
    for key, column in columns.items():
        columns[key] = _drop_codes(column if key in as_text else _parse(column, parser), codes)
    return Table(str(path), rows, columns, tuple(skipped))


def _trim(cells: pl.Series) -> tuple[pl.Series, pl.Series | None]:
    """The cells, null where empty; and their values, if one cast reads them all."""
    if cells.dtype == pl.Duration:
        cells = cells.dt.total_microseconds() / 1e6
    elif cells.dtype == pl.Decimal and (cells == cells.floor()).all():  # as databases store ids
        cells = cells.cast(pl.Int128)
    elif cells.dtype in (pl.Float32, pl.Decimal):  # by way of text, so that 0.1 stays 0.1
        wide = cells.cast(pl.String).cast(pl.Float64).fill_nan(None)
        return cells.fill_nan(None) if cells.dtype == pl.Float32 else wide, wide
    elif cells.dtype in (pl.Categorical, pl.Enum, pl.Boolean, pl.Time, pl.Null):
        cells = cells.cast(pl.String)
    if cells.dtype.is_numeric():
        cells = cells.fill_nan(None) if cells.dtype.is_float() else cells
        return cells, cells.cast(pl.Float64)
    if cells.dtype != pl.String:
        return cells, None
    if (floats := numbers.cast(cells)) is None:
        cells = cells.str.strip_chars(PADDING)
        if cells.str.contains(GUARDED).any():
            cells = cells.str.replace(GUARDED, "$1$2")
        cells = cells.replace("", None)
    return cells, floats


def codes_among(markers: Sequence[str]) -> Array:
    """Markers that are numbers, such as -999, match by value."""
    values = pl.Series(markers, dtype=pl.String).cast(pl.Float64, strict=False)
    return values.drop_nulls().drop_nans().to_numpy()


def drop_markers(cells: pl.Series, markers: Sequence[str]) -> pl.Series:
    pattern = "|".join(pl.escape_regex(marker.strip()) for marker in markers)
    found = cells.str.contains(f"^(?i:{pattern})$").fill_null(False)
    return cells.set(found, None) if found.any() else cells


def _drop_codes(column: Column, codes: Array) -> Column:
    if column.numbers is None or not len(codes):
        return column
    return column.emptied(np.isin(column.numbers, codes))


def _parse(column: Column, parser: Parser) -> Column:
    """Adds what the cells are as numbers or dates, by the cheapest way that is sure."""
    cells = column.cells
    if cells.dtype != pl.String:
        days = dates.from_typed(cells) if cells.dtype.is_temporal() else None
        return replace(column, days=_array(days))
    if column.numbers is not None:
        return column
    if (values := numbers.cast(cells)) is None and cells.str.contains(r"\d").any():
        values = parser.numbers(column.name, cells)
    if values is not None and values.count() == cells.count():
        return replace(column, numbers=_array(values))
    days = parser.days(column.name, cells) if cells.str.contains(dates.MAYBE).any() else None
    placeholders = cells.str.contains(numbers.NOTHING).fill_null(False).to_numpy()
    return replace(column, numbers=_array(values), days=_array(days), placeholders=placeholders)


def _array(values: pl.Series | None) -> Array | None:
    return values.to_numpy() if values is not None and values.count() else None
