"""A site's answers in a description without noise."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from covey.aggregate.tally.follow import Item, answers, proof
from covey.core.errors import require
from covey.core.task import Block, Query
from covey.core.wire import Array, Arrays, checked
from covey.data.column import FEWEST_ROWS
from covey.data.rules import declared_categories
from covey.data.sites import Site
from covey.data.text import category_key, column_key
from covey.horizontal.quantiles import PASSES, Sorted
from covey.horizontal.schema.follow import Survey
from covey.horizontal.schema.vetting import COLUMNS, Asked, Vetting, categories_of
from covey.horizontal.statistics.description import MOST_CORRELATED

FILLED, BOTH, ALONE = "filled", "both", "alone"
AGREEING = (COLUMNS, "kinds", "conflict", "rows")
TALLIES = (FILLED, "texts", "cells", "pairs")


class Describing(Survey):
    def answers(self, query: Query, block: Block, sites: Sequence[Site]) -> list[Arrays]:
        name, asked, key = query.name, query.parsed(Asked), block.key()
        if name in AGREEING:
            return super().answers(query, block, sites)
        Vetting(self._data, None, asked.proofs, key).columns(asked.columns)
        require(len(asked.columns) == len(asked.kinds) > 0, "the query is malformed")
        keys = [column_key(column) for column in asked.columns]
        thick = (proof(key, FILLED, column).hex() in asked.proofs for column in keys)
        require(name == FILLED or all(thick), "a column was asked for that too few rows fill")
        if name in ("means", "spreads"):
            return super().answers(query, block, sites)
        paired = name in ("pairs", "products")
        require(not paired or len(keys) <= MOST_CORRELATED, "too many pairs were asked for")
        if name in TALLIES:
            lists = [self._listed(query, site, asked) for site in sites]
            return answers(query, lists, FEWEST_ROWS, key, block.nodes, self._nodes)
        require(
            name in (*PASSES, "products") and not query.round, "the query is not one of this task's"
        )
        if not paired:
            return [Sorted(self._numbers(site, asked)).count(query) for site in sites]
        both, alone = (
            np.array(
                [[proof(key, topic, _pair(a, b)).hex() in asked.proofs for b in keys] for a in keys]
            )
            for topic in (BOTH, ALONE)
        )
        centres, spreads = checked(query.arrays, "scales", "<f8", 2, len(keys))[:, :, None]
        with np.errstate(all="ignore"):
            scaled = ((self._numbers(site, asked) - centres) / spreads for site in sites)
            return [_products(values, both | both.T, alone) for values in scaled]

    def _numbers(self, site: Site, asked: Asked) -> Array:
        """[columns, rows], NaN where missing."""
        values = np.full((len(asked.columns), len(site.table)), np.nan)
        for row, name, kind in zip(values, asked.columns, asked.kinds, strict=True):
            if kind != "category" and (column := self._feature(site, name, kind)):
                row[:] = column.values(kind)
        return values

    def _listed(self, query: Query, site: Site, asked: Asked) -> Counter[Item]:
        """What a tally counts. But for a category, an item is spelled as its place."""
        keys, items = [column_key(column) for column in asked.columns], Counter[Item]()
        if query.name == "texts":
            for place, name in enumerate(asked.columns):
                items += self._texts(place, name, site)
        elif query.name == "cells":
            counts = Sorted(self._numbers(site, asked)).count(query)["counts"].tolist()
            items.update({Item(0, "cells", str(i), str(i)): n for i, n in enumerate(counts)})
        elif query.name == FILLED:
            filled = self._moments(site, asked)["filled"].tolist()
            items.update({Item(0, FILLED, keys[i], str(i)): n for i, n in enumerate(filled)})
        else:
            has = 1.0 * ~np.isnan(self._numbers(site, asked))
            for topic, counts in (BOTH, np.triu(has @ has.T, 1)), (ALONE, has @ (1 - has).T):
                for i, j in np.argwhere(counts).tolist():
                    items[Item(0, topic, _pair(keys[i], keys[j]), f"{topic} {i} {j}")] = int(
                        counts[i, j]
                    )
        return +items

    def _texts(self, place: int, name: str, site: Site) -> Counter[Item]:
        """Where the job lists a column's categories, no other text is counted."""
        if not (column := self._feature(site, name, "category")):
            return Counter()
        found = self._count_texts(place, categories_of(name), column, np.arange(len(site.table)))
        listed = {
            category_key(t, self._data.match_case) for t in declared_categories(self._data, name)
        }
        return Counter({item: n for item, n in found.items() if not listed or item.key in listed})


def _pair(first: str, second: str) -> str:
    return f"{first} {second}"  # a column's key holds no space


def _products(values: Array, both: Array, alone: Array) -> Arrays:
    """By pair: sums of the product, and of the first and its square where the second has a value.

    Those last two and the column's own sums differ by the rows that have the first `alone`, so
    they are sent only where such rows are many.
    """
    has = ~np.isnan(values)
    values, apart = np.where(has, values, 0), both & alone
    sums = [(values @ values.T, both), (values @ has.T, apart), (values**2 @ has.T, apart)]
    return {"sums": np.stack([np.where(shown, own, 0) for own, shown in sums])}
