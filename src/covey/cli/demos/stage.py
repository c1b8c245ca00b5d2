"""What the demos share: a folder of their own, and running a job as a user would."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from covey import api
from covey.cli.results import show
from covey.core.errors import UserError
from covey.report.course import Course
from covey.report.listeners import Relay
from covey.report.terminal import Terminal

MARK = "# Written by `covey demo`, which replaces this folder's data and runs each time.\n"


def write_jobs(folder: Path, jobs: Mapping[str, str]) -> None:
    """A folder whose jobs the user has changed is no longer the demo's."""
    texts = {folder / f"{name}.toml": MARK + text for name, text in jobs.items()}
    if folder.exists() and any(folder.iterdir()):
        if not all(p.is_file() and p.read_text("utf-8") == text for p, text in texts.items()):
            raise UserError(f"{folder} holds files other than the demo's. Choose another --out.")
        for name in jobs:
            shutil.rmtree(run_of(folder, name), ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")


def run_of(folder: Path, job: str = "job") -> Path:
    return folder / ("run" if job == "job" else job)


def play(folder: Path, job: str = "job", full_protocol: bool = True) -> Course:
    path, out = folder / f"{job}.toml", run_of(folder, job)
    with Terminal() as terminal:
        terminal.say(
            f"covey simulate {path} --out {out}{' --full-protocol' * full_protocol}", "cyan"
        )
        relay = Relay(terminal, ())
        run = api.simulate(path, out=out, full_protocol=full_protocol, watcher=relay)
    show(run.summary, out)
    terminal.say()
    assert relay.course
    return relay.course()
