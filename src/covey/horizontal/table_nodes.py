"""The sites' side of a job on tables: the schema, then derivatives or training, and scores.

Every query after the agreement carries the schema. Sites that were sent different ones therefore
cannot be summed, and a restarted site needs no catching up.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from pydantic import Field

from covey.core.errors import require
from covey.core.job import Job
from covey.core.sections import Data
from covey.core.task import TRAIN, Block, Contribution, Follower, Query
from covey.core.values import Section
from covey.core.weighting import public_weights
from covey.core.wire import Array, Arrays, checked
from covey.data.schema import Schema, check_matrix
from covey.data.sites import Site
from covey.data.text import column_key
from covey.horizontal.schema.follow import (
    Survey,
    blocks_by_rows,
    may_use,
    survey_blocks,
    usable_rows,
)
from covey.horizontal.schema.vetting import Vetting
from covey.learn import linear, metrics
from covey.learn.table_model import Forward, dense_forward, inputs_of

DERIVATIVES = {"gradient": None, "hessian": "hessian", "gram": "gram"}
HESSIANS = 1 << 18  # values of a block's Hessians, past which it has only a few sites


class Rows(NamedTuple):
    x: Array
    y: Array


class Prepared(NamedTuple):
    training: Rows
    held_out: Rows

    @classmethod
    def of(cls, x: Array, y: Array, usable: Array, held_out: Array) -> "Prepared":
        return cls(*(Rows(x[usable & rows], y[usable & rows]) for rows in (~held_out, held_out)))


class Agreed(Section):
    """What the coordinator repeats in the header of each query, under `"agreed"`."""

    table: Schema
    proofs: frozenset[str]
    rows: Annotated[int, Field(ge=1)]  # that train, at all sites
    held_out: bool  # whether scores use held-out rows

    @classmethod
    def vetted(cls, query: Query, data: Data, inherited: Schema | None, key: bytes) -> "Agreed":
        agreed = query.parsed(cls, "agreed")
        Vetting(data, inherited, agreed.proofs, key).schema(agreed.table)
        return agreed


def prepare(site: Site, data: Data, schema: Schema, dtype: DTypeLike, kind: str = "") -> Prepared:
    """For a model of that `kind`."""
    width = len(schema.features if kind == "trees" else schema.inputs)
    check_matrix(site.table, width)
    usable = usable_rows(site, data, schema.target.classes)
    kinds = {column_key(feature.name): feature.kind for feature in schema.features}
    columns = {
        k: c for k, c in site.table.columns.items() if k in kinds and may_use(data, c, kinds[k])
    }
    x = inputs_of(kind, schema, replace(site.table, columns=columns), dtype)
    y = schema.labels(site.table, dtype)
    return Prepared.of(x, y, usable, site.held_out)


@dataclass(frozen=True)
class _Adopted:
    header: Any
    agreed: Agreed
    rows: dict[int, Prepared]
    scored: Callable[[Query, Block], list[Arrays]]  # the weights that each site scores
    forward: Forward
    training: Follower | None
    validate: Callable[[Query, Block], Contribution] | None = None


class TableNodes:
    def __init__(
        self,
        job: Job,
        names: Sequence[str],
        sites: Mapping[int, Site],
        inherited: Schema | None,
        notice: Callable[[str], None],
        dress: Callable[[Schema], Any],
    ) -> None:
        """`sites` are the nodes that run here, of all `names`. `dress` builds the job's module."""
        self._job, self._sites, self._inherited, self._dress = job, sites, inherited, dress
        self._weights = public_weights(job.training, names)
        self.survey = Survey(len(names), job.table, inherited, notice)
        self._adopted: _Adopted | None = None
        self._lock = threading.Lock()

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        if query.name == TRAIN and (training := self._adopt(query, block).training):
            return training.blocks(query, block)
        if "agreed" not in query.header:
            return survey_blocks(query, self._sites, block.nodes)
        point = query.arrays.get("point")
        most = 16 if point is None else min(4 + HESSIANS // max(point.size, 1) ** 2, 64)
        return blocks_by_rows(self._sites, block.nodes, most)

    def contribute(self, query: Query, block: Block) -> Contribution:
        if "agreed" not in query.header:
            sites = [self._sites[node] for node in block.nodes]
            return Contribution.stack(self.survey.answers(query, block, sites))
        adopted = self._adopt(query, block)
        if query.name in ("evaluate", "personal"):
            models = zip(block.nodes, adopted.scored(query, block), strict=True)
            return Contribution.stack([_count(adopted, node, weights) for node, weights in models])
        if query.name == "validate" and adopted.validate:
            return adopted.validate(query, block)
        if adopted.training:
            return adopted.training.contribute(query, block)
        require(query.name in DERIVATIVES, "the query is not one of this task's")
        return self._differentiate(adopted, query, block.nodes)

    def _adopt(self, query: Query, block: Block) -> _Adopted:
        with self._lock:
            self._adopted = self._adopted or self._prepare(query, block.key())
        require(query.header.get("agreed") == self._adopted.header, "the schema has changed")
        classes = list(self._adopted.agreed.table.target.classes)
        require(query.header.get("classes") == classes, "the classes have changed")
        return self._adopted

    def _prepare(self, query: Query, key: bytes) -> _Adopted:
        job, agreed = self._job, Agreed.vetted(query, self._job.table, self._inherited, key)
        dtype = np.float64 if job.exact else np.float32
        rows = {n: prepare(site, job.table, agreed.table, dtype) for n, site in self._sites.items()}
        if job.exact:
            outputs, width = linear.shape(agreed.table)
            scored = partial(_as_sent, {"weight": (outputs, width - 1), "bias": (outputs,)})
            return _Adopted(query.header["agreed"], agreed, rows, scored, dense_forward, None)
        from covey.horizontal.averaging.tables import AveragingSites  # it needs PyTorch
        from covey.horizontal.averaging.validation import ValidatingSites
        from covey.learn import networks

        module, training = self._dress(agreed.table), {n: site.training for n, site in rows.items()}
        sites = AveragingSites(job, module, training, self._weights, agreed.table)
        forward = networks.forward(module)
        adopted = _Adopted(
            query.header["agreed"], agreed, rows, sites.scored, forward, sites.training
        )
        if not job.trust.contributions:
            return adopted
        held_out = {node: site.held_out for node, site in rows.items()}
        return replace(adopted, validate=ValidatingSites(job, module, held_out).contribute)

    def _differentiate(self, adopted: _Adopted, query: Query, nodes: Sequence[int]) -> Contribution:
        rows, schema = [adopted.rows[node].training for node in nodes], adopted.agreed.table
        point = checked(query.arrays, "point", "<f8", *linear.shape(schema))
        with np.errstate(all="ignore"):
            answers = [linear.derivatives(point, x, y, DERIVATIVES[query.name]) for x, y in rows]
        if self._weights is None:
            return Contribution.stack(answers)
        counts = [len(y) for _, y in rows]
        return Contribution.stack(
            answers, row_weights(self._weights, nodes, counts, adopted.agreed.rows)
        )


def row_weights(weights: Array, nodes: Sequence[int], counts: Sequence[int], rows: int) -> Array:
    """Of a row at each node. Site k counts as p_k of all `rows`, so a penalty keeps its meaning."""
    return np.asarray(weights[nodes] / weights.sum() * rows / np.maximum(counts, 1))


def _as_sent(shapes: dict[str, tuple[int, ...]], query: Query, block: Block) -> list[Arrays]:
    """Ill-shaped weights would fail at some sites only, and so tell of their rows."""
    found = {name: array.shape for name, array in query.arrays.items()}
    require(found == shapes, "the weights are not this model's")
    return [query.arrays] * len(block.nodes)


def _count(adopted: _Adopted, node: int, weights: Arrays) -> Arrays:
    site = adopted.rows[node]
    x, y = site.held_out if adopted.agreed.held_out else site.training
    with np.errstate(all="ignore"):  # a wrecked model's NaN shows in the sum's signals
        return metrics.count_scores(adopted.forward(weights, x), y)
