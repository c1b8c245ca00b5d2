"""`describe`: statistics of the tables that any horizontal job names."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from covey.api.deploying import serve
from covey.api.jobs import DAY
from covey.api.run import Run
from covey.api.tasks.describe import TASK
from covey.api.tasks.describe import as_json as as_json
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.job_file import load_job
from covey.core.sections import Simulation
from covey.core.task import Watcher
from covey.horizontal.statistics.description import Description
from covey.report.logs import LogWatcher


def describe(
    job: Job | str | Path,
    *,
    federation: str | Path | None = None,
    out: str | Path | None = None,
    full_protocol: bool = False,
    bind: str | None = None,
    wait: float = DAY,
    watcher: Watcher | None = None,
) -> Description:
    """Counts, moments, quantiles, histograms and correlations of the sites' pooled rows.

    Of a job that trains, it uses `data` and `privacy`. With a `federation` it serves, and the
    sites join; otherwise they are simulated. With `out`, the run is kept in that folder.
    """
    run = described(job, federation, out, full_protocol, bind, wait, watcher or LogWatcher())
    return cast(Description, run.model)


def described(
    job: Job | str | Path,
    federation: str | Path | None,
    out: str | Path | None,
    full_protocol: bool,
    bind: str | None,
    wait: float,
    watcher: Watcher,
) -> Run:
    job, folder = described_job(job)
    if not federation:
        simulation = TASK.simulation(job, folder, watcher)
        return simulation.simulate(Path(out) if out else None, full_protocol)
    with ExitStack() as stack:
        out = out or stack.enter_context(tempfile.TemporaryDirectory(prefix="covey-"))
        return serve(federation, job, out=out, bind=bind, wait=wait, watcher=watcher)


def described_job(job: Job | str | Path) -> tuple[Job, Path]:
    """The job as a description, and the folder that its paths are relative to."""
    if isinstance(job, Job):
        return _as_description(job), Path()
    return _as_description(load_job(Path(job), describing=True)), Path(job).parent


def _as_description(job: Job) -> Job:
    """What a job says of its tables and their protection. Its target is a column like any other."""
    if job.task not in ("horizontal", "describe") or not job.data:
        raise UserError(
            "Only sites' tables can be described. "
            "Give a horizontal job that names them under [data]."
        )
    data = job.data
    privacy = job.privacy.model_dump(exclude_defaults=True, exclude={"clip", "leaf_rows"})
    fields = data.model_dump(
        exclude_defaults=True, exclude={"target", "classes", "problem", "holdout"}
    )
    if data.target and data.classes:
        fields["categories"] = {**data.categories, data.target: data.classes}
    elif data.target and data.problem and data.target not in data.columns:
        kind = "number" if data.problem == "regression" else "category"
        fields["columns"] = {**data.columns, data.target: kind}
    if job.noises_each_step:
        privacy["noise"] = job.noise  # the job asks for no less, by its local steps
    training = job.training.model_dump(include={"seed", "deadline"})
    workers = Simulation(workers=job.simulation.workers)
    sections = {"data": fields, "privacy": privacy, "training": training, "simulation": workers}
    return Job.model_validate({"task": "describe", **sections})
