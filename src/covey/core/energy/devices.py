"""What a home can move, as a job or the home's own file describes it."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from covey.core.values import Range, Section

MINUTES_A_DAY = 1440
KINDS = ("battery", "ev", "shiftable", "air_conditioner", "pv")


def _clock(value: object) -> str:
    text = re.sub(r"^(\d\d:\d\d):00$", r"\1", str(value).zfill(5))  # TOML's own times have seconds
    if not re.fullmatch(r"([01]\d|2[0-3]):[0-5]\d|24:00", text):
        raise ValueError(f'{value!r} must be a time of day, such as "18:30"')
    return text


def minute_of(clock: str) -> int:
    return (int(clock[:2]) * 60 + int(clock[3:])) % MINUTES_A_DAY


def one_or_many(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value,)


Clock = Annotated[str, BeforeValidator(_clock)]
Amount = Annotated[float, Field(ge=1e-3, le=1e6, strict=True)]
Fraction = Annotated[float, Field(ge=0, le=1, strict=True)]
Efficiency = Annotated[float, Field(ge=0.25, le=1, strict=True)]


class Battery(Section):
    kwh: Amount = 10.0
    kw: Amount = 5.0
    efficiency: Efficiency = 0.9  # of a round trip
    charge: Fraction = 0.5  # at the start, and at least that at the end
    reserve: Fraction = 0.0
    wear: Annotated[float, Field(ge=0, le=1e6, strict=True)] = 0.0  # money a kWh discharged

    @model_validator(mode="after")
    def _starts_above_its_reserve(self) -> Self:
        if self.charge < self.reserve:
            raise ValueError("charge is below reserve; raise it, or lower the reserve")
        return self


class Vehicle(Section):
    kwh: Amount = 10.0  # that its battery must gain
    kw: Amount = 7.0
    efficiency: Efficiency = 0.9
    arrival: Clock = "18:00"
    departure: Clock = "07:00"

    @property
    def window(self) -> tuple[str, str]:
        return self.arrival, self.departure


class Shiftable(Section):
    """A load that may pause and run at part power, such as a pool pump or a water heater."""

    kwh: Amount = 4.0
    kw: Amount = 2.0
    window: tuple[Clock, Clock] | None = None


class AirConditioner(Section):
    kw: Amount = 2.5
    comfort: Range = (22.0, 26.0)  # °C
    hours: Annotated[float, Field(ge=2, le=1000, strict=True)] = 8.0  # the home's time constant
    degrees_per_kw: Amount = 6.0  # that running for ever would hold between indoors and out
    heats: bool = False


class Solar(Section):
    """Panels that the meter's readings do not show yet."""

    kw: Amount = 5.0
    curtail: bool = False


class Devices(Section):
    battery: tuple[Battery, ...] = ()
    ev: tuple[Vehicle, ...] = ()
    shiftable: tuple[Shiftable, ...] = ()
    air_conditioner: tuple[AirConditioner, ...] = ()
    pv: tuple[Solar, ...] = ()

    _as_lists = field_validator(*KINDS, mode="before")(one_or_many)

    def listed(self) -> list[tuple[str, Any]]:
        """Each device under a name of its own: `ev`, `ev2` and so on."""
        return [
            (f"{kind}{number if number > 1 else ''}", device)
            for kind in KINDS
            for number, device in enumerate(getattr(self, kind), 1)
        ]


class DeviceFile(Devices):
    """A home under `homes` has just what is listed there. Any other has the devices at the top."""

    homes: dict[str, Devices] = Field(default_factory=dict)
