"""Tables of readings: long, wide, or with a day a row or column, as text, a workbook or Parquet."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

from covey.core.wire import Array
from covey.data.rows import TOTALS
from covey.energy.meters.cells import Cells
from covey.energy.meters.channel import Channel, Source, setting
from covey.energy.meters.groups import labelled
from covey.energy.meters.layout import Layout, find_layout
from covey.energy.meters.opening import open_cells
from covey.energy.meters.quantities import Quantity, find_quantities, is_cumulative, unit_of_file
from covey.energy.meters.reshaping import reshaped
from covey.energy.meters.row_times import row_times, unrolled
from covey.energy.meters.series import Cleaner, Series, is_power
from covey.energy.meters.stamps import Stamps
from covey.energy.meters.words import channel_meaning, unit_in

MAX_CHANNELS = 200_000  # of one file


def read_table(path: Path, source: Source) -> list[Channel]:
    cells = open_cells(path, source)
    if not len(cells) or not len(cells := reshaped(cells)):
        return []
    layout = find_layout(cells)
    cells = _without_notes(cells, layout)
    stamps = row_times(cells, layout)
    layout = _with_unnamed_meters(cells, layout, stamps)
    series = _without_doubles(list(_series(cells, layout, stamps)))
    cleaner = Cleaner(source)
    # The longest go first, so that those too short to show an interval can borrow theirs.
    longest_first = sorted(series, key=lambda own: -len(own.values))
    channels = {own: cleaner.channel(own) for own in longest_first}
    return [channels[own] for own in series]


def _without_notes(cells: Cells, layout: Layout) -> Cells:
    """Leaves out totals, and footnotes: rows with neither a date nor a reading."""
    places = [place for own in layout.points for place in own.places] or layout.amounts
    dates = cells.columns[layout.date]
    if not places or (dates.dtype != pl.String and not dates.has_nulls()):
        return cells
    texts = dates.cast(pl.String).fill_null("")
    blank = pl.select(pl.all_horizontal(cells.columns[p].is_null() for p in places)).to_series()
    notes = (blank & ~texts.str.contains(r"^\W*\w{0,9}\W*\d.*\d")) | texts.str.contains(TOTALS)
    return cells.take((~notes).arg_true().to_numpy()) if 0 < notes.sum() < len(cells) else cells


def _with_unnamed_meters(cells: Cells, layout: Layout, stamps: Stamps) -> Layout:
    """Where most times repeat, a column of text that tells the repeats apart names the meters."""
    if layout.meter is not None or layout.channel is not None or not layout.texts:
        return layout
    times = pl.Series("time", stamps.times)
    if 4 * times.n_unique() > 3 * len(times):
        return layout
    for place in layout.texts:
        if 10 * pl.DataFrame([times, cells.columns[place].alias("")]).n_unique() > 9 * len(times):
            return replace(layout, meter=place)
    return layout


def _series(cells: Cells, layout: Layout, stamps: Stamps) -> Iterator[Series]:
    source, keys = cells.source, (layout.meter, layout.channel, layout.unit)
    quantities = find_quantities(cells, layout)
    if layout.meter is not None:
        blank = cells.columns[layout.meter].is_null()
        cells.refuse(layout.meter, blank, "names no meter. Fill in the cell, or remove the row.")
    groups, labels = labelled([None if place is None else cells.columns[place] for place in keys])
    if len(groups) * len(quantities) > MAX_CHANNELS:
        raise source.fault(
            f"it has over {MAX_CHANNELS:,} meters and channels. Split it, or name the column of "
            f"meters with {setting('meter_column', 'NAME')}."
        )
    factors = None if layout.multiplier is None else groups.parts(cells.numbers(layout.multiplier))
    default_unit = cache(lambda: unit_of_file(cells, layout))
    with ThreadPoolExecutor(1) as aside:  # sorting rows by meter is most of a long table's work
        sorting = aside.submit(groups.parts, stamps.times)
        readings = [groups.parts(_values(cells, quantity)) for quantity in quantities]
    times = sorting.result()
    for quantity, parts in zip(quantities, readings, strict=True):
        for group, (meter, channel, row_unit) in enumerate(labels):
            own, values = Stamps(times[group], stamps.zone, stamps.ends), parts[group]
            if quantity.points:
                own, values = unrolled(own, values, quantity.points, source)
            said, meter = channel_meaning(channel), quantity.meter or meter or source.meter
            unit = quantity.unit or _stated(row_unit, source) or said.unit or default_unit()
            flow = said.flow or quantity.said.flow
            hints = {said.register, quantity.said.register}
            hint = True if True in hints else None if None in hints else False
            cumulative = not is_power(unit) and is_cumulative(hint, values, meter, source)
            if cumulative and factors is not None:
                values = values * np.nan_to_num(factors[group][-1], nan=1)
            plain = "power" if is_power(unit) else "import"
            name = " ".join(filter(None, (channel, quantity.name)))
            name = name or (plain if flow in (None, "consumption") else str(flow))
            flow = flow or "consumption"
            series = Series(meter, name, flow, unit, own.times, values, own.zone, bool(own.ends))
            yield replace(series, cumulative=True) if cumulative else series


def _values(cells: Cells, quantity: Quantity) -> Array:
    columns = [cells.numbers(place) for place in quantity.places]
    return np.stack(columns, 1) if quantity.points else columns[0]


def _stated(text: str, source: Source) -> str | None:
    unit = unit_in(text) or (text if text in ("V", "A", "Hz") else None)
    if text and not unit and not source.data.unit:
        raise source.fault(f"{text!r} is no known unit. Name one, as in {setting('unit', 'kWh')}.")
    return unit


def _without_doubles(series: list[Series]) -> list[Series]:
    """A flow given as energy, and also as a register or as power, must count only once."""

    def rank(own: Series) -> int:
        return 2 if is_power(own.unit) else int(own.cumulative)

    best: dict[tuple[str, str], int] = {}
    for own in series:
        best[own.meter, own.flow] = min(rank(own), best.get((own.meter, own.flow), 2))
    return [
        own if rank(own) == best[own.meter, own.flow] else replace(own, flow="other")
        for own in series
    ]
