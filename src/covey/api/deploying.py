"""`serve` and `join`: the two ends of a deployed job."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.api.jobs import DAY, resolve, vertical_server, watching
from covey.api.run import Run
from covey.api.tables import importable
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.task import Watcher
from covey.report.listeners import Listener
from covey.report.logs import LogWatcher

if TYPE_CHECKING:
    from covey.api.parts import Joined


def serve(
    federation: str | Path,
    job: Job | str | Path,
    *,
    out: str | Path,
    test: Any = None,
    start: Any = None,
    bind: str | None = None,
    wait: float = DAY,
    quorum: int | None = None,
    watcher: Watcher | None = None,
    on_round: Listener | None = None,
) -> Run:
    """Coordinates a job over a federation's sites. Run again with the same `out`, it resumes.

    It waits `wait` seconds for every invited site, and then goes on only if `quorum` have come.
    """
    from covey.api.serving import serve_job
    from covey.runtime.deployment.coordinator import Options

    job, folder = resolve(job)
    options, watcher = Options(bind, wait, quorum), watching(watcher, on_round)
    with importable(job, folder):
        if job.vertical:
            if test is not None:
                raise UserError(
                    "`test` goes with tensors. Parties' tables are scored on data.holdout."
                )
            server = vertical_server(federation, bind, wait, quorum, watcher)
            return server.train(job, folder, Path(out))
        return serve_job(Path(federation), job, folder, Path(out), test, start, options, watcher)


def join(
    invitation: str | Path | None = None,
    *,
    home: str | Path,
    data: Any = None,
    model: Any = None,
    loss: Any = None,
    test: Any = None,
    yes: bool = False,
    stay: bool = False,
    address: str | None = None,
    wait: float = 3600.0,
    lead: str | Path | None = None,
    listen: str | None = None,
    bind: str | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    encoding: str | None = None,
    watcher: Watcher | None = None,
    on_finish: "Callable[[Joined], None]" = lambda joined: None,
) -> "Joined":
    """Takes part in the federation's next job or, with `stay`, in every job from now on.

    `data` is a table's path, a client, or rows for the job's `model` and `loss`. Unless `yes`, the
    operator is asked at the terminal. It gives up after `wait` seconds without a coordinator.

    An edge names the federation that it is to `lead`. A peer says where it will `listen`. A
    vertical host may say how its file is saved, with `decimal`, `day_first` and `encoding`.
    """
    from covey.api.attendance import Attendance, Serving
    from covey.api.holdings import Holdings
    from covey.report.consent import seek_consent

    data = Path(data) if isinstance(data, str | Path) else data
    reading = {"decimal": decimal, "day_first": day_first, "encoding": encoding}
    holdings = Holdings(data, model, loss, test, reading)
    watcher = watcher or LogWatcher()
    approve = partial(seek_consent, yes=yes, watcher=watcher)
    serving = Serving(Path(lead) if lead else None, listen, bind)
    attendance = Attendance(Path(home), holdings, approve, watcher, on_finish, serving)
    return attendance.run(Path(invitation) if invitation else None, address, wait, stay)
