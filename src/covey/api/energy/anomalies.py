"""An anomalies job, simulated or deployed."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from covey.aggregate.sum import Sum
from covey.api.energy.common import SPAN_WORDS, HomePart, HomesSimulation, Simulated
from covey.api.parts import read_result
from covey.api.run import Run
from covey.api.sides import Lead, commit_only_round
from covey.api.tasks import Task
from covey.core.job import Job
from covey.core.task import Block, Query, Watcher
from covey.energy.anomalies.lead import agree_days, lead
from covey.energy.anomalies.nodes import COUNT, AnomalyNodes, Terms
from covey.energy.anomalies.scores import KINDS
from covey.report.results import hiding
from covey.report.spreadsheet import to_csv
from covey.runtime.run_folder import Record

COUNTS, ALERTS, FINDINGS = "anomalies.csv", "alerts.csv", "findings.csv"
SIMULATED_FINDINGS = f"homes/{FINDINGS}"


def check(job: Job, folder: Path, watcher: Watcher) -> list[str]:
    homes = _Simulation(job, folder, watcher)
    with homes.summing(Record()) as sums:
        agree_days(sums)
    return homes.check(totals(job))


def totals(job: Job) -> list[str]:
    named = (
        "The exception, by name, and only from a site whose policy says alerts = true: its "
        "flagged meter-days of each kind."
    )
    return [
        SPAN_WORDS,
        "How many sites have a day to score, and a histogram of the scores, without days or sites.",
        "For the period as a whole: the meter-days scored, and for each kind of fault the "
        "meter-days and the meters flagged.",
        *[named] * job.anomalies.alerts,
    ]


def report(summary: Mapping[str, Any], folder: Path) -> Iterator[str]:
    found = summary["metrics"]
    kinds = ", ".join(f"{found[kind]:,} {kind}" for kind in KINDS)
    yield f"Flagged {found['flagged']:,} of {found['meter_days']:,} meter-days: {kinds}"
    yield hiding(summary["privacy"])
    files = {
        COUNTS: "The counts",
        ALERTS: "The alerts of sites that allow them",
        FINDINGS: "This site's own findings",
        SIMULATED_FINDINGS: "The findings that each home would keep to itself",
    }
    for name, what in files.items():
        if (folder / name).exists():
            yield f"{what} are in {folder / name}"


class _Lead(Lead):
    def lead(self, sums: Sum, record: Record, watcher: Watcher) -> None:
        terms, found = lead(sums, watcher)
        commit_only_round(record, terms=terms.model_dump(mode="json"), found=found)

    def finish(self, record: Record, sites: int) -> tuple[Run, bytes]:
        notes = record.checkpoint.notes
        terms, found = Terms.model_validate(notes["terms"]), notes["found"]
        counts = pl.DataFrame(
            {
                "kind": KINDS,
                "meter_days": found["flagged"],
                "meters": found["meters"],
                "threshold": terms.fitted,
            }
        )
        record.write(COUNTS, to_csv(counts).encode())
        if "alerts" in found:  # not in the summary, which every site is sent
            alerts = pl.DataFrame(found["alerts"], ["site", "kind", "meter_days"], orient="row")
            record.write(ALERTS, to_csv(alerts).encode())
        metrics = {"meter_days": found["days"], "flagged": sum(found["flagged"])}
        metrics |= zip(KINDS, found["flagged"], strict=True)
        return self.conclude(record, sites, counts, metrics), terms.model_dump_json().encode()


class _Part(HomePart):
    def follower(self, names: Sequence[str], node: int) -> AnomalyNodes:
        return AnomalyNodes(self.job, self.homes(node), lambda: self.policy().alerts)

    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        read_result(Terms, model)
        self.keep(folder, summary)

    def make_own(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        found = self.follower((), own.nodes[0]).findings(read_result(Terms, model), own)
        self.keep(folder, summary, {FINDINGS: to_csv(found).encode()})


class _Simulation(HomesSimulation):
    def __init__(self, job: Job, folder: Path, watcher: Watcher) -> None:
        meters = Simulated.load(job, folder, watcher)
        # Whoever simulates holds every home's data, so the job speaks for their policies.
        self.nodes = AnomalyNodes(meters.job, meters.homes, lambda: True)
        super().__init__(meters, _Lead(meters.job, folder, watcher), self.nodes)

    def at_sites(self, record: Record) -> None:
        if record.durable:
            terms = Terms.model_validate(record.checkpoint.notes["terms"])
            blocks = self.nodes.blocks(Query(COUNT), Block(range(len(self.meters.names))))
            found = pl.concat(self.nodes.findings(terms, Block(block)) for block in blocks)
            record.write(SIMULATED_FINDINGS, to_csv(found).encode())


TASK = Task(_Lead, _Part, _Simulation, check, totals, report)
