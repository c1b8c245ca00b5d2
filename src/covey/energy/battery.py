"""One home's battery as a Gymnasium environment, registered as `HomeBattery-v0`.

An episode is a day in hours, from an empty battery. The agent sees the hour, the charge, the price
and this hour's net load, and picks one of a home inverter's modes: 0 stores any surplus and covers
any load, which is the self-consumption rule; 1 only stores; 2 charges and 3 discharges at full
power. The reward is the saving on the hour's bill, less wear.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from covey.core.energy.devices import Battery
from covey.core.sections import Data
from covey.core.wire import Array
from covey.energy.readings import load_readings

HOURS = np.arange(24)
TARIFF = (0.15,) * 7 + (0.25,) * 9 + (0.5,) * 5 + (0.25,) + (0.15,) * 2  # a kWh, from midnight


class HomeBattery(gymnasium.Env[Array, np.int64]):
    def __init__(
        self,
        kwh: float = 10.0,
        kw: float = 5.0,
        efficiency: float = 0.9,
        wear: float = 0.02,
        price: Sequence[float] = TARIFF,
        feed_in: float = 0.05,
        daily_kwh: float | None = None,
        pv_kw: float | None = None,
        meters: str | None = None,
        meter: str | None = None,
        timezone: str | None = None,
    ) -> None:
        """Days are those of a `meter` in the file `meters`, or else synthetic."""
        self.battery = Battery(kwh=kwh, kw=kw, efficiency=efficiency, wear=wear, charge=0.0)
        self.price, self.feed_in = np.array(price, float), float(feed_in)
        if self.price.shape != HOURS.shape:
            raise ValueError("price needs 24 values, one for each hour from midnight")
        if any(o is not None for o in ((daily_kwh, pv_kw) if meters else (meter, timezone))):
            raise ValueError("give meters, meter and timezone, or else daily_kwh and pv_kw")
        self._days = _measured(Path(meters), meter, timezone) if meters else None
        self._daily_kwh = 18.0 if daily_kwh is None else float(daily_kwh)
        self._pv_kw = 3.0 if pv_kw is None else float(pv_kw)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (5,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(4)
        self.load, self.hour, self.stored = np.zeros(24), 0, 0.0  # kW, –, kWh

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.load = self._synthetic() if self._days is None else self.np_random.choice(self._days)
        self.hour, self.stored = 0, 0.0
        return self._observe(), {}

    def step(self, action: np.int64) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        battery, one_way = self.battery, math.sqrt(self.battery.efficiency)
        load = float(self.load[self.hour])
        wanted = (-load, max(-load, 0.0), battery.kw, -battery.kw)[action]
        power = min(max(wanted, -battery.kw), battery.kw)
        power = min(max(power, -self.stored * one_way), (battery.kwh - self.stored) / one_way)
        self.stored += power * one_way if power > 0 else power / one_way
        saved = self._bill(load) - self._bill(load + power) + battery.wear * min(power, 0)
        self.hour += 1
        return self._observe(), saved, self.hour == len(HOURS), False, {"kw": power}

    def _bill(self, load: float) -> float:
        return load * (float(self.price[self.hour]) if load > 0 else self.feed_in)

    def _observe(self) -> Array:
        hour = self.hour % len(HOURS)
        angle, charge = hour * math.pi / 12, self.stored / self.battery.kwh
        seen = (math.sin(angle), math.cos(angle), charge, self.price[hour], self.load[hour])
        return np.array(seen, np.float32)

    def _synthetic(self) -> Array:
        """A morning and an evening peak, under a sky that differs by the day."""
        rng = self.np_random
        shape = 1 + np.exp(-((HOURS - 7.5) ** 2) / 4) + 2.5 * np.exp(-((HOURS - 18.5) ** 2) / 8)
        usual = shape / shape.sum() * self._daily_kwh
        used = usual * rng.gamma(16, 1 / 16) * rng.gamma(9, 1 / 9, 24)
        sun = np.maximum(np.cos((HOURS - 11.5) * math.pi / 12), 0) * rng.uniform(0.15, 0.85)
        return np.asarray(used - self._pv_kw * sun)


def _measured(path: Path, meter: str | None, timezone: str | None) -> Array:
    """[days, 24] kW: the local days that have 24 hours and no gap."""
    readings = load_readings(Data(timezone=timezone), [path], lambda text: None).resample(60)
    if meter not in readings.meters and (meter or len(readings.meters) > 1):
        raise ValueError(f"meter must name one in {path}, such as {readings.meters[0]!r}")
    kw = readings.kwh[readings.meters.index(meter) if meter else 0]
    _, first, hours = np.unique(readings.days, return_index=True, return_counts=True)
    days = kw[first[hours == len(HOURS), None] + HOURS]
    if not len(days := days[~np.isnan(days).any(1)]):
        raise ValueError(f"{path} has no day without a gap")
    return np.asarray(days)
