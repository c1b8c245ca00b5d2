"""Whether guesses recover rows, or only what such rows are like.

A guess recovers a row if it is much nearer to it than the data's mean is, and much nearer to it
than to any other row. The first rules out the average; the second, a class's average, and luck
where rows are dense.
"""

from typing import NamedTuple

import numpy as np

from covey.core.wire import Array

NEARER = 0.5
LUCK = 1e-4  # roughly, that any guess lands so near one row by chance
LONGEST = 10  # units that a column may span, so that a rare tick does not decide either
SURVEYED = 256  # rows whose neighbours are measured


class Match(NamedTuple):
    recovered: int  # distinct rows
    doubtful: bool  # some guess is right, but among rows so coarse that it could be luck
    error: float  # of the best guess, as a root mean square
    mean_error: float  # of guessing the mean, for the same row
    guess: Array
    truth: Array


class Population:
    """Every row that is known, as [rows, values], whether it trained or not."""

    def __init__(self, rows: Array, image: bool = False) -> None:
        self.mean, self._units = rows.mean(0), np.ones(rows.shape[1])
        if not image:  # or one wide column would decide every distance
            self._units = np.maximum(rows.std(0), np.ptp(rows, axis=0) / LONGEST)
            self._units[self._units == 0] = 1
        self._rows = rows = self._placed(rows)
        # Where all values come in steps, as ticks and categories do, a guess can be exact by luck.
        steps = np.diff(np.sort(rows, axis=0), axis=0)
        self._grain = float(steps.min(where=steps > 0, initial=np.inf))
        self._dimensions = self._measure_dimensions()

    def match(self, guesses: Array, truths: Array) -> Match | None:
        """`truths` are the rows behind the update."""
        guesses = guesses[np.isfinite(guesses).all(1)]
        if not len(guesses):
            return None
        shown, guesses, truths = (guesses, truths), self._placed(guesses), self._placed(truths)
        nearest = _squares(guesses, truths).argmin(1)
        errors = np.linalg.norm(guesses - truths[nearest], axis=1)
        baselines = np.linalg.norm(truths[nearest], axis=1).clip(1e-30)
        squares = np.where(self._copies(truths[nearest]), np.inf, _squares(guesses, self._rows))
        rivals = np.sqrt(squares.min(1))
        # In d dimensions, a stray point is t times as near one row as the next with chance t^d.
        tries = len(guesses) * len(truths) / len(self._rows)
        margin = min(NEARER, (LUCK / tries) ** (1 / self._dimensions))
        right = (errors < margin * rivals) & (errors < NEARER * baselines)
        recovered = right & (self._grain < margin * rivals)
        best, root = np.lexsort((errors / baselines, ~recovered))[0], truths.shape[1] ** 0.5
        return Match(
            len(set(nearest[recovered])),
            bool((right & ~recovered).any()),
            float(errors[best] / root),
            float(baselines[best] / root),
            shown[0][best],
            shown[1][nearest[best]],
        )

    def _placed(self, rows: Array) -> Array:
        return np.asarray((rows - self.mean) / self._units)

    def _copies(self, some: Array) -> Array:
        rounding = 1e-12 * np.square(some).sum(1, keepdims=True)
        return np.asarray(_squares(some, self._rows) <= rounding)

    def _measure_dimensions(self) -> float:
        """Often far fewer than the columns.

        The same law gives them, from the distances to each row's two nearest neighbours.
        """
        some, columns = self._rows[:: -(-len(self._rows) // SURVEYED)], self._rows.shape[1]
        squares = np.where(self._copies(some), np.inf, _squares(some, self._rows))
        two = np.sort(squares, axis=1)[:, :2]
        two = two[np.isfinite(two).sum(1) == 2]
        spread = np.log(two[:, -1] / two[:, 0]).mean() / 2 if len(two) else 0
        return float(1 / max(spread, 1 / columns))


def _squares(some: Array, rows: Array) -> Array:
    """[some, rows] of squared distances."""
    lengths = [np.einsum("ij,ij->i", each, each) for each in (some, rows)]
    return np.asarray(np.maximum(lengths[0][:, None] - 2 * some @ rows.T + lengths[1], 0))
