"""A private job on tables: both sides, from the schema to the scores."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from covey.aggregate.sum import Sum
from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import require
from covey.core.job import Job
from covey.core.sections import BUILT_IN_MODELS
from covey.core.task import TRAIN, Block, Contribution, Follower, Query, Watcher, chunks
from covey.core.wire import Arrays
from covey.data.rules import reading_of
from covey.data.schema import Schema
from covey.data.sites import Site
from covey.data.text import Notice, column_key
from covey.data.units import unit_weights
from covey.horizontal.averaging.personal import terms_of
from covey.horizontal.private.clipped import require_floats
from covey.horizontal.private.lead import PrivateTraining
from covey.horizontal.private.nodes import private_nodes, trainable
from covey.horizontal.private.rows import encode
from covey.horizontal.private.scores import score_once
from covey.horizontal.private.scoring import Scored, Scoring
from covey.horizontal.private.survey import NoisySurvey
from covey.horizontal.private.unused import unused
from covey.horizontal.schema.lead import Rows
from covey.learn import networks
from covey.learn.evasion import numbers_of

SURVEY_BLOCK = 8  # sites; a histogram of many columns is megabytes


def algorithm(
    sums: Sum, schema: Schema, rows: Rows, module: nn.Module, watcher: Watcher
) -> Callable[[Checkpoint], Line]:
    def score(state: Checkpoint) -> Line:
        return score_once(sums, Query("evaluate", arrays=state.arrays["kept"]), schema, state)

    trainable(module)  # it refuses what could not be private
    terms = terms_of(sums.plan.manifest.job, module)
    return PrivateTraining(sums, terms, None, watcher, units=rows.training, score=score).step


@dataclass(frozen=True)
class _Adopted:
    header: Any
    training: Follower
    shapes: dict[str, tuple[int, ...]]
    scoring: Scoring


class PrivateTableNodes:
    """Any schema is safe to answer under, so unlike `TableNodes` these ask for no proofs."""

    def __init__(
        self,
        job: Job,
        nodes: int,
        sites: Mapping[int, Site],
        notice: Notice,
        dress: Callable[[Schema], nn.Module],
    ) -> None:
        self._job, self._nodes, self._sites, self._dress = job, nodes, sites, dress
        self._survey, self._lock = NoisySurvey(nodes, job.table), threading.Lock()
        self._notice = notice
        self._adopted: _Adopted | None = None

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        if query.name == TRAIN:
            return self._adopt(query).training.blocks(query, block)
        if query.name == "evaluate":
            self._adopt(query).scoring.expect(block.nodes)
        return chunks(block.nodes, SURVEY_BLOCK)

    def contribute(self, query: Query, block: Block) -> Contribution:
        if query.name == TRAIN:
            return self._adopt(query).training.contribute(query, block)
        if query.name == "evaluate":
            return Contribution.stack(self._evaluate(self._adopt(query), query.arrays, block))
        return Contribution.stack(
            self._survey.answers(query, block, [self._sites[n] for n in block.nodes])
        )

    def _evaluate(self, adopted: _Adopted, weights: Arrays, block: Block) -> list[Arrays]:
        require(
            {n: a.shape for n, a in weights.items()} == adopted.shapes,
            "the weights are not this model's",
        )
        require_floats(weights)
        return adopted.scoring.answers(weights, block)

    def _adopt(self, query: Query) -> _Adopted:
        with self._lock:
            self._adopted = self._adopted or self._prepare(query)
        require(query.header.get("agreed") == self._adopted.header, "the schema has changed")
        return self._adopted

    def _prepare(self, query: Query) -> _Adopted:
        job, schema = self._job, query.parsed(Schema, "agreed")
        require(
            column_key(schema.target.name) == column_key(job.table.target),
            "the schema is not this job's",
        )
        require(
            schema.reading.missing == reading_of(job.table).missing, "the schema is not this job's"
        )
        module, training, people, scored = self._dress(schema), {}, {}, {}
        labelled = 0
        for node, site in self._sites.items():
            x, y, usable = encode(site, job, schema)
            labelled += int(usable.sum())
            trains = np.flatnonzero(usable & ~site.held_out)
            scores = np.flatnonzero(usable & site.held_out) if job.table.holdout else trains
            training[node] = (x[trains], y[trains])
            scored[node] = Scored(x[scores], y[scores], unit_weights(site, scores))
            people[node] = np.asarray(site.units)[trains]
        for text in unused(self._sites.values(), schema, labelled):
            self._notice(text)
        nodes = private_nodes(
            module,
            job,
            self._nodes,
            training,
            people if job.unit == "person" else None,
            numbers_of(schema),
        )
        shapes = {name: array.shape for name, array in terms_of(job, module).start.items()}
        batched = job.kind in BUILT_IN_MODELS and len(self._sites) > 1
        scoring = Scoring(
            networks.forward(module), len(schema.target.classes) or 1, scored, batched
        )
        return _Adopted(query.header["agreed"], nodes, shapes, scoring)
