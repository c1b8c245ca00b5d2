"""A site's answers while a schema is agreed under noise.

Each row counts by its own cells alone, and nothing in the rows can make a site refuse.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from covey.aggregate.noising import PUBLIC
from covey.aggregate.tally.follow import Item, answers
from covey.core.errors import listing, require
from covey.core.sections import Data
from covey.core.task import Block, Query
from covey.core.wire import Array, Arrays
from covey.data.buckets import BUCKETS, bucket_of
from covey.data.column import Column
from covey.data.rules import declared_kind
from covey.data.sites import Site
from covey.data.text import Notice, category_key, column_key, names_an_id
from covey.data.units import unit_weights
from covey.horizontal.private import histograms
from covey.horizontal.private.histograms import EDGES, LETTERS, MOMENTS, SLICES, Ask, Asked
from covey.horizontal.schema.follow import FEWEST_SITES

MAX_BINS = 1 << 24


def open_columns(site: Site, data: Data) -> dict[str, Column]:
    """By key. Which they are follows from the header and the job alone."""
    target = column_key(data.target)
    return {
        key: column
        for key, column in site.table.columns.items()
        if key == target or declared_kind(data, column.name) or not names_an_id(column.name)
    }


def tell_of_ids(sites: Iterable[Site], data: Data, notice: Notice) -> None:
    """The coordinator never hears of columns that are not open, so the site's own operator must."""
    ids = set[str]()
    for site in sites:
        kept = open_columns(site, data)
        ids.update(column.name for key, column in site.table.columns.items() if key not in kept)
    if ids:
        notice(f"Left out, as named like an id: {listing(sorted(ids))}. Declare one to keep it.")


class NoisySurvey:
    def __init__(self, nodes: int, data: Data) -> None:
        self._nodes, self._data = nodes, data

    def answers(self, query: Query, block: Block, sites: Sequence[Site]) -> list[Arrays]:
        if query.name == PUBLIC:
            fewest = min(FEWEST_SITES, self._nodes)
            headers = [self._header(site) for site in sites]
            return answers(query, headers, fewest, block.key(), block.nodes, self._nodes)
        asked = query.parsed(Asked, "asked")
        bins = sum(ask.size for ask in asked.asks) + len(asked.spell) * LETTERS * 256
        require(bins <= MAX_BINS and not (asked.asks and asked.spell), "the query is malformed")
        require(len(set(asked.spell)) == len(asked.spell), "a bucket was asked for twice")
        return [{"counts": self._answer(asked, site)} for site in sites]

    def _header(self, site: Site) -> Counter[Item]:
        columns = open_columns(site, self._data).items()
        return Counter(
            Item(0, PUBLIC, key, c.name)
            for key, c in columns
            if key != column_key(self._data.target)
        )

    def _answer(self, asked: Asked, site: Site) -> Array:
        columns, rows = open_columns(site, self._data), np.flatnonzero(~site.held_out)
        weights = unit_weights(site, rows)
        if asked.spell:
            return self._spell(columns[column_key(self._data.target)], asked.spell, rows, weights)
        if not asked.asks:
            return np.array([weights.sum()])
        counts = [
            scale * self._count(ask, column, rows, weights)
            if (column := columns.get(column_key(ask.column)))
            else np.zeros(ask.size)
            for ask, scale in zip(asked.asks, asked.scales, strict=True)
        ]
        return np.concatenate(counts)

    def _count(self, ask: Ask, column: Column, rows: Array, weights: Array) -> Array:
        filled = column.filled[rows]
        if ask.count == "buckets":
            return np.bincount(self._buckets(column)[rows][filled], weights[filled], BUCKETS)
        if ask.count == "census":
            places = np.where(filled, histograms.CENSUS + histograms.TEXT, histograms.GAP)
            for values, bins in (
                (column.days, histograms.DATES),
                (column.numbers, histograms.NUMBERS),
            ):
                if values is not None:
                    magnitudes = bins.start + np.searchsorted(EDGES, values[rows], "right")
                    places = np.where(np.isnan(values[rows]), places, magnitudes)
            return np.bincount(places, weights, ask.size)
        if ask.kind == "category":
            return np.full(ask.size, weights[filled].sum() / ask.size)
        values = column.values(ask.kind)[rows]
        known, width = ~np.isnan(values), max(ask.high - ask.low, 1e-300)
        with np.errstate(over="ignore"):
            places = np.clip((values[known] - ask.low) / width, 0, 1)
        if ask.count == "slices":
            return np.bincount(
                np.minimum(places * SLICES, SLICES - 1).astype(np.int64), weights[known], SLICES
            )
        centred = 2 * places - 1
        return np.asarray(
            MOMENTS * (np.stack([centred**0, centred, 2 * centred**2 - 1]) @ weights[known])
        )

    def _spell(self, column: Column, buckets: Sequence[int], rows: Array, weights: Array) -> Array:
        """[bucket, place, byte]: each row votes for its label's letters, and for its end."""
        votes, (spellings, codes) = np.zeros((len(buckets), LETTERS, 256)), column.texts
        places = {bucket: place for place, bucket in enumerate(buckets)}
        totals = np.bincount(codes[rows] + 1, weights, len(spellings) + 1)[1:]
        for text, total in zip(spellings, totals, strict=True):
            if (place := places.get(self._bucket(text))) is not None:
                letters = list(text.encode()[: LETTERS - 1] + b"\0")
                votes[place, range(len(letters)), letters] += total / len(letters) ** 0.5
        return votes.ravel()

    def _buckets(self, column: Column) -> Array:
        spellings, codes = column.texts
        return np.asarray(np.array([*map(self._bucket, spellings), 0], np.int64)[codes])

    def _bucket(self, text: str) -> int:
        return bucket_of(category_key(text, self._data.match_case))
