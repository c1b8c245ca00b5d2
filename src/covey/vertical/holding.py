"""A party's own file: its ids, its columns and, at one party, the labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from covey.core.errors import UserError, listing
from covey.core.job import Job
from covey.core.sections import Data
from covey.core.wire import Array
from covey.data import ids
from covey.data.column import Column
from covey.data.schema import Inputs
from covey.data.sites import read_declared
from covey.data.table import Table, read_table
from covey.data.text import Notice, column_key

MAX_IDS = 1 << 26


@dataclass(frozen=True)
class Holding:
    party: str
    keys: pl.Series  # each row's id, as it is compared
    id_columns: tuple[Column, ...]
    table: Table  # without ids and labels
    target: Column | None = None

    def take(self, rows: Array) -> Self:
        columns = tuple(column.take(rows) for column in self.id_columns)
        target = self.target and self.target.take(rows)
        return type(self)(self.party, self.keys[rows], columns, self.table.take(rows), target)

    def spelled_ids(self, rows: Array) -> pl.DataFrame:
        return pl.DataFrame({c.name: ids.spelled(c.take(rows)) for c in self.id_columns})

    def has(self, name: str) -> bool:
        """Whether the file has such a column, even if it was not read."""
        apart = [column.name for column in (*self.id_columns, self.target) if column]
        return column_key(name) in map(
            column_key, [*self.table.skipped, *self.table.columns, *apart]
        )

    def named(self, job: Job) -> Iterator[tuple[str, str, bool]]:
        """Each setting, a column that it may name at this party, and whether the party has it."""
        for setting, name, own in _named(job, self.party):
            yield setting, name, self.has(own)

    @property
    def column_names(self) -> list[str]:
        """But for the ids and the labels."""
        return [*(column.name for column in self.table.columns.values()), *self.table.skipped]

    def check_cells(self, inputs: Inputs) -> None:
        """So that a stray cell stops a job before it starts, whichever rows are common."""
        for feature in inputs.features:
            if feature.kind != "category":
                self.table.columns[column_key(feature.name)].values(feature.kind)


def load_holding(job: Job, party: str, path: Path, notice: Notice, only_ids: bool) -> Holding:
    data = own_settings(job, party)
    names = data.id_columns(party)
    keys = set(map(column_key, names))
    if column_key(data.target) in keys or len(keys) < len(names):
        raise UserError("data.id repeats a column, or names the target. Correct it.")
    if only_ids:
        table = read_table(path, keys, data, notice, keys.__contains__, keys)
    else:
        disowned = column_key(data.target) in map(column_key, data.ignore)
        table = read_declared(data, path, notice, [*names, *[data.target] * (not disowned)], names)
        _check_own_names(job, party, table)
    return identify(party, table, names, data.match_case, notice, data.target)


def identify(
    party: str,
    table: Table,
    names: Sequence[str],
    match_case: bool,
    notice: Notice,
    target: str = "",
) -> Holding:
    """Sets the ids and the labels apart from the other columns."""
    remedy = f'Name each party\'s own, as in id = {{ {party} = "...", ... }}'
    id_columns = tuple(table.require(name, "data.id", remedy) for name in names)
    apart = set(map(column_key, [*names, target]))
    rest = replace(table, columns={k: c for k, c in table.columns.items() if k not in apart})
    labels = table.columns.get(column_key(target))
    holding = Holding(party, ids.id_keys(id_columns, match_case), id_columns, rest, labels)
    if blank := holding.keys.null_count():
        notice(f"{table.source}: {blank:,} rows have no id in {listing(names)}, and are left out.")
        holding = holding.take(np.flatnonzero(holding.keys.is_not_null().to_numpy()))
    if not 0 < len(holding.keys) <= MAX_IDS:
        fault = f"over {MAX_IDS:,} rows" if len(holding.keys) else "no row with an id"
        raise UserError(f"{table.source} has {fault}. Export it again.", ids.BAD_IDS)
    ids.refuse_repeats(holding.keys, holding.table, names)
    return holding


def own_settings(job: Job, party: str) -> Data:
    """With only the columns that the job may name at this party."""
    data, own = job.table, partial(_own_name, job, party)
    return data.model_copy(
        update={
            "ignore": tuple(filter(None, map(own, data.ignore))),
            "columns": {own(name): kind for name, kind in data.columns.items() if own(name)},
            "categories": {own(n): texts for n, texts in data.categories.items() if own(n)},
        }
    )


def _check_own_names(job: Job, party: str, table: Table) -> None:
    """A misspelt `ignore` would train on the column that it was meant to keep out."""
    for setting, name, own in _named(job, party):
        if own != name and column_key(own) not in map(column_key, table.skipped):
            table.require(own, f"data.{setting} names {name!r}")


def _named(job: Job, party: str) -> Iterator[tuple[str, str, str]]:
    """Each setting, a name in it that may be meant for this party, and that column's own name."""
    for setting in ("ignore", "columns", "categories"):
        for name in getattr(job.table, setting):
            if own := _own_name(job, party, name):
                yield setting, name, own


def _own_name(job: Job, party: str, name: str) -> str | None:
    """A column is named for whichever party has it or, as "party.column", for one alone."""
    owner = max((p for p in job.parties if name.startswith(f"{p}.")), key=len, default=None)
    return name if owner is None else name[len(party) + 1 :] if owner == party else None
