"""Joins a table's dates with its times of day, its numbered periods, or its points of a day."""

import numpy as np
import polars as pl

from covey.core.wire import Array
from covey.energy.meters.cells import Cells
from covey.energy.meters.channel import DAY, Source, commonest, setting
from covey.energy.meters.layout import Layout, Points, names_an_end
from covey.energy.meters.stamps import Stamps, numbered, points_a_day, read_clock, read_dates


def row_times(cells: Cells, layout: Layout) -> Stamps:
    """Each row's time; or its day, if it has a whole one."""
    source, stamps = cells.source, read_dates(cells, layout.date)
    place, times = layout.date, stamps.times
    if layout.points or layout.clock is not None or layout.period is not None:
        zone = getattr(cells.columns[place].dtype, "time_zone", None)
        if zone and layout.points:
            wall = cells.columns[place].dt.replace_time_zone(None).dt.epoch("us")
            return Stamps(wall.to_numpy(), None)
        whole_days = not (times % DAY).any()
        if whole_days and layout.clock is not None:
            place, times = layout.clock, times + read_clock(cells, layout.clock)
        elif whole_days and layout.period is not None and not layout.points:
            return _periods(cells, layout.period, times)
    ends = stamps.ends or names_an_end(cells.names[place])
    if place == layout.clock:
        clock = times - stamps.times
        ends = True if ends is None and clock.max() == DAY and clock.min() > 0 else ends
        # A day's last interval may end at its own 00:00.
        closing = (clock[1:] == 0) & (clock[:-1] > DAY // 2) & (np.diff(stamps.times) == 0)
        if clock[0] > 0 and closing.any() and times[1] > times[0]:
            ends, times = True, times + DAY * np.r_[False, closing]
    if source.data.stamps:
        ends = source.data.stamps == "end"
    elif (
        ends is None
        and len(times) > 2
        and times[-1] % DAY == 0 < times[0] % DAY == times[1] - times[0]
    ):
        source.notice(
            f"{source.name}: times are read as the starts of intervals, though the last is "
            f"midnight. If they are ends, say so with {setting('stamps', 'end')}."
        )
    return Stamps(times, stamps.zone, ends)


def _periods(cells: Cells, place: int, midnights: Array) -> Stamps:
    numbers = cells.numbers(place)
    faulty = pl.Series(~((numbers >= 0) & (numbers <= 300) & (numbers % 1 == 0)))
    cells.refuse(place, faulty, "is not the number of a period. Correct it.")
    index = numbers.astype(np.int64) - (numbers.min() > 0)
    days = pl.DataFrame({"day": midnights, "index": index}).group_by("day").max()
    count = max(commonest(days["index"].to_numpy()), int(index.max()) * 24 // 25 - 1) + 1
    if not (usual := points_a_day(count)):
        raise cells.source.fault(
            f"its days have {count} periods, so their length is unknown. Export whole days."
        )
    return numbered(midnights, index * (DAY // usual), cells.source)


def unrolled(days: Stamps, table: Array, points: Points, source: Source) -> tuple[Stamps, Array]:
    filled = ~np.isnan(table)
    extra = points.offsets >= DAY
    if points.numbered and len(table) > 1 and filled[:, extra].all():
        filled[:, extra] = table[:, extra].any(1, keepdims=True)  # zeros pad the usual days
    midnights, offsets = np.broadcast_arrays(days.times[:, None] // DAY * DAY, points.offsets)
    if points.numbered and filled.any():
        return numbered(midnights[filled], offsets[filled], source), table[filled]
    ends = points.ends or source.data.stamps == "end"
    return Stamps((midnights + offsets)[filled], days.zone, ends), table[filled]
