"""Meters on one even grid of time, as every energy job reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from covey.core.energy.devices import MINUTES_A_DAY
from covey.core.errors import UserError
from covey.core.sections import Data
from covey.core.wire import Array
from covey.data.sites import find_files
from covey.data.text import Notice
from covey.energy.meters.channel import MINUTE, SECOND, Channel
from covey.energy.meters.files import read_channels
from covey.energy.meters.net import net_loads
from covey.energy.meters.stored import shared_zone


@dataclass(frozen=True, eq=False)
class Readings:
    """Steps are even in UTC, so a local day has fewer or more of them when the clocks change."""

    meters: tuple[str, ...]
    start: datetime  # of the first interval, in UTC
    step: int  # minutes
    kwh: Array  # [meters, steps] of float64: import less export, NaN in a gap
    timezone: str  # the clock that the households live by

    @property
    def steps(self) -> int:
        return int(self.kwh.shape[1])

    @property
    def slots_a_day(self) -> int:
        return MINUTES_A_DAY // self.step

    @cached_property
    def times(self) -> Array:
        """[steps] of datetime64[m]: when each interval starts, in UTC."""
        first = np.datetime64(self.start.astimezone(UTC).replace(tzinfo=None), "m")
        return first + np.arange(self.steps) * self.step

    @cached_property
    def timestamps(self) -> pl.Series:
        """The same moments in the households' zone, as files and reports show them."""
        utc = pl.Series("timestamp", self.times.astype("datetime64[us]"))
        return utc.dt.replace_time_zone("UTC").dt.convert_time_zone(self.timezone)

    @cached_property
    def clock(self) -> Array:
        """[steps] of datetime64[m]: what the households' clocks show."""
        return self.timestamps.dt.replace_time_zone(None).to_numpy().astype("datetime64[m]")

    @cached_property
    def days(self) -> Array:
        """[steps] of datetime64[D]: each step's local day."""
        return self.clock.astype("datetime64[D]")

    @cached_property
    def slots(self) -> Array:
        """[steps]: each step's place by the clock. A short day skips some; a long one repeats."""
        return np.asarray((self.clock - self.days).astype(np.int64) // self.step)

    def step_of(self, day: date) -> int:
        """The first step on or after a local day, or `steps` if there is none."""
        return int(np.searchsorted(self.days, np.datetime64(day)))

    def take(self, index: Sequence[int] | Array) -> Self:
        """Some of the meters, by their places."""
        return replace(self, meters=tuple(self.meters[i] for i in index), kwh=self.kwh[index, :])

    def window(self, first: int, stop: int) -> Self:
        """Steps `first` to `stop`. Those before 0 or past the end are gaps."""
        kwh = np.full((len(self.meters), stop - first), np.nan)
        low, high = max(first, 0), min(stop, self.steps)
        if low < high:
            kwh[:, low - first : high - first] = self.kwh[:, low:high]
        return replace(self, start=self.start + timedelta(minutes=first * self.step), kwh=kwh)

    def resample(self, step: int) -> Self:
        """A longer step is a gap if any part of it is. A shorter one shares the energy evenly."""
        if step == self.step:
            return self
        if MINUTES_A_DAY % step or max(step, self.step) % min(step, self.step):
            raise UserError(
                f"Readings of {self.step} minutes cannot be turned into steps of {step}. Choose a "
                "step that divides a day, and that is a multiple or a divisor of theirs."
            )
        if step < self.step:
            parts = self.step // step
            return replace(self, step=step, kwh=np.repeat(self.kwh / parts, parts, axis=1))
        parts = step // self.step
        first = -int(self.slots[0] % parts)
        whole = self.window(first, self.steps + (first - self.steps) % parts)
        return replace(whole, step=step, kwh=whole.kwh.reshape(len(self.meters), -1, parts).sum(2))


def find_meter_files(data: Data, folder: Path) -> list[Path]:
    """The files that `data.meters` names, from the job's folder."""
    if not data.meters:
        raise UserError('A simulation needs meter files. Set meters = "load.parquet" under [data].')
    try:
        return find_files(Data(files=data.meters), folder)
    except UserError as error:
        raise UserError(str(error).replace("data.files", "data.meters", 1)) from None


def load_readings(data: Data, paths: Sequence[Path], notice: Notice) -> Readings:
    """The net load of every meter in the files."""
    return as_readings(read_channels(paths, data, notice), data.timezone, notice)


def as_readings(channels: Sequence[Channel], timezone: str | None, notice: Notice) -> Readings:
    """Times of no known zone are taken as UTC, which leaves them as the file has them."""
    zone = shared_zone(channels, timezone)
    if zone and not timezone and (zone == "UTC" or zone.startswith("Etc/")):
        notice(f"Days are counted in {zone}. If the households live by another, set data.timezone.")
    meters, grid, kwh = net_loads(channels, notice)
    start = datetime.fromtimestamp(grid.first // SECOND, UTC)
    return Readings(tuple(meters), start, grid.step // MINUTE, kwh, zone or "UTC")
