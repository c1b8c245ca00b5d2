"""The operator's side: three rounds of sums, its own model of the summed load, and any scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.task import Query
from covey.core.wire import Array
from covey.data.text import Notice
from covey.energy.calendar import agree_grid, holidays_among
from covey.energy.forecast import shared
from covey.energy.forecast.band import band
from covey.energy.forecast.contribution import listed_meters, settle
from covey.energy.forecast.features import BORROWED, MONTH, with_time_of_day
from covey.energy.forecast.model import ForecastModel
from covey.energy.forecast.nodes import COVER, FIT, FORECAST, LOAD, READY, RIVALS, UNIT
from covey.energy.forecast.past import Past, either
from covey.energy.forecast.regression import rolling
from covey.energy.forecast.schedule import Schedule, timing_for, widened
from covey.energy.forecast.table import forecast_table, scores
from covey.energy.forecast.weather import Weather
from covey.energy.presence import FEWEST, covered_total

SUMMED_PULL = 10  # days of the summed load, that the shared model counts as
BLEND_PULL = 1  # days, that an even blend counts as


def model_in(state: Checkpoint, job: Job) -> ForecastModel:
    return ForecastModel.of(state.notes["header"], state.arrays["model"], job.forecast.hours)


@dataclass(frozen=True)
class Forecaster:
    job: Job
    sums: Sum
    weather: Weather | None
    notice: Notice

    def step(self, state: Checkpoint) -> Line:
        (self.agree, self._fit, self._forecast, self._settle)[state.round - 1](state)
        return {"nodes": len(self.sums.plan.manifest.names)}

    def agree(self, state: Checkpoint) -> None:
        """Settles what is forecast and where a total may be taken, before any load is summed."""
        job, settings = self.job, self.job.forecast
        listed_meters(job, self.sums.plan.manifest.names)  # a misspelt site is refused early
        grid = widened(agree_grid(self.sums), job)
        times = grid.blank()
        covered, _ = covered_total(self.sums, Query(COVER, 1, grid.header()), times.steps)
        if not covered.any():
            raise UserError(f"In no interval do {FEWEST} nodes all have a reading. Add homes.")
        timing, testing = timing_for(job, times, covered), bool(job.table.test_from)
        schedule, covered = Schedule.of(grid, timing, settings.hours), covered[: timing.stop]
        days = np.datetime64(grid.first) + np.arange(grid.days)
        arrays = {
            "covered": covered,
            "holidays": holidays_among(days, settings.region, settings.listed_holidays),
            "weather": self.weather.terms(schedule, testing, self.notice)
            if self.weather
            else np.zeros((0, timing.stop)),
        }
        arrays = {name: values.astype(np.float64) for name, values in arrays.items()}
        model = ForecastModel(grid, timing, settings.hours, arrays)
        (trains, scored), _ = covered_total(self.sums, model.query(READY, 1), 2)
        if not trains or (testing and not scored):
            when = "from data.test_from on" if trains else "before the first forecast"
            raise UserError(
                f"Fewer than {FEWEST} nodes have readings on two days of one week {when}. "
                "Add homes or readings."
            )
        if testing and (thin := int((~covered[timing.start :]).sum())):
            self.notice(
                f"{thin:,} intervals have readings from fewer than {FEWEST} nodes, so their total "
                "is not taken and actual_kwh is empty."
            )
        state.notes["header"], state.arrays["model"] = model.header, arrays

    def _fit(self, state: Checkpoint) -> None:
        model = model_in(state, self.job)
        parts = {"load": Part("count", (model.timing.stop,))}
        load = self.sums.total(model.query(LOAD, 2), parts).parts["load"] * UNIT
        model.arrays["load"] = load = np.where(model.arrays["covered"], load, np.nan)
        context, size = model.context, model.context.inputs
        schedule, slots = context.schedule, context.schedule.times.slots_a_day
        parts = {"gram": Part("statistic", (size + 1, size + 1)), "meters": Part("count")}
        groups = [total.parts for total in self.sums.by_group(model.query(FIT, 2), parts)]
        grams = np.stack([group["gram"] for group in groups])
        model.arrays["weights"] = shared.fitted(schedule, grams.sum(0))
        if self.job.forecast.settle:
            state.arrays["fit"] = {"grams": grams}
        meters = sum(group["meters"] for group in groups)
        week = np.flatnonzero(model.arrays["covered"][: schedule.trained])[-7 * slots :]
        by_slot = [np.bincount(schedule.times.slots[week], w, slots) for w in (load[week], None)]
        model.arrays["typical"] = by_slot[0] / np.maximum(by_slot[1] * meters, 1)

    def _forecast(self, state: Checkpoint) -> None:
        model, scored = model_in(state, self.job), bool(self.job.table.test_from)
        schedule = model.context.schedule
        steps, start = model.timing.stop, schedule.start
        shapes = {"forecast": steps, "spread": len(schedule.issues)}
        shapes |= {"local": steps - start, "errors": 1 + len(RIVALS)} if scored else {}
        query = model.query(FORECAST, 3)
        parts = {name: Part("count", (size,)) for name, size in shapes.items()}
        totals = {name: total * UNIT for name, total in self.sums.total(query, parts).parts.items()}
        forecast, low, high, others = reconciled(model, totals["forecast"])
        spread = np.repeat(totals["spread"], np.diff(schedule.issues, append=steps))
        gap = either(forecast - totals["forecast"], 0)
        model.arrays["adjustment"] = gap / np.where(spread, spread, np.inf)
        state.arrays["portfolio"] = {"forecast": forecast, "low": low, "high": high}
        state.notes["metrics"] = {}
        if scored:
            table = forecast_table(schedule, [forecast, low, high, model.arrays["load"]])
            others = {name: f[start:] for name, f in others.items()} | {RIVALS[2]: totals["local"]}
            state.notes["metrics"] = _with_skill(scores(table, others), totals["errors"])

    def _settle(self, state: Checkpoint) -> None:
        model, grams = model_in(state, self.job), state.arrays["fit"]["grams"]
        state.notes["contributions"] = settle(self.sums, model, grams, self.notice)


def reconciled(model: ForecastModel, homes: Array) -> tuple[Array, Array, Array, dict[str, Array]]:
    """The portfolio's forecast, its band, and other forecasts by name; each is [steps].

    It lies between the sum of the `homes`' forecasts and a model of their summed `load`, nearer to
    whichever has been right more often. The first knows each home; the second sees what they share.
    """
    context, schedule = model.context, model.context.schedule
    inputs, load = context.portfolio, context.load
    assert load is not None
    actual, x = np.where(inputs.ready, load, np.nan), with_time_of_day(context)
    own, borrowed = np.split(model.arrays["weights"], [-len(BORROWED)])
    prior = np.pad(own, (0, x.shape[1] - len(own)))
    prior[BORROWED] += borrowed  # it is the portfolio that they are borrowed from
    summed = inputs.mean + rolling(schedule, x, actual - inputs.mean, [prior], SUMMED_PULL, 1)[0]
    gap = summed - homes
    (move,) = rolling(schedule, gap[None], actual - homes, [np.array([0.5])], BLEND_PULL, 1)
    forecast = homes + np.clip(move, np.minimum(gap, 0), np.maximum(gap, 0))
    forecast = np.where(inputs.ready, forecast, np.nan)
    # A season's turn misleads both models the same way for weeks, and a bid pays for any bias.
    drift = Past(schedule, actual - forecast).level(24 * MONTH)
    forecast += either(drift, 0) * np.minimum(schedule.day / MONTH, 1)
    low, high = band(schedule, forecast, actual, inputs.size)
    others = {RIVALS[0]: inputs.yesterday[0], RIVALS[1]: inputs.mean[0]}
    return forecast[0], low[0], high[0], others | {"homes_model": homes, "summed_model": summed[0]}


def _with_skill(metrics: dict[str, Any], errors: Array) -> dict[str, Any]:
    """Skill is the share of a rival's error that is saved: on the portfolio, and home by home."""
    for rival, at_homes in zip(RIVALS, errors[1:], strict=True):
        if theirs := metrics.get(f"{rival}_error"):
            metrics[f"skill_vs_{rival}"] = 1 - metrics["error"] / theirs
        if at_homes:
            metrics[f"home_skill_vs_{rival}"] = float(1 - errors[0] / at_homes)
    return metrics
