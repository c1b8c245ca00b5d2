"""Assembles a job and runs it: the verbs that Python and the command line share."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from covey.api.run import Run
from covey.api.tables import Checked, TableJob, importable
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.job_file import load_job
from covey.core.task import Watcher
from covey.learn.table_model import TableModel
from covey.report.logs import LogWatcher

if TYPE_CHECKING:
    import polars as pl

__all__ = ["Checked", "Run", "check", "predict", "simulate"]


def simulate(
    job: Job | str | Path,
    nodes: Iterable[tuple[Any, Any]] | None = None,
    *,
    test: tuple[Any, Any] | None = None,
    out: str | Path | None = None,
    full_protocol: bool = False,
    watcher: Watcher | None = None,
) -> Run:
    """Runs every party of a job in this process.

    The job's `data` names the sites' files, or `nodes` gives each node's `(x, y)`, scored on
    `test`. With `out`, the run is kept in that folder and resumes when it is run again.
    `full_protocol` runs the key agreements and masks, which cancel, so the result is the same.
    """
    job, folder = _resolve(job)
    watcher, out = watcher or LogWatcher(), None if out is None else Path(out)
    if (nodes is None) == (job.data is None):
        raise UserError("Give the job either `data` or `nodes`, and only one of them.")
    with importable(job.kind, folder):
        if nodes is not None:
            from covey.api.tensors import TensorJob  # a job on tables may not need PyTorch

            return TensorJob(job, nodes, test, watcher).simulate(out, full_protocol)
        if test is not None:
            raise UserError("`test` goes with `nodes`. Sites' tables are scored on data.holdout.")
        return TableJob(job, folder, watcher).simulate(out, full_protocol)


def check(job: Job | str | Path, *, watcher: Watcher | None = None) -> Checked:
    """Reads the sites' files and agrees the schema, without training."""
    job, folder = _resolve(job)
    with importable(job.kind, folder):
        return TableJob(job, folder, watcher or LogWatcher()).check()


def predict(
    run: str | Path,
    file: str | Path,
    *,
    model: Any = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    watcher: Watcher | None = None,
) -> "pl.DataFrame":
    """Predicts each row of `file` with the model of a run on tables.

    `model` is needed only if the job's model was a Python object: pass one with the same layers.
    """
    saved, notice = TableModel.load(Path(run)), (watcher or LogWatcher()).notice
    with importable(saved.kind):
        return saved.predict(Path(file), notice, model, decimal=decimal, day_first=day_first)


def _resolve(job: Job | str | Path) -> tuple[Job, Path]:
    """The job, and the folder that its paths are relative to."""
    return (job, Path()) if isinstance(job, Job) else (load_job(Path(job)), Path(job).parent)
