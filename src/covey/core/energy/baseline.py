"""The `[baseline]` section."""

from collections.abc import Iterator
from datetime import date, datetime, time
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from covey.core.energy import EnergySection
from covey.core.values import Count, Positive, Section

PRESETS = {"learned": (5, 5), "10-in-10": (10, 10), "high-4-of-5": (4, 5)}  # kept, of days
Hours = Annotated[float, Field(ge=0, le=12, strict=True)]


class Event(Section):
    """A time without an offset is on the households' clock."""

    start: datetime
    end: datetime

    @model_validator(mode="before")
    @classmethod
    def _both_ends(cls, fields: object) -> object:
        if not isinstance(fields, dict | cls) or dict(fields).keys() != {"start", "end"}:
            raise ValueError(
                "write each as { start = 2024-06-04T17:00:00, end = 2024-06-04T20:00:00 }"
            )
        return fields

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if (self.start.tzinfo is None) != (self.end.tzinfo is None):
            raise ValueError("give an offset in both start and end, or in neither")
        if not 0 < (self.end - self.start).total_seconds() <= 24 * 3600:
            raise ValueError("an event ends after it starts, and within 24 hours")
        return self


class Baseline(EnergySection):
    rule: Literal["learned", "10-in-10", "high-4-of-5", "x-of-y"] = "learned"
    x: Count | None = None
    y: Annotated[Count, Field(le=60)] | None = None
    pick: Literal["high", "middle", "low"] = "high"
    lookback: Annotated[Count, Field(le=366)] = 45  # days
    adjust: Literal["none", "ratio", "additive"] = "none"
    adjust_hours: tuple[Hours, Hours] = (4.0, 1.0)  # before the start: from, to
    cap: Positive | None = None  # of an adjustment, as a share of the baseline
    events: tuple[Event, ...] = ()
    window: tuple[time, time] = (time(17), time(20))  # of the placebo, where there is no event
    holidays: str | None = None
    exclude: tuple[date, ...] = ()
    settle: bool = False
    margin: Annotated[float, Field(ge=0, strict=True)] = 2.0  # deviations of a home's own noise

    @property
    def days(self) -> tuple[int, int]:
        """How many reference days are averaged, of how many."""
        return PRESETS.get(self.rule) or (self.x or 1, self.y or 1)

    @property
    def learned(self) -> bool:
        return self.rule == "learned"

    @property
    def adjusts(self) -> bool:
        return self.learned or self.adjust != "none"

    def misfits(self, job: Any) -> Iterator[str]:
        kept, of = self.days
        if self.rule == "x-of-y" and not (self.x and self.y and self.x <= self.y):
            yield 'baseline.rule = "x-of-y" averages x of the last y days; give both, with x ≤ y'
        needs = {
            "x": (self.rule == "x-of-y", 'rule = "x-of-y"'),
            "y": (self.rule == "x-of-y", 'rule = "x-of-y"'),
            "pick": (self.rule == "x-of-y" and kept < of, 'rule = "x-of-y" with x below y'),
            "adjust": (not self.learned, 'a rule such as "10-in-10"; "learned" adjusts itself'),
            "adjust_hours": (self.adjusts, "baseline.adjust"),
            "cap": (self.adjust != "none", "baseline.adjust"),
            "window": (not self.events, "a job without events; the placebo takes their hours"),
            "settle": (bool(self.events), "baseline.events"),
        }
        for key, (met, need) in needs.items():
            if not met and getattr(self, key) != Baseline.model_fields[key].default:
                yield f"baseline.{key} has no effect here: it needs {need}"
        if self.adjust_hours[0] <= self.adjust_hours[1]:
            yield "baseline.adjust_hours counts back from an event's start, as in [4, 1]"
        if self.window[0] == self.window[1] or any(end.tzinfo for end in self.window):
            yield 'baseline.window is two different times of the clock, as in ["17:00", "20:00"]'
        if self.lookback < of:
            yield f"baseline.lookback = {self.lookback} cannot hold {of} days; raise it"
        if job.private:
            yield (
                'task = "baseline" takes no privacy.epsilon: money follows its sums, which must '
                "match the homes' totals exactly, and noise would be paid for; remove it"
            )
        yield from super().misfits(job)
        if job.privacy.preset == "light":
            yield (
                'money follows the sums of task = "baseline", which gives homes a reason to '
                "collude; remove privacy.preset"
            )
        if job.privacy.aggregation == "plain":
            yield (
                'task = "baseline" takes at most one total from a home, and plain aggregation '
                "would show its curve; remove privacy.aggregation"
            )
