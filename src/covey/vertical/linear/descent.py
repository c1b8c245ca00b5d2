"""The loop of a linear fit. It minimises Σ loss + penalty/2 · |weights|², the intercept free.

Each party first whitens its own columns, which leaves L-BFGS only the correlations between parties
to discover, and so no learning rate to tune.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from covey.core.errors import UserError, require
from covey.core.wire import Array, Arrays, parsed
from covey.vertical.linear.dealer import MAX_OUTPUT_VALUES, MAX_ROWS
from covey.vertical.linear.encrypted import Encrypted
from covey.vertical.linear.goal import Form, Goal, Way
from covey.vertical.linear.search import Search
from covey.vertical.linear.shared import Shared
from covey.vertical.linear.sizes import MAX_INPUTS
from covey.vertical.seat import Seat

LOGIT_VARIANCE = 4.0  # that a wary penalty expects of one party's term
DAMPING = 1e-9  # a row; it makes repeated columns solvable and leaves the optimum where it is


async def fit(
    seat: Seat, x: Array, goal: Goal | None, intercept: bool, name: str = "fit"
) -> Arrays:
    """The label holder brings the `goal`, and one party the `intercept`."""
    if goal:
        await seat.post.send(seat.cast.hosts, "form", (form := goal.form).model_dump())
    else:
        form = parsed(Form, (await seat.post.receive(seat.cast.holder, "form")).header)
    _check_size(x, form)
    penalty = _usual_penalty(x, form) if seat.job.model.penalty is None else seat.job.model.penalty
    basis = Whitening(x, form.curvature, penalty / len(x) + DAMPING, intercept)

    async def open_way() -> Way:
        z = basis.apply(x)
        if goal and not seat.cast.hosts:
            return _Alone(z, goal)
        way = Encrypted if seat.job.aggregation == "paillier" else Shared
        return await way.open(seat, z, form, goal)

    return basis.weights(await _Descent(seat, basis, form, goal, name).run(open_way))


class Whitening:
    def __init__(self, x: Array, curvature: float, ridge: float, intercept: bool) -> None:
        self._mean, self._intercept = x.mean(0), curvature**-0.5 * np.ones(int(intercept))
        centred, identity = x - self._mean, np.eye(x.shape[1])
        hessian = curvature * centred.T @ centred / len(x) + ridge * identity
        self._forward = np.linalg.inv(np.linalg.cholesky(hessian))
        self.ridge = np.pad(ridge * self._forward @ self._forward.T, (0, int(intercept)))

    def apply(self, x: Array) -> Array:
        """[inputs, rows], the intercept last."""
        constant = self._intercept[:, None].repeat(len(x), 1)
        return np.vstack([self._forward @ (x - self._mean).T, constant])

    def weights(self, point: Array) -> Arrays:
        own, intercept = np.split(point, [len(self._mean)])
        weight = own.T @ self._forward
        return {"weight": weight, "bias": self._intercept @ intercept - weight @ self._mean}


@dataclass
class _Descent:
    seat: Seat
    basis: Whitening
    form: Form
    goal: Goal | None
    name: str  # of its state in the checkpoint

    def __post_init__(self) -> None:
        fresh = {"gradients": np.zeros((0, len(self.basis.ridge), self.form.outputs))}
        self._state = self.seat.store.checkpoint.arrays.setdefault(self.name, fresh)
        self._searches: list[Search] = []
        if self.goal:
            rows, squares = self.goal.labels.shape[1], self.form.curve == "square"
            self._floor = self.goal.floor.mean(1)
            self._searches = [Search(rows, squares) for _ in range(self.form.outputs)]
            for epoch in range(len(self._state["gradients"])):
                self._observe(self._state[f"totals {epoch}"])

    async def run(self, open_way: Callable[[], Awaitable[Way]]) -> Array:
        way = None
        while True:
            point, final = await self._next_point()
            if final:
                return point
            way = way or await open_way()
            totals = await way.total(self._measure(point, *await way.gradient(point)))
            line = {}
            if self.goal:
                self._state[f"totals {len(totals) - 2}"] = totals
                self._observe(totals)
                loss = sum(search.loss for search in self._searches)
                line["train_loss"] = float(2 * loss if self.form.curve == "square" else loss)
            await self.seat.commit(line)

    async def _next_point(self) -> tuple[Array, bool]:
        seat, gradients = self.seat, self._state["gradients"]
        if seat.leads:
            converged = all(search.done for search in self._searches)
            final = converged or len(gradients) >= seat.job.rounds
            if final and not converged:
                seat.watcher.notice("The fit has not converged yet. Raise training.rounds.")
            mixture = np.stack(
                [s.point if final and not s.done else s.trial for s in self._searches], 1
            )
            await seat.post.send(seat.cast.hosts, "fitted" if final else "trial", mixture=mixture)
        else:
            letter = await seat.post.receive(seat.cast.holder, "trial", "fitted")
            final = letter.kind == "fitted"
            require(final or len(gradients) < seat.job.rounds, "the round is not one of the job's")
            mixture = letter.array("mixture", "<f8", len(gradients), self.form.outputs)
        return np.einsum("tik,tk->ik", gradients, mixture), final

    def _measure(self, point: Array, slope: Array, bend: Array) -> Array:
        """This party's part of the loss, and of the new gradient's product with each gradient."""
        pull = self.basis.ridge @ point
        gradients = np.concatenate([self._state["gradients"], [slope + pull]])
        self._state["gradients"] = gradients
        # The first gradient is taken at zero, so it is the loss's whole linear term.
        linear = {"sigmoid": gradients[0], "shifted": 0.0}.get(
            self.form.curve, (gradients[0] + slope) / 2
        )
        loss = bend + (point * (linear + pull / 2)).sum(0)
        return np.vstack([loss, np.einsum("tik,ik->tk", gradients, gradients[-1])])

    def _observe(self, totals: Array) -> None:
        for search, floor, column in zip(self._searches, self._floor, totals.T, strict=True):
            search.observe(column[0] + floor, column[1:])


@dataclass(frozen=True)
class _Alone:
    z: Array
    goal: Goal

    async def gradient(self, point: Array) -> tuple[Array, Array]:
        z, (curve, labels) = point.T @ self.z, (self.goal.curve, self.goal.labels)
        if curve == "square":
            slopes, bends = z - labels, 0 * z
        else:
            slopes, bends = np.tanh(z / 2) / 2, np.logaddexp(z / 2, -z / 2)
            if curve == "shifted":
                z += labels
                labels, bends = np.tanh(z / 2) / 2, bends - np.logaddexp(z / 2, -z / 2)
            slopes -= labels
        return self.z @ slopes.T / z.shape[1], bends.mean(1)

    async def total(self, values: Array) -> Array:
        return values


def _usual_penalty(x: Array, form: Form) -> float:
    """As in a horizontal job, unless many inputs could be fitted to noisy or scarce labels."""
    if form.curve == "square":
        return float(form.wary)
    return max(1.0, x.var(0).sum() / LOGIT_VARIANCE) if form.wary else 1.0


def _check_size(x: Array, form: Form) -> None:
    rows, inputs = x.shape
    if inputs >= MAX_INPUTS or rows > MAX_ROWS or rows * form.outputs > MAX_OUTPUT_VALUES:
        raise UserError(
            f"This party has {rows:,} rows of {inputs:,} inputs, for {form.outputs} outputs. The "
            f"linear model takes under {MAX_INPUTS:,} inputs, {MAX_ROWS:,} rows, and "
            f"{MAX_OUTPUT_VALUES:,} rows times outputs. "
            "Put columns in data.ignore, or use fewer rows.",
            "its table is too large for the linear model",
        )
