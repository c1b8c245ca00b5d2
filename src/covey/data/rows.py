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
STATISTICS = r"^(?i:average|mean|median|count|mittelwert|moyenne|平均值?):?$"
SUMMARY = (
    rf"{TOTALS}|{SUBTOTALS}|{STATISTICS}|^(?i:(grand )?total ?[(:].*|total g[eé]n[eé]ral|totale"
    r"|totaal|insgesamt|(gesamt)?ergebnis|gesamtsumme):?$"
)
UNIT = r"^(\(.*\)|\[.*\]|-+)$"
TRAITS = (r"\d", r"\p{L}", r"[:*(`]", r"\S+\s+\S+\s+\S+\s")  # that tell a note from a value
FOOT_ROWS = 20  # totals and notes are looked for in these
SUMMED = 12  # columns that are added up, to see if a row holds their totals
FEWEST_TERMS = 4  # of a sum, other than zeros; one row may well equal two or three others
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
    """A first row that is all in brackets, or has two words above numbers and no value."""
    first, words, markers = int(rows[0]), set[str](), {marker.casefold() for marker in missing}
    if all(_matches(cells, UNIT) == [first] for cells in _filled(sheet, first)):
        return [first]
    for cells in _filled(sheet, first):
        if cells.dtype != pl.String or re.match(r"\W*\d", cells[first]):
            return []
        if cells[first].casefold() in markers or _matches(cells[[first]], numbers.NOTHING):
            continue
        if cells[first] in (below := cells[rows[1:SAMPLE]].drop_nulls()):
            return []
        if _mostly_figures(below):
            words.add(cells[first].casefold())
    return [first] * (len(words) > 1)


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
            if _matches(own, STATISTICS):
                data = np.delete(above, _matches(cells[above], SUMMARY))
                if not _holds_statistics(sheet, row, data):
                    return False
            earlier = cells[above].str.to_lowercase()
            return bool(_matches(own, SUBTOTALS)) or cells[row].lower() not in earlier
    return False


def _holds_statistics(sheet: Sheet, row: int, above: Array) -> bool:
    """Average is a rating too, so most numbers must be their columns' means, medians or counts."""
    fits = []
    for texts in _figures(sheet, row):
        shown = re.search(r"[.,](\d+)\D*$", texts[row])
        slack = 0.501 * 10.0 ** -len(shown[1] if shown else "")  # it was rounded
        for mark in ".,":
            if (own := numbers.parse(texts[[row]], mark)[0]) is not None:
                values = numbers.parse(texts[above], mark).drop_nulls().to_numpy()
                found = [values.mean(), np.median(values), len(values)] if len(values) else [0] * 3
                fits.append(np.isclose(found, own, rtol=1e-6, atol=slack))
                break
    return not fits or bool((np.mean(fits, axis=0) > 0.5).any())


def _adds_up(sheet: Sheet, row: int, above: Array) -> bool:
    """It has no label, but two of its numbers are their columns' sums."""
    if len(above) < 5 or not _has_gap(sheet, row, above, 0):
        return False

    def is_sum(texts: pl.Series, mark: str) -> bool:
        if not (last := numbers.parse(texts[[row]], mark)[0]):
            return False
        values = numbers.parse(texts[above], mark)
        enough = (values != 0).sum() >= FEWEST_TERMS
        return bool(enough and math.isclose(values.sum(), last, rel_tol=1e-5))

    return sum(is_sum(texts, ".") or is_sum(texts, ",") for texts in _figures(sheet, row)) > 1


def _is_note(sheet: Sheet, row: int, above: Array) -> bool:
    """It fills only the first few cells, starts with text, and has one unlike any above it.

    A record may break off early too. Its later cells are then values of their columns.
    """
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

    if not re.search("[:*]", own[0][row]) and any(c[row] in c[above] for c in own[1:]):
        return False
    telling = [own[0], *(c for c in own[1:] if c.dtype == pl.String and _mostly_figures(c[above]))]
    return any(traits(cells[[row]]) - traits(cells[above]) for cells in telling)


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


def _mostly_figures(texts: pl.Series) -> bool:
    return bool(2 * texts.str.contains(r"^[^\p{L}]*\d[^\p{L}]*$").sum() > max(texts.count(), 2))


def _figures(sheet: Sheet, row: int) -> Iterator[pl.Series]:
    """As text, the first columns in which the row may have a number."""
    filled = (c for c in _filled(sheet, row) if c.dtype == pl.String or c.dtype.is_numeric())
    return (cells.cast(pl.String) for cells in itertools.islice(filled, SUMMED))


def _filled(sheet: Sheet, row: int) -> Iterator[pl.Series]:
    return (cells for cells in sheet.cells if not cells.slice(row, 1).has_nulls())


def _matches(cells: pl.Series, pattern: str) -> list[int]:
    return cells.str.contains(pattern).arg_true().to_list() if cells.dtype == pl.String else []
