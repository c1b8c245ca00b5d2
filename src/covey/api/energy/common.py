"""What the energy tasks share: reading the homes, simulated together or deployed alone."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from covey.api.parts import FilePart
from covey.api.sides import Lead, Simulation
from covey.api.tables import hash_files
from covey.core.errors import UserError, listing
from covey.core.job import Job
from covey.core.task import Follower, Watcher
from covey.core.tracking import Tracked
from covey.energy.calendar import agree_grid
from covey.energy.homes import Homes
from covey.energy.readings import Readings, find_meter_files, load_readings
from covey.report.disclosure import in_words
from covey.runtime.deployment.enlistment import NO_ROWS
from covey.runtime.run_folder import Record

ISO = "%Y-%m-%dT%H:%M:%S%:z"
# For each task's `totals`.
SPAN_WORDS = (
    "Which lengths of interval occur, and on which days three or more sites have a reading. "
    "Wherever that is asked, it shows the exact count of sites below three, "
    "and a rough one up to about six."
)


@dataclass(frozen=True)
class Simulated:
    """A job's meters, each a node. Use its `job`, which has the files' time zone if it had none."""

    job: Job
    homes: Homes
    files: Sequence[Path]

    @classmethod
    def load(cls, job: Job, folder: Path, watcher: Watcher) -> Self:
        if not job.table.meters:
            raise UserError('data.meters is missing. Add meters = "load.parquet" under [data].')
        files = find_meter_files(job.table, folder)
        readings = load_readings(
            job.table, Tracked(watcher, "reading the files", files), watcher.notice
        )
        held = ~np.isnan(readings.kwh).all(1)
        if not held.all():
            empty = [readings.meters[row] for row in np.flatnonzero(~held)]
            watcher.notice(f"Left out, for having no reading: {listing(empty)}.")
            readings = readings.take(np.flatnonzero(held))
        if len(readings.meters) < 2:
            raise UserError(
                "data.meters holds fewer than two meters, so there is none to hide a home among. "
                "Name the files of all the homes."
            )
        data = job.table.model_copy(update={"timezone": readings.timezone})
        return cls(job.model_copy(update={"data": data}), Homes.each_alone(readings), files)

    @property
    def names(self) -> tuple[str, ...]:
        return self.homes.readings.meters


class HomesSimulation(Simulation):
    def __init__(self, meters: Simulated, lead: Lead, nodes: Follower) -> None:
        super().__init__(lead, meters.names, nodes)
        self.meters = meters

    def hash_inputs(self) -> dict[str, str]:
        attached = {"attached": hashlib.sha256(self._lead.describe(None)).hexdigest()}
        return hash_files(self.meters.files, ()) | self._lead.hash_inputs() | attached

    def check(self, totals: list[str], lines: Iterable[str] = ()) -> list[str]:
        """What `covey check` prints, with a task's own `lines`."""
        with self.summing(Record()) as sums:
            grid = agree_grid(sums)
            span = f"{grid.first} to {grid.last} in {grid.timezone}"
            return [
                f"Homes: {listing(self.meters.names)}",
                f"Readings: {span}, every {grid.step} minutes",
                *lines,
                f"Aggregation: {self.job.aggregation}",
                *in_words(sums.plan, totals),
            ]


class HomePart(FilePart[Readings]):
    """Its `path` is a meter file, or a folder of them."""

    def load(self) -> tuple[Readings, str]:
        inside = sorted(self.path.glob("[!.]*")) if self.path.is_dir() else [self.path]
        files = [path for path in inside if not path.is_dir()]
        readings = load_readings(self.job.table, files, self.watcher.notice) if files else None
        if readings is None or np.isnan(readings.kwh).all():
            raise UserError(f"{self.path} holds no reading.", NO_ROWS)
        hashes = json.dumps(hash_files(files, ()))
        return readings, hashlib.sha256(hashes.encode()).hexdigest()

    def homes(self, node: int) -> Homes:
        return Homes.as_one(self.held, node)
