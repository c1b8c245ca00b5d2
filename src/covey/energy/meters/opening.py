"""Opens a table of readings: finds its header, and any unit that is stated around it."""

import re
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import fastexcel
import polars as pl

from covey.core.errors import UserError
from covey.data import numbers
from covey.data.delimited import SEPARATORS
from covey.data.files import open_sheet
from covey.data.lines import LEGACY, UTF16_MARKS, as_utf8
from covey.data.rows import data_rows
from covey.data.sheet import HEAD_ROWS, Sheet, check_shape
from covey.data.table import PADDING
from covey.data.text import column_key, tidy
from covey.data.workbook import check_limits
from covey.energy.meters.cells import Cells
from covey.energy.meters.channel import Source
from covey.energy.meters.layout import is_label
from covey.energy.meters.stamps import DATE
from covey.energy.meters.words import unit_in, unit_in_title, with_whole_units

HEAD_BYTES, LARGE = 1 << 17, 1 << 20
FEW = 16  # columns, in which a header's words are looked for
WORKBOOKS, PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")


def open_cells(path: Path, source: Source) -> Cells:
    if path.suffix.lower() in PARQUET:
        frame = read_parquet(path)
        names, rows = _tidied(frame.columns), range(1, len(frame) + 1)
        return Cells(source, names, frame.get_columns(), rows, {}, None, None)
    data, top = source.data, _top(path, source.data.encoding)
    labels = [column_key(name) for name in (data.time_column, data.meter_column) if name]
    expected = [*_likely_names(top), *labels, *filter(None, [column_key(data.value_column or "")])]
    typed = _typed_text(path, expected, labels, source)
    sheet = typed or open_sheet(path, expected, data.encoding, source.notice)
    rows = range(sheet.first_row, sheet.first_row + len(sheet.cells[0]) if sheet.cells else 0)
    names = _tidied(sheet.names)
    unit = unit_in_title(" ".join(cell for row in top[: sheet.first_row - 2] for cell in row))
    if typed:
        return Cells(source, names, sheet.cells, rows, {}, unit, sheet.separator)
    frame = pl.DataFrame({str(place): cells for place, cells in enumerate(sheet.cells)})
    trimmed = pl.col(pl.String).str.strip_chars(PADDING)
    columns = frame.with_columns(pl.when(trimmed != "").then(trimmed)).get_columns()
    first = [str(cells[0] or "") for cells in columns] if rows else []
    units = {place: _unit(text) for place, text in enumerate(first)}
    keep = data_rows(Path(source.name), replace(sheet, cells=columns), source.notice)
    if any(units.values()) and not re.search(r"\d\d", "".join(first)):
        keep = keep[keep > 0]
    else:
        units = {}
    cells = Cells(source, names, columns, rows, units, unit, sheet.separator).take(keep)
    return _without_units(cells)


def _tidied(names: list[str]) -> list[str]:
    return with_whole_units(list(map(tidy, names)))


def _unit(text: str) -> str | None:
    degrees = re.fullmatch(r"\W?(°[CF])\W?", normalize("NFKC", text))
    return degrees[1] if degrees else unit_in(text)


def _without_units(cells: Cells) -> Cells:
    """Cells such as `0.42 kWh`. If they differ in their unit, they stay text and are refused."""
    endings = {}
    for place in range(len(cells.names)):
        texts = cells.sample(place) if cells.holds_text(place) else []
        found = texts and re.fullmatch(r"[-+−]?[\d.,]+\s*(\D{1,5})", texts[0])
        if found and _unit(found[1]):
            endings[place] = found[1]
    columns, units = list(cells.columns), dict(cells.units)
    for place, ending in endings.items():
        stated = unit_in(cells.names[place]) or units.get(place)
        alike = len({_unit(other) for other in endings.values()} - {"°C", "°F"}) <= 1
        if _unit(ending) == stated if stated else alike:
            columns[place] = columns[place].str.strip_suffix(ending).str.strip_chars_end(PADDING)
            units[place] = _unit(ending)
    return replace(cells, columns=columns, units=units)


def read_parquet(path: Path) -> pl.DataFrame:
    """Text comes as categories, which is how Parquet stores it and costs nothing to compare."""
    scan = pl.scan_parquet(path.resolve(), glob=False)
    check_shape(path, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
    return _in_one_piece(scan.cast({pl.String: pl.Categorical}).collect())


def _in_one_piece(frame: pl.DataFrame) -> pl.DataFrame:
    """NumPy needs long columns so, and Polars joins them on all cores at once."""
    return frame.rechunk() if frame.width <= FEW else frame


def _top(path: Path, encoding: str | None) -> list[list[str]]:
    """The first rows, split roughly. They are only searched for words."""
    if path.suffix.lower() in WORKBOOKS:
        check_limits(path)
        book = fastexcel.read_excel(path)
        top = book.load_sheet(0, header_row=None, skip_rows=0, n_rows=HEAD_ROWS, dtypes="string")
        return [[cell for cell in row[:FEW] if cell] for row in top.to_polars().rows()]
    with path.open("rb") as file:
        head = file.read(1 << 14)
    if not head.startswith(UTF16_MARKS):
        head = as_utf8(head, [encoding] if encoding else list(LEGACY))[0]
    text = head.decode("utf-16" if head.startswith(UTF16_MARKS) else "utf-8", "ignore")
    rows = (re.split(f"[{SEPARATORS}]", line)[:FEW] for line in text.splitlines()[:HEAD_ROWS])
    return [[cell.strip('" ') for cell in row] for row in rows]


def _likely_names(top: list[list[str]]) -> list[str]:
    """Keys that tell the header from an account's details above it, and from units below it."""
    counts = Counter(cell for row in top for cell in row)
    likely = [
        column_key(cell)
        for place, row in enumerate(top)
        for cell in row
        if counts[cell] < 4 and not re.search(r"\d{4}|\d[-/.]\d", cell)
        if is_label(cell) or (unit_in(cell) and (place == 0 or len(cell) > 6))
    ]
    for row in top:  # a header of dates
        if len(days := {cell for cell in row if re.search(DATE, cell)}) > max(4, len(row) // 2):
            return [*likely, *map(column_key, days)]
    # Pandas and R leave the column of times unnamed.
    return likely or ([column_key(cell) for cell in top[0]] if top and top[0][:1] == [""] else [])


def _typed_text(path: Path, expected: list[str], keys: list[str], source: Source) -> Sheet | None:
    """A large and tidy text file, parsed straight into numbers. None for any other file.

    Its top is read with all the usual care. Polars then fails on any row that is unlike those.
    """
    if path.suffix.lower() in WORKBOOKS or path.stat().st_size < LARGE:
        return None
    with path.open("rb") as file, tempfile.TemporaryDirectory() as folder:
        head = file.read(HEAD_BYTES).rpartition(b"\n")[0]
        (top := Path(folder) / "top.csv").write_bytes(head)
        try:
            head.decode()
            sheet = open_sheet(top, expected, None, lambda text: None)
        except (UserError, UnicodeDecodeError):
            return None
    if not re.search(r"\d\d", "".join(str(cells.first()) for cells in sheet.cells)):  # units
        return None
    amounts = [
        not (is_label(name) or column_key(name) in keys)
        and bool(re.fullmatch(numbers.PLAIN, "".join(filter(None, cells.head(8).to_list()))))
        for name, cells in zip(sheet.names, sheet.cells, strict=True)
    ]
    texts = [cells for cells, amount in zip(sheet.cells, amounts, strict=True) if amount]
    marks = numbers.proven_marks(pl.concat(texts[:64]).drop_nulls()) if texts else {".", ","}
    if len(marks) > 1 or (not marks and (sheet.separator == ";" or source.data.decimal == ",")):
        return None
    check_shape(path, path.stat().st_size * len(texts[0]) // len(head), len(amounts))
    with suppress(pl.exceptions.PolarsError):
        frame = pl.read_csv(
            path.resolve(),
            has_header=False,
            skip_rows=sheet.first_row - 1,
            separator=sheet.separator or ",",
            schema={str(n): pl.Float64 if a else pl.Categorical for n, a in enumerate(amounts)},
            decimal_comma=marks == {","},
            null_values=["Null", "null", "NULL", "NA"],
            glob=False,
        )
        # Empty rows, totals and notes are left to the careful reader.
        pairs = zip(frame.get_columns(), sheet.cells, amounts, strict=True)
        labels = [(whole, top) for whole, top, amount in pairs if not amount]
        if all(top.has_nulls() or not whole.has_nulls() for whole, top in labels) and any(
            not whole.has_nulls() and re.search(r"\d", whole[-1]) for whole, _ in labels
        ):
            return replace(sheet, cells=_in_one_piece(frame).get_columns())
    return None
