"""The operator's step of sharing ADMM (Boyd et al. 2011, section 7.3), in its primal-dual form.

Each device moves from its schedule against the price, by `stride · size · price`, to the nearest
feasible schedule; the stride is 1/ρ. The operator foresees the next total and prices that.

Plain ADMM foresees as if every device could follow every price, and crawls once most are at a
limit. Here the portfolio's response is learned from successive totals, by damped BFGS‡.

A long stride moves the schedules quickly, and a short one the price. So ρ balances the residuals in
money‡: what the devices may still gain in the rounds that are left, against how far the load is
from fitting the price. Neither method has a proof of convergence, which is one reason why the best
round is kept and not the last.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from covey.core.wire import Array, Arrays
from covey.energy.dispatch.goals import Goal

DAMPING = 0.3  # the least that one round leaves of the response in any direction
FAINTEST = 0.01  # response, as a share of plain ADMM's
FORGETTING = 0.1  # a round, back toward plain ADMM
TUNING, FARTHEST = 0.3, 100.0  # the share of a correction to log ρ that is taken; ρ's range
PACE = 0.5  # the share of a round's gain that each later round is expected to repeat
SPELL = 30  # rounds, at the end of which the load should fit the price
CAUTION, MEMORY = 0.2, 0.8  # of recent overloads: the margin that is kept, and what a round retains
TINY = 1e-12  # money
INNER_STEPS = 60
SETTLED = 2e-3  # of the devices' size


@dataclass(eq=False)
class Pricing:
    reach: Array  # [steps] kW: the size of the devices that can move
    price: Array  # [steps]
    stride: Array  # scalars, as arrays for the checkpoint
    first_stride: Array
    velocity: Array  # [steps]: the last change of the load, for a stride of 1
    response: Array  # [steps, steps]: velocity lost to a rise in price, scaled by √reach twice
    excess: Array  # [steps] kW: a running mean of recent overloads

    @classmethod
    def opening(cls, goal: Goal, load: Array, reach: Array) -> Self:
        reach = np.maximum(reach, reach.max() / 20)  # a step where nothing moves needs a price too
        price, first = goal.opening(load, reach)
        stride, steps = np.array(first), len(load)
        return cls(reach, price, stride, stride, np.zeros(steps), np.eye(steps), np.zeros(steps))

    @classmethod
    def restored(cls, saved: Arrays) -> Self:
        saved = {"excess": np.zeros_like(saved["price"])} | saved  # earlier releases kept none
        return cls(*(saved[field.name] for field in fields(cls)))

    def saved(self) -> Arrays:
        return {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}

    def quote(self, goal: Goal, load: Array) -> Array:
        """The price that the goal would put on the load which that very price brings about."""
        root, rate = np.sqrt(self.reach), 1 / (self.stride * self.reach)
        response = self.stride * self.response * np.outer(root, root)
        drifted = load + self.stride * self.velocity + CAUTION * self.excess
        price = ahead = self.price
        for step in range(INNER_STEPS):  # accelerated proximal gradient
            foreseen = drifted - response @ (ahead - self.price)
            last, price = price, goal.reprice(ahead, foreseen, rate)
            ahead = price + step / (step + 3) * (price - last)
        return price

    def learn(self, price: Array, change: Array) -> bool:
        """It returns whether load and price have settled."""
        root, velocity = np.sqrt(self.reach), change / self.stride
        rise = price - self.price
        if self.velocity.any():
            self._update(root * rise, (self.velocity - velocity) / root)
        # A short stride must not pass for rest.
        moving = np.abs(velocity / self.reach).max() * max(self.stride, self.first_stride / 10)
        unrest = max(moving, np.abs(self.stride * rise).max())
        self.price, self.velocity = price, velocity
        return bool(unrest <= SETTLED)

    def tune(self, goal: Goal, load: Array, gain: float, round: int, last: int) -> None:
        """`gain` is the money that the devices saved in this round, at its price."""
        if round == 1:  # the first price is a guess, which says nothing of ρ or of the margin
            return
        self.excess = MEMORY * self.excess + (1 - MEMORY) * goal.overload(load)
        left = min(SPELL - (round - 1) % SPELL, last - round + 1)
        ratio = max(gain, TINY) * left * PACE / max(goal.mismatch(self.price, load), TINY)
        ends = self.first_stride / FARTHEST, self.first_stride * FARTHEST
        self.stride = np.clip(self.stride * np.clip(ratio, 1 / 4, 4) ** TUNING, *ends)

    def _update(self, rise: Array, fall: Array) -> None:
        expected = self.response @ rise
        if (curve := rise @ expected) * self.stride**2 <= 1e-18 * self.reach.sum():
            return
        if rise @ fall < DAMPING * curve:
            trust = (1 - DAMPING) * curve / (curve - rise @ fall)
            fall = trust * fall + (1 - trust) * expected
        update = np.outer(fall, fall) / (rise @ fall) - np.outer(expected, expected) / curve
        values, axes = np.linalg.eigh(self.response + update)
        self.response = (axes * np.clip(values, FAINTEST, 1) ** (1 - FORGETTING)) @ axes.T
