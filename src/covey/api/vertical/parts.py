"""Finds and opens what each party brings: its part of a model, its file and its modules."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.core.errors import UserError
from covey.core.job import Job
from covey.data.sites import located
from covey.data.text import Notice
from covey.learn.predictions import read_inputs
from covey.learn.table_model import MODEL_FILE
from covey.runtime.run_folder import PARTIES
from covey.vertical.holding import Holding, identify
from covey.vertical.part import Part


def load_parts(run: Path) -> dict[str, Part]:
    """The label holder's first."""
    own, folder = load_holders_part(run), run if run.is_dir() else run.parent
    parts = {own.about.party: own}
    for host in own.about.cast.hosts:
        if not (path := part_path(folder, own.about.party, host)).exists():
            raise UserError(
                f"The part of {host!r} is not at {path}. If the run was deployed, predict with "
                "--federation while the other parties join."
            )
        parts[host] = Part.load(path)
        if (parts[host].about.model, parts[host].about.party) != (own.about.model, host):
            raise UserError(f"{path} is a part of another model. Restore the run's own.")
    return parts


def load_holders_part(run: Path) -> Part:
    part = Part.load(run)
    if part.about.party != part.about.cast.holder:
        raise UserError(
            f"Only {part.about.cast.holder!r} gets predictions. Take part in them with `covey "
            "join`."
        )
    return part


def part_path(run: Path, holder: str, party: str) -> Path:
    return run / MODEL_FILE if party == holder else run / PARTIES / party / MODEL_FILE


def party_files(job: Job, folder: Path) -> dict[str, Path]:
    return {party: located(folder, file) for party, file in job.parties.items()}


def load_new_rows(part: Part, path: Path, notice: Notice, reading: Mapping[str, Any]) -> Holding:
    party, inputs = part.about.party, part.about.inputs
    names = part.job.table.id_columns(party)
    table = read_inputs(inputs, path, notice, reading, names)
    holding = identify(party, table, names, inputs.reading.match_case, notice)
    holding.check_cells(inputs)
    return holding


def with_modules(job: Job, modules: Mapping[str, Any]) -> Job:
    """Puts Python objects in place: each party's encoder by its name, and the "head"."""
    encoders = job.model.encoders | {
        name: net for name, net in modules.items() if name in job.parties
    }
    model = job.model.model_copy(
        update={"encoders": encoders, "head": modules.get("head", job.model.head)}
    )
    return job.model_copy(update={"model": model})
