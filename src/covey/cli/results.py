"""Prints a finished run, whatever its task."""

from pathlib import Path
from typing import Any

from covey.api.page import PAGE
from covey.api.tasks import task_named
from covey.report.results import own_result, result
from covey.report.terminal import Terminal


def show(summary: dict[str, Any], folder: Path, own: bool = False) -> None:
    if not summary:  # the results are with the peers, or with the first of several processes
        return
    terminal = Terminal()
    if task := task_named(summary.get("task")):
        terminal.say("\n".join(task.report(summary, folder)))
    else:
        (own_result if own else result)(terminal, summary, folder)
    if (folder / PAGE).exists():
        terminal.say(f"The report is in {folder / PAGE}")
