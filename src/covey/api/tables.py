"""A job on the sites' files, simulated."""

import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from covey.aggregate.plan import Plan
from covey.aggregate.sum import Sum
from covey.api.run import Run, finish, place_of, recording
from covey.core.errors import SplitChangedError, UserError, listing
from covey.core.job import Job
from covey.core.task import Follower, Watcher
from covey.core.tracking import Tracked
from covey.core.values import NAME
from covey.data.schema import Schema
from covey.data.sites import Site, find_files, load_site, load_sites, located, passed_over
from covey.data.units import by_units, split_digest
from covey.horizontal.schema.follow import Survey
from covey.horizontal.schema.lead import Rows
from covey.horizontal.table_task import TableTask
from covey.learn.table_model import OWN_MODELS, TableModel
from covey.runtime.run_folder import Record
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
    def __init__(
        self, job: Job, folder: Path, watcher: Watcher, sites: list[Site] | None = None
    ) -> None:
        """`sites` are the job's own, if they have been read already."""
        self._job, self._watcher, self._task = job, watcher, table_task(job, folder, watcher)
        self._files = files_of(job, folder, watcher)
        files = Tracked(watcher, "reading the files", self._files)
        self._sites = sites or [
            by_units(site, job)
            for site in load_sites(job.table, files, job.training.seed, watcher.notice)
        ]

    def check(self) -> Checked:
        with self._summing(Record(), full_protocol=False) as sums:
            schema, rows = self._task.agree(sums)
            self._task.algorithm(sums, schema, rows)  # it refuses what it could not train
            return Checked(sums.plan, self._sites, schema, rows)

    def simulate(self, out: Path | None, full_protocol: bool) -> Run:
        return self.train(out, full_protocol)[0]

    def train(self, out: Path | None, full_protocol: bool) -> tuple[Run, TableModel]:
        with recording(self._job, out, self._hash_inputs, full_protocol, self._watcher) as record:
            if not record.checkpoint.done:
                self._keep_split(record)
                with self._summing(record, full_protocol) as sums:
                    self._task.lead(sums, record, self._watcher)
            run, model = finish_table(self._task, record, len(self._sites))
            if self._job.personal.method:
                run = self._with_own_models(run, model, record)
            return run, model

    def _keep_split(self, record: Record) -> None:
        if self._job.private:
            split = split_digest(self._sites)
            if record.checkpoint.notes.setdefault("split", split) != split:
                raise SplitChangedError

    def _with_own_models(self, run: Run, shared: TableModel, record: Record) -> Run:
        names = [site.name for site in self._sites]

        def own_models(nodes: Iterable[int]) -> Iterator[TableModel]:
            sites = {node: self._sites[node] for node in nodes}
            return self._task.own_models(shared, sites, record.states, run.summary["personal"])

        for node, own in enumerate(own_models(range(len(names))) if record.durable else ()):
            # A site column may hold any text, and only some is safe as a file's name.
            name = names[node] if re.fullmatch(NAME, names[node]) else f"(site {node + 1})"
            record.write(f"{OWN_MODELS}/{name}.safetensors", own.saved)

        def as_module(site: str) -> "nn.Module":
            return _as_module(self._job, next(own_models([place_of(site, names)])))

        return replace(run, _build_own=as_module)

    def _summing(self, record: Record, full_protocol: bool) -> AbstractContextManager[Sum]:
        names = [site.name for site in self._sites]
        nodes = self._task.follower(names, dict(enumerate(self._sites)), not full_protocol)
        return summing_sites(self._job, self._sites, nodes, record, full_protocol, self._watcher)

    def _hash_inputs(self) -> dict[str, str]:
        hashes = hash_files(self._files, self._sites)
        if self._task.earlier:
            hashes["start_from"] = hashlib.sha256(self._task.earlier.saved).hexdigest()
        return hashes | validation_hash(self._task)


def files_of(job: Job, folder: Path, watcher: Watcher) -> list[Path]:
    if not job.table.files:
        raise UserError('data.files is missing. Add a line files = "sites/*.csv" under [data].')
    if missed := [path.name for path in passed_over(job.table, folder)]:
        watcher.notice(
            f"data.files leaves out {listing(missed)}. To read sites of any format, end the "
            'pattern with *, as in "sites/*".'
        )
    return find_files(job.table, folder)


def hash_files(files: Iterable[Path], sites: Iterable[Site]) -> dict[str, str]:
    hashes: dict[str, str] = {}
    for path in files:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        hashes[path.name] = hashes.get(path.name, "") + content
    hashes["sites"] = hashlib.sha256(repr([site.name for site in sites]).encode()).hexdigest()
    return hashes


@contextmanager
def summing_sites(
    job: Job,
    sites: list[Site],
    nodes: Follower,
    record: Record,
    full_protocol: bool,
    watcher: Watcher,
) -> Iterator[Sum]:
    names, conflicts = [site.name for site in sites], list[str]()
    if isinstance(survey := getattr(nodes, "survey", None), Survey):
        survey.on_conflict = conflicts.append
    try:
        with simulated_sum(
            job, names, nodes, watcher, record.traffic, full_protocol, record.states
        ) as sums:
            yield sums
    except UserError:
        if conflicts:  # here, the user may hear what a site knows
            raise UserError(min(conflicts)) from None
        raise


def table_task(job: Job, folder: Path, watcher: Watcher) -> TableTask:
    if job.exact and {"lr", "epochs", "batch", "cohort"} & job.training.model_fields_set:
        watcher.notice(
            "The linear model is solved exactly over all sites, without lr, epochs, batch or "
            'cohort. To use them, set training.algorithm = "fedavg".'
        )
    start_from = job.training.start_from
    earlier, rows = TableModel.load(located(folder, start_from)) if start_from else None, None
    if job.trust.validation:
        path = located(folder, job.trust.validation)
        if not path.is_file() or not (rows := load_site(job.table, "", path, 0, watcher.notice)):
            raise UserError(f"trust.validation: there is no file {path} with labelled rows.")
    return TableTask(job, watcher, earlier, rows)


def validation_hash(task: TableTask) -> dict[str, str]:
    """It is fixed before any score, as one of the run's inputs."""
    if not task.validation:
        return {}
    with Path(task.validation.table.source).open("rb") as file:
        return {"validation": hashlib.file_digest(file, "sha256").hexdigest()}


@dataclass(frozen=True)
class ServedTables:
    task: TableTask

    def describe(self, known: str | None) -> bytes:
        return self.task.earlier.saved if self.task.earlier else b""

    def hash_inputs(self) -> dict[str, str]:
        return validation_hash(self.task)

    def lead(self, sums: Sum, record: Record, watcher: Watcher) -> None:
        self.task.lead(sums, record, watcher)

    def finish(self, record: Record, sites: int) -> tuple[Run, bytes]:
        run, model = finish_table(self.task, record, sites)
        return run, model.saved


def finish_table(task: TableTask, record: Record, sites: int) -> tuple[Run, TableModel]:
    job, state = task.job, record.checkpoint
    model = task.model(Schema.model_validate(state.notes["schema"]), state.arrays["kept"])
    summary = finish(job, record, sites, model.saved)
    build = (lambda: model) if job.boosts else (lambda: _as_module(job, model))
    return Run(summary, record.history, model.schema, build), model


def _as_module(job: Job, model: TableModel) -> "nn.Module":
    from covey.learn import networks

    return networks.rebuild(model, job.model if job.kind == "module" else None)


@contextmanager
def importable(model: Job | str, *folders: Path) -> Iterator[None]:
    """Lets a model's factories be found in these folders and the current one."""
    named = model if isinstance(model, str) else model.kind + model.algorithm
    if isinstance(model, Job) and model.vertical:
        named += repr([model.model.head, *model.model.encoders.values()])
    added = [str(folder.resolve()) for folder in (*folders, Path())] if ":" in named else []
    sys.path[:0] = added
    try:
        yield
    finally:
        for folder in added:
            sys.path.remove(folder)
