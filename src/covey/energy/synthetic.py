"""Made-up homes, for the demo. They resemble real ones, and measure nothing."""

from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

EVENT_HOURS = (17, 20)
RESPONDING, SHED = 0.6, 0.5  # the share of homes that answer an event, and of load that they shed


def synthetic_homes(
    count: int, first: date, days: int, timezone: str, events: Sequence[date] = ()
) -> pl.DataFrame:
    """`timestamp`, and a column of kWh each half hour for each home."""
    start, stop = (
        datetime.combine(day, time(), ZoneInfo(timezone))
        for day in (first, first + timedelta(days))
    )
    times = pl.datetime_range(start, stop, "30m", closed="left", eager=True).alias("timestamp")
    hour = (times.dt.hour() + times.dt.minute() / 60).to_numpy()
    weekend, day = times.dt.weekday().to_numpy() > 5, times.dt.date().rank("dense").to_numpy() - 1
    draws = np.random.default_rng(0)
    habits = draws.normal([[0.0], [7.0], [18.5]], [[0.3], [0.7], [0.8]], (3, count))
    size, waking, dining = habits[..., None]
    cold = np.convolve(draws.normal(0, 0.06, days + 3), np.ones(4), "valid")[day]  # spells of days
    kw = (
        0.25
        + 0.7 * np.exp(-((hour - waking - 1.5 * weekend) ** 2))
        + 1.3 * np.exp(-(((hour - dining) / 2) ** 2))
    ) * np.exp(size + cold + draws.normal(0, 0.25, (count, len(times))))
    called = np.isin(times.dt.date().to_numpy(), np.array(events, "datetime64[D]"))
    called &= (hour >= EVENT_HOURS[0]) & (hour < EVENT_HOURS[1])
    kw[: round(RESPONDING * count), called] *= 1 - SHED
    names = [f"home-{number:02}" for number in range(1, count + 1)]
    return pl.DataFrame(np.round(kw / 2, 3).T, names).insert_column(0, times)
