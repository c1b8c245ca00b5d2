"""Trains a job once in simulation, attacks it, and keeps what was found."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from covey.api.audit.folder import PAGE as PAGE
from covey.api.audit.folder import check_folder, write_audit
from covey.api.audit.subjects import HOLDOUT, Tables, tensors_subject
from covey.api.jobs import require_data_or_nodes, resolve
from covey.api.tables import importable
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.sections import Compression, Personal, Trust
from covey.core.task import Watcher
from covey.learn.local import threads
from covey.report.logs import LogWatcher
from covey.trust.audit import canaries, evasion, membership, recovery
from covey.trust.audit.drawing import Artist
from covey.trust.audit.findings import Audit
from covey.trust.audit.subject import Subject
from covey.trust.audit.views import unguarded, varied

SMALL_MODEL = 100_000  # parameters; its attacks are faster on one thread


def audit(
    job: Job | str | Path,
    nodes: Iterable[tuple[Any, Any]] | None = None,
    *,
    test: tuple[Any, Any] | None = None,
    out: str | Path | None = None,
    radius: float | None = None,
    watcher: Watcher | None = None,
) -> Audit:
    """Attacks a horizontal job in simulation: inversion, membership, canaries and evasion.

    `job`, `nodes` and `test` are as for `simulate`. With `out`, that folder gets `audit.json` and
    `audit.html`. The page shows real rows. `radius` is how far evasion may move each input.
    """
    (job, folder), watcher = resolve(job), watcher or LogWatcher()
    _refuse_without_gradients(job)
    require_data_or_nodes(job, nodes)
    if nodes is None and test is not None:
        raise UserError("`test` goes with `nodes`. Sites' tables are scored on data.holdout.")
    if radius is not None and not 0 < radius < math.inf:
        raise UserError(f"The radius is {radius:g}. It must be a number above 0.")
    if out is not None:
        check_folder(Path(out))
    rng = np.random.default_rng(job.training.seed)
    notes: list[str] = []
    if job.personal.method or job.compression.keep or job.compression.broadcast:
        whole = Compression(bits=job.compression.bits)
        job = job.model_copy(update={"personal": Personal(), "compression": whole})
        notes.append("The job ran with whole updates and no personal models, which shows no less.")
    with importable(job, folder):
        watcher.inform("Training the job.")
        if nodes is None:
            if not job.table.holdout:
                job = varied(job, data={"holdout": HOLDOUT})
                notes.append(f"{HOLDOUT:.0%} of the rows were held out, to serve as non-members.")
            subject, artist = Tables(job, folder, watcher).subject(rng, notes)
        else:
            subject, artist = tensors_subject(job, nodes, test, rng, notes, watcher)
        watcher.rest()
        found = _attack(subject, artist, radius, rng, notes)
    if out is not None:
        write_audit(found, Path(out))
    return found


def _refuse_without_gradients(job: Job) -> None:
    if job.vertical:
        raise UserError(
            f"The audit attacks the sums of horizontal jobs, and a {job.task} job has none. "
            "`covey check` says what each of its parties learns."
        )
    if job.energy:
        raise UserError(
            f'The audit attacks gradient updates of a model\'s weights, and task = "{job.task}" '
            "has none. `covey check` says what its sums reveal."
        )
    if job.boosts or job.task == "describe":
        raise UserError(
            "The audit attacks gradient updates of a model's weights, and "
            f"{'trees have' if job.boosts else 'a description has'} none. "
            "`covey check` says what their sums reveal."
        )


def _attack(
    subject: Subject,
    artist: Artist,
    radius: float | None,
    rng: np.random.Generator,
    notes: list[str],
) -> Audit:
    job, watcher, cores = subject.job, subject.watcher, torch.get_num_threads()
    small = sum(map(torch.numel, subject.start.parameters())) < SMALL_MODEL
    summed = subject
    if job.trust != Trust() or job.simulation.attackers:
        summed = replace(subject, job=unguarded(job))
        notes.append("Inversion and canaries ran with honest nodes, and without [trust].")
    with threads(1 if small else cores, cores):
        done = partial(watcher.progress, "attacking", total=4)
        done(0)
        findings, pictures = recovery.attack(summed, artist, rng, notes)
        done(1)
        watcher.inform("Inferring membership.")
        findings += membership.attack(subject, rng, notes)
        done(2)
        watcher.inform("Planting canaries.")
        findings += canaries.attack(summed, notes)
        done(3)
        watcher.inform("Evading the model.")
        evaded = evasion.attack(subject, radius, rng, notes)
        done(4)
    if job.private and job.noise == "central":
        notes.append("The noise is central: the coordinator sees the sum without it.")
    claim = {"epsilon": job.privacy.epsilon, "delta": job.privacy.delta, "unit": job.unit}
    return Audit(claim if job.private else None, findings, notes, pictures, evaded)
