"""Settles what a table's numbers are: whose, in which unit, which way, and whether cumulative."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from covey.core.errors import listing
from covey.core.wire import Array
from covey.data.rows import TOTALS
from covey.data.text import column_key
from covey.energy.meters.cells import Cells
from covey.energy.meters.channel import Source, setting
from covey.energy.meters.layout import Layout, Points
from covey.energy.meters.registers import Trend, trend
from covey.energy.meters.words import (
    NOT_A_READING,
    Meaning,
    channel_meaning,
    meaning,
    meter_in,
    unit_in,
    words,
)

AUSGRID = {"generatorcapacity", "consumptioncategory"}  # its published layout, which is in kWh


@dataclass(frozen=True)
class Quantity:
    """A column of readings, or all the points of a day."""

    places: list[int]
    meter: str | None  # if the column is a meter's
    name: str | None  # if the meter has several such
    said: Meaning
    unit: str | None
    points: Points | None = None


def find_quantities(cells: Cells, layout: Layout) -> list[Quantity]:
    names, source = cells.names, cells.source
    if layout.points:
        return [_of_a_day(cells, points, len(layout.points) > 1) for points in layout.points]
    meanings = {place: meaning(names[place]) for place in layout.amounts}
    rests = {said.rest for said in meanings.values()}
    if layout.meter is not None or ({"e1"} <= rests <= {"e1", "e2", "b1", "b2", "q1", "k1"}):
        meanings = {place: channel_meaning(names[place]) for place in layout.amounts}
    units = {place: said.unit or cells.units.get(place) for place, said in meanings.items()}
    places = _readings(cells, layout, meanings, units)
    others = [names[place] for place in layout.others if place not in places and names[place]]
    if others := [name for name in others if not NOT_A_READING.fullmatch(words(name))]:
        source.notice(f"{source.name}: left out, as not readings: {listing(others)}.")
    one_meter = len({meanings[place].rest for place in places}) == 1 and all(
        meanings[place].measured for place in places
    )
    numbered = one_meter and re.search(r"\d", meanings[places[0]].rest) and len(places) == 1
    if layout.meter is not None or (one_meter and not numbered):
        several = len(places) > 1
        return [
            Quantity([p], None, names[p] if several else None, meanings[p], units[p])
            for p in places
        ]
    return [_of_a_meter(names[place], place, units[place]) for place in places]


def _readings(
    cells: Cells, layout: Layout, meanings: dict[int, Meaning], units: dict[int, str | None]
) -> list[int]:
    """The columns that state a unit; or else that say they are readings; or else all."""
    wide = layout.meter is None and sum(bool(said.rest) for said in meanings.values()) > 1
    totals = {p for p in meanings if wide and re.match(TOTALS, meter_in(cells.names[p]))}
    places = [place for place in meanings if place not in totals]
    stated = [place for place in places if units[place]]
    measured = [place for place in places if meanings[place].measured]
    if wide and 2 * len(stated) < len(places) > 8:
        return places
    if layout.meter is None and all(meanings[place].rest for place in places):
        measured = places
    if found := stated or measured or (places if len(places) == 1 else []):
        return found
    raise cells.source.fault(
        f"it is not clear which of {listing(cells.names)} holds the readings. Name it with "
        f"{setting('value_column', 'NAME')}."
    )


def _of_a_day(cells: Cells, points: Points, several: bool) -> Quantity:
    said = meaning(points.name)
    unit = said.unit or cells.units.get(points.places[0])
    return Quantity(points.places, None, points.name if several else None, said, unit, points)


def _of_a_meter(name: str, place: int, unit: str | None) -> Quantity:
    """Only what follows a meter's name says what it measures: `Solar Street 5` is a name."""
    said = meaning(name)
    if not said.rest and said.flow:
        return Quantity([place], None, name, said, unit)
    meter = meter_in(name)
    return Quantity([place], meter, None, meaning(name[len(meter) :]), unit)


def unit_of_file(cells: Cells, layout: Layout) -> str:
    """For readings whose own column and row name none."""
    source = cells.source
    if unit := cells.unit or source.data.unit or unit_in(Path(source.name).stem):
        return unit
    if AUSGRID.issubset(map(column_key, cells.names)):
        return "kWh"
    typed = cells.columns[layout.date].dtype == pl.Datetime
    if typed and cells.names[layout.date] == "timestamp" and _only_meters(cells, layout):
        source.notice(f"{source.name} has Covey's wide layout, which is in kWh an interval.")
        return "kWh"
    raise source.fault(
        "it does not state the unit of its readings. Say whether they are Wh, kWh, MWh, W, kW or "
        f"MW, as in {setting('unit', 'kWh')}."
    )


def _only_meters(cells: Cells, layout: Layout) -> bool:
    said = [meaning(cells.names[place]) for place in layout.amounts]
    return layout.meter is None and not layout.points and all(own.rest for own in said)


def is_cumulative(hint: bool | None, values: Array, meter: str, source: Source) -> bool:
    """`hint` is what the names say: a register, perhaps one (None), or nothing of the kind."""
    if source.data.cumulative is not None:
        return source.data.cumulative
    found = trend(values)
    if found is Trend.FLAT and hint is None:
        doubt = values[np.argmax(~np.isnan(values))] >= 100 if len(values) else False
    elif hint:
        doubt = found is Trend.VARIES
    else:
        doubt = found is Trend.SURELY_CLIMBS and hint is False
    if doubt:
        raise source.fault(
            f"by its name and its values, meter {meter!r} could be a cumulative register or energy "
            "by interval. Say which with --cumulative or --intervals (in a job: cumulative = true "
            "or false under [data])."
        )
    return bool(hint) or (hint is None and found in (Trend.CLIMBS, Trend.SURELY_CLIMBS))
