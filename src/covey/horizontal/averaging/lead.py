"""The coordinator's side: ask a cohort, take the algorithm's step, and choose the model to keep."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.aggregate import sparse
from covey.aggregate.encoding import Part
from covey.aggregate.sum import LostRoundError, Sum, Total
from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import DivergedError
from covey.core.job import Job
from covey.core.task import TRAIN, Query, Watcher
from covey.core.wire import Array, Arrays
from covey.horizontal.algorithms.base import Server
from covey.horizontal.averaging.recovery import (
    SERVER,
    Recovery,
    accept,
    check_scores,
    check_training,
)
from covey.horizontal.averaging.steward import Steward
from covey.horizontal.averaging.terms import LOSSES, WEIGH, WEIGHT, Terms
from covey.horizontal.averaging.turnout import Turnout
from covey.horizontal.rounds import Evaluate
from covey.learn.learner import first_lr
from covey.learn.weights import Weights

GAIN = 1e-3  # the share by which the loss must fall to renew the job's patience


@dataclass(frozen=True)
class Averaging:
    sums: Sum
    terms: Terms
    evaluate: Evaluate | None
    watcher: Watcher
    guessing_loss: float | None = None  # of a model that knows nothing, where that is known

    def step(self, state: Checkpoint) -> Line:
        """Leaves the model to keep in `state.arrays["kept"]`."""
        line = self._attempt(state)
        if state.done:
            Steward(self.sums, self.terms, state, self.watcher).settle()
        return line

    def _attempt(self, state: Checkpoint) -> Line:
        lr = state.notes.setdefault("lr", first_lr(self._job))
        before = state.arrays.get("weights", state.arrays.setdefault("kept", self.terms.start))
        try:
            with Steward(self.sums, self.terms, state, self.watcher).unless_wrecked():
                weights, line = self._round(state, before, lr)
                if self.evaluate:
                    lenient = self._job.tolerates_absence
                    with self.sums.optional(state.done) if lenient else nullcontext():
                        line |= self.evaluate(weights, state.round)
                check_scores(state, line)
        except LostRoundError:
            if state.done and "kept" not in state.notes:
                raise
            return {"nodes": 0}
        except DivergedError as error:
            Recovery(self.terms, state, self.watcher, self._selecting).after(error)
            return {"nodes": 0}
        accept(state, before, weights, line)
        self._select(state, line)
        return line

    @property
    def _job(self) -> Job:
        return self.terms.job

    def _round(self, state: Checkpoint, weights: Arrays, lr: float) -> tuple[Arrays, Line]:
        total = self._ask(state, weights, {"lr": lr}, self.terms.parts())
        line: Line = {"nodes": len(total.counted)}
        if not (mass := float(total.parts[WEIGHT])):
            self.watcher.notice(f"No node in round {state.round} had rows; the model is unchanged.")
            return weights, line
        if LOSSES in total.parts:
            first, line["train_loss"] = (total.parts[LOSSES] / mass).tolist()
            sampling = len(self.sums.plan.manifest.names) / line["nodes"]
            if not self._job.proves:  # a cheater could claim a loss that undoes every round
                check_training(state, first, line["train_loss"], self.guessing_loss, sampling)
        return self._moved(state, weights, total.parts, mass), line

    def _ask(
        self, state: Checkpoint, weights: Arrays, header: dict[str, Any], parts: dict[str, Part]
    ) -> Total:
        terms, plan, turnout = self.terms, self.sums.plan, None
        if terms.algorithm.keeps and "mass" not in state.notes:
            state.notes["mass"] = self._weigh_all()
        if terms.stateful:
            turnout = Turnout(state, len(plan.manifest.names))
            groups = plan.groups(Query(TRAIN, state.round))
            header = header | turnout.ask([node for group in groups for node in group.members])
        told = {key: self._remembered(state, key) for key in terms.algorithm.tells}
        arrays = terms.packed(weights, told, state.round)
        steward = Steward(self.sums, terms, state, self.watcher)
        total = steward.total(Query(TRAIN, state.round, header, arrays), parts, weights)
        if turnout:
            turnout.count(total.counted)
        return total

    def _weigh_all(self) -> float:
        return float(self.sums.total(Query(WEIGH), {WEIGHT: Part("statistic")}).parts[WEIGHT])

    def _moved(self, state: Checkpoint, weights: Arrays, totals: Arrays, mass: float) -> Arrays:
        """The weights after the algorithm's step. The totals' memory is used up."""
        terms, algorithm = self.terms, self.terms.algorithm
        means = {}
        for part, name in [*((name, name) for name in weights if name in totals), *terms.vectors()]:
            if part not in means:
                total = sparse.spread(totals[part], weights[name].shape, state.round)
                means[part] = _divided(total, mass, weights[name])
        mean: dict[str, Any] = {key: float(totals[f".{key}"]) / mass for key in algorithm.numbers}
        mean |= {key: terms.trained(means, key) for key in ("update", *algorithm.vectors)}
        memory = {key: self._remembered(state, key) for key in algorithm.remembers}
        share = mass / state.notes["mass"] if "mass" in state.notes else math.nan
        with np.errstate(all="ignore"):
            change = algorithm.step(
                Server(state.round, terms.trained(weights), memory, share), mean
            )
        for key, kept in memory.items():
            state.arrays[SERVER + key] = {n: kept[n].astype(weights[n].dtype) for n in kept}
        moved = dict(weights)
        for name in (name for name in weights if name in means):
            step = change[name] if name in change.arrays else means[name]
            if step is not means[name]:
                step = self._checked(name, weights[name], step, means[name])
            np.add(step, weights[name], out=step)
            moved[name] = step.astype(weights[name].dtype, copy=False)
        return moved

    def _checked(self, name: str, weights: Array, step: Array, plain: Array) -> Array:
        """A copy of a step that is the algorithm's own."""
        if not np.isfinite(step).all():
            raise DivergedError("The server's step is not finite.")
        # A client's arrays do not say which are variances, and those must stay above zero.
        if self._job.kind == "client" and (self.terms.start[name] > 0).all():
            return np.where((weights + step <= 0) & (weights + plain > 0), plain, step)
        return np.array(step)

    def _remembered(self, state: Checkpoint, key: str) -> Weights:
        stored = state.arrays.get(SERVER + key) or self.terms.zeros()
        return self.terms.trained(stored)

    @property
    def _selecting(self) -> bool:
        """Held-out rows choose the model. A user's test set does so only if asked to.

        Private layers fit only the latest shared ones. A site may lie about its scores, so a robust
        job of a stated length keeps its last model.
        """
        job = self._job
        wanted = job.patience or (job.data and not (job.private or job.trust.robust))
        return bool(self.evaluate and wanted and not self.terms.private)

    def _select(self, state: Checkpoint, line: Line) -> None:
        best = state.notes.get("kept", {})
        if "loss" in line:
            better = state.notes["improving"] = line["loss"] < best.get("loss", math.inf)
        # An unscored model gets the benefit of the doubt, if the last scored one was the best.
        else:
            better = "loss" not in best or (state.done and state.notes.get("improving", False))
        if better or not self._selecting:
            state.arrays["kept"] = state.arrays["weights"]
            state.notes["kept"] = line | {"round": state.round}
        if (patience := self._job.patience) and "loss" in line:
            round, loss = state.notes.setdefault("last_gain", [state.round, line["loss"]])
            if line["loss"] < loss - GAIN * abs(loss):
                state.notes["last_gain"] = [state.round, line["loss"]]
            elif state.round - round >= patience:
                state.done = True


def ending_of(notes: dict[str, Any]) -> dict[str, Any]:
    """How training ended, as far as the nodes' own models depend on it."""
    return {"since": notes.get("since", 1), "lr": notes["lr"]}


def _divided(total: Array, mass: float, like: Array) -> Array:
    """In the total's own memory, where the types allow."""
    total = np.asarray(total, np.result_type(total, like))
    total /= mass
    return total
