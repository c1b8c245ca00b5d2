"""A site's answers while the schema is agreed. Its notices and faults stay on its own machine.

Whether it answers never depends on its rows, since a refusal is not hidden.
"""

import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from covey.aggregate.tally.follow import Item, answers
from covey.core.errors import ProtocolError, require
from covey.core.sections import Data
from covey.core.task import Block, Query, chunks
from covey.core.values import Kind
from covey.core.wire import Array, Arrays
from covey.data.column import FEWEST_ROWS, Column
from covey.data.rules import MAX_TEXTS, declared_categories, declared_kind, is_continuous, kind_of
from covey.data.schema import Schema, look_up
from covey.data.sites import Site
from covey.data.text import category_key, column_key, names_an_id
from covey.horizontal.schema.vetting import (
    CLASSES,
    COLUMNS,
    Asked,
    Vetting,
    categories_of,
)

KINDS: tuple[Kind, ...] = ("number", "date", "category")
HOLDS = {"number": "numbers", "date": "dates", "category": "text"}
FEWEST_SITES = 3  # that must hold a column
BLOCK_ROWS = 10_000  # a larger site is a block of its own, so that workers share the sites
TALLIES = (CLASSES, COLUMNS, "categories")


def usable_rows(site: Site, data: Data, classes: Sequence[str]) -> Array:
    """[rows] of bool: those whose label is a known class; all, in a regression."""
    if not classes:
        return np.ones(len(site.table), bool)
    return look_up(site.table.columns[column_key(data.target)], classes, data.match_case) >= 0


def may_use(data: Data, column: Column, kind: Kind) -> bool:
    """Otherwise the site acts as if it lacked the column, whatever the coordinator asks."""
    if column.kind is None or kind_of(data, column) not in (kind, None):
        return False
    return bool(declared_kind(data, column.name)) or not names_an_id(column.name)


def conflict_remedy(name: str, dates: bool = False) -> str:
    """`dates` says that some sites have them as numbers, such as 20240131 or 45322."""
    kind: Kind = "date" if dates else "category"
    return (
        f"Correct the file, put the column in data.ignore, or read it as {HOLDS[kind]} everywhere "
        f'with {name!r} = "{kind}" under [data.columns].'
    )


def survey_blocks(query: Query, sites: Mapping[int, Site], nodes: Sequence[int]) -> list[list[int]]:
    """Many small sites share a block, unless a tally's answers are large."""
    size = max(query.parsed(Asked).width or 0, np.size(query.arrays.get("claims", ())))
    return blocks_by_rows(sites, nodes, 64 if size <= 256 else 8)


def blocks_by_rows(sites: Mapping[int, Site], nodes: Sequence[int], most: int) -> list[list[int]]:
    ranked = sorted(nodes, key=lambda node: -len(sites[node].table))
    return chunks(ranked, min(most, 1 + BLOCK_ROWS // len(sites[ranked[0]].table)))


class Survey:
    def __init__(
        self, nodes: int, data: Data, inherited: Schema | None, notice: Callable[[str], None]
    ) -> None:
        self._nodes, self._data, self._inherited, self._notice = nodes, data, inherited, notice
        self._target = column_key(data.target)
        self._told: set[tuple[str, str]] = set()
        self._lock = threading.Lock()
        # By site and by what was asked, since several sums need each.
        self._rows: dict[tuple[int, tuple[str, ...]], Array] = {}
        self._lists: dict[int, tuple[object, dict[Item, int]]] = {}
        self.on_conflict = notice  # hears how a site's column differs from the others'

    def answers(self, query: Query, block: Block, sites: Sequence[Site]) -> list[Arrays]:
        asked, key = query.parsed(Asked), block.key()
        self._vet(query, asked, key)
        if query.name in TALLIES:
            fewest = min(FEWEST_SITES, self._nodes) if query.name == COLUMNS else FEWEST_ROWS
            lists = [self._list(query.name, site, asked) for site in sites]
            return answers(query, lists, fewest, key, block.nodes, self._nodes)
        return [self._answer(query.name, site, asked) for site in sites]

    def _vet(self, query: Query, asked: Asked, key: bytes) -> None:
        vetting = Vetting(self._data, self._inherited, asked.proofs, key)
        vetting.columns(asked.columns)
        if query.name in ("rows", "means", "spreads", "categories"):
            require("classes" in query.header, "the query is malformed")
            vetting.classes(asked.classes)
        if query.name in TALLIES:
            declared = [declared_categories(self._data, name) for name in asked.columns]
            settled = any(declared) or (query.name == CLASSES and self._data.classes)
            settled = settled or (query.name == CLASSES and self._data.problem == "regression")
            require(not settled and not self._inherited, "the job already settles that list")
        else:
            require(query.round == 0, "that question is asked once")
        if query.name in ("means", "spreads", "conflict"):
            lengths = {len(asked.columns), len(asked.kinds), len(asked.centres or asked.kinds)}
            require(len(lengths) == 1, "the query is malformed")

    def _answer(self, name: str, site: Site, asked: Asked) -> Arrays:
        match name:
            case "target":
                return self._describe_target(site.table.columns[self._target])
            case "rows":
                usable = usable_rows(site, self._data, asked.classes)
                counts = [(usable & ~site.held_out).sum(), (usable & site.held_out).sum()]
                return {"counts": np.array([*counts, site.unlabelled, (~usable).sum()])}
            case "kinds":
                return self._vote(site, asked.columns)
            case "conflict":
                for column, usual in zip(asked.columns, asked.kinds, strict=True):
                    self._own_up(site, column, usual)
                return {"counts": np.zeros(1, np.int64)}
            case "means" | "spreads":
                return self._moments(site, asked)
        raise ProtocolError("the query is not one of this task's")

    def _list(self, tally: str, site: Site, asked: Asked) -> dict[Item, int]:
        """It is the same at each step of a tally."""
        about, kept = (tally, asked.columns, asked.classes), self._lists.get(id(site))
        if not kept or kept[0] != about:
            kept = self._lists[id(site)] = about, self._items(tally, site, asked)
        return kept[1]

    def _items(self, tally: str, site: Site, asked: Asked) -> dict[Item, int]:
        if tally == COLUMNS:
            columns = self._features(site).items()
            return {Item(0, COLUMNS, key, c.name): 1 for key, c in columns if c.kind}
        if tally == CLASSES:
            labels = site.table.columns[self._target]
            return self._count_texts(0, CLASSES, labels, np.arange(len(site.table)))
        rows, items = self._training_rows(site, asked), dict[Item, int]()
        for place, name in enumerate(asked.columns):
            if column := self._feature(site, name, "category"):
                items |= self._count_texts(place, categories_of(name), column, rows)
        return items

    def _features(self, site: Site) -> dict[str, Column]:
        return {key: column for key, column in site.table.columns.items() if key != self._target}

    def _feature(self, site: Site, name: str, kind: Kind) -> Column | None:
        key = column_key(name)
        column = None if key == self._target else site.table.columns.get(key)
        return column if column and may_use(self._data, column, kind) else None

    def _training_rows(self, site: Site, asked: Asked) -> Array:
        if (about := (id(site), asked.classes)) not in self._rows:
            usable = usable_rows(site, self._data, asked.classes)
            self._rows[about] = np.flatnonzero(usable & ~site.held_out)
        return self._rows[about]

    def _describe_target(self, column: Column) -> Arrays:
        votes = [*(column.kind == kind for kind in KINDS), is_continuous(self._data, column)]
        return {"counts": np.array(votes, np.int64)}

    def _vote(self, site: Site, names: Sequence[str]) -> Arrays:
        columns, votes = self._features(site), np.zeros((len(names), len(KINDS) + 2), np.int64)
        for row, name in zip(votes, names, strict=True):
            if (column := columns.pop(column_key(name), None)) and column.kind:
                row[:-2] = [kind_of(self._data, column) == kind for kind in KINDS]
                if not declared_kind(self._data, name):
                    row[-2:] = column.looks_like_an_id(), names_an_id(column.name)
        why = f"fewer than {min(FEWEST_SITES, self._nodes)} sites have values in it"
        why = "the earlier model does not use it" if self._inherited else why
        for column in columns.values():
            self._tell("few", column, f"is left out: {why}.")
        return {"counts": votes}

    def _own_up(self, site: Site, name: str, usual: Kind) -> None:
        column = site.table.columns.get(column_key(name))
        if column and column.kind and kind_of(self._data, column) not in (usual, None):
            remedy = conflict_remedy(column.name, {column.kind, usual} == {"number", "date"})
            self.on_conflict(
                f"Column {column.name!r} holds {HOLDS[column.kind]} at site {site.name!r} (such as "
                f"{str(column.cells.drop_nulls()[0])[:40]!r} in {column.source}) and "
                f"{HOLDS[usual]} at other sites. {remedy}"
            )

    def _moments(self, site: Site, asked: Asked) -> Arrays:
        """Each column is its own part, so that each is summed at its own scale."""
        rows, target = self._training_rows(site, asked), site.table.columns.get(self._target)
        filled, sums = np.zeros(len(asked.columns), np.int64), {}
        for place, (name, kind) in enumerate(zip(asked.columns, asked.kinds, strict=True)):
            is_target = column_key(name) == self._target and kind == "number"
            is_target &= bool(target and target.kind == kind) or self._data.problem == "regression"
            column = target if is_target else self._feature(site, name, kind)
            if kind == "category":
                filled[place] = np.count_nonzero(column.filled[rows]) if column else 0
                continue
            values = column.values(kind)[rows] if column else np.zeros(0)
            values = values[~np.isnan(values)]
            filled[place] = len(values)
            values = np.square(values - asked.centres[place]) if asked.centres else values
            sums[str(place)] = np.asarray(values.sum())
        return sums | {"filled": filled}

    def _count_texts(self, place: int, topic: str, column: Column, rows: Array) -> dict[Item, int]:
        counts = sorted(column.count_texts(rows).items(), key=lambda pair: (-pair[1], pair[0]))
        items, first = dict[Item, int](), dict[str, str]()
        for text, count in counts[:MAX_TEXTS]:
            key = category_key(text, self._data.match_case)
            items[Item(place, topic, key, text)] = count
            if (other := first.setdefault(key, text)) != text and other.lower() == text.lower():
                advice = "To keep them apart, set data.match_case = true."
                self._tell("case", column, f"has {other!r} and {text!r}, read as one. {advice}")
        return items

    def _tell(self, topic: str, column: Column, text: str) -> None:
        """Once a column, however many simulated sites have the same to say."""
        with self._lock:
            if (topic, column_key(column.name)) not in self._told:
                self._told.add((topic, column_key(column.name)))
                self._notice(f"Column {column.name!r} of {column.source} {text}")
