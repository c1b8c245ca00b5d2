"""`predict` and `align`: the verbs that give a table, here or with the other parties."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from covey.api.energy.refusals import refuse_energy_run
from covey.api.jobs import DAY, resolve, vertical_job, vertical_server
from covey.api.tables import importable
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.task import Watcher
from covey.learn.agents import actor
from covey.learn.table_model import TableModel, describe, is_part, read_saved
from covey.report.logs import LogWatcher

if TYPE_CHECKING:
    import polars as pl


def align(
    job: Job | str | Path,
    *,
    federation: str | Path | None = None,
    bind: str | None = None,
    wait: float = DAY,
    watcher: Watcher | None = None,
) -> "pl.DataFrame":
    """The ids that all of a vertical job's parties have, by private set intersection.

    With a `federation`, the label holder serves and the others join. Otherwise all are simulated.
    """
    (job, folder), watcher = resolve(job), watcher or LogWatcher()
    if not job.vertical:
        raise UserError('Only a job with task = "vertical" or "transfer" has ids to align.')
    if federation:
        return vertical_server(federation, bind, wait, None, watcher).align(job, folder)
    return vertical_job(job, folder, watcher, only_ids=True).align()


def predict(
    run: str | Path,
    file: str | Path | Mapping[str, str | Path],
    *,
    federation: str | Path | None = None,
    bind: str | None = None,
    wait: float = DAY,
    model: Any = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    encoding: str | None = None,
    watcher: Watcher | None = None,
) -> "pl.DataFrame":
    """Predicts each row of `file` with the model of a run on tables.

    A vertical model takes a file for each party, by name, and predicts the rows common to all. With
    a `federation`, only the label holder's is named, and the other parties join with theirs.

    `model` is needed only if the job's model was a Python object: pass one with the same layers.
    For a split network, pass the encoders by party, and the head as "head".
    """
    run, watcher = Path(run), watcher or LogWatcher()
    if not isinstance(file, str | PathLike | Mapping):
        raise UserError("`predict` takes a table's path. For tensors, call run.model(x).")
    reading = {"decimal": decimal, "day_first": day_first, "encoding": encoding}
    files = (
        {party: Path(path) for party, path in file.items()}
        if isinstance(file, Mapping)
        else {"": Path(file)}
    )
    refuse_energy_run(run, "apply to a table")
    if is_part(run):
        from covey.api.vertical.parts import load_holders_part
        from covey.api.vertical.simulation import predict_here

        with importable(load_holders_part(run).job):
            if federation:
                server = vertical_server(federation, bind, wait, None, watcher)
                return server.predict(run, files, model or {}, reading)
            return predict_here(run, files, model or {}, reading, watcher)
    if len(files) != 1 or federation:
        raise UserError(
            f"The model in {run} is whole. It predicts from one file, with no other party."
        )
    if describe(read_saved(run), str(run)).get("kind") == actor.KIND:
        raise UserError(
            f"{run} holds a policy, which acts: covey.Actor.load(run).act(observation)."
        )
    saved = TableModel.load(run)
    with importable(saved.kind):
        return saved.predict(files.popitem()[1], watcher.notice, model, **reading)
