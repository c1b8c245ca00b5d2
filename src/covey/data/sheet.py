"""What every file format yields: a header and cells that are not yet parsed, within limits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from covey.core.errors import UserError
from covey.data.text import column_key

MAX_BYTES = 2 << 30  # of a file, once unpacked
MAX_CELLS = 250_000_000
MAX_ROWS = 100_000_000
MAX_COLUMNS = 20_000
HEAD_ROWS = 50  # the header is looked for in these


@dataclass(frozen=True)
class Sheet:
    names: list[str]
    cells: list[pl.Series]  # a column each
    first_row: int  # of the cells, counted as a spreadsheet shows it
    separator: str | None = None


class Header(NamedTuple):
    matches: int  # expected columns that it names
    width: int  # its filled cells
    place: int

    @property
    def fit(self) -> tuple[int, int]:
        return self.matches, self.width


def find_header(rows: Sequence[Sequence[str | None]], expected: Collection[str]) -> Header:
    """The first row that names the most expected columns and is about as wide as the table."""
    filled = [[cell for cell in row if cell and not cell.isspace()] for row in rows]
    widest = max(map(len, filled), default=0)
    headers = [
        Header(len(set(map(column_key, row[:MAX_COLUMNS])).intersection(expected)), len(row), place)
        for place, row in enumerate(filled)
    ]
    return max(headers, key=lambda h: (h.matches, 2 * h.width > widest), default=Header(0, 0, 0))


def check_size(path: Path, size: int) -> None:
    if size == 0:
        raise empty(path)
    if size > MAX_BYTES:
        raise UserError(f"{path} holds over {MAX_BYTES >> 30} GB. Split it, or drop columns.")


def check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise UserError(
            f"{path} has {rows:,} rows and {columns:,} columns, empty ones included. The limits "
            f"are {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Split it, or "
            "drop columns."
        )


def empty(path: Path) -> UserError:
    return UserError(f"{path} is empty. Export it again, or take it out of the job.")
