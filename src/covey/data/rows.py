"""Tells the rows of data from those that people put among them: headers, units, totals, notes."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from covey.core.wire import Array
from covey.data import numbers
from covey.data.sheet import Sheet
from covey.data.text import Notice

TOTALS = r"^(?i:(grand )?totals?|sum|summe|gesamt|合计|总计):?$"
SUBTOTALS = r"^(?i:sub[- ]?total|sous-total|zwischensumme|小计)\b"
SUMMARY = (
    rf"{TOTALS}|{SUBTOTALS}|^(?i:(grand )?total ?[(:].*|total g[eé]n[eé]ral|totale|totaal"
    r"|insgesamt|(gesamt)?ergebnis|gesamtsumme|average|mean|median|count|mittelwert|moyenne"
    r"|平均值?):?$"
)
UNIT = r"^(\(.*\)|\[.*\]|-+)$"
TRAITS = (r"\d", r"\p{L}", r"[:*(`]", r"\S+\s+\S+\s+\S+\s")  # that tell a note from a value
FOOT_ROWS = 20  # totals and notes are looked for in these
SUMMED = 12  # columns that are added up, to see if a row holds their totals
SAMPLE = 200  # rows that show what a column holds


def data_rows(
    path: Path, sheet: Sheet, notice: Notice, by_row: bool = False, missing: Sequence[str] = ()
) -> Array:
    """Indexes of the rows to keep. Each one left out, unless it is empty, gets a notice.

    Units, totals and notes are told by the rows around them, so `by_row` keeps them.
    """
    keep = np.zeros(len(sheet.cells[0]) if sheet.cells else 0, bool)
    for cells in sheet.cells:
        keep |= cells.is_not_null().to_numpy()
        if not cells.has_nulls():
            break

    def leave_out(found: Array | list[int], what: str) -> None:
        if len(found):
            more = f", like {len(found) - 1:,} more" if len(found) > 1 else ""
            notice(f"{path}: row {min(found) + sheet.first_row} {what}, and is left out{more}.")
            keep[found] = False

    if keep.sum() > 1:
        leave_out(_repeated_headers(sheet), "repeats the header")
    if keep.sum() > 1 and not by_row:
        leave_out(_units(sheet, np.flatnonzero(keep), missing), "holds units or descriptions")
        totals, notes = _foot(sheet, np.flatnonzero(keep))
        leave_out(totals + _subtotals(sheet, totals), "holds totals")
        leave_out(notes, "holds a note")
    return np.flatnonzero(keep)


def _repeated_headers(sheet: Sheet) -> Array:
    """As where files were joined end to end."""
    rows = np.arange(len(sheet.cells[0]))
    for name, cells in zip(sheet.names, sheet.cells, strict=True):
        if name.strip() and len(rows):
            if cells.dtype != pl.String:
                return rows[:0]
            texts = cells[rows].str.strip_prefix("\ufeff").str.to_lowercase()
            rows = rows[(texts == name.strip().lower()).fill_null(False).to_numpy()]
    return rows


def _units(sheet: Sheet, rows: Array, missing: Sequence[str]) -> list[int]:
    """A first row that is all in brackets, or has no number and two words above numbers."""
    first, words = int(rows[0]), set[str]()
    if all(_matches(cells, UNIT) == [first] for cells in _filled(sheet, first)):
        return [first]
    for cells in _filled(sheet, first):
        if cells.dtype != pl.String or re.match(r"\W*\d", cells[first]):
            return []
        below = cells[rows[1:SAMPLE]].drop_nulls()
        numeric = 2 * below.str.contains(r"^[^\p{L}]*\d[^\p{L}]*$").sum() > max(len(below), 2)
        if numeric and cells[first] not in below and not _matches(cells[[first]], numbers.NOTHING):
            words.add(cells[first].casefold())
    return [first] * (len(words - {marker.casefold() for marker in missing}) > 1)


def _foot(sheet: Sheet, rows: Array) -> tuple[list[int], list[int]]:
    """The rows of totals, and those of notes, that the table ends in."""
    foot = min(FOOT_ROWS, len(rows) // 2)
    above, totals, notes = rows[: len(rows) - foot], list[int](), list[int]()
    for place in range(len(rows) - 1, len(above) - 1, -1):
        row = int(rows[place])
        if _is_labelled(sheet, row, rows[:place]) or _adds_up(sheet, row, rows[:place]):
            totals.append(row)
        elif _is_note(sheet, row, above[-SAMPLE:]):
            notes.append(row)
        else:
            break
    return totals, notes


def _is_labelled(sheet: Sheet, row: int, above: Array) -> bool:
    """Its first text is such a word as Total, which is no value of that column."""
    for place, cells in enumerate(_filled(sheet, row)):
        if cells.dtype == pl.String and re.search(r"[^\W\d]", cells[row]):
            own = cells[[row]]
            plain = not place and _matches(own, TOTALS)
            if not (plain or (_matches(own, SUMMARY) and _has_gap(sheet, row, above, 0.25))):
                return False
            earlier = cells[above].str.to_lowercase()
            return bool(_matches(own, SUBTOTALS)) or cells[row].lower() not in earlier
    return False


def _adds_up(sheet: Sheet, row: int, above: Array) -> bool:
    """It has no label, but two of its numbers are their columns' sums."""
    if len(above) < 5 or not _has_gap(sheet, row, above, 0):
        return False

    def is_sum(texts: pl.Series, mark: str) -> bool:
        if not (last := numbers.parse(texts[[row]], mark)[0]):
            return False
        values = numbers.parse(texts[above], mark)
        return bool((values != 0).sum() > 1 and math.isclose(values.sum(), last, rel_tol=1e-5))

    filled = (c for c in _filled(sheet, row) if c.dtype == pl.String or c.dtype.is_numeric())
    columns = (cells.cast(pl.String) for cells in itertools.islice(filled, SUMMED))
    return sum(is_sum(texts, ".") or is_sum(texts, ",") for texts in columns) > 1


def _is_note(sheet: Sheet, row: int, above: Array) -> bool:
    """It fills only the first few cells, starts with text, and has one unlike any above it."""
    used = [cells for cells in sheet.cells if cells.null_count() < len(cells)]
    own = list(_filled(sheet, row))
    if 2 * len(own) > len(used) or any(a is not b for a, b in zip(own, used, strict=False)):
        return False
    if own[0].dtype != pl.String or not re.search(r"[^\W\d]|[*`]", own[0][row]):
        return False
    if _matches(own[0][[row]], numbers.NOTHING):
        return False

    def traits(cells: pl.Series) -> set[tuple[bool, ...]]:
        return set(zip(*(cells.drop_nulls().str.contains(trait) for trait in TRAITS), strict=True))

    return any(c.dtype == pl.String and traits(c[[row]]) - traits(c[above]) for c in own)


def _subtotals(sheet: Sheet, totals: list[int]) -> list[int]:
    """Only a table that ends in totals has them, as "Subtotal" or as "Bern Total" below "Bern"."""
    found = set[int]()
    for cells in _filled(sheet, totals[0]) if totals else ():
        if cells.dtype == pl.String and _matches(cells[[totals[0]]], SUMMARY):
            groups = cells.str.extract(r"^(.+) (?i:total|ergebnis|汇总)$") == cells.shift(1)
            found.update(_matches(cells, SUBTOTALS), groups.arg_true())
    return sorted(found - set(totals))


def _has_gap(sheet: Sheet, row: int, above: Array, usual: float) -> bool:
    """In a column where at most that share of the rows `above` have one."""
    gaps = (cells for cells in sheet.cells if cells.slice(row, 1).has_nulls())
    return any(cells[:row].count() >= (1 - usual) * len(above) for cells in gaps)


def _filled(sheet: Sheet, row: int) -> Iterator[pl.Series]:
    return (cells for cells in sheet.cells if not cells.slice(row, 1).has_nulls())


def _matches(cells: pl.Series, pattern: str) -> list[int]:
    return cells.str.contains(pattern).arg_true().to_list() if cells.dtype == pl.String else []
