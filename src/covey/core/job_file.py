"""Reads a job from TOML, and words each mistake for the person who wrote it."""

from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from covey.core.energy.anomalies import Anomalies
from covey.core.energy.baseline import Baseline
from covey.core.energy.dispatch import Dispatch
from covey.core.energy.forecast import Forecast
from covey.core.environment import Environment
from covey.core.errors import UserError, suggest
from covey.core.job import Job
from covey.core.sections import (
    Compression,
    Data,
    Model,
    Personal,
    Privacy,
    Simulation,
    Training,
    Trust,
)
from covey.core.toml import read_toml
from covey.core.values import TABLE_ENDINGS, Section

SECTIONS: dict[str, type[Section]] = {
    "data": Data,
    "model": Model,
    "training": Training,
    "privacy": Privacy,
    "compression": Compression,
    "personal": Personal,
    "trust": Trust,
    "environment": Environment,
    "forecast": Forecast,
    "baseline": Baseline,
    "anomalies": Anomalies,
    "dispatch": Dispatch,
    "simulation": Simulation,
}
KEYS = [f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields]
SHARES = ("data.holdout", "simulation.dropout", "simulation.attackers")


def load_job(path: Path, describing: bool = False) -> Job:
    """When `describing`, a file that names neither a task nor a target is a description's."""
    if path.suffix.lower() in TABLE_ENDINGS:
        raise UserError(
            f"{path} is a table, and a job is needed here. Write job.toml with these lines, and "
            'name that:\n[data]\nfiles = "sites/*"\ntarget = "the column to predict"'
        )
    settings = read_toml(path)
    if describing and not (isinstance(data := settings.get("data"), dict) and "target" in data):
        settings.setdefault("task", "describe")
    usual = {} if settings.get("task") == "reinforce" else {"data": dict[str, str]()}
    try:
        return Job.model_validate(usual | settings)
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        by_key = {fault["loc"][:2]: _describe(fault) for fault in faults}
        raise UserError("\n".join(f"{path}: {text}" for text in by_key.values())) from None


def _describe(fault: ErrorDetails) -> str:
    place = [str(step) for step in fault["loc"][:2]]
    key = ".".join(place)
    match fault["type"]:
        case "extra_forbidden":
            return f"{key} is not a setting.{_hint(place)}"
        case "value_error":
            return f"{key}: {fault['ctx']['error']}.".removeprefix(": ")
        case _ if key == "parties":
            return 'Write [parties] as a heading, and under it a line name = "file.csv" for each.'
        case _ if key == "training.weights":
            return f"{key} must be 'rows', 'uniform' or a table of positive numbers by site."
        case _ if key == "privacy.label_epsilon":
            return f'{key} must be a number from 0.01 to 20, or "off".'
        case kind if kind.startswith("date_") and isinstance(fault["input"], str):
            return f"{key}: write {fault['input']!r} as year-month-day, such as 2024-10-31."
        case "less_than" if key in SHARES:
            return f"{key} = {fault['input']!r} must be a share below 1. For 20%, write 0.2."
        case "int_type" | "float_type" if isinstance(fault["input"], str):
            return f"{key} = {fault['input']!r} must be a number, written without quotes."
        case _:
            return f"{key} = {fault['input']!r} is not allowed. {fault['msg']}."


def _hint(place: list[str]) -> str:
    if elsewhere := [key for key in KEYS if key.endswith(f".{place[-1].casefold()}")]:
        return f" Did you mean {elsewhere[0]!r}?"
    known = (
        list(SECTIONS[place[0]].model_fields) if len(place) > 1 else ["task", "parties", *SECTIONS]
    )
    return suggest(place[-1], known) or f" This version knows {', '.join(known)}."
