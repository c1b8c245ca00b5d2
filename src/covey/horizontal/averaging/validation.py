"""Validation in a job on tables: the coordinator's own file, or the sites' held-out rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import nn

from covey.aggregate.encoding import Part, layout
from covey.aggregate.sum import Sum
from covey.aggregate.trust.paymaster import Validation
from covey.core.errors import UserError, require
from covey.core.job import Job
from covey.core.task import Block, Contribution, Query
from covey.core.wire import Array, Arrays
from covey.horizontal.averaging.personal import terms_of
from covey.horizontal.averaging.terms import WEIGHT
from covey.learn import networks
from covey.learn.validation import Validator

VALIDATE = "validate"


def validation_for(sums: Sum, module: nn.Module, rows: tuple[Array, Array] | None) -> Validation:
    job = sums.plan.manifest.job
    if rows:
        x, y = networks.as_tensors(module, *rows)
        return Validator(module, networks.loss_of(job, y), (x, y))
    if job.trust.contributions == "exact" or not job.table.holdout:
        raise UserError(
            "These contributions need rows to be scored against. Name a file in trust.validation."
        )
    return _HeldOut(sums, terms_of(job, module).zeros())


@dataclass(frozen=True)
class _HeldOut:
    sums: Sum
    like: Arrays

    def gradient(self, weights: Arrays, round: int) -> Arrays:
        parts = layout("update", self.like) | {WEIGHT: Part("update")}
        totals = self.sums.total(Query(VALIDATE, round, arrays=weights), parts).parts
        rows = max(float(totals[WEIGHT]), 1)
        return {name: (totals[name] / rows).astype(like.dtype) for name, like in self.like.items()}

    def loss(self, weights: Arrays) -> float:
        raise UserError("Exact contributions need trust.validation.")


class ValidatingSites:
    def __init__(
        self, job: Job, module: nn.Module, held_out: Mapping[int, tuple[Array, Array]]
    ) -> None:
        self._terms = terms_of(job, module)
        self._rows = {node: networks.as_tensors(module, *rows) for node, rows in held_out.items()}
        self._validator = Validator(module, networks.loss_of(job, self._rows[min(held_out)][1]))

    def contribute(self, query: Query, block: Block) -> Contribution:
        require(self._terms.job.trust.contributions, "the query is not one of this task's")
        weights = self._terms.unpacked(query.arrays)
        rows = [self._rows[node] for node in block.nodes]
        answers = [
            self._validator.gradient(weights, query.round, own) | {WEIGHT: np.ones(())}
            for own in rows
        ]
        return Contribution.stack(answers, np.array([len(y) for _, y in rows], np.float64))
