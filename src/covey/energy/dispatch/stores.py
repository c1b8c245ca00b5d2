"""Every device as one model: a store whose level must stay between a floor and a ceiling.

    level[t] = keep · level[t − 1] + (filling if power[t] > 0 else draining) · power[t]

Levels start at 0. Power is in kW drawn from the grid, and is one signed number a step, so nothing
can charge and discharge at once. Time is the first axis, so that a step is one row of all devices.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from covey.core.wire import Array


@dataclass(frozen=True, eq=False)
class Stores:
    least: Array  # [steps, devices] kW, at most 0
    most: Array  # [steps, devices] kW, at least 0
    floor: Array  # [steps, devices], at the end of each step
    ceiling: Array
    usual: Array  # [steps, devices] kW: what it does when left alone, which is always feasible
    filling: Array  # [devices] level for a step at 1 kW
    draining: Array
    keep: Array  # [devices]
    wear: Array  # [devices] money for a step at −1 kW
    size: Array  # [devices] kW: how far it moves for a given price, relative to the others

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = (field.name for field in fields(cls))
        return cls(*(np.concatenate([getattr(p, name) for p in parts], -1) for name in names))

    def take(self, devices: Array) -> Self:
        return type(self)(*(getattr(self, f.name).take(devices, -1) for f in fields(self)))

    def worn(self, power: Array) -> Array:
        """[devices] money."""
        worn: Array = self.wear * np.maximum(-power, 0).sum(0)
        return worn

    def feasible(self, inflow: Array) -> Array:
        """The power that follows `inflow` wherever every limit, now and later, can still be met."""
        lowest, highest = self.draining * self.least, self.filling * self.most
        floor, ceiling = self.floor.copy(), self.ceiling.copy()
        for t in range(len(floor) - 1, 0, -1):
            np.maximum(floor[t - 1], (floor[t] - highest[t]) / self.keep, out=floor[t - 1])
            np.minimum(ceiling[t - 1], (ceiling[t] - lowest[t]) / self.keep, out=ceiling[t - 1])
        inflow, level = np.minimum(np.maximum(inflow, lowest), highest), np.zeros(len(self.keep))
        for flow, low, high in zip(inflow, floor, ceiling, strict=True):
            kept = self.keep * level
            level = np.minimum(np.maximum(kept + flow, low), high)
            np.subtract(level, kept, out=flow)
        power = np.maximum(inflow, 0) / self.filling + np.minimum(inflow, 0) / self.draining
        return np.asarray(np.minimum(np.maximum(power, self.least), self.most))
