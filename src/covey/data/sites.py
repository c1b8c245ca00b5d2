"""Loads each site's labelled rows, from a file a site or from a site column, and holds some out."""

import glob
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from covey.core.errors import UserError, listing, suggest
from covey.core.sections import Data
from covey.core.values import TABLE_ENDINGS
from covey.core.wire import Array
from covey.data.column import Column
from covey.data.table import Table, read_table
from covey.data.text import Notice, category_key, column_key, site_order

MAX_SITES = 100_000  # from one file's site column


@dataclass(frozen=True)
class Site:
    name: str
    table: Table  # labelled rows only
    held_out: Array  # [rows] of bool
    unlabelled: int
    units: Array | None = None  # each row's, under differential privacy


def located(folder: Path, written: str | Path) -> Path:
    """A path in a job, which may have been written on Windows."""
    if re.search(r"[\b\t\n\f\r]", written := str(written)):
        raise UserError(f"TOML read a \\ in {written!r} as an escape. Put it in 'single quotes'.")
    path = folder / Path(written).expanduser()
    return path if path.exists() else folder / Path(written.replace("\\", "/")).expanduser()


def find_files(data: Data, folder: Path) -> list[Path]:
    found: dict[Path, Path] = {}
    for written in data.files:
        literal, pattern = located(folder, written), written.replace("\\", "/")
        # The ending matches in either case, so that a site saved as .CSV is not passed over.
        stem, dot, ending = pattern.rpartition(".")
        if dot and ending.isalpha():
            pattern = stem + dot + "".join(f"[{c.lower()}{c.upper()}]" for c in ending)
        matches = glob.glob(str(Path(pattern).expanduser()), root_dir=folder, recursive=True)  # noqa: PTH207
        paths = [literal] if literal.is_file() else sorted(folder / match for match in matches)
        paths = [path for path in paths if path.is_file() and not path.name.startswith("~$")]
        if not paths:
            raise UserError(
                f"data.files: no file matches {literal}. Paths are relative to the job file; "
                'for a folder, write "folder/*.csv".'
            )
        found |= {path.resolve(): path for path in paths}
    return list(found.values())


def passed_over(data: Data, folder: Path) -> list[Path]:
    """Tables that a pattern misses by their ending alone, as "sites/*.csv" misses a workbook."""
    stems = [name.rpartition(".")[0] for name in data.files if "*" in name]
    others: set[Path] = set()
    for pattern in (stem + ending for stem in stems if "*" in stem for ending in TABLE_ENDINGS):
        with suppress(UserError):
            others.update(find_files(Data(files=(pattern,)), folder))
    taken = {path.resolve().with_suffix("") for path in find_files(data, folder)}
    return sorted(path for path in others if path.resolve().with_suffix("") not in taken)


def load_sites(data: Data, paths: Sequence[Path], seed: int, notice: Notice) -> list[Site]:
    """Sites in order of name. One with no labelled row is left out."""
    tables: dict[str, Table] = {}
    for path, name in zip(paths, site_names(paths), strict=True):
        table = _read(data, path, notice)
        for site, rows in split_by_site(table, data) if data.site_column else [(name, table)]:
            if site in tables:
                raise UserError(
                    f"Site {site!r} is in both {tables[site].source} and {path}. "
                    "Give each site one file, with a name of its own."
                )
            tables[site] = rows
    for fault in unknown_names(data, list(tables.values()), "no site has"):
        raise UserError(fault)
    sites = []
    for name in sorted(tables, key=site_order):
        if usable := _site(name, tables[name], data, seed):
            sites.append(usable)
        else:
            notice(f"Site {name!r} has no label in {data.target!r}, and is left out.")
    if not sites:
        raise UserError(f"No row has a label in {data.target!r}. Check data.target and the files.")
    return sites


def load_site(data: Data, name: str, path: Path, seed: int, notice: Notice) -> Site | None:
    """A deployed site's whole file, or None if no row is labelled. With no `name`, the file is
    the coordinator's own, and need not have the columns that the job names."""
    table = _read(unsplit(data), path, notice)
    for fault in unknown_names(data, [table], "this site does not have") if name else ():
        notice(fault)
    refuse_strays(table)
    return _site(name, table, data, seed)


def unsplit(data: Data) -> Data:
    """For a file that is one site's. A site column is left out."""
    ignored = (*data.ignore, *filter(None, [data.site_column]))
    return data.model_copy(update={"site_column": None, "ignore": ignored})


def refuse_strays(table: Table) -> None:
    """So that a stray cell stops a job before it starts."""
    for column in table.columns.values():
        if column.kind in ("number", "date") and not column.looks_like_an_id():
            column.values(column.kind)


def _site(name: str, table: Table, data: Data, seed: int) -> Site | None:
    labelled = np.flatnonzero(has_label(table.columns[column_key(data.target)], data))
    kept = table if len(labelled) == len(table) else table.take(labelled)
    if not len(kept):
        return None
    return Site(name, kept, hold_out(name, len(kept), data.holdout, seed), len(table) - len(kept))


def site_names(paths: Sequence[Path]) -> list[str]:
    """A file's name, or its folder's where every site calls its file the same."""
    stems = [path.stem for path in paths]
    return [p.resolve().parent.name for p in paths] if len(set(stems)) == 1 < len(stems) else stems


def _read(data: Data, path: Path, notice: Notice) -> Table:
    roles = {data.target: "data.target"}
    if data.site_column:
        roles[data.site_column] = "data.site_column"
    if len(set(map(column_key, roles))) < len(roles) or data.target == data.site_column:
        raise UserError("data.target and data.site_column name the same column. Change one.")
    table = read_declared(data, path, notice, roles, filter(None, [data.site_column]))
    for name, role in roles.items():
        table.require(name, role)
    if not len(table):
        notice(f"{path} has a header and no rows.")
    return table


def read_declared(
    data: Data,
    path: Path,
    notice: Notice,
    needed: Iterable[str],
    as_text: Iterable[str],
    by_row: bool = False,
) -> Table:
    """Every column but those that the job ignores, read as the job declares them."""
    categories = [name for name, kind in data.columns.items() if kind == "category"]
    texts = set(map(column_key, [*as_text, *categories, *data.categories]))
    keys = set(map(column_key, needed))
    ignored = set(map(column_key, data.ignore)) - keys
    # A job could ignore two values that one row holds, and so make that row the header.
    expected = keys if by_row else keys | ignored
    return read_table(path, expected, data, notice, lambda key: key not in ignored, texts, by_row)


def split_by_site(table: Table, data: Data) -> Iterator[tuple[str, Table]]:
    """Rows with no site form one of their own, so that none is lost."""
    key = column_key(data.site_column or "")
    spellings, codes = table.columns[key].texts
    if len(spellings) > MAX_SITES:
        raise UserError(
            f"{table.source}: data.site_column {data.site_column!r} has {len(spellings):,} "
            f"different values, and the limit is {MAX_SITES:,} sites. Choose another column."
        )
    keys = [category_key(text, data.match_case) for text in spellings]
    names: dict[str, str] = {}
    for _, text, site in sorted(zip(-np.bincount(codes + 1)[1:], spellings, keys, strict=True)):
        names.setdefault(site, site if site.isdigit() else text)
    sites, places = np.unique([*(names[site] for site in keys), "(missing)"], return_inverse=True)
    order = np.argsort(places[codes], kind="stable")
    rest = Table(
        table.source,
        table.rows,
        {other: column for other, column in table.columns.items() if other != key},
        table.skipped,
    )
    ends = np.cumsum(np.bincount(places[codes], minlength=len(sites)))
    for site, rows in zip(sites.tolist(), np.split(order, ends[:-1]), strict=True):
        if len(rows):
            yield site, rest.take(rows, f"{table.source} (site {site!r})")


def has_label(target: Column, data: Data) -> Array:
    if target.kind == "number" and not data.classes:
        return ~np.isnan(target.values("number"))
    return target.filled


def hold_out(name: str, rows: int, share: float, seed: int) -> Array:
    site = int.from_bytes(hashlib.sha256(name.casefold().encode()).digest())
    order = np.random.default_rng([seed, site]).permutation(rows)
    return np.asarray(order < min(round(share * rows), rows - 1))


def unknown_names(data: Data, tables: Sequence[Table], nobody: str) -> Iterator[str]:
    """A misspelt `ignore` would quietly train on the column that it was meant to keep out."""
    names = Counter(
        name for t in tables for name in (*t.skipped, *(c.name for c in t.columns.values()))
    )
    keys = {column_key(name) for name in (*names, data.site_column or "")}
    for setting in ("ignore", "columns", "categories", "ranges"):
        for name in getattr(data, setting):
            if column_key(name) not in keys:
                hint = suggest(name, names) or f" The columns are {listing(list(names), 20)}."
                yield f"data.{setting} names {name!r}, which {nobody}.{hint}"
