"""Notices a round that has wrecked the model, and undoes it.

One such round may be a site's doing, and is rolled back. If they keep coming the rate is at fault:
Covey lowers a rate that it chose, and gives up on the user's.
"""

from dataclasses import dataclass

from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import DivergedError
from covey.core.task import Watcher
from covey.core.wire import Arrays
from covey.horizontal.averaging.terms import Terms

SERVER = "server "  # before the name of the algorithm's state, in a checkpoint
LOWEST_LR = 1e-5  # that a rate which the job leaves open may fall to
# A loss of this many times the untrained model's is a wreck.
BLOWN_UP, BLOWN_UP_ANY_LOSS = 10, 1e4
EARLY = 5  # rounds, within which a wreck is put down to the rate
PERSISTENT, OFTEN = 3, 0.25  # wrecks, and their share of the rounds, that end a run
KEPT_VALUES = 1 << 22  # of a model whose last version is worth a place in every checkpoint


def check_training(
    state: Checkpoint, first: float, mean: float, guessing: float | None, sampling: float
) -> None:
    """One extreme row weighs more in a small cohort, by the factor `sampling`."""
    untrained = state.notes.setdefault("untrained_loss", max(first, guessing or 0))
    if mean > (BLOWN_UP * sampling if guessing else BLOWN_UP_ANY_LOSS) * untrained > 0:
        raise DivergedError(f"The loss rose from {untrained:.3g} to {mean:.3g}.")


def check_scores(state: Checkpoint, line: Line) -> None:
    usual = max(state.notes.get("sound_losses", [0]))
    if line.get("loss", 0) > BLOWN_UP * usual > 0:
        raise DivergedError(f"The held-out loss rose from {usual:.3g} to {line['loss']:.3g}.")


def accept(state: Checkpoint, before: Arrays, weights: Arrays, line: Line) -> None:
    """An unscored model shows that it is wrecked only in the next round, so the last one stays."""
    state.arrays["weights"] = weights
    state.arrays.pop("previous", None)
    if "loss" in line:
        first = state.notes.get("sound_losses", [line["loss"]])[0]
        state.notes["sound_losses"] = [first, line["loss"]]
    elif sum(array.size for array in before.values()) <= KEPT_VALUES:
        state.arrays["previous"] = before


@dataclass(frozen=True)
class Recovery:
    terms: Terms
    state: Checkpoint
    watcher: Watcher
    selecting: bool  # whether the kept model is the best so far, and not just the last

    def after(self, error: DivergedError) -> None:
        """All that the algorithm remembers goes too, at the server and at the nodes."""
        job, state, notes = self.terms.job, self.state, self.state.notes
        wrecks = notes["wrecks"] = [*notes.get("wrecks", []), state.round]
        persistent = len(wrecks) >= PERSISTENT and len(wrecks) > OFTEN * state.round
        recent = state.round <= EARLY or any(state.round - r <= EARLY for r in wrecks[:-1])
        untrained = state.done and state.round <= 2 * len(wrecks)
        if job.simulation.attackers:
            self._roll_back(error)
        # Under proofs the loss alone is unproved, so a liar must not set the rate with it.
        elif job.kind != "client" and not (job.training.lr or job.proves) and recent:
            self._start_over(error)
        elif persistent or untrained:
            raise self._failure(error)
        else:
            self._roll_back(error)
        notes["since"] = state.round + 1
        for key in self.terms.algorithm.remembers:
            state.arrays.pop(SERVER + key, None)

    def _roll_back(self, error: DivergedError) -> None:
        state, arrays = self.state, self.state.arrays
        self.watcher.notice(f"Round {state.round} wrecked the model, and is rolled back. {error}")
        arrays["weights"] = arrays.pop("previous", arrays.get("weights", arrays["kept"]))
        state.notes.setdefault("kept", {"round": 0})
        if not self.selecting:
            arrays["kept"] = arrays["weights"]

    def _start_over(self, error: DivergedError) -> None:
        state, lr = self.state, self.state.notes["lr"] / 4
        if lr < LOWEST_LR or (state.done and "kept" not in state.notes):
            raise self._failure(error)
        self.watcher.notice(f"Round {state.round} diverged; going on with lr = {lr:g}.")
        state.notes["lr"] = lr
        state.arrays["weights"] = state.arrays["kept"] if self.selecting else self.terms.start
        state.arrays.pop("previous", None)
        state.notes.pop("sound_losses", None)

    def _failure(self, error: DivergedError) -> DivergedError:
        lr = self.state.notes["lr"]
        remedy = f" Lower the learning rate, training.lr (now {lr:g}),"
        remedy += " or look for extreme values in the data."
        return DivergedError(
            f"Training diverged in round {self.state.round}. "
            f"{error}{remedy * (self.terms.job.kind != 'client')}"
        )
