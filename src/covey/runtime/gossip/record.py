"""A peer's copy of the run. Whoever leads a round hands the whole checkpoint to all."""

import json
import time
from pathlib import Path

import safetensors.numpy

from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import ProtocolError
from covey.core.files import replacing, write_atomically
from covey.core.wire import Arrays
from covey.runtime.checkpoints import DAMAGE, load_checkpoint, save_checkpoint
from covey.runtime.run_folder import CHECKPOINT, HISTORY, Record

START = "start.safetensors"


class TurnOverError(Exception):
    """The round that this peer was to lead is committed."""


class PeerRecord(Record):
    durable = True

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self.path = folder, folder / CHECKPOINT
        self.last_round: int | None = None  # of this peer's turn, if it takes turns
        self.rewind()

    def commit(self, line: Line) -> None:
        """Rounds that an earlier leader lost pass without a word."""
        super().commit(line)
        state = self.checkpoint
        if self.last_round and state.round < self.last_round and not state.done:
            return
        state.notes["line"] = line
        save_checkpoint(self.path, state)
        self._log(line)
        if self.last_round:
            raise TurnOverError

    def begin(self, start: Arrays) -> None:
        """`start` is empty where the job itself says what training starts from."""
        if not self.path.exists():
            order = {"order": json.dumps(list(start))}  # the format sorts them, and sums must not
            write_atomically(self._folder / START, safetensors.numpy.save(start, order))
            save_checkpoint(self.path, Checkpoint())
            self.rewind()

    def start(self) -> Arrays:
        with safetensors.safe_open(self._folder / START, "numpy") as file:
            order = (file.metadata() or {}).get("order")
        arrays = safetensors.numpy.load_file(self._folder / START)
        return {name: arrays[name] for name in json.loads(order)} if order else arrays

    def saved(self) -> bytes:
        return self.path.read_bytes()

    def adopt(self, saved: bytes) -> Line | None:
        """Another peer's checkpoint, if it is later. Returns its line."""
        try:
            with replacing(self._folder / "incoming.safetensors") as draft:
                draft.write_bytes(saved)
            state = load_checkpoint(self._folder / "incoming.safetensors")
            later, line = state.round > self.checkpoint.round, dict(state.notes["line"])
        except (*DAMAGE[1:], KeyError, TypeError, ValueError):
            raise ProtocolError("a peer's checkpoint is malformed") from None
        if not later:
            return None
        (self._folder / "incoming.safetensors").replace(self.path)
        self._take(state)
        self._log(line)
        return line

    def rewind(self) -> None:
        self._take(load_checkpoint(self.path) if self.path.exists() else Checkpoint())

    def _take(self, state: Checkpoint) -> None:
        self.checkpoint, traffic = state, state.notes.get("traffic", {})
        self.traffic.up, self.traffic.down = traffic.get("up", 0), traffic.get("down", 0)
        self._started = time.perf_counter() - state.notes.get("seconds", 0)

    def _log(self, line: Line) -> None:
        with (self._folder / HISTORY).open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
