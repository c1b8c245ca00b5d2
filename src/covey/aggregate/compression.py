"""Updates in a few bits a value (Suresh et al. 2017; Bonawitz et al. 2019).

A public random rotation spreads an update evenly over its values, which are then rounded at random
and sent modulo 2^bits. Only the total has to fit in those bits. A checksum shows if it did not.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from blake3 import blake3

from covey.core.wire import Array
from covey.crypto.keys import digest
from covey.crypto.masks import expand

FEWEST_BITS, MOST_BITS = 4, 16
QUARTERS = 4  # of a bit, in an exponent: with so few bits, whole ones would waste too much
GROWTH = 1.4  # that a total may show over the last ones, before it has to be redone

Blur = Callable[[Array], Array]  # adds privacy noise to a node's rotated values


@dataclass(frozen=True)
class Packing:
    """Of one part in one sum."""

    size: int
    bits: int
    exponent: int  # one step is 2^(exponent / QUARTERS)
    seed: bytes

    def steps(self, values: Array, weight: float, blur: Blur | None) -> tuple[Array, Array]:
        """One node's [size] values as whole steps, and their checksum."""
        from scipy.fft import dct

        rotated = dct(values * (weight * self._signs), norm="ortho")
        scaled = (blur(rotated) if blur else rotated) / self._step
        # Drawn from the values themselves, so that a redone sum is rounded alike.
        dither = expand(blake3(scaled.tobytes()).digest(), 0, scaled.shape, "<u4") / 2.0**32
        steps = np.floor(np.clip(scaled + dither, -(2.0**62), 2.0**62)).astype(np.int64)
        return steps, self._checksum(steps)

    def restore(self, total: Array, checksum: Array) -> tuple[Array, bool]:
        """The values, and whether the total wrapped around."""
        from scipy.fft import idct

        steps = ((total << 16 - self.bits).view(np.int16) >> 16 - self.bits).astype(np.int64)
        values = idct(steps * self._step, norm="ortho") * self._signs
        return values.astype(np.float32), bool(self._checksum(steps) != checksum)

    @property
    def _step(self) -> float:
        return float(2.0 ** (self.exponent / QUARTERS))

    @cached_property
    def _public(self) -> Array:
        return expand(digest(b"covey rotation", self.seed), 0, (self.size,))

    @cached_property
    def _signs(self) -> Array:
        return np.asarray(1.0 - 2.0 * (self._public >> 63))

    def _checksum(self, steps: Array) -> Array:
        return np.asarray(steps.view(np.uint64) @ self._public)


def reach(size: int) -> float:
    """Deviations that the largest of so many rotated values is very unlikely to exceed."""
    return math.sqrt(2 * math.log(size) + 10)


def exponent_for(largest: float, bits: int) -> int:
    return math.ceil(QUARTERS * math.log2(largest / (2 ** (bits - 1) - 1)))


def fewest_bits(size: int, nodes: int) -> int:
    """At which the nodes' rounding, a sixth of a step squared each, is within their total."""
    return max(FEWEST_BITS, 1 + math.ceil(math.log2(GROWTH * reach(size) * math.sqrt(nodes / 3))))


def to_wire(values: Array, bits: int) -> Array:
    """The low `bits` of each uint16, end to end."""
    if bits % 8 == 0:
        return values.astype(f"<u{bits // 8}").view(np.uint8)
    spread = np.unpackbits(
        values.view(np.uint8).reshape(-1, 2), axis=1, count=bits, bitorder="little"
    )
    return np.packbits(spread, bitorder="little")


def from_wire(data: Array, count: int, bits: int) -> Array:
    if bits % 8 == 0:
        return data.view(f"<u{bits // 8}").astype(np.uint16)
    spread = np.zeros((count, 16), np.uint8)
    spread[:, :bits] = np.unpackbits(data, count=count * bits, bitorder="little").reshape(
        count, bits
    )
    return np.packbits(spread, bitorder="little").view(np.uint16)
