"""Where a run is kept: in memory alone, or in a folder from which it can resume."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from covey.aggregate.trail import Trail
from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import UserError
from covey.core.files import LOCK, PARTIAL, holding, write_atomically
from covey.core.link import Traffic
from covey.core.logbook import Logbook, Phase
from covey.core.states import NodeStates
from covey.runtime.checkpoints import DAMAGE, load_checkpoint, save_checkpoint
from covey.runtime.scribe import SEALED, Scribe, validation_in
from covey.runtime.spilling_states import SpillingStates
from covey.runtime.stored_states import STATE_FILES, StoredStates
from covey.trust.ledger.book import HISTORY as HISTORY
from covey.trust.ledger.book import LEDGER_FILES, SUMMARY, hash_of_file
from covey.trust.ledger.entries import LedgerError

FORMAT = 1
JOB, CHECKPOINT = "job.json", "checkpoint.safetensors"
MODELS = "model.safetensors"  # the run's, and each vertical party's
PARTIES, LABEL_KEY = "parties", "labels.key"  # of a simulated vertical run
COORDINATOR = "coordinator.db"  # of a deployed run
COORDINATOR_FILES = (
    f"{COORDINATOR}-wal",
    f"{COORDINATOR}-shm",
    f"{COORDINATOR}-journal",
    COORDINATOR,
)
SCRAPS = ".tmp??????"  # what safetensors leaves if the process dies while it writes


class Record:
    """A run's checkpoint, history and costs, in memory."""

    durable = False
    scribe: Scribe | None = None
    trail: Trail | None = None  # where the sums of a round are noted for the ledger
    logbook: Logbook | None = None

    def __init__(self) -> None:
        self.checkpoint = Checkpoint()
        self.history: list[Line] = []
        self.traffic = Traffic()
        self.states: NodeStates = SpillingStates()  # of simulated nodes
        self._started = time.perf_counter()

    def logging(self, phase: Phase) -> AbstractContextManager[None]:
        """Opens the run's logbook, in the phase that the run begins with."""
        self.logbook = Logbook(self.traffic, self.checkpoint.notes, phase)
        return self.logbook.opened()

    def commit(self, line: Line) -> None:
        self.history.append(line)
        self._note_costs()

    def write(self, name: str, data: bytes) -> None:
        """Keeps one of the run's results."""

    def claim(self) -> None:
        """Marks the folder as this run's, before anything else is put in it."""

    def seal(self) -> None:
        """Ends a run that had work to do after its last round."""
        self.checkpoint.done = True
        if self.logbook:
            self.logbook.charge("scoring")
        self._note_costs()

    def conclude(self, sent: bytes | None = None) -> None:
        """Ends the ledger, once all results are written. `sent` is the model that sites get."""

    def as_recorded(self, model: bytes | None) -> bytes | None:
        """What sites are sent. They take only the bytes that the ledger names."""
        return model

    def rewind(self) -> None:
        """Forgets all since the last commit."""
        self.checkpoint = Checkpoint()

    def _note_costs(self) -> None:
        self.checkpoint.notes["traffic"] = asdict(self.traffic)
        self.checkpoint.notes["seconds"] = time.perf_counter() - self._started
        if self.logbook:
            self.logbook.end_round()
            self.checkpoint.notes |= self.logbook.notes()


class RunFolder(Record):
    """The history is written before the checkpoint, and cut back to it on resuming."""

    durable = True

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        super().__init__()
        self.path = path
        self._identity = json.loads(json.dumps({"format": FORMAT} | identity))
        self._results: set[str] = set()
        self.scribe = self._scribe = Scribe(path, JOB, validation_in(self._identity))
        self.trail = self._scribe.trail
        if (path / CHECKPOINT).exists():
            self._resume()
        elif strangers := {p.name.removesuffix(PARTIAL) for p in path.iterdir()} - self._scaffold():
            raise UserError(
                f"{path} already holds {min(strangers)!r}, but no run. Choose a new folder."
            )
        for scrap in path.glob(SCRAPS):
            scrap.unlink()
        for name in () if self.history else STATE_FILES:
            (path / name).unlink(missing_ok=True)
        self.states = self._states = StoredStates(path)

    def commit(self, line: Line) -> None:
        super().commit(line)
        state = self.checkpoint
        if state.round == 1:
            self.claim()
        with (self.path / HISTORY).open("wb" if state.round == 1 else "ab") as file:
            file.write((text := json.dumps(line).encode()) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._scribe.round(state, text)
        save_checkpoint(self.path / CHECKPOINT, state)
        if self.logbook:
            self.logbook.charge("storing")

    def write(self, name: str, data: bytes) -> None:
        """A file that the ledger vouches for stays, though a later release would word it anew."""
        self._results.add(name)
        if not self.vouches_for(name):
            (self.path / name).parent.mkdir(exist_ok=True)
            write_atomically(self.path / name, data)

    def as_recorded(self, model: bytes | None) -> bytes | None:
        end = self._scribe.end
        if end and self.vouches_for(MODELS) and end.sent == end.files[MODELS]:
            return (self.path / MODELS).read_bytes()  # a later release may save it differently
        return model

    def vouches_for(self, name: str) -> bool:
        end = self._scribe.end
        return bool(end and name in end.files and end.files[name] == hash_of_file(self.path / name))

    def conclude(self, sent: bytes | None = None) -> None:
        if SUMMARY in self._results:
            parts = (self.path / PARTIES).rglob("*.safetensors")
            names = {p.relative_to(self.path).as_posix() for p in parts if p.name == MODELS}
            names |= {JOB, HISTORY, MODELS, *self._results}
            self._scribe.finish(self.checkpoint.round, names, sent)
            if SEALED not in self.checkpoint.notes and (path := self.path / CHECKPOINT).exists():
                stored = load_checkpoint(path)  # the one in memory has changed since its commit
                stored.notes[SEALED] = self.checkpoint.notes[SEALED] = True
                save_checkpoint(path, stored)

    def close(self) -> None:
        self._states.close()

    def claim(self) -> None:
        if not self._scribe.book.lines:  # from then on, the ledger has the file's hash
            self.write(JOB, json.dumps(self._identity, indent=2).encode())

    def seal(self) -> None:
        super().seal()
        save_checkpoint(self.path / CHECKPOINT, self.checkpoint)

    def rewind(self) -> None:
        self.checkpoint = load_checkpoint(self.path / CHECKPOINT) if self.history else Checkpoint()

    def discard(self) -> None:
        """The key of the labels' protection stays, so that the next run draws nothing new."""
        self.close()
        for name in (*COORDINATOR_FILES, *STATE_FILES, *LEDGER_FILES, CHECKPOINT, HISTORY):
            (self.path / name).unlink(missing_ok=True)
        if not (self.path / LABEL_KEY).exists():
            (self.path / JOB).unlink(missing_ok=True)

    def _scaffold(self) -> set[str]:
        """What a run leaves if it dies before its first checkpoint."""
        always = {LOCK, *COORDINATOR_FILES, *STATE_FILES}
        try:
            ours = "settings" in json.loads((self.path / JOB).read_bytes())
        except (OSError, ValueError):
            return always if (self.path / JOB).exists() else always | {JOB}
        scraps = {scrap.name for scrap in self.path.glob(SCRAPS)}
        begun = {JOB, HISTORY, CHECKPOINT, PARTIES, LABEL_KEY, *LEDGER_FILES}
        return always | begun | scraps if ours else always

    def _resume(self) -> None:
        try:
            self._check_same_job(json.loads((self.path / JOB).read_bytes()))
            state = self.checkpoint = load_checkpoint(self.path / CHECKPOINT)
            lines = (self.path / HISTORY).read_bytes().splitlines(keepends=True)[: state.round]
            self.history = [json.loads(line) for line in lines]
            self._scribe.resume(state)
        except (*DAMAGE, LedgerError) as error:
            raise UserError(
                f"The run in {self.path} is damaged: {error}. Choose a new folder."
            ) from None
        os.truncate(self.path / HISTORY, sum(map(len, lines)))
        self.traffic = Traffic(**state.notes["traffic"])
        self._started -= state.notes["seconds"]

    def _check_same_job(self, stored: dict[str, Any]) -> None:
        if stored["format"] > FORMAT:
            raise UserError(f"{self.path} was written by a newer Covey. Upgrade to resume it.")
        if differing := _differences(stored, self._identity):
            names = ", ".join(name.removeprefix("settings.") for name in differing[:5])
            onward = "; to go on from that run's model, set training.start_from"
            vertical = "parties" in self._identity["settings"]
            raise UserError(
                f"{self.path} holds a run of a different job (it differs in {names}). Choose "
                f"another folder{onward * (not vertical)}."
            )


@contextmanager
def open_run(path: Path, identity: dict[str, Any]) -> Iterator[RunFolder]:
    """`identity` is what must match for a run to resume. One process at a time holds the folder."""
    with holding(path), closing(RunFolder(path, identity)) as folder:
        yield folder
        folder.conclude()


def stored_inputs(path: Path) -> dict[str, str]:
    """The hashes of what the run in a folder began with, if there is one."""
    try:
        return dict(json.loads((path / JOB).read_bytes())["inputs"])
    except (*DAMAGE, KeyError, TypeError):
        return {}


def _differences(one: Any, other: Any, name: str = "") -> list[str]:
    if not (isinstance(one or {}, dict) and isinstance(other or {}, dict)) or not (one or other):
        return [name] if one != other else []
    one, other = one or {}, other or {}
    return [
        found
        for key in sorted({*one, *other})
        for found in _differences(one.get(key), other.get(key), f"{name}.{key}".lstrip("."))
    ]
