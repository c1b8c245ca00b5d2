"""A job on the sites' files."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.numpy

from covey.aggregate.plan import Plan
from covey.api.run import Run, finish, recording
from covey.core.checkpoint import Checkpoint
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.link import Traffic
from covey.core.task import Watcher
from covey.data.schema import Schema
from covey.data.sites import Site, find_files, load_sites
from covey.horizontal.schema.lead import Rows
from covey.horizontal.table_nodes import TableNodes
from covey.horizontal.table_task import TableTask
from covey.learn.table_model import TableModel, model_metadata
from covey.runtime.simulator import simulated_sum

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Checked:
    plan: Plan
    sites: list[Site]
    schema: Schema
    rows: Rows


class TableJob:
    def __init__(self, job: Job, folder: Path, watcher: Watcher) -> None:
        if job.data is None:
            raise UserError("The job has no `data`. Name its files and its target.")
        self._job, self._data, self._watcher = job, job.data, watcher
        start_from = job.training.start_from
        self._earlier = TableModel.load(folder / start_from) if start_from else None
        self._files = find_files(job.data, folder)
        self._sites = load_sites(job.data, self._files, job.training.seed, watcher.notice)
        if job.exact and {"lr", "epochs", "batch", "cohort"} & job.training.model_fields_set:
            watcher.notice(
                "The linear model is solved exactly over all sites, without lr, epochs, batch or "
                'cohort. To use them, set training.algorithm = "fedavg".'
            )

    def check(self) -> Checked:
        with self._task(Traffic(), full_protocol=False) as task:
            schema, rows = task.agree(Checkpoint())
            task.algorithm(schema, rows)  # it refuses what it could not train
            return Checked(task.sums.plan, self._sites, schema, rows)

    def simulate(self, out: Path | None, full_protocol: bool) -> Run:
        job = self._job
        with recording(job, out, self._hash_inputs, full_protocol, self._watcher) as record:
            if not record.checkpoint.done:
                with self._task(record.traffic, full_protocol) as task:
                    task.train(record)
            model = self._model(record.checkpoint)
            summary = finish(job, record, len(self._sites), model.saved)

        def as_module() -> "nn.Module":
            from covey.learn import networks

            return networks.rebuild(model, job.model if job.kind == "module" else None)

        return Run(summary, record.history, model.schema, as_module)

    @contextmanager
    def _task(self, traffic: Traffic, full_protocol: bool) -> Iterator[TableTask]:
        job, names = self._job, [site.name for site in self._sites]
        nodes = TableNodes(job, self._data, self._sites, self._watcher.notice)
        with simulated_sum(job, names, nodes, self._watcher, traffic, full_protocol) as sums:
            yield TableTask(job, self._data, sums, self._watcher, self._earlier)

    def _model(self, state: Checkpoint) -> TableModel:
        job, schema = self._job, Schema.model_validate(state.notes["schema"])
        if job.exact:
            saved = safetensors.numpy.save(state.arrays["kept"], model_metadata(job.kind, schema))
            return TableModel(job.kind, schema, saved)
        from covey.learn import modules, networks

        module = networks.build(job.model, schema, job.training.seed)
        if self._earlier:
            networks.restore(module, self._earlier)  # for the frozen tensors
        modules.write_weights(module, state.arrays["kept"])
        return TableModel(job.kind, schema, networks.save_state(module, job.kind, schema))

    def _hash_inputs(self) -> dict[str, str]:
        hashes: dict[str, str] = {}
        for path in self._files:
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
            hashes[path.name] = hashes.get(path.name, "") + content
        hashes["sites"] = hashlib.sha256(repr([s.name for s in self._sites]).encode()).hexdigest()
        if self._earlier:
            hashes["start_from"] = hashlib.sha256(self._earlier.saved).hexdigest()
        return hashes


@contextmanager
def importable(kind: str, *folders: Path) -> Iterator[None]:
    """Lets a model's factory be found in these folders and the current one."""
    added = [str(folder.resolve()) for folder in (*folders, Path())] if ":" in kind else []
    sys.path[:0] = added
    try:
        yield
    finally:
        for folder in added:
            sys.path.remove(folder)
