"""A site's answers while the schema is agreed. Its notices and errors stay on its own machine."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from covey.aggregate.tally.follow import Item, answer
from covey.core.errors import UserError, require
from covey.core.job import Data, Kind
from covey.core.task import Query
from covey.core.wire import Array, Arrays
from covey.data.column import CODES, FEWEST_ROWS, Column
from covey.data.schema import look_up
from covey.data.sites import Site
from covey.data.text import category_key, column_key, names_an_id

KINDS: tuple[Kind, ...] = ("number", "date", "category")
HOLDS = {"number": "numbers", "date": "dates", "category": "text"}
FEWEST_SITES = 3  # that must hold a column
MAX_TEXTS = 1000  # that a site counts for one column, the commonest first


def declared_kind(data: Data, name: str) -> Kind | None:
    kinds: dict[str, Kind] = {column_key(column): kind for column, kind in data.columns.items()}
    kinds |= {column_key(column): "category" for column in data.categories}
    return kinds.get(column_key(name))


def usable_rows(site: Site, data: Data, classes: Sequence[str]) -> Array:
    """[rows] of bool: those whose label is a known class; all, in a regression."""
    if not classes:
        return np.ones(len(site.table), bool)
    return look_up(site.table.columns[column_key(data.target)], classes, data.match_case) >= 0


class Survey:
    def __init__(
        self, sites: Sequence[Site], data: Data, notice: Callable[[str], None], inherited: bool
    ) -> None:
        self._sites, self._data, self._notice = sites, data, notice
        self._why_unlisted = (
            "the earlier model does not use it"
            if inherited
            else f"fewer than {min(FEWEST_SITES, len(sites))} sites have values in it"
        )
        self._target = column_key(data.target)
        self._told: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def answer(self, query: Query, node: int, key: bytes | None) -> Arrays:
        site, nodes = self._sites[node], len(self._sites)
        match query.name:
            case "target":
                return self._describe_target(site.table.columns[self._target])
            case "classes":
                everything = np.arange(len(site.table))
                items = self._items(0, site.table.columns[self._target], everything)
                return answer(query, items, FEWEST_ROWS, key, node, nodes)
            case "rows":
                usable = usable_rows(site, self._data, query.header["classes"])
                counts = [(usable & ~site.held_out).sum(), (usable & site.held_out).sum()]
                return {"counts": np.array([*counts, site.unlabelled, (~usable).sum()])}
            case "columns":
                held = {Item(0, k, c.name): 1 for k, c in self._features(site).items() if c.kind}
                return answer(query, held, min(FEWEST_SITES, nodes), key, node, nodes)
            case "kinds":
                return self._vote(site, query.header["columns"])
            case "conflict":
                return self._own_up(site, query.header["column"], query.header["kind"])
            case "categories":
                rows, items = self._training_rows(site, query), Counter[Item]()
                for place, name in enumerate(query.header["columns"]):
                    if column := self._feature(site, name, "category"):
                        items += self._items(place, column, rows)
                return answer(query, items, FEWEST_ROWS, key, node, nodes)
            case _:
                require(query.name in ("means", "spreads"), "the query is not one of this task's")
                return self._moments(site, query)

    def _features(self, site: Site) -> dict[str, Column]:
        return {key: column for key, column in site.table.columns.items() if key != self._target}

    def _kind(self, column: Column) -> Kind | None:
        if column.kind and (declared := declared_kind(self._data, column.name)):
            return declared
        return None if column.only_placeholders() else column.kind

    def _feature(self, site: Site, name: str, kind: Kind) -> Column | None:
        """Whatever the coordinator asks, a site never tallies its numbers or its ids."""
        column = site.table.columns.get(column_key(name))
        if column is None or column.kind is None:
            return None
        require(self._kind(column) in (kind, None), "a column is not of the kind asked for")
        declared = declared_kind(self._data, column.name)
        require(declared or not names_an_id(column.name), "a column of ids was asked for")
        return column

    def _training_rows(self, site: Site, query: Query) -> Array:
        usable = usable_rows(site, self._data, query.header["classes"])
        return np.flatnonzero(usable & ~site.held_out)

    def _describe_target(self, column: Column) -> Arrays:
        continuous = False
        if self._data.problem == "regression" or column.kind == "number":
            distinct = np.unique(column.values("number"))
            continuous = len(distinct) > (2 if (distinct % 1).any() else CODES)
        return {
            "counts": np.array([*(column.kind == kind for kind in KINDS), continuous], np.int64)
        }

    def _vote(self, site: Site, names: Sequence[str]) -> Arrays:
        columns, votes = self._features(site), np.zeros((len(names), len(KINDS) + 2), np.int64)
        for row, name in zip(votes, names, strict=True):
            if (column := columns.pop(column_key(name), None)) and column.kind:
                row[:-2] = [self._kind(column) == kind for kind in KINDS]
                if not declared_kind(self._data, name):
                    row[-2:] = column.looks_like_an_id(), names_an_id(column.name)
        for column in columns.values():
            self._tell("few", column, f"is left out: {self._why_unlisted}.")
        return {"counts": votes}

    def _own_up(self, site: Site, name: str, usual: Kind) -> Arrays:
        column = site.table.columns.get(column_key(name))
        if column and column.kind and self._kind(column) not in (usual, None):
            raise UserError(
                f"Column {column.name!r} holds {HOLDS[column.kind]} at site {site.name!r} (such as "
                f"{str(column.cells.drop_nulls()[0])[:40]!r} in {column.source}) and "
                f"{HOLDS[usual]} at other sites. Correct the file, put the column in data.ignore, "
                f'or read it as text everywhere with {column.name!r} = "category" under '
                "[data.columns]."
            )
        return {"counts": np.zeros(1, np.int64)}

    def _moments(self, site: Site, query: Query) -> Arrays:
        """Each column is its own part, so that each is summed at its own scale."""
        rows, columns = self._training_rows(site, query), query.header["columns"]
        filled, sums = np.zeros(len(columns), np.int64), {}
        for place, (name, kind, *centre) in enumerate(columns):
            is_target = column_key(name) == self._target
            column = (
                site.table.columns[self._target] if is_target else self._feature(site, name, kind)
            )
            if kind == "category":
                filled[place] = column.cells[rows].count() if column else 0
                continue
            values = column.values(kind)[rows] if column else np.zeros(0)
            values = values[~np.isnan(values)]
            filled[place] = len(values)
            sums[str(place)] = np.asarray((np.square(values - centre) if centre else values).sum())
        return sums | {"filled": filled}

    def _items(self, place: int, column: Column, rows: Array) -> Counter[Item]:
        counts = sorted(column.count_texts(rows).items(), key=lambda pair: (-pair[1], pair[0]))
        items, first = Counter[Item](), dict[str, str]()
        for text, count in counts[:MAX_TEXTS]:
            key = category_key(text, self._data.match_case)
            items[Item(place, key, text)] = count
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
