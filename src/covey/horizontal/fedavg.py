"""Federated averaging (McMahan et al. 2017): minimises Σ p_k F_k(w) over a sampled cohort.

Each node runs SGD from the global weights, and the weighted mean of their changes is applied.
The coordinator learns that mean, the total weight and the mean training loss.
"""

import math
from dataclasses import dataclass

import numpy as np

from covey.aggregate.encoding import Part, layout
from covey.aggregate.sum import LostRoundError, Sum
from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import DivergedError, require
from covey.core.task import TRAIN, Block, Contribution, Query, Watcher
from covey.core.wire import Array, Arrays
from covey.horizontal.rounds import Evaluate
from covey.learn.trainer import Trainer

FIRST_LR, LOWEST_LR = 0.1, 1e-5  # where the job sets none
# A round diverged if its training loss is this many times the untrained model's.
BLOWN_UP, BLOWN_UP_ANY_LOSS = 10, 1e4
GAIN = 1e-3  # the share by which the loss must fall to renew the job's patience
# No tensor's name starts with a dot.
EXTRAS = {".weight": Part("update"), ".losses": Part("update", (2,))}


@dataclass(frozen=True)
class FedAvgNodes:
    trainer: Trainer
    weights: Array | None  # by node; None weighs by rows

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        return self.trainer.blocks(block.nodes)

    def contribute(self, query: Query, block: Block) -> Contribution:
        require(query.name == TRAIN, "the query is not one of this task's")
        updates, losses = self.trainer.train(query, block)
        rows = np.array([self.trainer.rows[node] for node in block.nodes])
        weights = rows if self.weights is None else self.weights[block.nodes] * (rows > 0)
        parts = updates | {".weight": np.ones(len(rows)), ".losses": losses}
        return Contribution(parts, weights.astype(np.float64))


@dataclass(frozen=True)
class FedAvg:
    sums: Sum
    start: Arrays
    evaluate: Evaluate | None
    watcher: Watcher
    guessing_loss: float | None = None  # of a model that knows nothing, where that is known

    def step(self, state: Checkpoint) -> Line:
        """Leaves the model to keep in `state.arrays["kept"]`."""
        chosen_lr = self.sums.plan.manifest.job.training.lr
        lr = state.notes.setdefault("lr", chosen_lr or FIRST_LR)
        kept = state.arrays.setdefault("kept", self.start)
        try:
            line = self._average(state, state.arrays.get("weights", kept), lr)
        except LostRoundError:
            if state.done and "kept" not in state.notes:
                raise
            return {"nodes": 0}
        except DivergedError as error:
            if chosen_lr or lr / 4 < LOWEST_LR or (state.done and "kept" not in state.notes):
                raise DivergedError(
                    f"Training diverged in round {state.round}. {error} Lower the learning rate, "
                    f"training.lr (now {lr:g}), or look for extreme values in the data."
                ) from None
            self.watcher.notice(f"Round {state.round} diverged; going on with lr = {lr / 4:g}.")
            state.notes["lr"] = lr / 4
            state.arrays["weights"] = kept if self._selecting else self.start
            return {"nodes": 0}
        self._select(state, line)
        return line

    def _average(self, state: Checkpoint, weights: Arrays, lr: float) -> Line:
        query = Query(TRAIN, state.round, {"lr": lr}, weights)
        total = self.sums.total(query, layout("update", weights) | EXTRAS)
        line: Line = {"nodes": len(total.counted)}
        if mass := float(total.parts[".weight"]):
            first, line["train_loss"] = (total.parts[".losses"] / mass).tolist()
            self._check_loss(state, first, line)
            weights = {
                name: _moved(values, total.parts[name], mass) for name, values in weights.items()
            }
        else:
            self.watcher.notice(f"No node in round {state.round} had rows; the model is unchanged.")
        if self.evaluate:
            line |= self.evaluate(weights, state.round)
        state.arrays["weights"] = weights
        return line

    def _check_loss(self, state: Checkpoint, first: float, line: Line) -> None:
        untrained = state.notes.setdefault("untrained_loss", max(first, self.guessing_loss or 0))
        # One extreme row weighs more in a small cohort.
        sampling = len(self.sums.plan.manifest.names) / line["nodes"]
        factor = BLOWN_UP * sampling if self.guessing_loss else BLOWN_UP_ANY_LOSS
        if line["train_loss"] > factor * untrained > 0:
            raise DivergedError(f"The loss rose from {untrained:.3g} to {line['train_loss']:.3g}.")

    @property
    def _selecting(self) -> bool:
        """Held-out rows choose the model. A user's test set does so only if asked to."""
        job = self.sums.plan.manifest.job
        return bool(self.evaluate and (job.data or job.patience))

    def _select(self, state: Checkpoint, line: Line) -> None:
        best = state.notes.get("kept", {"loss": math.inf})
        if not self._selecting or line["loss"] < best["loss"]:
            state.arrays["kept"] = state.arrays["weights"]
            state.notes["kept"] = line | {"round": state.round}
        if patience := self.sums.plan.manifest.job.patience:
            round, loss = state.notes.setdefault("last_gain", [state.round, line["loss"]])
            if line["loss"] < loss - GAIN * abs(loss):
                state.notes["last_gain"] = [state.round, line["loss"]]
            elif state.round - round >= patience:
                state.done = True


def _moved(weights: Array, total: Array, mass: float) -> Array:
    """weights + total / mass, in the total's own memory where the types allow."""
    total = np.asarray(total, np.result_type(total, weights))
    total /= mass
    total += weights
    return total.astype(weights.dtype, copy=False)
