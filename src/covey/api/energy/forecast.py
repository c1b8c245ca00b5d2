"""A load forecast, simulated or deployed."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from covey.aggregate.sum import Sum
from covey.api.energy.common import SPAN_WORDS, HomePart, HomesSimulation, Simulated
from covey.api.parts import file_digest
from covey.api.run import Run
from covey.api.sides import Lead
from covey.api.tasks import Task
from covey.core.checkpoint import Checkpoint
from covey.core.errors import listing
from covey.core.job import Job
from covey.core.task import Block, Watcher
from covey.energy.forecast.lead import Forecaster, model_in
from covey.energy.forecast.model import ForecastModel
from covey.energy.forecast.nodes import RIVALS, ForecastNodes
from covey.energy.forecast.shared import SCORE_UNIT
from covey.energy.forecast.table import as_csv, forecast_table, scores
from covey.energy.forecast.weather import Weather
from covey.horizontal.rounds import run_rounds
from covey.learn.table_model import MODEL_FILE
from covey.report.results import hiding
from covey.runtime.run_folder import Record

PORTFOLIO, OWN, SIMULATED_OWN = "forecast.csv", "own_forecast.csv", "homes/forecasts.parquet"


def check(job: Job, folder: Path, watcher: Watcher) -> list[str]:
    homes, state = _Simulation(job, folder, watcher), Checkpoint()
    with homes.summing(Record()) as sums:
        homes.lead.forecaster(sums, watcher).agree(state)
    period = _period(model_in(state, homes.job))
    lines = [f"To forecast: {period['from']} to {period['to']}"]
    if job.forecast.settle:
        lines.append("To settle: each site's contribution, scored on the readings of that period")
    return homes.check(totals(job), lines)


def totals(job: Job) -> list[str]:
    tested = [
        "For the back-test: the summed forecasts of local-only models, and four summed errors."
    ]
    settled = [
        "The summed gradient of the shared model's error in the back-test.",
        "The exception, by name: each site's contribution to the shared model, as one score for "
        "the period. It hints at how regular the site's load is, and how many meters it has. "
        "An operator that lies can make it any weighted sum of the site's readings.",
    ]
    return [
        SPAN_WORDS,
        "For each interval, whether three or more sites have a reading, and only then the total "
        "load. A home replaces its gaps and absurd readings with an estimate.",
        "For each interval, the sum of the homes' forecasts; for each forecast, the sum of their "
        "recent errors. A home's own forecast stays with it.",
        "Sums of products of the model's inputs, and so the shared model; the number of meters.",
        *tested * bool(job.table.test_from),
        *settled * job.forecast.settle,
    ]


def report(summary: Mapping[str, Any], folder: Path) -> Iterator[str]:
    about, metrics = summary["forecast"], summary["metrics"]
    yield f"Forecast for {summary['sites']:,} sites, from {about['from']} to {about['to']}."
    for whose, found in (("Portfolio", metrics), ("This site", summary.get("own_metrics", {}))):
        if "error" in found:
            yield (
                f"{whose}: error {found['error']:.1%}, bias {found['bias']:+.1%}; "
                f"the 10-90% band covers {found['coverage']:.1%}."
            )
    for rival in (r for r in RIVALS if {f"skill_vs_{r}", f"home_skill_vs_{r}"} <= set(metrics)):
        yield (
            f"  Against {rival.replace('_', ' ')} (error {metrics[f'{rival}_error']:.1%}): skill "
            f"{metrics[f'skill_vs_{rival}']:+.1%}, and {metrics[f'home_skill_vs_{rival}']:+.1%} "
            "home by home."
        )
    yield from _of_contributions(summary)
    yield hiding(summary["privacy"])
    for name, what in (
        (PORTFOLIO, "The portfolio's"),
        (SIMULATED_OWN, "Each home's"),
        (OWN, "This site's"),
    ):
        if (folder / name).exists():
            yield f"{what} forecast is in {folder / name}"


def _of_contributions(summary: Mapping[str, Any]) -> Iterator[str]:
    settled = summary.get("contributions", {})
    if found := settled.get("scores"):
        helping = sum(score > 0 for score in found.values())
        yield (
            f"Contributions: the shared model gains {sum(found.values()):.3g}, and {helping} of "
            f"{len(found)} sites score above zero."
        )
    if settled.get("withheld"):
        yield f"Withheld, for failing a check: {listing(settled['withheld'])}"
    if "own_contribution" in summary:
        yield f"This site's contribution scores {summary['own_contribution']:.3g}."


@dataclass
class _Lead(Lead):
    def __post_init__(self) -> None:
        file, columns = self.job.forecast.weather, self.job.forecast.weather_columns
        self.weather = Weather.read(self.folder / file, columns, self.job.table) if file else None

    def hash_inputs(self) -> dict[str, str]:
        return {"weather": file_digest(self.weather.path)} if self.weather else {}

    def forecaster(self, sums: Sum, watcher: Watcher) -> Forecaster:
        return Forecaster(self.job, sums, self.weather, watcher.notice)

    def lead(self, sums: Sum, record: Record, watcher: Watcher) -> None:
        run_rounds(self.forecaster(sums, watcher).step, sums, record, watcher)

    def finish(self, record: Record, sites: int) -> tuple[Run, bytes]:
        """The run's `model` is the portfolio's forecast, as a table."""
        state = record.checkpoint
        model, kept = model_in(state, self.job), state.arrays["portfolio"]
        columns = [kept["forecast"], kept["low"], kept["high"], model.arrays["load"]]
        table, saved = forecast_table(model.context.schedule, columns), model.saved
        record.write(PORTFOLIO, as_csv(table))
        facts = {"forecast": _period(model)}
        if self.job.forecast.settle:
            facts["contributions"] = state.notes["contributions"]
        return self.conclude(record, sites, table, state.notes["metrics"], facts, saved), saved


class _Part(HomePart):
    def follower(self, names: Sequence[str], node: int) -> ForecastNodes:
        return ForecastNodes(self.job, self.homes(node))

    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        ForecastModel.parse(model, self.job.forecast.hours)
        self.keep(folder, summary, {MODEL_FILE: model})

    def make_own(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        nodes = self.follower((), own.nodes[0])
        parsed = ForecastModel.parse(model, self.job.forecast.hours)
        table = pl.concat(nodes.own_forecasts(parsed))
        if self.job.forecast.settle:
            summary = summary | {"own_contribution": int(nodes.scores(parsed, own)[0]) * SCORE_UNIT}
        self.keep(folder, summary | {"own_metrics": scores(table)}, {OWN: as_csv(table)})


class _Simulation(HomesSimulation):
    def __init__(self, job: Job, folder: Path, watcher: Watcher) -> None:
        meters = Simulated.load(job, folder, watcher)
        self.nodes = ForecastNodes(meters.job, meters.homes)
        self.lead = _Lead(meters.job, folder, watcher)
        super().__init__(meters, self.lead, self.nodes)

    def at_sites(self, record: Record) -> None:
        if record.durable:
            model, file = model_in(record.checkpoint, self.job), io.BytesIO()
            pl.concat(self.nodes.own_forecasts(model)).write_parquet(file)
            record.write(SIMULATED_OWN, file.getvalue())


def _period(model: ForecastModel) -> dict[str, Any]:
    stamps = model.context.schedule.times.timestamps
    ends = {"from": stamps[model.timing.start].isoformat(), "to": stamps[-1].isoformat()}
    return ends | {"minutes": model.grid.step, "horizon": model.hours}


TASK = Task(_Lead, _Part, _Simulation, check, totals, report)
