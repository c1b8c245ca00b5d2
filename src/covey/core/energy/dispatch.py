"""The `[dispatch]` section."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from covey.core.energy import EnergySection
from covey.core.energy.devices import MINUTES_A_DAY, Amount, Clock, Devices, minute_of, one_or_many
from covey.core.values import Bound, Positive

MOST_ROUNDS = 100  # where the job states none, and nothing settles sooner
Goal = Literal["peak", "track", "cost"]
GOAL_OF: dict[str, Goal] = {
    **dict.fromkeys(("target", "change", "window"), "track"),
    **dict.fromkeys(("price", "limit"), "cost"),
}


def _fills_a_day(values: tuple[float, ...]) -> tuple[float, ...]:
    if not values or MINUTES_A_DAY % len(values):
        raise ValueError(f"{len(values)} values do not divide a day; give 1, 24, 48 or 96")
    return values


# Even parts of a day by the households' clock, from midnight.
Daily = Annotated[tuple[Bound, ...], BeforeValidator(one_or_many), AfterValidator(_fills_a_day)]


class Dispatch(Devices, EnergySection):
    uses: ClassVar[tuple[str, ...]] = (
        "training.rounds",
        "simulation.dropout",
        "simulation.availability",
    )
    counts_everyone: ClassVar[bool] = False

    goal: Goal | None = None
    target: Daily | None = None  # kW of the portfolio
    change: Daily | None = None  # kW: a target, as a difference from the load without dispatch
    window: tuple[Clock, Clock] | None = None  # when the target holds
    price: Daily | None = None  # money a kWh, drawn or fed in
    limit: Annotated[Amount, Field(le=1e9)] | None = None  # kW of the feeder, either way
    penalty: Positive | None = None  # what missing the goal costs
    outdoor: Daily | None = None  # °C
    sun: Daily | None = None  # kW for each kW of panels
    start: Clock | None = None
    step: Literal[5, 10, 15, 20, 30, 60] | None = None  # minutes
    devices: str | None = None  # a simulation's file of devices by home

    @property
    def aim(self) -> Goal:
        """The goal that is stated, or that the other settings imply."""
        implied = (goal for key, goal in GOAL_OF.items() if getattr(self, key))
        return self.goal or next(implied, "peak")

    @property
    def first_minute(self) -> int:
        """A night's charging needs a plan that runs through the night."""
        windows = [car.window for car in self.ev] + [s.window for s in self.shiftable if s.window]
        ends = [(minute_of(opens), minute_of(closes)) for opens, closes in windows]
        overnight = [closes for opens, closes in ends if 0 < closes <= opens]
        if self.start or not overnight:
            return minute_of(self.start or "00:00")
        return -(-max(overnight) // 60) * 60 % MINUTES_A_DAY

    @property
    def assumes(self) -> bool:
        """Whether the job says nothing of devices."""
        return not (self.devices or self.listed())

    def most_rounds(self, job: Any) -> int:
        return int(job.training.rounds or MOST_ROUNDS)

    def misfits(self, job: Any) -> Iterator[str]:
        for key, goal in GOAL_OF.items():
            if getattr(self, key) and goal != self.aim:
                yield f'dispatch.{key} belongs to goal = "{goal}"; set that, or remove it'
        if self.aim == "track" and bool(self.target) == bool(self.change):
            yield 'goal = "track" needs one of dispatch.target and dispatch.change, in kW'
        if self.aim == "cost" and not self.price:
            yield 'goal = "cost" needs dispatch.price, in money a kWh'
        if self.aim == "cost" and self.penalty and not self.limit:
            yield "dispatch.penalty prices what exceeds dispatch.limit; set that, or remove it"
        if self.sun and min(self.sun) < 0:
            yield "dispatch.sun cannot be negative"
        weather = {"outdoor": "air_conditioner", "sun": "pv"}
        for key, kind in weather.items():
            if getattr(self, kind) and not getattr(self, key):
                yield f"[dispatch.{kind}] needs dispatch.{key}, by time of day; add it"
            elif getattr(self, key) and not (getattr(self, kind) or self.devices):
                yield f"dispatch.{key} needs [dispatch.{kind}] or dispatch.devices; or remove it"
        yield from super().misfits(job)
        if job.private:
            yield (
                "privacy.epsilon cannot go with dispatch: the plan must hold for the true load, "
                "and noise for each home's whole day, in every round, would hide whether it "
                "meets the goal. Remove it; the operator then sees exact sums"
            )
