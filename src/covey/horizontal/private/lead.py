"""The coordinator's side of private training.

It sees noisy totals alone, so it needs no budget of its own.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.noising import excess_of
from covey.aggregate.plan import Plan
from covey.aggregate.sum import Sum
from covey.core.checkpoint import Checkpoint, Line
from covey.core.job import Job
from covey.core.task import TRAIN, Query
from covey.core.wire import Arrays
from covey.horizontal.averaging.lead import Averaging
from covey.horizontal.private.agreement import count_units, declare
from covey.horizontal.private.foresight import check_width, foresee
from covey.privacy.clipping import WITHIN, Clip
from covey.privacy.spending import MOST_BATCHES, Spending

FIRST_CLIP = 1.0
# Of the norms, that the bound follows. Clipping half of the records would skew probabilities.
QUANTILES = {"node": 0.5, "record": 0.8, "person": 0.8}
FULL_BATCH = 8192  # units a sum; more would take longer and gain nothing
ADAM_RATE, MOMENTUM, MEMORY = 0.5, 0.8, 0.99  # the rate is relative to a tensor's first size
LEAST_SIZE = 0.02


@dataclass(frozen=True, kw_only=True)
class PrivateTraining(Averaging):
    units: float  # that train, at all sites; noisy
    score: Callable[[Checkpoint], Line] = lambda state: {}  # once, at the end

    def __post_init__(self) -> None:
        plan = self.sums.plan
        self.sums.preamble["batches"] = _batches(
            plan.manifest.job, self.units, len(plan.manifest.names)
        )
        check_width(plan, self.sums.preamble, self._parts())  # so that `covey check` refuses too

    def step(self, state: Checkpoint) -> Line:
        line = super().step(state)
        if state.done:
            with self.sums.optional(True) if self._job.tolerates_absence else nullcontext():
                line |= (scores := self.score(state))
                state.notes["kept"] |= scores
            spending = Spending.read(
                self._job, self.sums.plan.turns(self._job.rounds), self.sums.preamble
            )
            state.notes["protection"] = guarantee(self.sums.plan, spending, state.round)
        return line

    @property
    def _each(self) -> float:
        """Units at a node, on average."""
        return 1 if self._job.unit == "node" else self.units / len(self.sums.plan.manifest.names)

    def _parts(self) -> dict[str, Part]:
        length = self._each / self.sums.preamble["batches"]
        parts = {name: part._replace(length=length) for name, part in self.terms.parts().items()}
        return parts | {WITHIN: Part("update")}

    def _round(self, state: Checkpoint, weights: Arrays, lr: float) -> tuple[Arrays, Line]:
        job = self._job
        bound = state.notes.setdefault("clip", job.privacy.clip or FIRST_CLIP)
        clip = Clip(bound, adaptive=job.privacy.clip is None)
        total = self._ask(state, weights, {"lr": lr, "clip": clip.bound}, self._parts())
        sums = {name: total.parts[name] for name in self.terms.parameters}
        nodes = len(total.counted)
        units = nodes * self._each
        if job.algorithm == "fedsgd":
            units /= self.sums.preamble["batches"]
            changes = self._adam(state, {name: values / units for name, values in sums.items()})
            weights = weights | {
                n: (weights[n] + changes[n]).astype(weights[n].dtype) for n in sums
            }
        elif job.noises_each_step:
            units *= job.training.epochs
            weights = self._moved(state, weights, sums, nodes)
        else:
            weights = self._moved(state, weights, sums, nodes * clip.scale)
        if clip.adaptive:
            within = clip.within(float(total.parts[WITHIN]), units)
            state.notes["clip"] = clip.moved(within, QUANTILES[job.unit], state.round)
        return weights, {"nodes": nodes, "clip": clip.bound}

    def _adam(self, state: Checkpoint, gradients: Arrays) -> Arrays:
        """Kingma and Ba 2015.

        Steps shrink to nothing by the last round, which averages the noise.
        """
        first, second = (state.arrays.setdefault(name, {}) for name in ("momentum", "squares"))
        rate, changes = ADAM_RATE * (1 - (state.round - 1) / self._job.rounds), {}
        for name, gradient in gradients.items():
            first[name] = np.asarray(MOMENTUM * first.get(name, 0) + (1 - MOMENTUM) * gradient)
            second[name] = np.asarray(MEMORY * second.get(name, 0) + (1 - MEMORY) * gradient**2)
            direction = first[name] / (1 - MOMENTUM**state.round)
            direction /= np.sqrt(second[name] / (1 - MEMORY**state.round)) + 1e-30
            size = max(math.sqrt(np.square(self.terms.start[name]).mean()), LEAST_SIZE)
            changes[name] = -rate * size * direction
        return changes


def declare_tensors(sums: Sum, notes: dict[str, Any]) -> float:
    """A job on tensors asks nothing but how many records there are. Returns that, noisy."""
    counts = sums.plan.manifest.job.unit != "node"
    foresee(sums.plan)
    declare(sums, ["rows"] if counts else [])
    if "units" not in notes:
        notes["units"] = count_units(sums) if counts else len(sums.plan.manifest.names)
    return float(notes["units"])


def guarantee(plan: Plan, spending: Spending, rounds: int) -> dict[str, object]:
    """What a run has spent. Someone who sees only the model faces the colluders' noise too."""
    job, turns = plan.manifest.job, plan.turns(rounds)
    groups = [*plan.everyone, *plan.groups(Query(TRAIN, 1))]
    shares = [
        (g.fewest, g.fewest - g.colluders if job.noise == "distributed" else 1) for g in groups
    ]
    alone = job.noises_each_step or job.mixes  # then a model can bear one node's noise only
    excess = 1 if alone else min(excess_of(job.noise, *share) for share in shares)
    spent = round(spending.epsilon(turns), 6)
    return {
        "epsilon": spent,
        "epsilon_coordinator": None if job.noise == "central" else spent,
        "epsilon_model": round(spending.epsilon(turns, math.sqrt(excess)), 6)
        if excess > 1
        else spent,
        "delta": job.privacy.delta,
        "unit": job.unit,
        "noise": job.noise,
    }


def _batches(job: Job, units: float, sites: int) -> int:
    """Into how many Poisson batches each node's units fall."""
    if job.unit == "node":
        return 1
    if job.noises_each_step:
        wanted = round(units / sites / job.training.batch)
    else:
        wanted = math.floor(units * min((job.cohort or sites) / sites, 1) / FULL_BATCH)
    return min(max(wanted, 1), MOST_BATCHES)
