"""What the verbs for trained models say to an energy run, whose results are files."""

import json
from contextlib import suppress
from pathlib import Path

from covey.api.run import SUMMARY, Run
from covey.core.energy import ENERGY_TASKS
from covey.core.errors import UserError
from covey.learn.table_model import MODEL_FILE, describe

FORECAST_AGAIN = (
    "Its forecast is in forecast.csv, and a site's own in own_forecast.csv. For later days, run "
    "the job on the newer readings, without data.test_from."
)
RUN_AGAIN = (
    f"Its results are {SUMMARY} and the files beside it. For other data, run the job on that data."
)


def refuse_energy_run(run: Run | Path, purpose: str) -> None:
    task = run.summary.get("task") if isinstance(run, Run) else _task_of(run)
    if task in ENERGY_TASKS:
        remedy = FORECAST_AGAIN if task == "forecast" else RUN_AGAIN
        raise UserError(f'A run of task = "{task}" has no model to {purpose}. {remedy}')


def _task_of(path: Path) -> object:
    """A forecast's model file names its task, and the other tasks have only a summary."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path.is_dir() and not (path / MODEL_FILE).exists():
            return json.loads((path / SUMMARY).read_bytes())["task"]
        file = path / MODEL_FILE if path.is_dir() else path
        return describe(file.read_bytes(), str(file))["kind"]
    return None
