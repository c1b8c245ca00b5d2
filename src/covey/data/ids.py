"""When two ids are the same id.

An id is text, and two match if they are the same category: spaces around and repeated inside,
letter case and a spreadsheet's `.0` do not count, and leading zeros do.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal

import polars as pl

from covey.core.errors import UserError, listing
from covey.data.cells import as_shown
from covey.data.column import Column
from covey.data.table import Table
from covey.data.text import MAX_BYTES, category_key

SEPARATOR = "\x1f"  # between an id's columns; it counts as a space, so no key holds one
UNUSUAL = r"[^!-~]|^[+-]|^\d+[.,]\d|T\d\d:"  # all that lower case alone would not settle
EXPONENT = r"^\d(\.\d+)?[eE]\+\d{1,3}$"
THOUSANDS = r"^[1-9]\d{0,2}\.000$"
MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:\.0+)?$")
EXACT_DIGITS = 15  # that a spreadsheet keeps of a number
BAD_IDS = "its ids have a fault"

# Ways in which two systems spell one id, each with the rewriting that would show it.
SLIPS: dict[str, Callable[[pl.Series], pl.Series]] = {
    "if letter case did not count. Remove data.match_case": lambda ids: ids.str.to_lowercase(),
    "without leading zeros, which a spreadsheet drops. Export the ids as text": lambda ids: (
        ids.str.replace_all(rf"(^|{SEPARATOR})0+", "$1")
    ),
    "without spaces and punctuation. Write them one way in every file": lambda ids: (
        ids.str.replace_all(rf"[^\w{SEPARATOR}]|_", "")
    ),
    "by their digits alone. Give them the same prefix in every file": lambda ids: (
        ids.str.replace_all(r"\D", "").str.strip_chars_start("0")
    ),
    "with their columns in another order. Correct data.id": lambda ids: (
        ids.str.split(SEPARATOR).list.sort().list.join(SEPARATOR)
    ),
}


def id_keys(columns: Sequence[Column], match_case: bool) -> pl.Series:
    """Each row's id as it is compared; null where any of its columns is empty."""
    keys = [_keys(column, match_case) for column in columns]
    return (
        keys[0]
        if len(keys) == 1
        else pl.select(pl.concat_str(keys, separator=SEPARATOR)).to_series()
    )


def spelled(column: Column) -> pl.Series:
    """As the file shows it."""
    cells = column.cells
    if cells.dtype.is_float():
        exact = 2**24 if cells.dtype == pl.Float32 else 10**EXACT_DIGITS
        _refuse(
            column, cells.abs() >= exact, "is too long for a number to hold. Store ids as text."
        )
    return as_shown(cells)


def refuse_repeats(keys: pl.Series, table: Table, names: Sequence[str]) -> None:
    if keys.n_unique() == len(keys):
        return
    repeated = keys.filter(keys.is_duplicated())
    rows = table.rows[(keys == repeated[0]).arg_true()[:2]]
    raise UserError(
        f"{table.source} has duplicate ids: {repeated.n_unique():,} of those in {listing(names)} "
        f"occur more than once, such as {repeated[0].replace(SEPARATOR, ' / ')!r} in rows "
        f"{rows[0]} and {rows[1]}. Keep one row for each id, or add a column to data.id that "
        "tells them apart.",
        BAD_IDS,
    )


def shape_of(keys: pl.Series) -> str:
    """The commonest pattern, which parties can compare without telling each other an id."""
    sample = keys.gather_every(1 + len(keys) // 10_000).str.replace_all(SEPARATOR, " / ")
    shapes = sample.str.replace_all(r"\p{L}", "a").str.replace_all(r"\d", "9")
    zeros = ", some with leading zeros" * bool(sample.str.contains(r"^0\d").any())
    return f"{min(shapes.mode())!r} (a is a letter, 9 a digit){zeros}"


def slips(sets: Sequence[pl.Series], found: int) -> Iterator[str]:
    """Causes of a small overlap. Only whoever holds every file, as a simulation does, can tell."""
    for cause, rewrite in SLIPS.items():
        common, *others = (rewrite(keys).unique() for keys in sets)
        for keys in others:
            common = common.filter(common.is_in(keys.implode()))
        if (count := int((common != "").sum())) > 2 * found + 1:
            yield f"{count:,} ids would match {cause}."


def _keys(column: Column, match_case: bool) -> pl.Series:
    texts = spelled(column)
    _refuse(
        column, texts.str.len_bytes() > MAX_BYTES, f"is over {MAX_BYTES} bytes, too long for an id."
    )
    if texts.str.ends_with(".0").any():
        texts = texts.str.replace(r"^(\d+)\.0$", "$1")
    if len(rounded := texts.str.contains(EXPONENT).arg_true()):
        texts = texts.clone().scatter(rounded, [_in_full(text) for text in texts[rounded]])
        _refuse(
            column,
            texts == "",
            "is an id that a spreadsheet has rounded. Export the file again, with the ids as text.",
        )
    keys = texts.clone() if match_case else texts.str.to_lowercase()
    if len(unusual := texts.str.contains(UNUSUAL).arg_true()):
        keys.scatter(
            unusual, pl.Series([_key(text, match_case) for text in texts[unusual]], dtype=pl.String)
        )
        if not texts.str.ends_with(".000").all():  # beside 999 and 1.001, 1.000 is not the id 1
            keys = texts.zip_with(texts.str.contains(THOUSANDS), keys)
    return keys


def _key(text: str, match_case: bool) -> str | None:
    # Ids never repeat, and would only flush the cache.
    key = category_key.__wrapped__(MOMENT.sub(r"\1 \2", text), match_case)
    return key if key.strip("-–—") else None


def _in_full(text: str) -> str:
    """7.00e+02 is 700. In 1.23457E+15 digits are lost, which leaves nothing."""
    number = Decimal(text)
    whole = int(number.as_tuple().exponent) <= 0 and number < 10**EXACT_DIGITS
    return f"{number:f}" if whole else ""


def _refuse(column: Column, faulty: pl.Series, fault: str) -> None:
    if len(found := faulty.arg_true()):
        cell = str(column.cells[found[0]])[:60]
        where = f"{column.source}, row {column.rows[found[0]]}, column {column.name!r}"
        raise UserError(f"{where}: {cell!r} {fault}", BAD_IDS)
