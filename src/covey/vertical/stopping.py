"""When to stop training, and which round to keep."""

import math

from covey.core.errors import DivergedError
from covey.vertical.rows import Rows
from covey.vertical.seat import Seat


class Stopping:
    """It lives in the checkpoint, under `name`. With no held-out rows, the last round is best."""

    def __init__(self, seat: Seat, rows: Rows, name: str) -> None:
        self._job = seat.job
        self._checkpoint = seat.store.checkpoint
        self._judges = rows.held_out > 0
        self._best = self._checkpoint.notes.setdefault(name, {"round": 0, "loss": None})

    @property
    def best_round(self) -> int:
        return int(self._best["round"])

    @property
    def done(self) -> bool:
        rounds, patience = self._checkpoint.round, self._job.patience
        return rounds >= self._job.rounds or bool(patience and rounds - self.best_round >= patience)

    def observe(self, loss: float) -> bool:
        """Whether the round that is about to be committed is the best so far."""
        if not math.isfinite(loss):
            raise DivergedError("Training diverged. Lower training.lr.", "training diverged")
        if better := not (self._judges and self.best_round) or loss < self._best["loss"]:
            self._best.update(round=self._checkpoint.round + 1, loss=loss)
        return bool(better)
