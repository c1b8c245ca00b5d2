"""A dispatch job, simulated or deployed."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from covey.aggregate.sum import Sum
from covey.api.energy.common import ISO, SPAN_WORDS, HomePart, HomesSimulation, Simulated
from covey.api.parts import read_result
from covey.api.run import Run, place_of
from covey.api.sides import Lead
from covey.api.tables import hash_files
from covey.api.tasks import Task
from covey.core.energy.devices import Devices
from covey.core.errors import listing
from covey.core.job import Job
from covey.core.task import Block, Watcher
from covey.energy.calendar import Grid
from covey.energy.dispatch.fleet import ASSUMPTION, devices_of
from covey.energy.dispatch.goals import goal_of
from covey.energy.dispatch.lead import Planner, lead, survey
from covey.energy.dispatch.nodes import Households
from covey.energy.dispatch.terms import HISTORY, Outcome
from covey.report.results import hiding
from covey.report.spreadsheet import to_csv
from covey.runtime.run_folder import Record

PORTFOLIO, SCHEDULE, SIMULATED = "dispatch.csv", "schedule.csv", "homes/schedule.csv"
OWN_DEVICES = ".devices.toml"  # in place of the suffix of a deployed home's meter file
GOALS = {"peak": "the lowest peak", "track": "the target", "cost": "the lowest cost"}


def check(job: Job, folder: Path, watcher: Watcher) -> list[str]:
    homes = _Simulation(job, folder, watcher)
    with homes.summing(Record()) as sums:
        day, found = survey(sums)
    goal_of(job.dispatch, day.horizon, found["load"], found["reach"])  # it may refuse the window
    line = (
        f"Dispatch: for {GOALS[job.dispatch.aim]}, {day.horizon.steps} steps of {day.grid.step} "
        f"minutes from {day.timestamps[0]:%Y-%m-%d %H:%M}, in up to {job.rounds} rounds"
    )
    return homes.check(totals(job), [line])


def totals(job: Job) -> list[str]:
    return [
        SPAN_WORDS,
        "Once, over every site: the load of the planned day, and the size of the devices that can "
        "move at each step. Where few homes have a device, this shows its size and its hours.",
        "In each round, the change in the devices' power and in their wear. No load is in these "
        "sums, so a dropout shows none; it can show how one pair's devices answer a price.",
    ]


def report(summary: Mapping[str, Any], folder: Path) -> Iterator[str]:
    found, plan = summary["metrics"], summary["dispatch"]
    yield (
        f"Dispatched {summary['sites']:,} sites for {GOALS[plan['goal']]} from {plan['start']}, "
        f"in {summary['rounds']} rounds, {summary['seconds']:.1f} s."
    )
    yield hiding(summary["privacy"])
    yield f"Peak: {found['peak_before_kw']:,.1f} kW before, {found['peak_kw']:,.1f} kW after"
    if "cost" in found:
        yield f"Cost: {found['cost_before']:,.2f} before, {found['cost']:,.2f} after"
    if found["wear"] > 0:
        yield f"Wear of the batteries: {found['wear']:,.2f}"
    if "shortfall_kwh" in found:
        what = "Off the target" if plan["goal"] == "track" else "Over the feeder's limit"
        yield (
            f"{what}: {found['shortfall_before_kwh']:,.1f} kWh before, "
            f"{_small(found['shortfall_kwh'])} kWh after, at most {_small(found['shortfall_kw'])} "
            "kW"
        )
    if not summary["kept_round"]:
        yield "No round did better than leaving the devices alone, so they are left alone."
    if not plan["settled"]:
        yield "The prices had not settled. More training.rounds may give a better plan."
    if plan["absent"]:
        yield f"{plan['absent']} sites missed the round that was kept, and hold earlier schedules."
    places = {PORTFOLIO: "The load before and after", SCHEDULE: "This site's schedule"}
    for name, what in (places | {SIMULATED: "What each home would keep to itself"}).items():
        if (folder / name).exists():
            yield f"{what} is in {folder / name}"


def _served(job: Job, folder: Path, watcher: Watcher) -> Lead:
    if job.dispatch.assumes:
        watcher.notice(ASSUMPTION)
    return _Lead(job, folder, watcher)


class _Lead(Lead):
    def lead(self, sums: Sum, record: Record, watcher: Watcher) -> None:
        lead(sums, record, watcher)

    def finish(self, record: Record, sites: int) -> tuple[Run, bytes]:
        planner, notes = Planner(self.job, record.checkpoint), record.checkpoint.notes
        record.write(PORTFOLIO, _csv(table := planner.table))
        plan = {
            "goal": self.job.dispatch.aim,
            "start": planner.day.timestamps[0].isoformat(),
            "step": planner.day.grid.step,
            "settled": notes["calm"] > 0,
            "absent": notes["best"]["absent"],
            "assumed_devices": self.job.dispatch.assumes,
        }
        facts = {"kept_round": notes["best"]["round"], "dispatch": plan}
        run = self.conclude(record, sites, table, planner.figures, facts)
        return run, planner.outcome.model_dump_json().encode()


class _Part(HomePart):
    @property
    def data_digest(self) -> str:
        """Devices that changed would not fit the schedules so far."""
        listed = [devices.model_dump_json() for devices in self._devices]
        return hashlib.sha256(json.dumps([super().data_digest, listed]).encode()).hexdigest()

    def follower(self, names: Sequence[str], node: int) -> Households:
        return Households(self.job, self.homes(node), self._devices)

    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        read_result(Outcome, model)
        self.keep(folder, summary)

    def make_own(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        nodes = self.follower((), own.nodes[0])
        schedules = nodes.schedules(read_result(Outcome, model), own.states)
        self.keep(folder, summary, {SCHEDULE: _csv(schedules)})

    @cached_property
    def _devices(self) -> list[Devices]:
        """The job never names this file, or it could make a home read any other."""
        path, meters = self.path.absolute().with_suffix(OWN_DEVICES), self.homes(0).readings.meters
        if not (own := path.exists()):
            self.watcher.inform(f"There is no {path}, so this site has the job's devices.")
        return devices_of(self.job.dispatch, path if own else None, meters, self.watcher.notice)


class _Simulation(HomesSimulation):
    def __init__(self, job: Job, folder: Path, watcher: Watcher) -> None:
        meters = Simulated.load(job, folder, watcher)
        self._devices = folder / job.dispatch.devices if job.dispatch.devices else None
        devices = devices_of(job.dispatch, self._devices, meters.names, watcher.notice)
        self.nodes = Households(meters.job, meters.homes, devices)
        super().__init__(meters, _Lead(meters.job, folder, watcher), self.nodes)

    def hash_inputs(self) -> dict[str, str]:
        own = {"devices": json.dumps(hash_files([self._devices], ()))} if self._devices else {}
        return super().hash_inputs() | own

    def simulate(self, out: Path | None, full_protocol: bool) -> Run:
        return replace(super().simulate(out, full_protocol), _build_own=self._schedule_of)

    def at_sites(self, record: Record) -> None:
        self._record = record
        active = self.nodes.fleet(Grid.model_validate(record.checkpoint.notes["grid"])).active
        if silent := [self.meters.names[meter] for meter in np.flatnonzero(~active)]:
            why = f"for having no reading on that day or in the {HISTORY} before"
            self.watcher.notice(f"Not dispatched, {why}: {listing(silent)}.")
        if record.durable:
            record.write(SIMULATED, _csv(self._schedules))

    def _schedule_of(self, home: str) -> pl.DataFrame:
        names = self.meters.names
        return self._schedules.filter(meter=names[place_of(home, names)])

    @cached_property
    def _schedules(self) -> pl.DataFrame:
        outcome = Planner(self.job, self._record.checkpoint).outcome
        return self.nodes.schedules(outcome, self._record.states)


def _csv(table: pl.DataFrame) -> bytes:
    return to_csv(table.with_columns(pl.col("timestamp").dt.to_string(ISO))).encode()


def _small(amount: float) -> str:
    """An overload never reads as zero."""
    return f"{amount:,.1f}" if amount >= 1 else f"{amount:.2g}"


TASK = Task(_served, _Part, _Simulation, check, totals, report)
