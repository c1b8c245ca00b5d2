"""A deployed site's side of a job on its own file, and what any site keeps of a run."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from covey.api.run import SUMMARY as SUMMARY
from covey.api.tables import ServedTables
from covey.core.errors import ProtocolError, UserError, require
from covey.core.files import write_atomically
from covey.core.job import Job
from covey.core.task import Block, Follower, Watcher
from covey.core.wire import Array
from covey.data.sites import Site, load_site
from covey.data.text import column_key
from covey.data.units import load_units, split_digest
from covey.horizontal.table_task import TableTask
from covey.learn import metrics
from covey.learn.table_model import MODEL_FILE, SHARED_FILE, TableModel
from covey.runtime.deployment.attendant import Summing
from covey.runtime.deployment.enlistment import NO_ROWS
from covey.runtime.policy import Policy

Held = TypeVar("Held")
Result = TypeVar("Result", bound=BaseModel)


@dataclass(frozen=True)
class Joined:
    """What a site has at the end of a run. A collaborator, or a site left out, has no folder."""

    folder: Path | None = None  # with the model and summary.json
    summary: dict[str, Any] = field(default_factory=dict)  # "own_metrics" are this site's scores
    model: Any = None  # the trained module, where the site passed one


@dataclass
class FilePart(Summing, Generic[Held]):
    """A task adds `load`, `follower` and `finish`, and may add `make_own`."""

    job: Job
    attached: bytes  # what the coordinator sent with the job
    name: str
    path: Path
    policy: Callable[[], Policy]  # as it stands now; its operator may edit it during a run
    watcher: Watcher
    done: Callable[[Joined], None]
    attachment: str = ""

    @abstractmethod
    def load(self) -> tuple[Held, str]:
        """The site's data and its digest. It is read once, and only after the job is approved."""

    @property
    def held(self) -> Held:
        return self._loaded[0]

    @property
    def data_digest(self) -> str:
        return self._loaded[1]

    def keep(
        self, folder: Path, summary: dict[str, Any], files: Mapping[str, bytes] | None = None
    ) -> None:
        """Stores results at the site, and tells its operator."""
        self.done(_store(folder, summary, files or {}))

    @cached_property
    def _loaded(self) -> tuple[Held, str]:
        return self.load()


@dataclass
class TablePart(FilePart[Site]):
    def __post_init__(self) -> None:
        earlier = TableModel.parse(self.attached) if self.attached else None
        self._task = TableTask(self.job, self.watcher, earlier)
        self.served = ServedTables(self._task)
        if earlier:
            self.attachment = (
                f"a model (SHA-256 {hashlib.sha256(self.attached).hexdigest()}) with the classes "
                f"{list(earlier.schema.target.classes)} and the inputs {earlier.schema.inputs}"
            )

    def load(self) -> tuple[Site, str]:
        job, path, notice = self.job, self.path, self.watcher.notice
        site = (
            load_units(job, self.name, path, notice)
            if job.private
            else load_site(job.table, self.name, path, job.training.seed, notice)
        )
        if site is None:
            raise UserError(f"{path} has no row with a value in {job.table.target!r}.", NO_ROWS)
        return site, file_digest(path)

    @property
    def split_digest(self) -> str:
        return split_digest([self.held]) if self.job.private else ""

    def follower(self, names: Sequence[str], node: int) -> Follower:
        return self._task.follower(names, {node: self.held})

    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        job, trained = self.job, TableModel.parse(model)
        # Another kind could name code that the policy never allowed.
        require(trained.kind == job.kind, "the model is not of the job's kind")
        same_target = column_key(trained.schema.target.name) == column_key(job.table.target)
        require(same_target, "the model is not of the job's target")
        if not trained.partial:
            self._forward(trained)  # it refuses layers that do not fit
        self.done(keep(folder, model, summary))

    def make_own(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        job, trained = self.job, TableModel.parse(model)
        site, shared = self.held, None
        if job.personal.method:
            sites, ending, shared = {own.nodes[0]: site}, summary.get("personal"), model
            (trained,) = self._task.own_models(trained, sites, own.states, ending)
        rows, scores = self._task.rows(site, trained.schema), {}
        x, y = rows.held_out if (held_out := len(rows.held_out.y) > 0) else rows.training
        if len(y):
            outputs = self._forward(trained)(x)
            scores = metrics.scores(metrics.count_scores(outputs, y), trained.schema.target.std)
        self.done(keep(folder, trained.saved, summary, scores, len(y), held_out, shared))

    def _forward(self, trained: TableModel) -> Callable[[Array], Array]:
        return trained.forward(self.job.model if self.job.kind == "module" else None)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_result(kind: type[Result], sent: bytes) -> Result:
    """The JSON that the coordinator sent at the end of a run."""
    try:
        return kind.model_validate_json(sent)
    except ValidationError:
        raise ProtocolError("the run's result is malformed") from None


def sent_model(folder: Path) -> Path:
    return folder / (SHARED_FILE if (folder / SHARED_FILE).exists() else MODEL_FILE)


def keep(
    folder: Path,
    model: bytes,
    summary: dict[str, Any],
    scores: dict[str, float] | None = None,
    rows: int = 0,
    held_out: bool = False,
    shared: bytes | None = None,
) -> Joined:
    """Stores the model, and the coordinator's summary with this site's scores on its own rows.

    Where the site has made the model itself, `shared` is what the coordinator sent for it.
    """
    if scores is not None:
        summary = summary | {"own_metrics": scores, "own_rows": rows, "own_held_out": held_out}
    return _store(folder, summary, ({SHARED_FILE: shared} if shared else {}) | {MODEL_FILE: model})


def _store(folder: Path, summary: dict[str, Any], files: Mapping[str, bytes]) -> Joined:
    """The summary goes last, since it marks the run as complete."""
    for name, content in files.items():
        write_atomically(folder / name, content)
    write_atomically(folder / SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")
    return Joined(folder, summary)
