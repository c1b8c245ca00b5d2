"""Tasks that sum over sites, other than training on tables or on Python nodes.

Each is one module that ends in a `TASK`. It is named after the task, and lies here or, for a task
on meters, in `api/energy`. `core.job.ModuleTask` lists the names.
"""

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, get_args

from covey.api.run import Run
from covey.api.sides import Served
from covey.core.energy import ENERGY_TASKS
from covey.core.job import Job, ModuleTask
from covey.core.task import Watcher

if TYPE_CHECKING:  # it would make every simulation import gRPC
    from covey.api.parts import FilePart

NAMES = get_args(ModuleTask)


class Simulates(Protocol):
    def simulate(self, out: Path | None, full_protocol: bool) -> Run: ...


@dataclass(frozen=True)
class Task:
    """Where one of these takes a job and a folder, the job's paths are relative to that folder."""

    served: Callable[[Job, Path, Watcher], Served]  # the coordinator's side
    part: "type[FilePart[Any]]"  # a deployed site's side
    simulation: Callable[[Job, Path, Watcher], Simulates]  # both, in this process
    check: Callable[[Job, Path, Watcher], list[str]]  # what `covey check` prints
    totals: Callable[[Job], list[str]]  # what the coordinator learns, in plain words
    report: Callable[[Mapping[str, Any], Path], Iterable[str]]  # of a run's summary and folder
    hands_over_model: bool = False  # whether `covey.join` returns one, beside the files


def task_named(name: str | None) -> Task | None:
    """None for the tasks that train on tables or Python nodes."""
    if name not in NAMES:  # it may come from another party's summary
        return None
    package = "covey.api.energy" if name in ENERGY_TASKS else __name__
    task: Task = importlib.import_module(f"{package}.{name}").TASK
    return task
