"""Finds the table in an Excel workbook. A column may mix numbers and text, cell by cell."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Literal

import fastexcel
import polars as pl

from covey.core.errors import UserError, listing
from covey.data.sheet import HEAD_ROWS, Sheet, check_shape, check_size, empty, find_header
from covey.data.text import Notice

OLD_MARK = bytes.fromhex("d0cf11e0a1b11ae1")  # of an xls file, and of any workbook with a password
FILLED_CELL = rb' r="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>'
ROOMY = 25_000_000  # cells of a sheet's rectangle, past which one in twenty must be filled


def is_workbook(path: Path) -> bool:
    """By its content too, since exports often have the wrong ending."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        start = file.read(len(OLD_MARK))
    if start.startswith(b"PK\3\4") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if "xl/workbook.xml" in archive.namelist():
                return True
        raise UserError(f"{path} is a zip archive. Unpack it, or save the table as CSV or xlsx.")
    return start == OLD_MARK


def open_workbook(path: Path, expected: Collection[str], notice: Notice) -> Sheet:
    data = path.read_bytes()  # given a path, the reader would go by its ending
    if not data.startswith(OLD_MARK):  # those have at most 65,536 rows and 256 columns
        check_limits(path)
    book = fastexcel.read_excel(data)

    def load(name: str, dtype: Literal["string", "float", "boolean"]) -> pl.DataFrame:
        sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype)
        check_shape(path, sheet.height, sheet.width)
        return sheet.to_polars() if sheet.visible == "visible" else pl.DataFrame()

    texts = {name: frame for name in book.sheet_names if len(frame := load(name, "string"))}
    if not texts:
        raise empty(path)
    headers = {name: find_header(texts[name][:HEAD_ROWS].rows(), expected) for name in texts}
    name, header = max(headers.items(), key=lambda pair: pair[1].fit)
    alike = [other for other in headers if headers[other].fit == header.fit]
    if header.matches and len(alike) > 1:
        raise UserError(f"{path} has a table on each of {listing(alike)}. Keep one sheet a file.")
    if others := [other for other in texts if other != name]:
        notice(f"{path}: sheet {name!r} is read, and not {listing(others)}.")
    start = header.place + 1
    views = (frame[start:] for frame in (texts[name], load(name, "float"), load(name, "boolean")))
    cells = [_merge(*column) for column in zip(*views, strict=True)]
    return Sheet([cell or "" for cell in texts[name].row(header.place)], cells, start + 1)


def _merge(texts: pl.Series, floats: pl.Series, booleans: pl.Series) -> pl.Series:
    """One column from three views, since no single one is faithful.

    As text, fastexcel rounds numbers to nine decimals; as floats, it reads the text "007" as 7;
    left to guess, it drops the text "None". Only true numbers and booleans convert to booleans.
    """
    numeric = booleans.is_not_null() & texts.cast(pl.Float64, strict=False).is_not_null()
    if numeric.sum() == texts.count():
        return floats
    return spelled(floats).zip_with(numeric, texts)


def spelled(floats: pl.Series) -> pl.Series:
    """A fourth decimal keeps the number 1.234 from passing for a thousand and more."""
    return floats.cast(pl.String).str.strip_suffix(".0").str.replace(r"\.\d{3}$", "${0}0")


def check_limits(path: Path) -> None:
    """Before any sheet is loaded, as one far cell makes the reader fill the whole rectangle."""
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            with archive.open(name) as member:
                rows, columns, filled = _extent(member)
            check_shape(path, rows, columns)
            if rows * columns > max(ROOMY, 20 * filled):
                raise UserError(
                    f"{path} has a sheet of {rows:,} rows and {columns:,} columns, nearly all "
                    "empty. Delete the cells that lie far from the table."
                )


def _extent(sheet: IO[bytes]) -> tuple[int, int, int]:
    """Rows, columns and filled cells. A sheet's stated size counts cells that only have a style."""
    rows = columns = filled = 0
    rest = b""
    while piece := sheet.read(1 << 22):
        text, mark, tail = (rest + piece).rpartition(b"<")
        rest = (mark + tail)[:4096]
        if cells := re.findall(FILLED_CELL, text):
            letters, numbers = map(set, zip(*cells, strict=True))
            last = max(letters, key=lambda name: (len(name), name))
            columns = max(columns, sum((c - 64) * 26**power for power, c in enumerate(last[::-1])))
            rows, filled = max(rows, *map(int, numbers)), filled + len(cells)
    return rows, columns, filled
