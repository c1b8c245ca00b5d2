"""The settings that a trade-off tries. Each point changes one protection of the user's own job."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import ValidationError

from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.misfits import NEED_EPSILON
from covey.core.sections import Aggregation

EPSILONS = (0.5, 1.0, 2.0, 4.0, 8.0)
AGGREGATIONS = ("plain", *(way for way in get_args(Aggregation) if way != "plain"))
BITS = (16, 12, 8, 4)


@dataclass(frozen=True)
class Point:
    sweep: str  # "job", or what it varies
    changes: dict[str, Any]  # by "section.key"; None removes a setting

    def apply(self, job: Job) -> Job:
        """Raises UserError if the protections do not compose."""
        fields = dict(job)
        for key, value in self.changes.items():
            name, setting = key.split(".")
            section = fields[name]
            kept = section.model_dump(exclude_defaults=True, exclude={setting})
            fields[name] = type(section)(**kept, **({} if value is None else {setting: value}))
        try:
            return Job(**fields)
        except ValidationError as error:
            raise UserError(f"{error.errors()[0]['ctx']['error']}.") from None

    @property
    def lines(self) -> str:
        """What to write in the job file."""
        sections: dict[str, list[str]] = {}
        for key, value in self.changes.items():
            name, setting = key.split(".")
            line = f"# remove {setting}" if value is None else f"{setting} = {json.dumps(value)}"
            sections.setdefault(name, []).append(line)
        blocks = ["\n".join([f"[{name}]", *lines]) for name, lines in sections.items()]
        return "\n\n".join(blocks) or "# the job as it is"


def points_for(job: Job, epsilons: Sequence[float] | None) -> list[Point]:
    """The same list each time, so that a point can be chosen by its number."""
    if job.task == "describe":
        raise UserError("A description has no score to trade. Give a job that trains a model.")
    if job.energy:
        raise UserError(
            f'A tradeoff compares trained models, and task = "{job.task}" is not one. '
            "Run `covey simulate` with each setting; "
            "`covey check` says what each reveals and withstands."
        )
    levels = sorted({float(epsilon) for epsilon in epsilons or EPSILONS}, reverse=True)
    if not all(0.01 <= epsilon <= (20 if job.vertical else 100) for epsilon in levels):
        raise UserError(f"Each ε must be from 0.01 to {20 if job.vertical else 100}.")
    return [Point("job", {}), *(_vertical if job.vertical else _horizontal)(job, levels)]


def _horizontal(job: Job, epsilons: Sequence[float]) -> Iterator[Point]:
    settings = job.model_dump(exclude_defaults=True, include={"data", "privacy", "training"})
    stated = {f"{name}.{key}" for name, section in settings.items() for key in section or ()}

    def removing(*keys: str) -> dict[str, None]:
        return dict.fromkeys(key for key in keys if key in stated)

    if job.private:
        steps = ["training.algorithm"] * (job.algorithm == "fedsgd")
        yield Point("epsilon", {**removing("privacy.epsilon", *NEED_EPSILON, *steps)})
    for epsilon in (epsilon for epsilon in epsilons if epsilon != job.privacy.epsilon):
        solver = removing("training.algorithm") if job.exact else {}
        solver |= removing("privacy.leaf_rows")
        noise = {"privacy.noise": "local"} if job.aggregation == "plain" and not job.private else {}
        yield Point("epsilon", {"privacy.epsilon": epsilon, **solver, **noise})
    for way in (way for way in AGGREGATIONS if way != job.aggregation):
        exposed = way == "plain" and job.private and job.noise != "central"
        noise = {"privacy.noise": "local"} if exposed else {}
        yield Point("aggregation", {"privacy.aggregation": way, **noise})
    if job.boosts:  # their sums are never compressed
        return
    averaged = {"training.algorithm": "fedavg"} if job.exact else {}
    if job.exact or job.compression.bits:
        yield Point("bits", averaged | ({"compression.bits": None} if job.compression.bits else {}))
    for bits in (bits for bits in BITS if bits != job.compression.bits):
        yield Point("bits", {**averaged, "compression.bits": bits})


def _vertical(job: Job, epsilons: Sequence[float]) -> Iterator[Point]:
    for epsilon in (e for e in ("off", *epsilons) if e != job.privacy.label_epsilon):
        unclipped = (
            {"privacy.label_range": None} if epsilon == "off" and job.privacy.label_range else {}
        )
        yield Point("epsilon", {"privacy.label_epsilon": epsilon, **unclipped})
    if job.kind == "linear":
        other = "shared" if job.aggregation == "paillier" else "paillier"
        yield Point("aggregation", {"privacy.aggregation": other})
