"""Which days are measured, over which hours, and against which earlier days.

All of it follows from the job and the calendar, so it is the same for every home.
"""

import itertools
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from zoneinfo import ZoneInfo

import numpy as np

from covey.core.energy.baseline import Baseline
from covey.core.energy.devices import MINUTES_A_DAY
from covey.core.errors import UserError
from covey.core.wire import Array
from covey.energy.calendar import Grid, holidays_among, weekdays

FEWEST_REST_DAYS = 4  # weekends are rare, so a rule makes do with so many


@dataclass(frozen=True, eq=False)
class Window:
    """An event, or the same hours on a day without one."""

    day: int  # of the grid
    steps: Array  # of the grid
    columns: Array  # each step's place in a day's row of the table
    earlier: Array  # the columns of the same-day adjustment
    event: int | None = None  # its place among the job's


@dataclass(frozen=True, eq=False)
class Day:
    index: int
    references: Array  # the oldest first
    windows: tuple[Window, ...]  # none if it has too few references
    practice: bool  # whether it comes before the period, so that only the fit may use it


class Schedule:
    """A home's table has a row a day and a column for each time of the clock that is needed."""

    def __init__(self, settings: Baseline, grid: Grid, test_from: date | None) -> None:
        self.settings, self.grid, self.blank = settings, grid, grid.blank()
        self._midnights = np.datetime64(grid.first) + np.arange(grid.days)
        # The clock, held still while it repeats an hour, so that it can be searched.
        self._clock = np.maximum.accumulate(self.blank.clock)
        spans = [(self._wall(event.start), self._wall(event.end)) for event in settings.events]
        for (_, end), (start, _) in itertools.pairwise(sorted(spans)):
            if start < end:
                raise UserError(f"Two of baseline.events overlap at {start}. Merge them.")
        self.first = self._first_day(test_from, [self._day_of(start) for start, _ in spans])
        # Those before the period were settled earlier. They only stay out of the references.
        self._events = {
            place: self._hours(start, end)
            for place, (start, end) in sorted(enumerate(spans), key=lambda event: event[1])
            if self._day_of(start) >= self.first
        }
        if settings.events and not self._events:
            raise UserError("Every one of baseline.events is before data.test_from. Move it back.")
        self.rest = (weekdays(self._midnights) > 4) | holidays_among(
            self._midnights, settings.holidays
        )
        kinds = [self.rest[day] for day, _, _ in self._events.values()] or [False]
        self.ordinary = np.isin(self.rest, kinds) & ~holidays_among(
            self._midnights, settings.holidays, settings.exclude
        )
        for start, end in spans:
            last = self._day_of(end - np.timedelta64(1, "m"))
            self.ordinary[max(self._day_of(start), 0) : max(last + 1, 0)] = False

    @property
    def event_days(self) -> dict[int, int]:
        """Of the period's events, by their places among the job's."""
        return {place: day for place, (day, _, _) in self._events.items()}

    @cached_property
    def slots(self) -> Array:
        """Each column's steps from midnight, which may lie in the day before or after."""
        hours = {*self._placebo_hours(False), *self._placebo_hours(True)}
        needed = [[*range(start, end), *self._earlier(start)] for start, end in hours]
        return np.unique(np.concatenate(needed))

    @cached_property
    def cells(self) -> Array:
        """[days, columns]: the step that each cell of the table shows, or -1 outside the grid."""
        times = self._midnights[:, None] + self.slots * np.timedelta64(self.grid.step, "m")
        inside = (times >= self._clock[0]) & (times <= self._clock[-1])
        return np.where(inside, np.searchsorted(self._clock, times), -1)

    def days(self, covered: Array) -> list[Day]:
        """In order. A day that too few homes have readings for is used for nothing."""
        of, found = self.settings.days[1], []
        usable, turns = self.ordinary & covered, [itertools.count(), itertools.count()]
        for index in np.flatnonzero(covered).tolist():
            rest, oldest = bool(self.rest[index]), max(index - self.settings.lookback, 0)
            alike = usable[oldest:index] & (self.rest[oldest:index] == rest)
            references = (oldest + np.flatnonzero(alike))[-of:]
            if usable[index]:  # one window a day, or two overlapping totals could be subtracted
                hours = self._placebo_hours(rest)
                start, end = hours[next(turns[rest]) % len(hours)]
                windows = [self._window(index, start, end, start)]
            elif not (windows := self._event_windows(index)):
                continue
            enough = len(references) >= (min(of, FEWEST_REST_DAYS) if rest else of)
            kept = tuple(window for window in windows if enough and len(window.steps))
            found.append(Day(index, references, kept, index < self.first))
        return found

    def _event_windows(self, index: int) -> list[Window]:
        """All are adjusted on the hours before the day's first, which no event has touched."""
        events = [(place, *hours) for place, (day, *hours) in self._events.items() if day == index]
        return [self._window(index, a, b, events[0][1], place) for place, a, b in events]

    def _window(
        self, day: int, start: int, end: int, first: int, event: int | None = None
    ) -> Window:
        midnight, step = self._midnights[day], np.timedelta64(self.grid.step, "m")
        steps = np.arange(*np.searchsorted(self._clock, midnight + np.array([start, end]) * step))
        slots = np.clip((self.blank.clock[steps] - midnight) // step, start, end - 1)
        columns, earlier = (np.searchsorted(self.slots, s) for s in (slots, self._earlier(first)))
        return Window(day, steps, columns, earlier, event)

    def _earlier(self, start: int) -> range:
        if not self.settings.adjusts:
            return range(0)
        far, near = (int(-hours * 60 // self.grid.step) for hours in self.settings.adjust_hours)
        return range(start + min(far, near - 1), start + near)

    def _placebo_hours(self, rest: bool) -> list[tuple[int, int]]:
        if self._events:
            return [(a, b) for day, a, b in self._events.values() if self.rest[day] == rest]
        start, end = (
            np.datetime64(datetime.combine(self.grid.first, at), "m") for at in self.settings.window
        )
        return [self._hours(start, end + np.timedelta64(int(end < start), "D"))[1:]]

    def _hours(self, start: np.datetime64, end: np.datetime64) -> tuple[int, int, int]:
        """The day, and the steps from its midnight to the start and to the end."""
        day, step = self._day_of(start), self.grid.step
        if day >= self.grid.days:
            raise UserError(
                f"The event at {start} is after the readings, which end on {self.grid.last}. "
                "Remove it from baseline.events."
            )
        first, stop = (int((at - self._midnights[day]).astype(np.int64)) for at in (start, end))
        if first % step or stop % step or not 0 < stop - first <= MINUTES_A_DAY:
            key = "events" if self.settings.events else "window"
            raise UserError(
                f"baseline.{key} has {start.item():%H:%M} to {end.item():%H:%M}, but readings "
                f"come every {step} minutes. Start and end on whole intervals."
            )
        return day, first // step, stop // step

    def _first_day(self, test_from: date | None, events: list[int]) -> int:
        first = (
            (test_from - self.grid.first).days if test_from else min([self.grid.days // 2, *events])
        )
        if first >= self.grid.days or (first < 0 and not test_from):
            raise UserError(
                f"The readings run from {self.grid.first} to {self.grid.last}. Keep "
                f"{'data.test_from' if test_from else 'baseline.events'} within them."
            )
        return max(first, 0)

    def _day_of(self, moment: np.datetime64) -> int:
        return int((moment.astype("datetime64[D]") - self._midnights[0]).astype(np.int64))

    def _wall(self, moment: datetime) -> np.datetime64:
        local = moment.astimezone(ZoneInfo(self.grid.timezone)) if moment.tzinfo else moment
        return np.datetime64(local.replace(tzinfo=None), "m")
