"""What the verbs make of their arguments: the job, its watcher, and who runs a vertical one."""

from pathlib import Path
from typing import TYPE_CHECKING

from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.job_file import load_job
from covey.core.task import Watcher
from covey.report.listeners import Listener, Relay
from covey.report.logs import LogWatcher

if TYPE_CHECKING:  # only vertical jobs pay for importing these
    from covey.api.vertical.serving import Server
    from covey.api.vertical.simulation import VerticalJob

DAY = 86_400.0  # seconds


def resolve(job: Job | str | Path) -> tuple[Job, Path]:
    """The job, and the folder that its paths are relative to."""
    return (job, Path()) if isinstance(job, Job) else (load_job(Path(job)), Path(job).parent)


def require_data_or_nodes(job: Job, nodes: object) -> None:
    if (nodes is None) == (job.data is None):
        raise UserError("Give the job either `data` or `nodes`, and only one of them.")


def watching(watcher: Watcher | None, on_round: Listener | None) -> Watcher:
    watcher = watcher or LogWatcher()
    return Relay(watcher, [on_round]) if on_round else watcher


def vertical_job(job: Job, folder: Path, watcher: Watcher, only_ids: bool = False) -> "VerticalJob":
    from covey.api.vertical.simulation import VerticalJob

    return VerticalJob(job, folder, watcher, only_ids)


def vertical_server(
    federation: str | Path, bind: str | None, wait: float, quorum: int | None, watcher: Watcher
) -> "Server":
    from covey.api.vertical.serving import Server
    from covey.runtime.deployment.coordinator import Options

    return Server(Path(federation), Options(bind, wait, quorum), watcher)
