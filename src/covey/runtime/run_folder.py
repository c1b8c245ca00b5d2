"""Where a run is kept: in memory alone, or in a folder from which it can resume."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import UserError
from covey.core.files import LOCK, PARTIAL, holding, replacing, write_atomically
from covey.core.link import Traffic

FORMAT = 1
JOB, CHECKPOINT, HISTORY = "job.json", "checkpoint.safetensors", "metrics.jsonl"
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

    def __init__(self) -> None:
        self.checkpoint = Checkpoint()
        self.history: list[Line] = []
        self.traffic = Traffic()
        self._started = time.perf_counter()

    def commit(self, line: Line) -> None:
        self.history.append(line)
        self.checkpoint.notes["traffic"] = asdict(self.traffic)
        self.checkpoint.notes["seconds"] = time.perf_counter() - self._started

    def write(self, name: str, data: bytes) -> None:
        """Keeps one of the run's results."""


class RunFolder(Record):
    """The history is written before the checkpoint, and cut back to it on resuming."""

    durable = True

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        super().__init__()
        self._path = path
        self._identity = json.loads(json.dumps({"format": FORMAT} | identity))
        if (path / CHECKPOINT).exists():
            self._resume()
        elif strangers := {p.name.removesuffix(PARTIAL) for p in path.iterdir()} - self._scaffold():
            raise UserError(
                f"{path} already holds {min(strangers)!r}, but no run. Choose a new folder."
            )
        for scrap in path.glob(SCRAPS):
            scrap.unlink()

    def commit(self, line: Line) -> None:
        super().commit(line)
        state = self.checkpoint
        if state.round == 1:
            self.write(JOB, json.dumps(self._identity, indent=2).encode())
        with (self._path / HISTORY).open("wb" if state.round == 1 else "ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        # An array that two groups share, such as the latest and the best weights, is stored once.
        tensors = {
            id(array): array for arrays in state.arrays.values() for array in arrays.values()
        }
        places = {key: str(place) for place, key in enumerate(tensors)}
        names = {
            g: {n: places[id(a)] for n, a in arrays.items()} for g, arrays in state.arrays.items()
        }
        notes = json.dumps([state.round, state.done, names, state.notes])
        with replacing(self._path / CHECKPOINT) as draft:
            stored = {places[key]: np.asarray(array, order="C") for key, array in tensors.items()}
            try:
                safetensors.numpy.save_file(stored, draft, {"covey": notes})
            except SafetensorError as error:
                raise OSError(f"Cannot write {draft}: {error}") from None

    def write(self, name: str, data: bytes) -> None:
        write_atomically(self._path / name, data)

    def discard(self) -> None:
        for name in (*COORDINATOR_FILES, CHECKPOINT, HISTORY, JOB):
            (self._path / name).unlink(missing_ok=True)

    def _scaffold(self) -> set[str]:
        """What a run leaves if it dies before its first checkpoint."""
        always = {LOCK, *COORDINATOR_FILES}
        try:
            ours = "settings" in json.loads((self._path / JOB).read_bytes())
        except (OSError, ValueError):
            return always if (self._path / JOB).exists() else always | {JOB}
        scraps = {scrap.name for scrap in self._path.glob(SCRAPS)}
        return always | {JOB, HISTORY, CHECKPOINT} | scraps if ours else always

    def _resume(self) -> None:
        try:
            self._check_same_job(json.loads((self._path / JOB).read_bytes()))
            with safe_open(self._path / CHECKPOINT, "numpy") as file:
                round, done, names, notes = json.loads(file.metadata()["covey"])
                arrays = {
                    g: {n: file.get_tensor(key) for n, key in names[g].items()} for g in names
                }
            lines = (self._path / HISTORY).read_bytes().splitlines(keepends=True)[:round]
            self.history = [json.loads(line) for line in lines]
        except (OSError, json.JSONDecodeError, SafetensorError) as error:
            raise UserError(
                f"The run in {self._path} is damaged: {error}. Choose a new folder."
            ) from None
        os.truncate(self._path / HISTORY, sum(map(len, lines)))
        self.checkpoint = Checkpoint(round, done, arrays, notes)
        self.traffic = Traffic(**notes["traffic"])
        self._started -= notes["seconds"]

    def _check_same_job(self, stored: dict[str, Any]) -> None:
        if stored["format"] > FORMAT:
            raise UserError(f"{self._path} was written by a newer Covey. Upgrade to resume it.")
        if differing := _differences(stored, self._identity):
            names = ", ".join(name.removeprefix("settings.") for name in differing[:5])
            raise UserError(
                f"{self._path} holds a run of a different job (it differs in {names}). Choose "
                "another folder; to go on from that run's model, set training.start_from."
            )


@contextmanager
def open_run(path: Path, identity: dict[str, Any]) -> Iterator[RunFolder]:
    """`identity` is what must match for a run to resume. One process at a time holds the folder."""
    with holding(path):
        yield RunFolder(path, identity)


def _differences(one: Any, other: Any, name: str = "") -> list[str]:
    if not (isinstance(one or {}, dict) and isinstance(other or {}, dict)) or not (one or other):
        return [name] if one != other else []
    one, other = one or {}, other or {}
    return [
        found
        for key in sorted({*one, *other})
        for found in _differences(one.get(key), other.get(key), f"{name}.{key}".lstrip("."))
    ]
