"""What a task's two sides exchange: the lead asks a query, and blocks of nodes contribute."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from blake3 import blake3

from covey.core.errors import require
from covey.core.states import MemoryStates, NodeStates
from covey.core.wire import Array, Arrays, Message, Model, parsed

TRAIN = "train"
PREMISES = (
    *("classes", "agreed", "stages", "batches", "covered", "fitted"),
    *("timing", "holidays", "weather", "load", "weights", "midpoint"),  # of a forecast
)


@dataclass(frozen=True, eq=False)
class Query:
    name: str
    round: int = 0
    header: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    @property
    def sampled(self) -> bool:
        """Only training may use a changing cohort.

        Any other answer is the same each time, so two sums over different nodes would
        give away their difference exactly.
        """
        return self.name == TRAIN

    @property
    def premises(self) -> dict[str, Any]:
        """What may never change within a job: totals under two versions could be subtracted."""
        return {name: self.header[name] for name in PREMISES if name in self.header}

    def parsed(self, model: type[Model], key: str | None = None) -> Model:
        return parsed(model, self.header.get(key) if key else self.header)

    @cached_property
    def digest(self) -> bytes:
        digest = blake3()  # it may cover a whole model, and is several times as fast as SHA-256
        for piece in Message(self.name, {str(self.round): self.header}, self.arrays).pieces():
            digest.update(piece)
        return digest.digest()


@dataclass(frozen=True)
class Block:
    """k nodes that compute together. A real site is a block of one."""

    nodes: Sequence[int]
    shared_key: bytes | None = None  # known to every node and not to the coordinator
    check: Callable[[], None] = lambda: None  # called during long work; it raises to abandon it
    # For privacy noise and batches. A node keeps one for a run, so that a redone sum is the same.
    secret: bytes = field(default_factory=lambda: os.urandom(32), repr=False)
    states: NodeStates = field(default_factory=MemoryStates)

    def key(self) -> bytes:
        require(self.shared_key, "the nodes share no key yet")
        return self.shared_key or b""


@dataclass(frozen=True, eq=False)
class Contribution:
    """What a block puts into a sum. Integer parts are added as they are; others × weight."""

    parts: Arrays  # each [k, ...]
    weights: Array  # [k]
    repeats: bool = True  # False if asking again may give another answer, so this one must be kept
    garbled: Array | None = None  # [k]: simulated attackers that send random words

    @classmethod
    def stack(cls, answers: Sequence[Arrays], weights: Array | None = None) -> Self:
        parts = {name: np.stack([answer[name] for answer in answers]) for name in answers[0]}
        return cls(parts, np.ones(len(answers)) if weights is None else weights)

    def row(self, index: int) -> "Contribution":
        one = slice(index, index + 1)
        garbled = None if self.garbled is None else self.garbled[one]
        parts = {name: part[one] for name, part in self.parts.items()}
        return Contribution(parts, self.weights[one], self.repeats, garbled)

    @property
    def digest(self) -> bytes:
        digest = blake3(self.weights.tobytes())
        for part in self.parts.values():
            digest.update(part.ravel().view(np.uint8).data)
        return digest.digest()

    @cached_property
    def peaks(self) -> Array:
        """[k, float parts]: each node's largest weighted entry; NaN where it has one."""
        count = len(self.weights)
        flat = [part.reshape(count, -1) for part in self.parts.values() if part.dtype.kind == "f"]
        peaks = np.zeros((count, len(flat)))
        with np.errstate(all="ignore"):
            for column, values in enumerate(flat):
                peaks[:, column] = np.maximum(values.max(1, initial=0), -values.min(1, initial=0))
            peaks *= self.weights[:, None]
        return peaks


class Follower(Protocol):
    """The nodes' side of a task. It does no I/O, and may be called from several threads."""

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        """Splits a group into blocks that fit in memory, the slowest first."""

    def contribute(self, query: Query, block: Block) -> Contribution: ...


class Watcher:
    """Hears how a run is going, on the machine where it happens. This one ignores it."""

    def notice(self, text: str) -> None:
        """Something was left out or changed, and the user should know."""

    def inform(self, text: str) -> None:
        """All is well, and this is what is happening."""

    def progress(self, work: str, done: int, total: int) -> None:
        """A long piece of work has got this far."""

    def round(self, line: dict[str, Any], most: int) -> None:
        """A round has ended, of at most `most`."""

    def rest(self) -> None:
        """The work that was being shown is over, and a question or a result follows."""


class Forwarding(Watcher):
    """Passes all that it hears to `_watcher`."""

    _watcher: Watcher

    def notice(self, text: str) -> None:
        self._watcher.notice(text)

    def inform(self, text: str) -> None:
        self._watcher.inform(text)

    def progress(self, work: str, done: int, total: int) -> None:
        self._watcher.progress(work, done, total)

    def round(self, line: dict[str, Any], most: int) -> None:
        self._watcher.round(line, most)

    def rest(self) -> None:
        self._watcher.rest()


def chunks(nodes: Sequence[int], size: int) -> list[list[int]]:
    return [list(nodes[start : start + size]) for start in range(0, len(nodes), size)]
