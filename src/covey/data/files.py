"""Opens a CSV, TSV, xlsx or Parquet file and finds the table in it. Cells are not yet parsed."""

import csv
import itertools
import re
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import fastexcel
import polars as pl

from covey.core.errors import UserError
from covey.data.text import column_key

MAX_BYTES = 4 << 30  # of a file, once unpacked
MAX_CELLS = 1 << 30
MAX_COLUMNS = 20_000
HEAD_ROWS = 50  # the header is looked for in these
SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb18030", "cp932", "cp949", "big5", "cp1251"]


@dataclass(frozen=True)
class Sheet:
    names: list[str]
    cells: list[pl.Series]  # a column each
    first_row: int  # of the cells, counted as a spreadsheet shows it
    separator: str | None = None


def open_sheet(path: Path, expected: Collection[str], encoding: str | None) -> Sheet:
    """`expected` holds the keys of columns to look for; they tell the header from a title."""
    try:
        _check_size(path, path.stat().st_size)
        match path.suffix.lower():
            case ".parquet" | ".pq":
                return _open_parquet(path)
            case ".xlsx" | ".xlsm":
                return _open_workbook(path, expected)
            case _:
                return _open_text(path, expected, encoding)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (pl.exceptions.PolarsError, fastexcel.FastExcelError, zipfile.BadZipFile) as error:
        cause = str(error).splitlines()[0][:200]
        raise UserError(f"Cannot read {path}: {cause}. Export the table again.") from None


def _open_parquet(path: Path) -> Sheet:
    scan = pl.scan_parquet(path, glob=False)
    _check_shape(path, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
    frame = scan.collect()
    return Sheet(frame.columns, frame.get_columns(), first_row=1)


def _open_workbook(path: Path, expected: Collection[str]) -> Sheet:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    book = fastexcel.read_excel(path)
    heads = {}
    for name in book.sheet_names:
        head = book.load_sheet(
            name, header_row=None, skip_rows=0, n_rows=HEAD_ROWS, dtypes="string"
        )
        heads[name] = [[cell or "" for cell in row] for row in head.to_polars().rows()]
    found = {name: _find_header(rows, expected) for name, rows in heads.items()}
    name = max(found, key=lambda name: found[name][0])
    (matches, _), header = found[name]
    if not heads[name]:
        raise _empty(path)
    if (
        matches
        and len(alike := [other for other in found if found[other][0] == found[name][0]]) > 1
    ):
        raise UserError(f"{path} has a table on each of the sheets {alike}. Keep one sheet a file.")
    body = book.load_sheet(
        name, header_row=None, skip_rows=header + 1, schema_sample_rows=None
    ).to_polars()
    _check_shape(path, *body.shape)
    return Sheet(heads[name][header], body.get_columns(), header + 2)


def _open_text(path: Path, expected: Collection[str], encoding: str | None) -> Sheet:
    candidates = [encoding] if encoding else ENCODINGS
    decoded = charset_normalizer.from_path(path, cp_isolation=candidates, threshold=1.0).best()
    if decoded is None:
        raise UserError(f"{path} is not readable text. Save it as UTF-8 CSV, or set data.encoding.")
    text = str(decoded).replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise _empty(path)
    head = [line[0] for line in itertools.islice(re.finditer(r".*\n?", text), HEAD_ROWS)]
    try:
        readings = {separator: _split(head, separator) for separator in SEPARATORS}
    except csv.Error as error:
        raise UserError(f"{path} is not a table: {error}. Save it as CSV.") from None
    found = {sep: _find_header([*rows.values()], expected) for sep, rows in readings.items()}
    separator = max(found, key=lambda separator: found[separator][0])
    last_line, names = list(readings[separator].items())[found[separator][1]]
    body = text[sum(map(len, head[:last_line])) :]
    _check_shape(path, body.count("\n"), len(names))
    if f'{separator} "' in body:  # `a, "b, c"`: Polars honours a quote only at a cell's start
        body = re.sub(rf'("[^"]*")|({re.escape(separator)}) +(?=")', r"\1\2", body)
    # One column more than the header has, to catch rows that an unquoted separator has shifted.
    names = [*names, ""]
    frame = pl.read_csv(
        (separator * (len(names) - 1) + "\n" + body).encode(),
        has_header=False,
        separator=separator,
        infer_schema=False,
        truncate_ragged_lines=True,
    )[1:]
    spilled = frame[:, -1].str.strip_chars().fill_null("") != ""
    if spilled.any():
        raise UserError(
            f"{path}, row {last_line + 1 + spilled.arg_true()[0]}: there are more cells than the "
            f"header has names. Put quotes around any value that holds {separator!r}."
        )
    return Sheet(names, frame.get_columns(), last_line + 1, separator)


def _split(lines: list[str], separator: str) -> dict[int, list[str]]:
    """Rows by the line that each ends on."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return {reader.line_num: row for row in reader}  # noqa: B035


def _find_header(
    rows: Sequence[Sequence[str]], expected: Collection[str]
) -> tuple[tuple[int, int], int]:
    """The first row that names the most expected columns and is about as wide as the table.

    Returns how good it is (those columns, its filled cells) and its index.
    """
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    widest = max(filled, default=0)
    scores = [
        (len({column_key(cell) for cell in row}.intersection(expected)), 2 * width > widest)
        for row, width in zip(rows, filled, strict=True)
    ]
    if not scores:
        return (0, 0), 0
    index = scores.index(max(scores))
    return (scores[index][0], filled[index]), index


def _check_size(path: Path, size: int) -> None:
    if size == 0:
        raise _empty(path)
    if size > MAX_BYTES:
        raise UserError(f"{path} holds over {MAX_BYTES >> 30} GB. Split it, or drop columns.")


def _check_shape(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise UserError(
            f"{path} has {rows:,} rows and {columns:,} columns. The limits are {MAX_COLUMNS:,} "
            f"columns and {MAX_CELLS:,} cells. Split it, or drop columns."
        )


def _empty(path: Path) -> UserError:
    return UserError(f"{path} is empty. Export it again, or take it out of the job.")
