"""A host's or the collaborator's part in a deployed vertical job."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from covey.aggregate.plan import Manifest
from covey.api.parts import SUMMARY
from covey.api.vertical.brief import Brief
from covey.api.vertical.leading import common_ids, file_hash
from covey.api.vertical.parts import load_new_rows, with_modules
from covey.core.crew import Crew
from covey.core.errors import ProtocolError, UserError, require
from covey.core.files import write_atomically
from covey.core.job import Job
from covey.core.post import Post
from covey.core.task import Watcher
from covey.data.rules import overridden
from covey.learn.table_model import MODEL_FILE
from covey.report.parties import describe_parties
from covey.report.results import COMMON_IDS
from covey.report.spreadsheet import write_csv
from covey.runtime.checkpoints import MemberStore
from covey.runtime.deployment.attendant import Corresponding
from covey.runtime.deployment.home import Home
from covey.runtime.letters.correspondent import Correspondent
from covey.runtime.run_folder import FORMAT
from covey.vertical import joint, programs
from covey.vertical.holding import Holding, load_holding
from covey.vertical.part import Part
from covey.vertical.seat import Seat


class VerticalPart(Corresponding):
    def __init__(
        self,
        job: Job,
        attached: bytes,
        home: Home,
        path: Path,
        encoder: Any,
        watcher: Watcher,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        """`reading` says how this party's file is saved, where the job's settings do not."""
        try:
            self._brief = brief = Brief.model_validate_json(attached)
        except ValidationError:
            raise ProtocolError("a message is malformed") from None
        cast, name = brief.cast, home.name
        require(sorted(cast.parties) == sorted(job.parties), "the parties are not the job's")
        needed = brief.action == "train" and programs.needs_collaborator(job)
        require(
            bool(cast.collaborator) == needed and cast.collaborator not in cast.parties,
            "the collaborator is not the job's",
        )
        require(
            name in cast.hosts if home.role == "site" else name == cast.collaborator,
            "it has no such role",
        )
        require((brief.action == "predict") == bool(brief.model), "a message is malformed")
        self.job, self.attachment = job, ""
        self._home, self._path, self._watcher = home, path, watcher
        self._reading, self._modules = reading or {}, {}
        if job.model.encoders.get(name) == "module" and brief.action != "align":
            if encoder is None:
                raise UserError(
                    f"The encoder of {name!r} is a Python object. Join from Python, passing it as "
                    "`model=`.",
                    "it has no such encoder",
                )
            self._modules[name] = encoder
        elif encoder is not None and brief.action != "align":
            watcher.notice(f"`model=` is not used, as model.encoders.{name} is not 'module'.")

    @property
    def data_digest(self) -> str:
        stated = "".join(f" {k}={v}" for k, v in self._reading.items() if v is not None)
        return self._loaded[1] + stated if self._home.role == "site" else ""

    def disclosure(self, manifest: Manifest) -> Iterator[str]:
        require(
            sorted(manifest.names) == sorted(self._brief.cast.members),
            "the roster is not the job's",
        )
        return describe_parties(self.job, self._brief.cast, self._brief.action)

    def correspondent(self, manifest: Manifest, run: bytes) -> Correspondent:
        home, job, cast = self._home, with_modules(self.job, self._modules), self._brief.cast

        async def program(post: Post, resume: int) -> None:
            with closing(Crew()) as crew:
                seat = Seat(home.name, cast, job, post, self._watcher, crew)
                if home.name == cast.collaborator:
                    await programs.collaborate(seat)
                else:
                    await self._take_part(seat, run, resume)

        roster = dict(zip(manifest.names, manifest.public_keys, strict=True))
        return Correspondent(cast.holder, home.identity, roster, manifest.digest, program)

    async def _take_part(self, seat: Seat, run: bytes, resume: int) -> None:
        holding, folder, action = self._loaded[0], self._home.run_folder(run), self._brief.action
        summary: dict[str, Any] = {"format": FORMAT, "task": self.job.task, "action": action}
        if action == "align":
            write_csv(common := await common_ids(seat, holding), folder / COMMON_IDS)
            summary["aligned_rows"] = len(common)
        elif action == "predict":
            await joint.predict(seat, holding, self._part)
        else:
            seat.store = MemberStore(folder, resume)
            trained = await programs.train(seat, holding, None, run.hex())
            write_atomically(folder / MODEL_FILE, trained.model or b"")
            summary |= trained.facts
        write_atomically(folder / SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")

    @cached_property
    def _part(self) -> Part:
        folder = self._home.run_folder(bytes.fromhex(self._brief.model or ""))
        if not (folder / MODEL_FILE).exists():
            raise UserError(
                f"This party's part of that model is not in {folder}. Join with the --home that "
                "trained it.",
                "it has no part of that model",
            )
        part, cast = Part.load(folder), self._brief.cast
        require(
            (part.about.job, part.about.cast) == (self.job.settings(), cast),
            "the model is another job's",
        )
        return part

    @cached_property
    def _loaded(self) -> tuple[Holding, str]:
        name, notice, action = self._home.name, self._watcher.notice, self._brief.action
        if action == "predict":
            rows = load_new_rows(self._part, self._path, notice, self._reading)
            return rows, file_hash(self._path)
        job = self.job.model_copy(update={"data": overridden(self.job.table, self._reading)})
        holding = load_holding(job, name, self._path, notice, action == "align")
        if holding.target:
            notice(
                f"{self._path}: column {holding.target.name!r} has the target's name, and is left "
                "out."
            )
        for setting, column, known in holding.named(self.job):
            if not known and action == "train":
                notice(f"data.{setting} names {column!r}, which this party does not have.")
        return holding, file_hash(self._path)
