"""When each interval is forecast, and so what may be known of the past by then."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from covey.core.energy.devices import MINUTES_A_DAY
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.values import Section
from covey.core.wire import Array
from covey.energy.calendar import Grid
from covey.energy.readings import Readings

HISTORY = 365  # days before the first forecast; older readings are never summed
FEWEST_DAYS = 2  # one to look back on, and one to learn from
STUB = 180  # minutes of a day, which an export on another clock may spill into it


class Timing(Section):
    """In steps of the grid."""

    anchor: Annotated[int, Field(ge=0)]  # where a forecast begins; others follow every horizon
    start: Annotated[int, Field(ge=0)]  # of the forecasts that are wanted
    stop: Annotated[int, Field(ge=1)]
    notice: Annotated[int, Field(ge=0, le=MINUTES_A_DAY)]  # minutes from issue to first interval


def widened(grid: Grid, job: Job) -> Grid:
    """The days worth learning from, and room for a forecast beyond the readings."""
    test_from = job.table.test_from
    if test_from and not grid.first + timedelta(FEWEST_DAYS) <= test_from <= grid.last:
        raise UserError(
            f"data.test_from = {test_from} must leave {FEWEST_DAYS} days to learn from and one to "
            f"test on, and the homes' readings run from {grid.first} to {grid.last}."
        )
    if job.forecast.hours * 60 % grid.step:
        raise UserError(
            f"forecast.horizon must be a whole number of the readings' {grid.step} minutes."
        )
    first = max(grid.first, (test_from or grid.last) - timedelta(HISTORY))
    ahead = 0 if test_from else job.forecast.hours // 24 + 2
    return grid.model_copy(update={"first": first, "days": (grid.last - first).days + 1 + ahead})


def timing_for(job: Job, times: Readings, covered: Array) -> Timing:
    """`covered` marks the steps that the portfolio has a total for."""
    settings, end = job.forecast, int(np.flatnonzero(covered)[-1]) + 1
    if test_from := job.table.test_from:
        if (start := times.step_of(test_from)) >= end:
            raise UserError(f"The portfolio has no total from data.test_from = {test_from} on.")
        return Timing(anchor=start, start=start, stop=end, notice=settings.notice)
    if settings.horizon and settings.cutoff is None:
        return Timing(anchor=end, start=end, stop=end + settings.hours * 60 // times.step, notice=0)
    day = (times.clock[end] - np.timedelta64(STUB + 1, "m")).astype("datetime64[D]").item()
    anchor = times.step_of(day + timedelta(1))
    ends = times.clock[anchor] + np.timedelta64(settings.hours, "h")
    stop = int(np.searchsorted(times.clock, ends))
    # Where readings end early, the model is trained for the notice that it really has.
    notice = min(max(settings.notice, (anchor - end) * times.step), MINUTES_A_DAY)
    return Timing(anchor=anchor, start=max(anchor, end), stop=stop, notice=notice)


@dataclass(frozen=True, eq=False)
class Schedule:
    times: Readings  # no meters; it ends with the last forecast
    start: int
    known: Array  # [steps]: how many steps have been read when this one is forecast

    @classmethod
    @lru_cache(2)  # every block of every query asks for the same
    def of(cls, grid: Grid, timing: Timing, hours: int) -> Self:
        times = grid.blank().window(0, timing.stop)
        minutes = np.maximum.accumulate(times.clock.astype(np.int64))  # clocks go back in autumn
        since = minutes - minutes[timing.anchor]
        issued = since // (hours * 60) * (hours * 60) - timing.notice
        return cls(times, timing.start, np.searchsorted(since, issued - times.step, "right"))

    @property
    def trained(self) -> int:
        """The steps that are known when the first wanted forecast is made."""
        return int(self.known[self.start])

    @cached_property
    def issues(self) -> Array:
        """The first step of each forecast."""
        return np.flatnonzero(np.diff(self.known, prepend=-1))

    @cached_property
    def day(self) -> Array:
        """[steps]: days since the first."""
        return np.asarray((self.times.days - self.times.days[0]).astype(np.int64))

    @cached_property
    def lattice(self) -> Array:
        """[days, slots]: the step at each time of day, or the one before if there is none."""
        steps = np.zeros((self.day[-1] + 1, self.times.slots_a_day), np.int64)
        np.maximum.at(steps, (self.day, self.times.slots), np.arange(self.times.steps))
        steps[-1, self.times.slots[-1] + 1 :] = self.times.steps - 1
        return np.where(steps, steps, np.maximum.accumulate(steps.ravel()).reshape(steps.shape))

    def latest(self, shift: int = 0) -> tuple[Array, Array]:
        """For each step: how many days are known at its time of day plus `shift`, and that slot."""
        slots = (self.times.slots + shift) % self.times.slots_a_day
        today = self.day[np.maximum(self.known - 1, 0)]
        return today + (self.lattice[today, slots] < self.known), slots

    def periods(self, days: int) -> list[tuple[slice, slice]]:
        """For something refitted every so many days: the steps newly known, and those it serves."""
        issues = self.issues
        turn = (self.day[issues] - self.day[self.start]) // days
        starts = issues[np.diff(turn, prepend=turn[0] - 1) > 0].tolist()
        known = [0, *self.known[starts].tolist()]
        stops = [*starts[1:], self.times.steps]
        return [(slice(*known[i : i + 2]), slice(a, stops[i])) for i, a in enumerate(starts)]

    def steps_in(self, hours: float) -> int:
        return max(round(hours * 60 / self.times.step), 1)
