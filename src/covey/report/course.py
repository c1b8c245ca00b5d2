"""All that a run's page is made from: what its coordinator has, even where it is simulated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from covey.core.checkpoint import Line
from covey.core.job import Job
from covey.core.wire import Arrays
from covey.data.schema import Schema

State = Literal["running", "stopped", "failed", "finished"]
Scores = Mapping[str, float]


@dataclass(frozen=True)
class Course:
    job: Job
    folder: Path
    state: State
    deployed: bool
    history: Sequence[Line]
    sites: int  # 0 until they are known
    disclosure: Mapping[str, Sequence[str]]  # who learns what, by heading
    phases: Mapping[str, Mapping[str, float]]
    dropouts: Mapping[str, Any]  # both are empty if the run was stored without them
    reason: str = ""  # why it stopped or failed
    # Of a finished run:
    summary: Mapping[str, Any] = field(default_factory=dict)
    schema: Schema | None = None
    weights: Arrays = field(default_factory=dict)
    commonest: float | None = None  # that class's share of the scored rows
    rivals: Mapping[str, Scores] = field(default_factory=dict)  # that the caller has scored

    @property
    def metrics(self) -> Scores:
        return dict(self.summary.get("metrics", {}))
