"""`simulate`, `check` and `tradeoff`: the verbs that run every party in this process."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.api.jobs import require_data_or_nodes, resolve, vertical_job, watching
from covey.api.nodes import node_task, simulate_nodes
from covey.api.run import Run
from covey.api.tables import Checked, TableJob, importable
from covey.api.tasks import task_named
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.task import Watcher
from covey.data.fleet import Fleet
from covey.report.listeners import Listener
from covey.report.logs import LogWatcher
from covey.runtime.simulation import world

if TYPE_CHECKING:
    from covey.api.vertical.simulation import CheckedParties
    from covey.report.prices import Price


def simulate(
    job: Job | str | Path,
    nodes: Iterable[Any] | None = None,
    *,
    test: Any = None,
    start: Any = None,
    out: str | Path | None = None,
    full_protocol: bool = False,
    watcher: Watcher | None = None,
    on_round: Listener | None = None,
) -> Run:
    """Runs every party of a job in this process.

    The job's `data` names the sites' files, or `nodes` gives each node's `(x, y)`, Dataset or
    client, scored on `test`. Clients begin from `start`, or from the first one's parameters.

    With `out`, the run is kept in that folder and resumes when it is run again.
    `full_protocol` runs the key agreements and masks, which cancel, so the result is the same.
    Under `torchrun` the processes share the work, and only the first gets the results.
    """
    job, folder = resolve(job)
    watcher, out = watching(watcher, on_round), None if out is None else Path(out)
    run = partial(_simulate, job, folder, nodes, test, start, full_protocol)
    if world.size() == 1:
        return run(out, watcher)
    if job.vertical:
        raise UserError(
            "A vertical job runs in one process, and uses every core. Leave torchrun out."
        )
    from covey.runtime.simulation.ranks import joined

    with joined(), suppress(world.AssistedError):
        return run(None, Watcher()) if world.rank() else run(out, watcher)
    return Run({}, [], None, lambda: None)


def _simulate(
    job: Job,
    folder: Path,
    nodes: Iterable[Any] | None,
    test: Any,
    start: Any,
    full_protocol: bool,
    out: Path | None,
    watcher: Watcher,
) -> Run:
    if job.vertical:
        if nodes is not None or test is not None:
            raise UserError(
                "A vertical job reads its `parties`' files, and takes no `nodes` or `test`."
            )
        with importable(job, folder):
            return vertical_job(job, folder, watcher).simulate(out)
    if task := task_named(job.task):
        if nodes is not None or test is not None or start is not None:
            raise UserError(f"A {job.task} job takes no `nodes`, `test` or `start`.")
        with importable(job, folder):
            return task.simulation(job, folder, watcher).simulate(out, full_protocol)
    require_data_or_nodes(job, nodes)
    if callable(nodes) and not isinstance(nodes, Iterable):
        raise UserError("`nodes` is a list, and not a function. Call it once for each node.")
    if isinstance(nodes, dict):
        raise UserError("`nodes` is a list, and not a dict. Pass list(nodes.values()).")
    with importable(job, folder):
        if nodes is not None:
            own = node_task(job, test, start)
            held = own.fleet(nodes) if isinstance(nodes, Fleet) else list(nodes)
            return simulate_nodes(own, held, out, full_protocol, watcher)
        if test is not None or start is not None:
            raise UserError(
                "`test` and `start` go with `nodes`. Sites' tables are scored on data.holdout."
            )
        return TableJob(job, folder, watcher).simulate(out, full_protocol)


def check(
    job: Job | str | Path, *, watcher: Watcher | None = None
) -> "Checked | CheckedParties | list[str]":
    """Reads the files and agrees the schema, or aligns the parties' rows, without training."""
    (job, folder), watcher = resolve(job), watcher or LogWatcher()
    with importable(job, folder):
        if job.vertical:
            return vertical_job(job, folder, watcher).check()
        if task := task_named(job.task):
            return task.check(job, folder, watcher)
        return TableJob(job, folder, watcher).check()


def tradeoff(
    job: Job | str | Path,
    nodes: Iterable[Any] | None = None,
    *,
    test: Any = None,
    epsilons: Sequence[float] | None = None,
    repeats: int = 3,
    watcher: Watcher | None = None,
) -> "list[Price]":
    """Simulates the job under each ε, aggregation and width, and gives each one's score and cost.

    A point with noise is run `repeats` times.
    """
    from covey.api.prices import TableTrials, sweep

    (job, folder), watcher = resolve(job), watcher or LogWatcher()
    held = None if nodes is None else list(nodes)

    def trial(job: Job, full_protocol: bool, watcher: Watcher) -> tuple[Run, dict[str, float]]:
        if job.vertical:
            run = vertical_job(job, folder, watcher).simulate(None)
        else:
            run = simulate(job, held, test=test, full_protocol=full_protocol, watcher=watcher)
        return run, run.metrics

    with importable(job, folder):
        on_tables = job.data and not (job.vertical or job.energy) and held is None and test is None
        trials = TableTrials(job, folder, watcher) if on_tables else trial
        return sweep(job, trials, epsilons, repeats, watcher)
