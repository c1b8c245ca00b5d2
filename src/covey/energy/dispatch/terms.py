"""What the operator and the homes say to each other."""

from datetime import date, timedelta
from typing import Annotated, Self

import numpy as np
import polars as pl
from pydantic import Field

from covey.core.energy.dispatch import Dispatch
from covey.core.errors import require
from covey.core.wire import Array
from covey.energy.calendar import Grid
from covey.energy.dispatch.horizon import Horizon
from covey.energy.readings import Readings
from covey.horizontal.averaging.turnout import Standing

READY, LOAD = "ready", "load"  # the queries before the rounds
HISTORY = 7  # days before the planned one, from which a home expects its load


class Progress(Standing):
    since: Annotated[int, Field(ge=1, le=1)] = 1  # a plan never starts over
    kept: int = 0  # the best round so far; 0 leaves every device alone


class Offer(Progress):
    """In the header of a round, beside the price."""

    stride: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    earlier: dict[int, str]  # digests of the rounds that nodes start from; their journals check it


class Outcome(Progress):
    """All that a home needs to find its own schedule."""

    grid: Grid
    last: int  # round


class Day:
    """The planned day, within a grid that also holds the week before and the day after."""

    def __init__(self, grid: Grid, settings: Dispatch) -> None:
        require(grid.days == HISTORY + 2, "the grid is not that of one day's plan")
        self.grid, blank = grid, grid.blank()
        self.date = grid.first + timedelta(HISTORY)
        opens = np.datetime64(self.date, "m") + np.timedelta64(settings.first_minute, "m")
        first, stop = (
            int(np.argmax(blank.clock >= at)) for at in (opens, opens + np.timedelta64(1, "D"))
        )
        self.span = slice(first, stop)  # 23 to 25 hours
        self.timestamps: pl.Series = blank.timestamps[self.span]
        self.horizon = Horizon(blank.slots[self.span] * grid.step, grid.step)

    @classmethod
    def chosen(cls, readings: Grid, day: date | None, settings: Dispatch) -> Self:
        """By default the day after the readings, in their own steps or the nearest to them."""
        first = (day or readings.last + timedelta(1)) - timedelta(HISTORY)
        own = readings.step
        step = settings.step or (15 if 15 % own == 0 else 60 if own % 60 == 0 else own)
        grid = Grid(first=first, days=HISTORY + 2, step=step, timezone=readings.timezone)
        return cls(grid, settings)

    def expected(self, readings: Readings) -> Array:
        """[meters, steps] kW: the readings, or else the week's mean at that time of day.

        A meter with no reading in the day or the week has NaN throughout.
        """
        placed = self.grid.place(readings)
        kw, first = placed.kwh[:, : self.span.stop] / self.horizon.hours, self.span.start
        seen, values = ~np.isnan(kw), np.nan_to_num(kw)
        alike = placed.slots[:first, None] == placed.slots[self.span]
        with np.errstate(invalid="ignore"):
            usual = (values[:, :first] @ alike) / (seen[:, :first] @ alike.astype(float))
            usual = np.where(np.isnan(usual), (values.sum(1) / seen.sum(1))[:, None], usual)
        return np.where(seen[:, first:], kw[:, first:], usual)
