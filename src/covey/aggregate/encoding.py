"""Turns weight × values into fixed point, in rings of 32 and 64 bits, and totals back again.

Each float part also gets signal slots, which a node fills with random words or with zeros. A
total of random words is random however many there are, so it says only that some node:

- exceeds a level (one slot per factor of 16), which sets the next scale; or
- would overflow. That node then fills the whole part with random words: if it sent zeros, this
  total and the wider one that follows would differ by exactly its values.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from covey.core.errors import require
from covey.core.task import Contribution
from covey.core.wire import Array, Arrays, Message
from covey.crypto.masks import random_words

LEVELS = np.concatenate([[0.0], 16.0 ** np.arange(-32, 33)])
CEILINGS = [*LEVELS[1:].tolist(), math.inf]
OVERFLOW_SLOTS = 2  # 64 bits, so that random words never cancel
SIGNAL_SLOTS = len(LEVELS) + OVERFLOW_SLOTS
CHUNK = 1 << 16  # values converted at a time, to stay in cache
PAGE = 1 << 20  # values of a spooled upload that are in memory at a time
TOO_LARGE = "its numbers are not finite, or too large to sum"


Kind = Literal["update", "statistic", "count"]


class Part(NamedTuple):
    """An `update` is good to 1e-5 of its largest entry, a `statistic` to about 1e-14."""

    kind: Kind
    shape: tuple[int, ...] = ()


class Scale(NamedTuple):
    bits: int  # 32 or 64; 0 sends the signals alone
    exponent: int  # one step is 2^exponent


PROBE = Scale(0, 0)
WHOLE = Scale(64, 0)


class Reading(NamedTuple):
    """One part of a decoded total."""

    values: Array
    peak: float = 0.0  # the level that no node exceeds
    overflow: bool = False


@dataclass
class Ring:
    narrow: Array  # uint32
    wide: Array  # uint64
    page_out: Callable[[], None] = lambda: None  # see Message

    @property
    def vectors(self) -> tuple[Array, Array]:
        return self.narrow, self.wide

    def __iadd__(self, other: "Ring") -> Self:
        for own, theirs in zip(self.vectors, other.vectors, strict=True):
            for start in range(0, len(own), PAGE):
                own[start : start + PAGE] += theirs[start : start + PAGE]
                other.page_out()
        return self

    def message(self) -> Message:
        return Message("upload", arrays={"narrow": self.narrow, "wide": self.wide})


def node_limit(bits: int, nodes: int) -> float:
    """The most steps that each node may send, if the total is never to wrap."""
    return float(math.floor(2 ** (bits - 1) / nodes * (1 - 2**-20)))


def fit_to_sum(contribution: Contribution) -> Array:
    """[k]: whether each node's values are finite and within the top level."""
    return np.asarray((contribution.peaks <= LEVELS[-1]).all(1))


class Encoding:
    """Where each part lies in the ring, and at what scale, for a group of `nodes`."""

    def __init__(self, parts: Mapping[str, Part], scales: Mapping[str, Scale], nodes: int) -> None:
        self.parts, self.scales, self.nodes = parts, scales, nodes
        self._floats = [name for name, part in parts.items() if part.kind != "count"]
        self._signals = len(self._floats) * SIGNAL_SLOTS
        self._lengths = {0: 0, 32: self._signals, 64: 0}
        self._slices = {}
        for name, part in parts.items():
            bits = scales[name].bits
            start = self._lengths[bits]
            self._lengths[bits] += math.prod(part.shape) if bits else 0
            self._slices[name] = slice(start, self._lengths[bits])
        self._limits = np.array([self._limit(scales[name]) for name in self._floats])

    @classmethod
    def requested(cls, contribution: Contribution, scales: Mapping[str, Scale], nodes: int) -> Self:
        """A node's view: its own parts, at the scales that the coordinator asks for."""
        require(list(scales) == list(contribution.parts), "the scales do not match the query")
        parts = {}
        for name, values in contribution.parts.items():
            whole, scale = values.dtype.kind != "f", scales[name]
            allowed = scale.bits in (32, 64) and abs(scale.exponent) <= 256
            require(scale == PROBE or (scale == WHOLE if whole else allowed), "a scale is invalid")
            parts[name] = Part("count" if whole else "statistic", values.shape[1:])
        return cls(parts, scales, nodes)

    @property
    def probing(self) -> bool:
        return PROBE in self.scales.values()

    def zeros(self) -> Ring:
        return Ring(np.zeros(self._lengths[32], np.uint32), np.zeros(self._lengths[64], np.uint64))

    def received(self, upload: Message) -> Ring:
        narrow = upload.array("narrow", "<u4", self._lengths[32])
        return Ring(narrow, upload.array("wide", "<u8", self._lengths[64]), upload.page_out)

    def add(
        self, ring: Ring, contribution: Contribution, rows: Array | slice = slice(None)
    ) -> None:
        """Adds the encodings of a block's nodes, or of those in `rows`, to `ring`."""
        peaks = contribution.peaks[rows].max(0)
        peaks[~(peaks <= LEVELS[-1])] = np.inf  # NaN too
        overflow = peaks > self._limits
        raised = np.hstack([peaks[:, None] > LEVELS, overflow[:, None].repeat(OVERFLOW_SLOTS, 1)])
        ring.narrow[: self._signals] += random_words(self._signals, np.uint32) * raised.ravel()
        spoilt = {name for name, over in zip(self._floats, overflow, strict=True) if over}
        for name, part in self.parts.items():
            slots = self._slots(ring, name)
            if not len(slots):
                continue
            values = contribution.parts[name].reshape(-1, len(slots))
            if name in spoilt:
                slots += random_words(len(slots), slots.dtype)
            elif part.kind == "count":
                slots += values[rows].sum(0, dtype=np.int64).view(np.uint64)
            else:
                factors = np.ldexp(contribution.weights[rows], -self.scales[name].exponent)
                _add_rounded(slots, values, rows, factors)

    def decode(self, ring: Ring) -> dict[str, Reading]:
        """Uses up the ring: each part becomes floats of its own width, in place."""
        raised = ring.narrow[: self._signals].reshape(-1, SIGNAL_SLOTS) != 0
        signals = dict(zip(self._floats, raised, strict=True))
        readings = {}
        for name, part in self.parts.items():
            slots = self._slots(ring, name)
            steps = slots.view(f"i{slots.itemsize}")
            if self.scales[name].bits:
                steps = steps.reshape(part.shape)
            if part.kind == "count":
                readings[name] = Reading(steps)
                continue
            exceeded = np.flatnonzero(signals[name][: len(LEVELS)])
            readings[name] = Reading(
                _to_floats(steps, self.scales[name].exponent),
                peak=CEILINGS[exceeded[-1]] if len(exceeded) else 0.0,
                overflow=bool(signals[name][len(LEVELS) :].any()),
            )
        return readings

    def _slots(self, ring: Ring, name: str) -> Array:
        return (ring.wide if self.scales[name].bits == 64 else ring.narrow)[self._slices[name]]

    def _limit(self, scale: Scale) -> float:
        if scale == PROBE:
            return math.inf
        return math.ldexp(node_limit(scale.bits, self.nodes), scale.exponent)


def layout(kind: Kind, like: Arrays) -> dict[str, Part]:
    return {name: Part(kind, array.shape) for name, array in like.items()}


def _to_floats(steps: Array, exponent: int) -> Array:
    flat = steps.reshape(-1)
    floats = flat.view(f"f{flat.itemsize}")
    with np.errstate(over="ignore"):  # random words in a spoilt part may not fit
        for start in range(0, len(flat), CHUNK):
            floats[start : start + CHUNK] = flat[start : start + CHUNK] * 2.0**exponent
    return floats.reshape(steps.shape)


def _add_rounded(slots: Array, values: Array, rows: Array | slice, factors: Array) -> None:
    """slots += Σ round(factor × values) over the rows. Ties go to even, so there is no bias."""
    signed = slots.view(f"i{slots.itemsize}")
    width = max(CHUNK // len(factors), 256)
    for start in range(0, len(slots), width):
        steps = values[rows, start : start + width].astype(np.float64)
        steps *= factors[:, None]
        np.rint(steps, out=steps)
        if len(steps) == 1:
            total = steps[0]
        else:  # float64 adds 32-bit integers exactly, but not 64-bit ones
            total = (steps if slots.itemsize == 4 else steps.astype(np.int64)).sum(0)
        signed[start : start + width] += total.astype(signed.dtype)
