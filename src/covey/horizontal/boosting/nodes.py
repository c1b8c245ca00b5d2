"""The sites' side of boosting."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from covey.core.errors import require
from covey.core.job import Job
from covey.core.task import Block, Contribution, Query, chunks
from covey.core.weighting import public_weights
from covey.core.wire import Arrays, checked
from covey.data.rules import reading_of
from covey.data.schema import Schema
from covey.data.sites import Site
from covey.data.text import Notice, column_key
from covey.horizontal.boosting.forest import KeptForest
from covey.horizontal.boosting.grove import Grove
from covey.horizontal.boosting.rows import SiteRows, site_rows
from covey.horizontal.boosting.terms import MOST_VALUES, STEP, Ground, levels
from covey.horizontal.private.scores import bounded_counts
from covey.horizontal.private.survey import NoisySurvey
from covey.horizontal.private.unused import unused
from covey.horizontal.quantiles import PASSES, Sorted
from covey.horizontal.schema.follow import Survey, survey_blocks
from covey.horizontal.table_nodes import Agreed, row_weights
from covey.learn.metrics import count_scores
from covey.privacy.spending import LEAVES

SITES = 8  # in a block, where each has an answer of its own
MERGED_ROWS = 50_000  # in a block, where they do not; fewer would gain nothing from a thread

Nodes = tuple[int, ...]


@dataclass
class _Adopted:
    header: Any
    schema: Schema
    held: bool  # whether scores use held-out rows
    rows: dict[int, SiteRows]
    forest: KeptForest
    columns: dict[Nodes, Sorted] = field(default_factory=dict)
    groves: dict[Nodes, tuple[Ground, Grove]] = field(default_factory=dict)


class TreeNodes:
    def __init__(
        self,
        job: Job,
        names: Sequence[str],
        sites: Mapping[int, Site],
        notice: Notice,
        merged: bool,
    ) -> None:
        """Where sites are `merged`, a block answers with its total, which is all that is used."""
        self._job, self._sites, self._notice, self._merged = job, sites, notice, merged
        self._weights = None if job.private else public_weights(job.training, names)
        self.survey = (
            NoisySurvey(len(names), job.table)
            if job.private
            else Survey(len(names), job.table, None, notice)
        )
        self._once = ("bins", "evaluate") if job.private else (*PASSES, "prior", "evaluate")
        self._each_round = [LEAVES] if job.private else [*levels(job), "loss"]
        self._adopted: _Adopted | None = None
        self._blocks: dict[Nodes, list[list[int]]] = {}
        self._lock = threading.Lock()

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        if "agreed" not in query.header and not self._job.private:
            return survey_blocks(query, self._sites, block.nodes)
        if not self._merged or "agreed" not in query.header:
            return chunks(block.nodes, SITES)
        if (nodes := tuple(block.nodes)) not in self._blocks:
            rows = np.array([len(self._sites[node].table) for node in nodes])
            share = (rows.sum() + 1) / max(rows.sum() // MERGED_ROWS, 1)
            places = (rows.cumsum() - rows / 2) // share
            ranked = np.argsort(-np.bincount(places.astype(int), rows), kind="stable")
            found = (np.array(nodes)[places == place].tolist() for place in ranked)
            self._blocks[nodes] = [own for own in found if own]
        return self._blocks[nodes]

    def contribute(self, query: Query, block: Block) -> Contribution:
        if "agreed" not in query.header:
            sites = [self._sites[node] for node in block.nodes]
            return Contribution.stack(self.survey.answers(query, block, sites))
        known = self._each_round if query.round else self._once
        require(query.name in known, "the query is not one of this task's")
        with self._lock:
            adopted = self._adopted = self._adopted or self._adopt(query, block)
        require(query.header["agreed"] == adopted.header, "the schema has changed")
        together = [tuple(block.nodes)] if self._merged else [(node,) for node in block.nodes]
        if query.name == "evaluate":
            groves = (self._grove(adopted, query, nodes) for nodes in together)
            private = self._job.private
            return Contribution.stack(
                [
                    bounded_counts(outputs, y, weights) if private else count_scores(outputs, y)
                    for grove in groves
                    for outputs, y, weights in grove.scored()
                ]
            )
        return Contribution.stack([self._answer(adopted, query, nodes) for nodes in together])

    def _answer(self, adopted: _Adopted, query: Query, nodes: Nodes) -> Arrays:
        if query.name == "prior":
            return self._label_sums(adopted, nodes)
        if not query.round:
            return self._sorted(adopted, nodes).count(query)
        grove, ground = self._grove(adopted, query, nodes), adopted.forest.ground
        if query.name == "loss":
            return {"loss": grove.loss()}
        if query.name == LEAVES:
            splits = ground.checked_splits(query.arrays, "splits", self._job.model.depth)
            return {"sums": grove.bounded_sums(splits)}
        level = self._each_round.index(query.name)
        asked = checked(query.arrays, "nodes", "<i8", -1)
        size, listed = len(asked) * ground.bins.cells * ground.width, asked.tolist()
        require(0 < size <= MOST_VALUES, "the histograms are too large")
        require(all(node >> level == 1 for node in listed), "a node is not of that level")
        splits = ground.checked_splits(query.arrays, "splits", level)
        return {"sums": grove.histograms(splits, asked)}

    def _sorted(self, adopted: _Adopted, nodes: Nodes) -> Sorted:
        """Under noise, categories are counted too."""
        if nodes not in adopted.columns:
            sites, private = [adopted.rows[node] for node in nodes], self._job.private
            wanted = [private or f.kind != "category" for f in adopted.schema.features]
            raw = np.hstack([site.prepared.training.x.T[wanted] for site in sites])
            weights = np.concatenate([site.weights for site in sites]) if private else None
            adopted.columns[nodes] = Sorted(raw, weights)
        return adopted.columns[nodes]

    def _label_sums(self, adopted: _Adopted, nodes: Nodes) -> Arrays:
        classes = len(adopted.schema.target.classes)
        total = np.zeros(classes or 1, np.int64)
        for site in map(adopted.rows.__getitem__, nodes):
            y, steps = site.prepared.training.y, site.weights / STEP
            places, terms = (y, steps) if classes else (np.zeros(len(y), int), steps * y[:, 0])
            np.add.at(total, places, np.rint(terms).astype(np.int64))
        return {"sums": total}

    def _grove(self, adopted: _Adopted, query: Query, nodes: Nodes) -> Grove:
        forest = adopted.forest
        with self._lock:
            count = forest.follow(query)
            adopted.columns.clear()
        ground, grove = adopted.groves.get(nodes, (None, None))
        if grove is None or ground is not forest.ground:
            sites, classes = [adopted.rows[n] for n in nodes], len(adopted.schema.target.classes)
            grove = Grove(sites, forest.ground, classes, adopted.held)
            adopted.groves[nodes] = forest.ground, grove
        grove.seek(forest.trees, count)
        return grove

    def _adopt(self, query: Query, block: Block) -> _Adopted:
        """Under noise any schema is safe to answer under, so it needs no proofs."""
        job, data = self._job, self._job.table
        if job.private:
            schema, held = query.parsed(Schema, "agreed"), data.holdout > 0
            same = column_key(schema.target.name) == column_key(data.target)
            require(same and schema.reading == reading_of(data), "the schema is not this job's")
        else:
            agreed = Agreed.vetted(query, data, None, block.key())
            schema, held = agreed.table, agreed.held_out
            same = query.header.get("classes") == list(schema.target.classes)
            require(same, "the classes have changed")
        rows = {node: site_rows(site, job, schema) for node, site in self._sites.items()}
        if self._weights is not None:
            counts = [len(own.weights) for own in rows.values()]
            each = zip(
                rows.items(),
                row_weights(self._weights, list(rows), counts, agreed.rows),
                strict=True,
            )
            rows = {
                node: replace(own, weights=own.weights * weight) for (node, own), weight in each
            }
        if job.private:
            usable = sum(len(own.weights) + len(own.held_weights) for own in rows.values())
            for text in unused(self._sites.values(), schema, usable):
                self._notice(text)
        forest = KeptForest(job, schema, block.states)
        return _Adopted(query.header["agreed"], schema, held, rows, forest)
