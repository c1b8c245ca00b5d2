"""What a task builds on: the coordinator's side, and a simulation of that with all its sites.

A deployed site's side is `parts.FilePart`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from covey.aggregate.sum import Sum
from covey.api.run import Run, finish, recording
from covey.core.job import Job
from covey.core.task import Follower, Watcher
from covey.runtime.run_folder import Record
from covey.runtime.simulator import simulated_sum


class Served(Protocol):
    """The coordinator's side of any job that sums."""

    def describe(self, known: str | None) -> bytes:
        """What sites need beside the job. `known` is its SHA-256, if the run has begun."""

    def hash_inputs(self) -> dict[str, str]:
        """Of the coordinator's own files, so that changed ones never resume an old run."""

    def lead(self, sums: Sum, record: Record, watcher: Watcher) -> None: ...

    def finish(self, record: Record, sites: int) -> tuple[Run, bytes]:
        """Writes the run's files. Returns the run, and its result as sites are sent it."""


@dataclass
class Lead(Served):
    """A `Served` that sends sites nothing beside the job. A task adds `lead` and `finish`."""

    job: Job
    folder: Path
    watcher: Watcher

    def describe(self, known: str | None) -> bytes:
        return b""

    def hash_inputs(self) -> dict[str, str]:
        return {}

    def conclude(
        self,
        record: Record,
        sites: int,
        result: object,
        metrics: Mapping[str, Any] | None = None,
        facts: Mapping[str, Any] | None = None,
        model: bytes | None = None,
    ) -> Run:
        """Writes any model.safetensors and then summary.json, with `facts` as keys of its own.

        `result` becomes the run's `model`.
        """
        notes = record.checkpoint.notes
        notes["kept"] = {"round": record.checkpoint.round}
        notes["facts"] = {"metrics": dict(metrics or {}), **(facts or {})}
        return Run(finish(self.job, record, sites, model), record.history, None, lambda: result)


def commit_only_round(record: Record, **notes: Any) -> None:
    """For a task that is all one round. A restart asks the same, and gets the same answers."""
    state = record.checkpoint
    state.notes |= notes
    state.round, state.done = 1, True
    record.commit({"round": 1})


class Simulation(ABC):
    """A task reads the sites' files in its `__init__`, and passes on both sides."""

    def __init__(self, lead: Lead, names: Sequence[str], nodes: Follower) -> None:
        self.job, self.watcher = lead.job, lead.watcher
        self._lead, self._names, self._nodes = lead, names, nodes

    @abstractmethod
    def hash_inputs(self) -> dict[str, str]:
        """Of every file that it reads."""

    def at_sites(self, record: Record) -> None:  # noqa: B027 (most tasks write nothing)
        """Once the sums are done, writes what deployed sites would keep to themselves."""

    def summing(self, record: Record, full_protocol: bool = False) -> AbstractContextManager[Sum]:
        job, names, nodes = self.job, self._names, self._nodes
        return simulated_sum(
            job, names, nodes, self.watcher, record.traffic, full_protocol, record.states
        )

    def simulate(self, out: Path | None, full_protocol: bool) -> Run:
        """Leads, or resumes."""
        with recording(self.job, out, self.hash_inputs, full_protocol, self.watcher) as record:
            if not record.checkpoint.done:
                with self.summing(record, full_protocol) as sums:
                    self._lead.lead(sums, record, self.watcher)
            self.at_sites(record)
            return self._lead.finish(record, len(self._names))[0]
