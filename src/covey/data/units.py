"""A site's rows under differential privacy: whose they are, and which are held out.

What becomes of one unit must not depend on any other. So each cell is read by itself, and units are
held out by a hash of themselves and not by a shuffle of all.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.sections import Data
from covey.core.wire import Array
from covey.crypto.keys import digest
from covey.data import dates, numbers
from covey.data.column import Column
from covey.data.rules import declared_kind
from covey.data.sites import Site, read_declared, refuse_strays, unsplit
from covey.data.table import Table, codes_among, drop_markers
from covey.data.text import Notice, category_key, column_key
from covey.data.workbook import spelled


def by_units(site: Site, job: Job) -> Site:
    """A simulated site; as it is, where the job has no differential privacy."""
    if not job.private:
        return site
    refuse_strays(site.table)  # whoever simulates holds the file, so this shows no one anything
    read = in_units(site.name, table := unmarked(site.table, job), site.unlabelled, job)
    for fault in _misread(table, read.table):
        raise UserError(fault)
    return read


def load_units(job: Job, name: str, path: Path, notice: Notice) -> Site:
    """A deployed site's whole file. The coordinator would see a refusal, so no cell causes one."""
    data = job.table
    person = [*filter(None, [job.privacy.person])]
    table = unmarked(
        read_declared(unsplit(data), path, notice, [data.target], person, by_row=True), job
    )
    labelled = np.flatnonzero(table.require(data.target, "data.target").filled)
    if not len(labelled):
        notice(f"{path} has no row with a value in {data.target!r}, so this site adds only noise.")
    try:
        refuse_strays(table)
    except UserError as error:
        notice(f"{error} In this private job, such cells count as gaps.")
    site = in_units(name, kept := table.take(labelled), len(table) - len(labelled), job)
    for fault in _misread(kept, site.table):
        notice(fault)
    return site


def split_digest(sites: Iterable[Site]) -> str:
    """Of which rows are held out. Polars may hash otherwise in another version, and a row that has
    trained must never be scored, since scoring has the whole budget to itself."""
    return digest(*(site.held_out.tobytes() for site in sites)).hex()


def unit_weights(site: Site, rows: Array) -> Array:
    """For each of `rows`, such that each unit's add up to 1."""
    assert site.units is not None
    units = site.units[rows]
    return np.asarray(1 / np.bincount(units)[units])


def unmarked(table: Table, job: Job) -> Table:
    """Elsewhere, whether a marker matches a cell depends on what the rest of its column holds.

    People's names are left alone, or a job could list two as missing and so make them one unit.
    """
    person = job.privacy.person and column_key(job.privacy.person)
    columns = {
        key: column if key == person else _unmarked_column(column, job.table)
        for key, column in table.columns.items()
    }
    return replace(table, columns=columns)


def _unmarked_column(column: Column, data: Data) -> Column:
    textual, gaps = column.cells.dtype == pl.String, np.zeros(len(column.rows), bool)
    if textual:
        gaps |= drop_markers(column.cells, data.missing).is_null().to_numpy()
    if len(codes := codes_among(data.missing)):
        own = textual and (data.decimal or declared_kind(data, column.name) == "category")
        if (values := _numbers(column, data.decimal or ".") if own else column.numbers) is not None:
            gaps |= np.isin(values, codes)
    return column.emptied(gaps) if (gaps & column.filled).any() else column


def in_units(name: str, table: Table, unlabelled: int, job: Job) -> Site:
    person = job.privacy.person
    hashes, units = _people(table, person, job) if person else _rows(table, job)
    columns = {
        key: _cell_by_cell(column, job.table).lenient()
        for key, column in table.columns.items()
        if not person or key != column_key(person)
    }
    held_out = hashes.to_numpy() / 2.0**64 < job.table.holdout
    return Site(name, replace(table, columns=columns), held_out, unlabelled, units)


def _people(table: Table, person: str, job: Job) -> tuple[pl.Series, Array]:
    """Each row's hash and unit. Rows that name no one might all be one person's."""
    if column_key(person) in map(column_key, (*table.skipped, job.table.target)):
        raise UserError(
            f"privacy.person = {person!r} is the target, or in data.ignore. Change one."
        )
    spellings, codes = table.require(person, "privacy.person").texts
    keys = pl.Series([*(category_key(text, job.table.match_case) for text in spellings), ""])
    units = keys.rank("dense").to_numpy().astype(np.int64) - 1
    return keys.hash(job.training.seed).gather(codes), units[codes]


def _rows(table: Table, job: Job) -> tuple[pl.Series, Array]:
    """Likewise. The copies of a repeated row are numbered, so that each has a hash of its own."""
    cells = {key: _hash_cells(column.cells) for key, column in table.columns.items()}
    rows = pl.DataFrame(cells).hash_rows(0)
    repeats = rows.to_frame("row").with_columns(repeat=pl.int_range(pl.len()).over("row"))
    return repeats.hash_rows(job.training.seed), np.arange(len(table)) * (job.unit == "record")


def _hash_cells(cells: pl.Series) -> pl.Series:
    """By text, since rows that tie must be alike in every way, and 1.1 is not the category 1.10.

    One word in a workbook turns its whole column to text, so numbers are spelled as it would.
    """
    return (spelled(cells) if cells.dtype == pl.Float64 else cells.cast(pl.String)).hash(0)


def _cell_by_cell(column: Column, data: Data) -> Column:
    """Elsewhere a column's values overrule the job on what 1,234 and 01/02/2024 mean, and then one
    row could change all the others."""
    if declared_kind(data, column.name) == "category":
        column = replace(column, numbers=None, days=None)
    if column.cells.dtype == pl.Float64:  # as they would be spelled beside a word
        return column.with_cells(spelled(column.cells))
    if column.cells.dtype != pl.String or declared_kind(data, column.name) == "category":
        return column
    if data.decimal:
        column = replace(column, numbers=_numbers(column, data.decimal))
    days = column.days
    if days is None:
        return column
    if (first := data.day_first) is not None:
        days = _each(column, lambda t: dates.parse(t, first).fill_null(dates.parse(t, not first)))
    # A column with no other date reads 20240131 as one, if asked to.
    return replace(column, days=np.where(np.isnan(days), _each(column, dates.from_digits), days))


def _misread(whole: Table, by_cell: Table) -> Iterator[str]:
    """Where a file's own values contradict the convention that the job states."""
    for key, column in by_cell.columns.items():
        for setting, kind in ("decimal", "numbers"), ("day_first", "days"):
            found, proven = getattr(column, kind), getattr(whole.columns[key], kind)
            if (
                found is not None
                and proven is not None
                and ((found < proven) | (found > proven)).any()
            ):
                yield (
                    f"{column.source}, column {column.name!r}: its values contradict "
                    f"data.{setting}, which a private job applies to every cell. Save the file "
                    "as the job says, or change the setting."
                )


def _numbers(column: Column, mark: str) -> Array:
    other = "," if mark == "." else "."
    return _each(column, lambda t: numbers.parse(t, mark).fill_null(numbers.parse(t, other)))


def _each(column: Column, parse: Callable[[pl.Series], pl.Series]) -> Array:
    texts = column.cells.drop_nulls().unique()
    values = column.cells.replace_strict(texts, parse(texts), default=None, return_dtype=pl.Float64)
    return values.cast(pl.Float64).to_numpy()
