"""The settings under `[data]` that say how meter files are read."""

from datetime import date
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator

from covey.core.errors import suggest
from covey.core.values import Section

UNITS = ("Wh", "kWh", "MWh", "GWh", "W", "kW", "MW", "GW")


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = suggest(name, available_timezones()).rstrip("?")
        fault = f"{name!r} is not a time zone like 'Europe/Berlin'.{hint}"
        raise ValueError(fault.rstrip(".")) from None
    return name


def _known_unit(name: str) -> str:
    for unit in UNITS:
        if unit.casefold() == name.casefold():
            return unit
    raise ValueError(f"{name!r} must be one of {', '.join(UNITS)}")


Zone = Annotated[str, AfterValidator(_known_zone)]


class MeterReading(Section):
    meters: tuple[str, ...] = ()  # for a simulation; a deployed home names its own
    timezone: Zone | None = None  # the clock that the households live by
    test_from: date | None = None
    clock: Zone | None = None  # of times that name no zone, if it is not `timezone`
    unit: Annotated[str, AfterValidator(_known_unit)] | None = None
    stamps: Literal["start", "end"] | None = None  # which end of its interval a time names
    cumulative: bool | None = None
    time_column: str | None = None
    meter_column: str | None = None
    value_column: str | None = None
