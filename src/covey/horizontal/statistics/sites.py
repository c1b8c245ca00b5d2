"""Loads every row of each site: a description has no target, and holds nothing out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from covey.core.errors import UserError
from covey.core.job import Job
from covey.data import sites, units
from covey.data.sites import Site, read_declared, refuse_strays
from covey.data.table import Table
from covey.data.text import Notice, site_order


def load_whole_sites(job: Job, paths: Sequence[Path], notice: Notice) -> list[Site]:
    """For a simulation, in order of name."""
    data, tables = job.table, dict[str, Table]()
    split_by = [*filter(None, [data.site_column])]
    for path, name in zip(paths, sites.site_names(paths), strict=True):
        table = read_declared(data, path, notice, [*split_by, *_declared(job)], split_by)
        if data.site_column:
            table.require(data.site_column, "data.site_column")
        if not len(table):
            notice(f"{path} has a header and no rows, and is left out.")
            continue
        for site, rows in sites.split_by_site(table, data) if data.site_column else [(name, table)]:
            if tables.setdefault(site, rows) is not rows:
                raise UserError(
                    f"Site {site!r} is in both {tables[site].source} and {path}. "
                    "Give each site one file, with a name of its own."
                )
    if not tables:
        raise UserError("No file has a row to describe. Check data.files.")
    for fault in sites.unknown_names(data, list(tables.values()), "no site has"):
        raise UserError(fault)
    ordered = sorted(tables, key=site_order)
    return [units.by_units(_whole(name, tables[name]), _holding_none_out(job)) for name in ordered]


def load_whole_site(job: Job, name: str, path: Path, notice: Notice) -> Site:
    """A deployed site's file. Under noise a refusal would show, so no cell causes one."""
    data, person = job.table, [*filter(None, [job.privacy.person])]
    expected = [] if job.private else _declared(job)
    table = read_declared(sites.unsplit(data), path, notice, expected, person, job.private)
    for fault in sites.unknown_names(data, [table], "this site does not have"):
        notice(fault)
    try:
        refuse_strays(table)
    except UserError as error:
        if not job.private:
            raise
        notice(f"{error} In this private job, such cells count as gaps.")
    if not job.private:
        return _whole(name, table)
    return units.in_units(name, units.unmarked(table, job), 0, _holding_none_out(job))


def _holding_none_out(job: Job) -> Job:
    return job.model_copy(update={"data": job.table.model_copy(update={"holdout": 0.0})})


def _declared(job: Job) -> list[str]:
    """Names that tell the header from a title."""
    data = job.table
    return sorted({*data.columns, *data.categories, *data.ranges} - {*data.ignore})


def _whole(name: str, table: Table) -> Site:
    return Site(name, table, np.zeros(len(table), bool), 0)
