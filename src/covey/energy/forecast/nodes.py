"""The homes' side: what each adds to the sums, and the forecast that it keeps.

Two totals that differ only in how they treat a gap, a spike or a late start would differ by the
home that has it, and a forecast is nearly linear in the load. So every total is computed from one
series, in which a home has filled all those in. A reading that too few others accompany is a gap.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from covey.core.errors import ProtocolError, require
from covey.core.task import Block, Query
from covey.core.wire import Array, Arrays
from covey.energy.calendar import Grid
from covey.energy.forecast import shared
from covey.energy.forecast.band import band
from covey.energy.forecast.features import BORROWED, Context, Inputs, filled, inputs_of, readiness
from covey.energy.forecast.model import ForecastModel
from covey.energy.forecast.past import WEEK, Past, either
from covey.energy.forecast.regression import rolling
from covey.energy.forecast.spikes import believable
from covey.energy.forecast.table import forecast_table
from covey.energy.homes import HomeNodes
from covey.energy.presence import PRESENCE, tokens
from covey.energy.readings import Readings
from covey.energy.settling import COMMIT, REVEAL, answer_claims

# The queries, in order.
COVER, READY, LOAD, FIT, FORECAST = "cover", "ready", "load", "fit", "forecast"
GRADIENT = "gradient"  # with `settle`, before COMMIT and REVEAL
RIVALS = ("yesterday", "seven_day_mean", "local_only")
# Series are summed in whole mWh. A scale taken from the data would depend on later readings.
UNIT = 1e-6
PULL_DAYS = 30  # of a home's own readings, that the shared model counts as


class ForecastNodes(HomeNodes):
    def answer(self, query: Query, block: Block) -> Arrays:
        if query.name == COVER:
            present = ~np.isnan(self.homes.of(block, Grid.of(query)).kwh)
            return {PRESENCE: tokens(query, block, self.homes.by_node(block, present))}
        model = ForecastModel.of(query.header, query.arrays, self.job.forecast.hours)
        require(model.premises.items() <= query.premises.items(), "the forecast's terms are open")
        require(query.name in (READY, LOAD) or "load" in model.arrays, "there is no load yet")
        settles = self.job.forecast.settle
        if query.name in (COMMIT, REVEAL) and settles:
            require(model.scoring.items() <= query.premises.items(), "the score's terms are open")
            return answer_claims(query, block, self.scores(model, block)[:, None])
        context = model.context
        if query.name == READY:
            kwh = self._believed(block, model)
            usable = readiness(context.schedule, kwh) & ~np.isnan(kwh)
            periods = usable[:, : context.schedule.trained], usable[:, context.schedule.start :]
            present = np.stack([period.any(1) for period in periods], axis=1)
            return {PRESENCE: tokens(query, block, self.homes.by_node(block, present))}
        kwh = self._summable(block, model)
        if query.name == LOAD:
            parts = {"load": _whole(either(kwh, 0))}
        elif query.name == FIT:
            parts = _fit(context, kwh)
        elif query.name == FORECAST:
            parts = _forecasts(model, kwh, bool(self.job.table.test_from))
        elif query.name == GRADIENT and settles:
            gram = shared.held_out_gram(context.schedule, inputs_of(context, kwh), kwh)
            slope = shared.gradient(gram, model.array("midpoint", context.inputs))
            parts = {"gradient": shared.in_units(slope), "meters": np.ones(len(kwh), np.int64)}
        else:
            raise ProtocolError("a forecast has no such question")
        return {name: self.homes.by_node(block, part) for name, part in parts.items()}

    def scores(self, model: ForecastModel, block: Block) -> Array:
        """[k], in SCORE_UNIT: each node's share of the shared model's gain."""
        context = model.context
        gram = _fit(context, self._summable(block, model))["gram"]
        evidence = self.homes.by_node(block, shared.evidence(gram))
        return shared.in_units((evidence * model.array("worth", context.inputs)).sum(1))

    def own_forecasts(self, model: ForecastModel) -> Iterator[pl.DataFrame]:
        """A table for each meter. These stay at the home, so they use uncovered readings too."""
        context, everyone = model.context, Block(list(self.homes.rows))
        schedule = context.schedule
        typical = model.array("typical", schedule.times.slots_a_day)
        for nodes in self.blocks(Query(FORECAST), everyone):
            readings = self._readings(Block(nodes), model)
            kwh = believable(schedule, readings.kwh)
            # Gaps are filled as in the sums, so that the forecasts add up. The zeros before a start
            # are left out: they would pull a new home's forecast down.
            ready = readiness(schedule, kwh)
            series = np.where(ready & _covered(model), filled(schedule, kwh), kwh)
            inputs = inputs_of(context, series)
            (forecast,) = _predict(context, inputs, series, [_weights(model)])
            forecast += inputs.spread * model.array("adjustment", readings.steps)
            forecast = np.where(ready, forecast, typical[schedule.times.slots])
            size = np.where(ready, inputs.size, np.abs(typical).mean())
            low, high = band(schedule, forecast, kwh, size)
            # Until a meter has exported, there is no reason to think that it can.
            exported = np.cumsum(np.pad(kwh < 0, ((0, 0), (1, 0))), 1)[:, schedule.known]
            low = np.where(exported, low, np.maximum(low, np.minimum(forecast, 0)))
            for meter, *columns in zip(
                readings.meters, forecast, low, high, readings.kwh, strict=True
            ):
                yield forecast_table(schedule, columns).select(
                    pl.lit(meter).alias("meter"), pl.all()
                )

    def _summable(self, block: Block, model: ForecastModel) -> Array:
        """The one series behind every total. All homes have it at the same steps."""
        whole = filled(model.context.schedule, self._believed(block, model))
        return np.where(_covered(model), whole, np.nan)

    def _believed(self, block: Block, model: ForecastModel) -> Array:
        read = np.where(_covered(model), self._readings(block, model).kwh, np.nan)
        return believable(model.context.schedule, read)

    def _readings(self, block: Block, model: ForecastModel) -> Readings:
        return self.homes.of(block, model.grid).window(0, model.timing.stop)


def _fit(context: Context, kwh: Array) -> Arrays:
    schedule, inputs = context.schedule, inputs_of(context, kwh)
    lately = Past(schedule, np.abs(kwh)).level(24 * WEEK)[:, schedule.start]
    return {
        "gram": shared.training_gram(schedule, inputs, kwh),
        "meters": (lately > 0).astype(np.int64),
    }


def _forecasts(model: ForecastModel, kwh: Array, scored: bool) -> Arrays:
    context, weights = model.context, _weights(model)
    inputs, start = inputs_of(context, kwh), context.schedule.start
    alone = np.zeros(len(weights) - len(BORROWED))  # with nothing from other homes
    forecast, *local = _predict(context, inputs, kwh, [weights, *[alone] * scored])
    parts = {"forecast": forecast, "spread": inputs.spread[:, context.schedule.issues]}
    if scored:
        tried = np.stack([forecast, inputs.yesterday, inputs.mean, *local], axis=1)
        errors = np.abs(tried - kwh[:, None]) * inputs.ready[:, None]
        parts |= {"local": local[0][:, start:], "errors": np.nansum(errors[..., start:], 2)}
    return {name: _whole(part) for name, part in parts.items()}


def _predict(context: Context, inputs: Inputs, kwh: Array, priors: list[Array]) -> Array:
    target = shared.target(inputs, kwh)
    changes = rolling(context.schedule, inputs.x, target, priors, PULL_DAYS, WEEK)
    return np.asarray(inputs.mean + changes)


def _covered(model: ForecastModel) -> Array:
    return model.array("covered", model.timing.stop) > 0


def _weights(model: ForecastModel) -> Array:
    return model.array("weights", model.context.inputs)


def _whole(kwh: Array) -> Array:
    return np.asarray(np.rint(kwh / UNIT).astype(np.int64))
