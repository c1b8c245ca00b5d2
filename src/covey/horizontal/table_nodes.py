"""The sites' side of a job on tables: the schema, then derivatives or training, and scores."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from covey.core.errors import ProtocolError, UserError
from covey.core.job import Data, Job
from covey.core.task import TRAIN, Block, Contribution, Follower, Query, chunks
from covey.core.wire import Array, Arrays
from covey.data.schema import Schema
from covey.data.sites import Site
from covey.horizontal.rounds import public_weights
from covey.horizontal.schema.follow import Survey, usable_rows
from covey.learn import linear, metrics
from covey.learn.table_model import Forward, dense_forward

DERIVATIVES = {"gradient": None, "hessian": "hessian", "gram": "gram"}
MAX_VALUES = 1 << 30  # in one site's matrix


class Rows(NamedTuple):
    x: Array
    y: Array


class Prepared(NamedTuple):
    training: Rows
    held_out: Rows


def prepare(site: Site, data: Data, schema: Schema, dtype: DTypeLike) -> Prepared:
    if len(site.table) * len(schema.inputs) > MAX_VALUES:
        raise UserError(
            f"Site {site.name!r} has {len(site.table):,} rows of {len(schema.inputs):,} inputs, "
            f"over the limit of {MAX_VALUES:,} values. Put wide columns in data.ignore."
        )
    usable = usable_rows(site, data, schema.target.classes)
    x, y = schema.encode(site.table, dtype), schema.labels(site.table, dtype)
    return Prepared(*(Rows(x[usable & r], y[usable & r]) for r in (~site.held_out, site.held_out)))


def count_scores(outputs: Array, y: Array) -> Arrays:
    return metrics.error_counts(outputs, y) if y.ndim == 2 else metrics.class_counts(outputs, y)


class TableNodes:
    def __init__(
        self, job: Job, data: Data, sites: Sequence[Site], notice: Callable[[str], None]
    ) -> None:
        self._job, self._data, self._sites = job, data, sites
        self._survey = Survey(sites, data, notice, inherited=bool(job.training.start_from))
        self._weights = public_weights(job.training, [site.name for site in sites])
        self._prepared: list[Prepared] = []
        self._forward: Forward = dense_forward
        self._training: Follower | None = None

    def blocks(self, query: Query, nodes: Sequence[int]) -> list[list[int]]:
        if query.name == TRAIN and self._training:
            return self._training.blocks(query, nodes)
        if query.name == "adopt":
            return [list(nodes)]
        ranked = sorted(nodes, key=lambda node: -len(self._sites[node].table))
        return chunks(ranked, 4 if query.name in DERIVATIVES else 16)

    def contribute(self, query: Query, block: Block) -> Contribution:
        if query.name == TRAIN and self._training:
            return self._training.contribute(query, block)
        if query.name in DERIVATIVES:
            return self._differentiate(query, block.nodes)
        if query.name == "adopt":
            self._adopt(query)
            return Contribution.stack([{"sites": np.asarray(1)} for _ in block.nodes])
        if query.name == "evaluate":
            return Contribution.stack([self._evaluate(query, node) for node in block.nodes])
        key = block.shared_key
        return Contribution.stack([self._survey.answer(query, node, key) for node in block.nodes])

    def _adopt(self, query: Query) -> None:
        if self._prepared:
            return
        schema = Schema.model_validate(query.header)
        dtype = np.float64 if self._job.exact else np.float32
        self._prepared = [prepare(site, self._data, schema, dtype) for site in self._sites]
        if not self._job.exact:
            from covey.horizontal.fedavg import FedAvgNodes  # only these jobs need PyTorch
            from covey.learn import networks

            module = networks.build(self._job.model, schema, self._job.training.seed)
            rows = [site.training for site in self._prepared]
            self._training = FedAvgNodes(networks.trainer(module, self._job, rows), self._weights)
            self._forward = networks.forward(module)

    def _rows(self, node: int) -> Prepared:
        if not self._prepared:
            raise ProtocolError("no schema has been adopted")
        return self._prepared[node]

    def _differentiate(self, query: Query, nodes: Sequence[int]) -> Contribution:
        rows = [self._rows(node).training for node in nodes]
        point, curvature = query.arrays["point"], DERIVATIVES[query.name]
        answers = [linear.derivatives(point, x, y, curvature) for x, y in rows]
        if self._weights is None:
            return Contribution.stack(answers)
        # Site k counts as p_k of all rows, so the penalty keeps its meaning.
        shares = self._weights[nodes] / self._weights.sum()
        counts = np.maximum([len(y) for _, y in rows], 1)
        return Contribution.stack(answers, shares * query.header["rows"] / counts)

    def _evaluate(self, query: Query, node: int) -> Arrays:
        site = self._rows(node)
        x, y = site.held_out if query.header["held_out"] else site.training
        with np.errstate(all="ignore"):  # a wrecked model's NaN makes the node decline
            return count_scores(self._forward(query.arrays, x), y)
