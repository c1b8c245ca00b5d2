"""What the operator wants of the portfolio's load, as a convex cost.

Loads are [steps] of kW. A price is [steps] of money for a step at 1 kW.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from covey.core.energy.dispatch import Dispatch
from covey.core.errors import UserError
from covey.core.wire import Array
from covey.energy.dispatch.horizon import Horizon

# Defaults that put the goal before wear. See each goal for the unit.
PEAK_PENALTY, MISS_PENALTY, OVERLOAD_PRICES = 10.0, 100.0, 20.0
OVERLOAD_SPREADS = 3.0  # in tuning ρ, an overload costs this many deviations of the price
MARGIN = 2e-4  # of the limit: ADMM meets a bound from both sides, so it aims just inside


class Goal(ABC):
    @abstractmethod
    def cost(self, load: Array) -> float: ...

    @abstractmethod
    def reprice(self, price: Array, load: Array, rate: Array) -> Array:
        """The dual step: `price + rate · load`, through the proximal map of the conjugate."""

    @abstractmethod
    def mismatch(self, price: Array, load: Array) -> float:
        """Money: how far the load is from one that the goal would put this price on."""

    def overload(self, load: Array) -> Array:
        """[steps] kW beyond a limit, with its sign."""
        return np.zeros(len(load))

    @abstractmethod
    def opening(self, load: Array, reach: Array) -> tuple[Array, float]:
        """A first price and a first 1/ρ. `reach` is the size of the devices that can move."""

    def figures(self, before: Array, after: Array) -> dict[str, float]:
        return {}

    def columns(self, load: Array) -> dict[str, Array]:
        """For dispatch.csv."""
        return {}


@dataclass(frozen=True, eq=False)
class Peak(Goal):
    penalty: float  # money a kW

    def cost(self, load: Array) -> float:
        return self.penalty * float(load.max())

    def reprice(self, price: Array, load: Array, rate: Array) -> Array:
        """The steps above some level share the penalty."""
        wanted = price + rate * load
        order = np.argsort(-wanted / rate)
        level = ((np.cumsum(wanted[order]) - self.penalty) / np.cumsum(rate[order])).max()
        return np.asarray(np.maximum(wanted - rate * level, 0))

    def mismatch(self, price: Array, load: Array) -> float:
        return self.cost(load) - float(price @ load)

    def opening(self, load: Array, reach: Array) -> tuple[Array, float]:
        needed = np.clip((load.max() - load.mean()) / reach.mean(), 1e-3, 1)
        return np.zeros(len(load)), float(needed * len(load) / 2 / self.penalty)


@dataclass(frozen=True, eq=False)
class Track(Goal):
    target: Array
    weight: Array  # money for a step's squared kW; 0 outside the window
    hours: float

    def cost(self, load: Array) -> float:
        return float(self.weight @ (load - self.target) ** 2) / 2

    def reprice(self, price: Array, load: Array, rate: Array) -> Array:
        return np.asarray(
            (price + rate * (load - self.target)) * self.weight / (self.weight + rate)
        )

    def mismatch(self, price: Array, load: Array) -> float:
        held = self.weight > 0
        wrong = (self.weight * (load - self.target) - price)[held]
        return float(wrong @ (wrong / self.weight[held])) / 2

    def opening(self, load: Array, reach: Array) -> tuple[Array, float]:
        return np.zeros(len(load)), float(5 / (self.weight * reach)[self.weight > 0].mean())

    def figures(self, before: Array, after: Array) -> dict[str, float]:
        held = self.weight > 0
        return _shortfall((before - self.target)[held], (after - self.target)[held], self)

    def columns(self, load: Array) -> dict[str, Array]:
        target = np.where(self.weight > 0, self.target, np.nan)
        return {"target_kw": target, "shortfall_kw": load - target}


@dataclass(frozen=True, eq=False)
class Cost(Goal):
    price: Array
    limit: float  # infinite if there is none
    penalty: float  # money for a step at 1 kW over the limit
    hours: float

    def cost(self, load: Array) -> float:
        return float(self.price @ load + self.penalty * np.abs(self.overload(load)).sum())

    def reprice(self, price: Array, load: Array, rate: Array) -> Array:
        toll, room = price - self.price + rate * load, rate * self.limit * (1 - MARGIN)
        toll = np.clip(toll - np.clip(toll, -room, room), -self.penalty, self.penalty)
        return np.asarray(self.price + toll)

    def mismatch(self, price: Array, load: Array) -> float:
        """A toll belongs only where the feeder is just full."""
        toll, overload = price - self.price, np.abs(self.overload(load))
        tolled = toll != 0
        full = np.sign(toll[tolled]) * self.limit * (1 - MARGIN)
        off = np.abs(toll[tolled] * (load[tolled] - full)).sum()
        return float(off + OVERLOAD_SPREADS * self._spread * overload.sum())

    def opening(self, load: Array, reach: Array) -> tuple[Array, float]:
        return np.full(len(load), self.price.mean()), 0.8 / self._spread

    def figures(self, before: Array, after: Array) -> dict[str, float]:
        bills = {"cost_before": float(self.price @ before), "cost": float(self.price @ after)}
        missed = _shortfall(self.overload(before), self.overload(after), self)
        return bills | (missed if self.limit < np.inf else {})

    def columns(self, load: Array) -> dict[str, Array]:
        missed = {"shortfall_kw": self.overload(load)} if self.limit < np.inf else {}
        return {"price": self.price / self.hours, **missed}

    @property
    def _spread(self) -> float:
        return max(float(self.price.std()), self.penalty * 1e-3)

    def overload(self, load: Array) -> Array:
        return np.asarray(load - np.clip(load, -self.limit, self.limit))


def goal_of(settings: Dispatch, horizon: Horizon, before: Array, reach: Array) -> Goal:
    hours = horizon.hours
    if settings.price:
        price = horizon.series(settings.price)
        penalty = settings.penalty or OVERLOAD_PRICES * float(np.abs(price).max()) or 1.0
        return Cost(price * hours, settings.limit or np.inf, penalty * hours, hours)
    if wanted := settings.target or settings.change:
        if not (held := horizon.within(settings.window)).any():
            raise UserError(f"dispatch.window holds no whole step of {horizon.step} minutes.")
        # At the margin, a miss as large as all the devices costs the penalty for each kWh.
        weight = held * (settings.penalty or MISS_PENALTY) * hours / reach.max()
        return Track(horizon.series(wanted) + before * bool(settings.change), weight, hours)
    return Peak(settings.penalty or PEAK_PENALTY)


def _shortfall(before: Array, after: Array, goal: Track | Cost) -> dict[str, float]:
    return {
        "shortfall_before_kwh": float(np.abs(before).sum() * goal.hours),
        "shortfall_kwh": float(np.abs(after).sum() * goal.hours),
        "shortfall_kw": float(np.abs(after).max()),
    }
