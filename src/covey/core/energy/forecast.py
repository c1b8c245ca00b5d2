"""The `[forecast]` section."""

from collections.abc import Iterator
from datetime import date, time
from typing import Annotated, Any

from pydantic import Field, field_validator

from covey.core.energy import EnergySection
from covey.core.energy.devices import one_or_many
from covey.core.values import Count


class Forecast(EnergySection):
    tells = "The portfolio's load and scores, the weather, and the shared model."

    horizon: Annotated[Count, Field(le=168)] | None = None  # hours; the next local day if unstated
    cutoff: time | None = None  # on the day before: later readings come too late for the bid
    weather: str | None = None  # the operator's file
    weather_columns: tuple[str, ...] = ()
    holidays: tuple[date | Annotated[str, Field(pattern=r"^[A-Za-z]{2,3}(-\w+)?$")], ...] = ()
    settle: bool = False  # each node reveals its share of the shared model's gain
    meters: dict[str, Count] | None = (
        None  # by site: how many it is paid for; 1 if it is not listed
    )

    _as_lists = field_validator("holidays", "weather_columns", mode="before")(one_or_many)

    @field_validator("weather", mode="before")
    @classmethod
    def _path_as_text(cls, path: object) -> str | None:
        return None if path is None else str(path)

    @field_validator("cutoff", mode="before")
    @classmethod
    def _no_bare_number(cls, value: object) -> object:
        if isinstance(value, int | float):  # it would be read as seconds
            raise ValueError('write a time on the households\' clock, as in "12:00"')
        return value

    @property
    def hours(self) -> int:
        return self.horizon or 24

    @property
    def notice(self) -> int:
        """Minutes from the cut-off to midnight."""
        return 0 if self.cutoff is None else 60 * (24 - self.cutoff.hour) - self.cutoff.minute

    @property
    def region(self) -> str | None:
        return next((day for day in self.holidays if isinstance(day, str)), None)

    @property
    def listed_holidays(self) -> list[date]:
        return [day for day in self.holidays if isinstance(day, date)]

    def most_rounds(self, job: Any) -> int:
        return 3 + self.settle

    def misfits(self, job: Any) -> Iterator[str]:
        if self.cutoff is not None and self.hours % 24:
            yield "forecast.cutoff is for bids on whole days; remove it, or forecast.horizon"
        if self.cutoff is not None and self.cutoff.tzinfo:
            yield "forecast.cutoff is on the households' clock; remove its time zone"
        if self.weather_columns and not self.weather:
            yield "forecast.weather_columns needs forecast.weather; set that, or remove it"
        if sum(isinstance(day, str) for day in self.holidays) > 1:
            yield "forecast.holidays takes one region, and any dates; remove the other regions"
        if self.settle and not (job.data and job.data.test_from):
            yield "forecast.settle scores the homes on held-out readings; set data.test_from"
        if self.meters is not None and not self.settle:
            yield "forecast.meters bounds the sites' scores; set forecast.settle, or remove it"
        yield from super().misfits(job)
        if job.private:
            yield (
                "privacy.epsilon cannot go with a forecast: it is learned from every interval's "
                "total, which noise that covered a home's whole history would drown. Remove it"
            )
