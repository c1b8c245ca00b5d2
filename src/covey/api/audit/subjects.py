"""Trains the job that an audit attacks, on a sample of its rows with some held out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from covey.api.tables import TableJob, finish_table
from covey.api.tensors import TensorTask
from covey.core.checkpoint import Line
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.link import Traffic
from covey.core.sections import Data
from covey.core.task import Watcher
from covey.core.wire import Array
from covey.data.schema import Schema
from covey.data.sites import Site
from covey.data.text import column_key
from covey.horizontal.private.rows import encode
from covey.horizontal.table_nodes import prepare
from covey.learn import modules, networks
from covey.learn.evasion import numbers_of
from covey.runtime.run_folder import Record
from covey.runtime.simulator import simulated_sum
from covey.trust.audit import drawing
from covey.trust.audit.drawing import Artist
from covey.trust.audit.subject import Rows, Subject

MOST_ROWS, MOST_VALUES = 40_000, 1 << 24  # beyond either, rows are sampled
FEWEST_ROWS = 20  # that sampling leaves a node
HOLDOUT = Data().holdout

_summing = partial(simulated_sum, watcher=Watcher(), traffic=Traffic())


class _Training(Watcher):
    """Shows the job's rounds as one step of the audit."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def notice(self, text: str) -> None:
        self._watcher.notice(text)

    def round(self, line: Line, most: int) -> None:
        self._watcher.progress("training", line["round"], most)


class Tables(TableJob):
    def subject(self, rng: np.random.Generator, notes: list[str]) -> tuple[Subject, Artist]:
        job, header = self._job, self._sites[0].table.columns
        picks = _sample([len(site.table) for site in self._sites], len(header), rng, notes)
        self._sites = list(map(_thinned, self._sites, picks))
        record = _record()
        with self._summing(record, full_protocol=False) as sums:
            self._task.lead(sums, record, _Training(self._watcher))
        run, model = finish_table(self._task, record, len(self._sites))
        start = networks.build(job.model, model.schema, job.training.seed)
        if self._task.earlier:
            networks.restore(start, self._task.earlier)
        split = [_encoded(site, job, model.schema, start) for site in self._sites]
        nodes, held_out = map(list, zip(*split, strict=True))
        stages, units = sums.preamble.get("stages", ()), run.summary["rows"]["training"]
        subject = Subject(
            job,
            _summing,
            self._watcher,
            start,
            run.model,
            nodes,
            held_out,
            stages,
            units,
            sums.plan.small,
            numbers_of(model.schema),
        )
        inputs = [key for key in header if key != column_key(job.table.target)]
        return subject, drawing.for_tables(subject.members.x.double().numpy(), model.schema, inputs)


def _thinned(site: Site, rows: Array) -> Site:
    if len(rows) == len(site.table):
        return site
    units = None if site.units is None else site.units[rows]
    return replace(site, table=site.table.take(rows), held_out=site.held_out[rows], units=units)


def _encoded(site: Site, job: Job, schema: Schema, module: torch.nn.Module) -> list[Rows]:
    """The rows that train and those held out, as the site's model reads them."""
    if not job.private:
        prepared = prepare(site, job.table, schema, np.float32)
        return [Rows(*networks.as_tensors(module, *rows)) for rows in prepared]
    x, y, usable = encode(site, job, schema)
    people = site.units if job.unit == "person" else None
    return [
        Rows(*networks.as_tensors(module, x[r], y[r]), None if people is None else people[r])
        for r in (usable & ~site.held_out, usable & site.held_out)
    ]


def tensors_subject(
    job: Job,
    given: Iterable[Sequence[Any]],
    test: Sequence[Any] | None,
    rng: np.random.Generator,
    notes: list[str],
    watcher: Watcher,
) -> tuple[Subject, Artist]:
    task = TensorTask(job, test)
    admitted = task.admit(list(given), watcher).values()
    if len(found := [rows for rows in admitted if isinstance(rows, tuple)]) < len(admitted):
        raise UserError("The audit needs each node's rows as (x, y). Pass a sample of a Dataset.")
    if len({(x.shape[1:], y.shape[1:]) for x, y in found}) > 1:
        raise UserError("The audit compares rows, so all nodes' rows need one shape. Pad them.")
    picks = _sample([len(y) for _, y in found], found[0][0][0].numel(), rng, notes)
    # A test set may differ from the nodes' rows in other ways, which would pass for a leak.
    notes.append(f"{HOLDOUT:.0%} of each node's rows were held out, to serve as non-members.")
    nodes, held_out = [], []
    for (x, y), rows in zip(found, picks, strict=True):
        apart, kept = np.split(rng.permutation(rows), [round(HOLDOUT * len(rows))])
        nodes.append(Rows(x[kept], y[kept]))
        held_out.append(Rows(x[apart], y[apart]))
    start, names, record = modules.adopt(task.module), list(map(str, range(len(nodes)))), _record()
    follower = task.follower(names, {node: rows[:2] for node, rows in enumerate(nodes)})
    with _summing(job, names, follower) as sums:
        task.lead(sums, record, _Training(watcher))
    trained = task.finish(record, len(nodes))[0].model
    units = record.checkpoint.notes.get("units", sum(len(rows.y) for rows in nodes))
    stages = sums.preamble.get("stages", ())
    subject = Subject(
        job, _summing, watcher, start, trained, nodes, held_out, stages, units, sums.plan.small
    )
    return subject, drawing.for_tensors(subject.members.x.float().numpy())


def _record() -> Record:
    record = Record()
    record.checkpoint.notes["full_protocol"] = False  # masks cancel, and change no total
    return record


def _sample(
    sizes: Sequence[int], width: int, rng: np.random.Generator, notes: list[str]
) -> list[Array]:
    """The rows to keep of each node."""
    share = min(MOST_ROWS, MOST_VALUES / width) / sum(sizes)
    picks = [np.sort(rng.permutation(n)[: max(math.ceil(share * n), FEWEST_ROWS)]) for n in sizes]
    if (kept := sum(map(len, picks))) < sum(sizes):
        notes.append(f"The job ran on a sample of {kept:,} of its {sum(sizes):,} rows.")
    return picks
