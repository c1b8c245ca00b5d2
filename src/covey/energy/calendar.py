"""The grid of time that all homes agree on through hidden sums, and what kind of day each is.

The coordinator learns which lengths of interval occur, and on which days three or more nodes have
a reading. `presence.py` says what that shows of how many do.
"""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from math import lcm
from typing import Annotated
from zoneinfo import ZoneInfo

import numpy as np
from pydantic import Field

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.core.energy.devices import MINUTES_A_DAY
from covey.core.errors import UserError, require
from covey.core.extras import needing
from covey.core.task import Block, Query
from covey.core.values import Section
from covey.core.wire import Array, Arrays
from covey.energy.presence import FEWEST, PRESENCE, covered_total, random_words, tokens
from covey.energy.readings import Readings

SPAN = "span"  # the query
STEPS = tuple(step for step in range(1, MINUTES_A_DAY + 1) if MINUTES_A_DAY % step == 0)
EPOCH, SEASON, SEASONS = date(1970, 1, 1), 128, 400  # the first look is at seasons of so many days
MOST_DAYS = 7400


class Grid(Section):
    """Whole local days. It travels in a query's header, as `header()`."""

    first: date
    days: Annotated[int, Field(ge=1, le=MOST_DAYS)]
    step: Annotated[int, Field(ge=1, le=MINUTES_A_DAY)]  # minutes
    timezone: str

    @property
    def last(self) -> date:
        return self.first + timedelta(self.days - 1)

    def header(self) -> dict[str, object]:
        """Under a name that a node holds the coordinator to for the whole run."""
        return {"agreed": self.model_dump(mode="json")}

    @classmethod
    def of(cls, query: Query) -> "Grid":
        return query.parsed(cls, "agreed")

    def blank(self) -> Readings:
        """No meters, but every step's time, day and slot."""
        return _blank(self)

    def place(self, readings: Readings) -> Readings:
        """A home's readings on this grid, with gaps where it has none."""
        blank = self.blank()
        own = replace(readings, timezone=self.timezone).resample(self.step)
        first = round((blank.start - own.start) / timedelta(minutes=self.step))
        return replace(own.window(first, first + blank.steps), start=blank.start)


@lru_cache(4)  # every block of every query asks, and its clock is worked out once
def _blank(grid: Grid) -> Readings:
    start, stop = (
        datetime.combine(day, time(), ZoneInfo(grid.timezone)).astimezone(UTC)
        for day in (grid.first, grid.last + timedelta(1))
    )
    steps = -((start - stop) // timedelta(minutes=grid.step))
    return Readings((), start, grid.step, np.zeros((0, steps)), grid.timezone)


class _Look(Section):
    first: Annotated[int, Field(ge=0, le=SEASON * SEASONS)]  # days since the epoch
    width: Annotated[int, Field(ge=1, le=SEASON)]  # days
    slots: Annotated[int, Field(ge=1, le=MOST_DAYS)]


def agree_grid(sums: Sum) -> Grid:
    """The days from the first to the last that three nodes share, at a step that suits all."""
    look = _Look(first=0, width=SEASON, slots=SEASONS)
    first, stop, _ = _covered_span(sums, look, 0)
    if stop - first > MOST_DAYS:
        raise UserError("The readings span more than 20 years. Check the dates in the files.")
    first, stop, steps = _covered_span(sums, _Look(first=first, width=1, slots=stop - first), 1)
    timezone = sums.plan.manifest.job.table.timezone or "UTC"
    return Grid(
        first=EPOCH + timedelta(first), days=stop - first, step=lcm(*steps), timezone=timezone
    )


def _covered_span(sums: Sum, look: _Look, round: int) -> tuple[int, int, list[int]]:
    query, parts = Query(SPAN, round, look.model_dump()), {"steps": Part("count", (len(STEPS),))}
    covered, totals = covered_total(sums, query, look.slots, parts)
    if not covered.any():
        raise UserError(
            f"On no day do {FEWEST} nodes all have readings, and a total over fewer would show "
            "a home. Add homes, or check the dates in the files."
        )
    first, last = (look.first + look.width * int(i) for i in np.flatnonzero(covered)[[0, -1]])
    return first, last + look.width, [STEPS[i] for i in np.flatnonzero(totals["steps"])]


def answer_span(query: Query, block: Block, readings: Readings, present: Array) -> Arrays:
    """`present` is [k, steps]: where each node has a reading."""
    look = query.parsed(_Look)
    require(readings.step in STEPS, "its readings' interval does not divide a day")
    slot = (readings.days.astype(np.int64) - look.first) // look.width
    within = (slot >= 0) & (slot < look.slots)
    held = np.zeros((len(present), look.slots), bool)
    for row, steps in zip(held, present, strict=True):
        row[slot[steps & within]] = True
    # Random words add up to one that says only that some node has this step.
    own = np.equal(STEPS, readings.step)
    steps = random_words(replace(query, name="steps"), block, own.shape) * own
    return {PRESENCE: tokens(query, block, held), "steps": steps.view(np.int64)}


def weekdays(days: Array) -> Array:
    """Of datetime64[D]. Monday is 0."""
    return np.asarray((days.astype(np.int64) + 3) % 7)


def holidays_among(days: Array, region: str | None, listed: Iterable[date] = ()) -> Array:
    """Which days are `listed`, or public holidays in a region such as "DE" or "AU-NSW"."""
    dates = list(listed)
    if region and len(days):
        with needing("energy"):
            import holidays
        country, _, part = region.partition("-")
        years = range(days.min().item().year, days.max().item().year + 1)
        try:
            dates.extend(holidays.country_holidays(country.upper(), part.upper() or None, years))
        except NotImplementedError:
            raise UserError(
                f"No holidays are known for {region!r}. Give a country's ISO code and, after a "
                'dash, any region\'s, as in "DE" or "AU-NSW".'
            ) from None
    return np.isin(days, np.array(dates, "datetime64[D]"))
