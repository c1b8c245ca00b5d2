"""A baseline job, simulated or deployed."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from covey.aggregate.sum import Sum
from covey.api.energy.common import ISO, SPAN_WORDS, HomePart, HomesSimulation, Simulated
from covey.api.parts import read_result
from covey.api.run import Run
from covey.api.sides import Lead, commit_only_round
from covey.api.tasks import Task
from covey.core.errors import listing
from covey.core.job import Job
from covey.core.task import Block, Watcher
from covey.core.wire import Array
from covey.energy.baseline.lead import agree_days, lead, scores
from covey.energy.baseline.measure import UNITS, are_events, by_window, windows_of
from covey.energy.baseline.nodes import BaselineNodes, Terms
from covey.energy.baseline.schedule import Schedule, Window
from covey.report.results import hiding
from covey.runtime.run_folder import Record

CURVES, OWN_CURVES = "baseline.csv", "own_baseline.csv"


def check(job: Job, folder: Path, watcher: Watcher) -> list[str]:
    homes = _Simulation(job, folder, watcher)
    with homes.summing(Record()) as sums:
        terms, schedule = agree_days(sums, watcher)
    events = are_events(windows_of(terms.days(schedule)))
    line = f"Baseline: {job.baseline.rule}; events: {events.sum()}; placebo days: {(~events).sum()}"
    return homes.check(totals(job), [line])


def totals(job: Job) -> list[str]:
    fit = "For each ordinary day before the period, three sums to which the baseline is fitted."
    named = (
        "The exception, by name: each site's delivered energy as one total for the period, and "
        "whether it stands clear of the site's own noise. With one event, that is the event's."
    )
    return [
        SPAN_WORDS,
        "The summed baseline and load in the hours of each event, and in the same hours of each "
        "placebo day. A site with a gap sends a stand-in, so that it does not show.",
        "For the placebo as a whole: the meters' errors, the number of meters and of stand-ins, "
        "and what would have been paid.",
        *[fit] * job.baseline.learned,
        *[named] * job.baseline.settle,
    ]


def report(summary: Mapping[str, Any], folder: Path) -> Iterator[str]:
    found = summary["metrics"]
    if "delivered_kwh" in found:
        events = f"{found['events']} event{'s' * (found['events'] != 1)}"
        yield f"Delivered in {events}: {found['delivered_kwh']:,.1f} kWh"
    if "placebo_kwh" in found:
        yield (
            f"As many days without an event would show {found['placebo_kwh']:,.1f} "
            f"± {found['noise_kwh']:,.1f} kWh"
        )
    if "bias" in found:
        yield (
            f"Placebo on {found['placebo_days']} days: "
            f"portfolio error {found['portfolio_error']:.1f}%, bias {found['bias']:+.1f}%, "
            f"meter error {found['meter_error']:.1f}%"
        )
    if "paid_for_nothing" in found:
        yield (
            f"Paid for nothing: at most {found['paid_for_nothing']:.1f}% of the load, against "
            f"{found['paid_for_nothing_unsigned']:.1f}% if every shortfall were forgiven"
        )
    if paid := summary.get("deliveries"):
        earning = sum(kwh > 0 for kwh in paid.values())
        yield f"To be paid for: {sum(paid.values()):,.1f} kWh, at {earning} of {len(paid)} sites"
    if summary.get("withheld"):
        yield f"Withheld, since their group failed the check: {listing(summary['withheld'])}"
    if own := summary.get("own_delivery"):
        verdict = "stands" if own["clear"] else "does not stand"
        yield f"This site delivered {own['kwh']:,.2f} kWh, which {verdict} clear of its own noise"
    yield hiding(summary["privacy"])
    for name in (CURVES, OWN_CURVES):
        if (folder / name).exists():
            yield f"Baseline against actual is in {folder / name}"


class _Lead(Lead):
    def lead(self, sums: Sum, record: Record, watcher: Watcher) -> None:
        terms, record.checkpoint.arrays["totals"], settled = lead(sums, watcher)
        commit_only_round(record, terms=terms.model_dump(mode="json"), settled=settled)

    def finish(self, record: Record, sites: int) -> tuple[Run, bytes]:
        notes, found = record.checkpoint.notes, record.checkpoint.arrays["totals"]
        terms, settings = Terms.model_validate(notes["terms"]), self.job.baseline
        schedule = Schedule(settings, terms.agreed, self.job.table.test_from)
        windows = windows_of(terms.days(schedule))
        curves = _curves(schedule, windows, found["baseline"], found["actual"])
        record.write(CURVES, curves.write_csv(datetime_format=ISO).encode())
        delivered = by_window(windows, found["baseline"] - found["actual"]) / UNITS
        events = [
            settings.events[window.event].model_dump(mode="json") | {"delivered_kwh": kwh}
            for window, kwh in zip(windows, delivered.tolist(), strict=True)
            if window.event is not None
        ]
        facts = {"rule": settings.rule, "events": events, **notes["settled"]}
        if settings.learned:
            facts["learned"] = dict(zip(("trend", "same_day"), terms.fitted or (), strict=True))
        run = self.conclude(record, sites, curves, dict(scores(windows, found)), facts)
        return run, terms.model_dump_json().encode()


class _Part(HomePart):
    def follower(self, names: Sequence[str], node: int) -> BaselineNodes:
        return BaselineNodes(self.job, self.homes(node))

    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        read_result(Terms, model)
        self.keep(folder, summary)

    def make_own(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        terms, nodes = read_result(Terms, model), self.follower((), own.nodes[0])
        found = nodes.measure(terms, own)
        schedule = nodes.schedule(terms.agreed)
        curves = _curves(schedule, found.windows, found.baseline.sum(0), found.actual.sum(0))
        if are_events(found.windows).any():
            ((total, clear),) = nodes.claims(own, found).tolist()
            summary = summary | {"own_delivery": {"kwh": total / UNITS, "clear": bool(clear)}}
        self.keep(folder, summary, {OWN_CURVES: curves.write_csv(datetime_format=ISO).encode()})


class _Simulation(HomesSimulation):
    def __init__(self, job: Job, folder: Path, watcher: Watcher) -> None:
        meters = Simulated.load(job, folder, watcher)
        nodes = BaselineNodes(meters.job, meters.homes)
        super().__init__(meters, _Lead(meters.job, folder, watcher), nodes)


def _curves(
    schedule: Schedule, windows: list[Window], baseline: Array, actual: Array
) -> pl.DataFrame:
    steps = [window.steps for window in windows]
    kinds = np.where(are_events(windows), "event", "placebo")
    return pl.DataFrame(
        {
            "timestamp": schedule.blank.timestamps.gather(np.concatenate(steps)),
            "kind": np.repeat(kinds, list(map(len, steps))),
            "baseline_kwh": baseline / UNITS,
            "actual_kwh": actual / UNITS,
        }
    )


TASK = Task(_Lead, _Part, _Simulation, check, totals, report)
