"""Finds the table in a CSV or TSV file: its separator, its header, and rows that line up."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from covey.core.errors import UserError
from covey.core.wire import Array
from covey.data.sheet import HEAD_ROWS, Sheet, check_shape, find_header
from covey.data.text import Notice, column_key

SEPARATORS = ",;\t|"
HEAD_BYTES = 1 << 22  # the header must end within these
PIECE = 1 << 18  # bytes that are searched at a time, to stay in cache
QUOTED = r'"[^"]*(?:""[^"]*)*"'


def open_delimited(path: Path, data: bytes, expected: Collection[str], notice: Notice) -> Sheet:
    """`data` is as `lines.decoded` gives it."""
    if not (top := data[: data.rfind(b"\n", 0, HEAD_BYTES) + 1]):
        raise UserError(
            f"{path} starts with a line of over {HEAD_BYTES >> 20} MB, which is no table's header. "
            "Export it again, as CSV with a line for each row."
        )
    head = [line[0] for line in itertools.islice(re.finditer(rb".*\n", top), HEAD_ROWS)]
    readings = {separator: _split(head, separator) for separator in SEPARATORS}
    headers = {sep: find_header([row for _, row in readings[sep]], expected) for sep in SEPARATORS}
    separator, header = max(headers.items(), key=lambda pair: pair[1].fit)
    last_line, names = readings[separator][header.place]
    if header.width == 1 and not header.matches and _is_wrapped(head[last_line - 1], expected):
        lines = (
            line[1:-1].replace(b'""', b'"') if line[:1] == b'"' else line
            for line in data.splitlines()
        )
        return open_delimited(path, b"\n".join(lines) + b"\n", expected, notice)
    start, lines_below = sum(map(len, head[:last_line])), data.count(b"\n") - last_line
    check_shape(path, lines_below, len(names))
    if quotes := data.find(b'"', start) >= 0:
        data, start = _mend_quotes(path, data[start:].decode(), separator, last_line).encode(), 0
    body = memoryview(data)[start:]
    widths = _widths(body, separator, quotes)
    width = max(len(names), widths.max(initial=0))
    check_shape(path, len(widths), width)
    # Polars takes the table's width from the first line, and fills shorter rows with nulls.
    first = f"{separator * (width - 1)}\n".encode() if width > 1 else b'""\n'
    frame = pl.read_csv(first + body, has_header=False, separator=separator, infer_schema=False)[1:]
    sheet = Sheet(names, frame.get_columns(), header.place + 2, separator)
    if lines_below > len(frame):
        _check_line_breaks(path, sheet)
    _check_widths(path, sheet, widths, notice)
    return replace(sheet, cells=sheet.cells[: len(names)])


def _split(lines: list[bytes], separator: str) -> list[tuple[int, list[str]]]:
    """Rows, each with the line that it ends on, up to any cell that is too long for a name."""
    reader = csv.reader(map(bytes.decode, lines), delimiter=separator, skipinitialspace=True)
    rows = []
    with contextlib.suppress(csv.Error):
        for row in reader:
            rows.append((reader.line_num, row))
    return rows or [(1, [])]


def _is_wrapped(header: bytes, expected: Collection[str]) -> bool:
    """A spreadsheet that expects another separator saves each whole line as one quoted cell."""
    names = re.split(f'[{SEPARATORS}"]', header.decode())
    return header.startswith(b'"') and any(column_key(name) in expected for name in names)


def _mend_quotes(path: Path, body: str, separator: str, lines_above: int) -> str:
    """Quotes cells like `5" disk` and unpads `, "a, b"`, which Polars would refuse."""
    ends = rf"{separator}\n"
    strict = rf'\A(?:(?:{QUOTED}|[^"{ends}]*)[{ends}])*\z'
    if '"' not in body or pl.Series([body]).str.contains(strict).item():
        return body

    def mend(cell: re.Match[str]) -> str:
        if cell[1]:
            return cell[1]
        if cell[0].lstrip().startswith('"') and cell[0].count('"') % 2:
            line = lines_above + body.count("\n", 0, cell.start()) + 1
            raise UserError(
                f"{path}, line {line}: the quote in {cell[0][:40]!r} is never closed. "
                "Close it, or remove it."
            )
        return '"' + cell[0].replace('"', '""') + '"'

    return re.sub(
        rf'(?<![^{ends}])(?: *({QUOTED}) *(?=[{ends}])|[^"{ends}]*"[^{ends}]*)', mend, body
    )


def _widths(body: memoryview, separator: str, quotes: bool) -> Array:
    """Each row's number of cells. Once parsed, a short row looks like one with empty cells."""
    whole, ends, cells, quoted = np.frombuffer(body, np.uint8), [np.zeros(1, np.int64)], 0, False
    for start in range(0, len(whole), PIECE):
        codes = whole[start : start + PIECE]
        is_break = codes == ord("\n")
        is_end = is_break | (codes == ord(separator))
        if quotes:
            inside = np.logical_xor.accumulate(codes == ord('"')) ^ quoted
            is_end, quoted = is_end & ~inside, inside[-1]
        places = np.flatnonzero(is_end)
        ends.append(cells + 1 + np.flatnonzero(is_break[places]))
        cells += len(places)
    return np.diff(np.concatenate(ends))


def _check_line_breaks(path: Path, sheet: Sheet) -> None:
    """Two stray quotes make one valid cell out of the rows between them."""
    for cells in sheet.cells:
        breaks = cells.str.count_matches("\n", literal=True)
        separators = cells.str.count_matches(sheet.separator or ",", literal=True)
        if len(
            found := ((breaks > 0) & (separators >= breaks * (len(sheet.names) - 1))).arg_true()
        ):
            raise UserError(
                f"{path}, row {sheet.first_row + found[0]}: a quoted cell seems to hold the rows "
                "below it. Remove the stray quote, or the line breaks in the cell."
            )


def _check_widths(path: Path, sheet: Sheet, widths: Array, notice: Notice) -> None:
    for cells in sheet.cells[len(sheet.names) :]:
        if len(spilled := (cells.str.strip_chars() != "").arg_true()):
            raise UserError(
                f"{path}, row {sheet.first_row + spilled[0]}: there are more cells than the header "
                f"has names. Name each column, and quote any value that holds {sheet.separator!r}."
            )
    rows = np.flatnonzero(widths > 1)  # the rest are blank lines and footnotes
    named = max((place + 1 for place, name in enumerate(sheet.names) if name.strip()), default=0)
    usual = max(named, np.bincount(widths[rows], minlength=1).argmax())
    if len(odd := rows[widths[rows] != usual]):
        notice(
            f"{path}: {len(odd):,} rows do not have {usual} cells, such as row "
            f"{sheet.first_row + odd[0]}. They are read from the left; check that none is shifted."
        )
