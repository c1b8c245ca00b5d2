"""How the coordinator picks each part's scale, from what earlier totals showed."""

import math
from collections.abc import Mapping

import numpy as np

from covey.aggregate.compression import GROWTH, MOST_BITS, exponent_for, fewest_bits, reach
from covey.aggregate.encoding import (
    LEVELS,
    PROBE,
    SIGNAL_SLOTS,
    WHOLE,
    Encoding,
    Part,
    Reading,
    Scale,
    node_limit,
)
from covey.core.errors import UserError
from covey.core.wire import Array

TOLERANCE = 0.99e-5  # worst-case error of an update over its largest entry; float32 adds 6e-8
# In 64 bits: the bits left free for growth, and the most that a statistic may leave unused.
SPARE = {"update": 12, "statistic": 1}
WASTE = 5
SPREAD = "spread of "  # before a part's name, in `Seen`
FADE = 0.95  # of an earlier total's spread, with each round

# By part: the peak level, and the total's largest entry where it is known.
Seen = dict[str, tuple[float, float | None]]


def predict(parts: Mapping[str, Part], seen: Seen, nodes: int, wraps: bool) -> Encoding:
    """Scales with room to either side of the last total's, or a probe if there was none."""
    if any(part.kind != "count" and name not in seen for name, part in parts.items()):
        return Encoding(parts, dict.fromkeys(parts, PROBE), nodes, wraps=wraps)
    scales = {}
    for name, part in parts.items():
        if part.kind == "count":
            scales[name] = WHOLE
            continue
        peak, largest = seen[name]
        finest = _finest(32, peak, nodes)
        scales[name] = _wide(part, peak, nodes)
        if may_be_narrow(part) and (largest is None or peak == 0):
            scales[name] = Scale(32, finest)
        elif may_be_narrow(part) and largest:
            finest = _finest(32, max(peak, largest), 1) if wraps else finest
            coarsest = math.floor(math.log2(2 * TOLERANCE * largest / nodes))
            if coarsest > finest:
                scales[name] = Scale(32, (finest + coarsest - 1) // 2)
    return Encoding(parts, scales, nodes, wraps=wraps)


def compress(encoding: Encoding, seen: Seen, bits: int, round: int) -> Encoding:
    """Packs each large update whose total's size is known from earlier rounds."""
    scales = dict(encoding.scales)
    for name, part in encoding.parts.items():
        size = math.prod(part.shape)
        spread = max(filter(None, seen.get(SPREAD + name, ())), default=0)
        if may_be_narrow(part) and bits < (fewest := fewest_bits(size, encoding.nodes)):
            raise too_narrow(bits, fewest, encoding.nodes)
        if may_be_narrow(part) and spread and not encoding.probing:
            scales[name] = Scale(bits, exponent_for(GROWTH * reach(size) * spread, bits))
    return encoding.at(scales, round)


def note_spreads(readings: Mapping[str, Reading], seen: Seen) -> None:
    """The root mean square of each part's last total, and the fading peak of those before.

    Sampled cohorts make totals jump about, and one part that wraps sends the whole sum again.
    """
    for name, (values, _, _) in readings.items():
        spread = math.sqrt(np.square(values, dtype=np.float64).sum() / max(values.size, 1))
        last, earlier = seen.get(SPREAD + name, (0.0, None))
        seen[SPREAD + name] = (spread, max(last, FADE * (earlier or 0.0)))


def too_narrow(bits: int, fewest: int, nodes: int) -> UserError:
    remedy = f"Raise it to {fewest} or more" if fewest <= MOST_BITS else "Remove it"
    return UserError(
        f"compression.bits = {bits} leaves too little room for a sum of {nodes:,} sites. "
        f"{remedy}, or sum fewer at a time (training.cohort or, under masks, privacy.group)."
    )


def review(
    encoding: Encoding, readings: Mapping[str, Reading], counted: int, seen: Seen
) -> Encoding | None:
    """Records a total in `seen`. Returns the encoding to redo it with, if it is not good enough.

    A part goes from a guess to the finest 32-bit scale that is sure not to overflow, and then to
    one that is sure to be precise, so three sums do.
    """
    nodes, better = encoding.nodes, {}
    for name, part in encoding.parts.items():
        if part.kind == "count":
            continue
        (values, peak, overflow), scale = readings[name], encoding.scales[name]
        largest = None if overflow or scale == PROBE else _largest(values)
        seen[name] = (peak, largest)
        if largest is not None and (
            peak == 0 or scale.packed or _precise(part, scale, seen[name], nodes, counted)
        ):
            continue
        finest = Scale(32, _finest(32, peak, nodes))
        retry_narrow = 0 < scale.bits <= 32 and (overflow or scale.exponent > finest.exponent)
        better[name] = finest if retry_narrow else Scale(64, _finest(64, peak, nodes))
        if encoding.wraps and scale.bits == 32 and largest:
            error = math.ldexp(counted / 2, scale.exponent)
            fitted = Scale(32, _finest(32, max(peak, largest + error), 1) + 1)
            if _precise(part, fitted, (peak, largest - 2 * error), nodes, counted):
                better[name] = fitted
    if encoding.probing:
        return predict(encoding.parts, seen, nodes, encoding.wraps)
    return encoding.at({**encoding.scales, **better}, encoding.round) if better else None


def _largest(values: Array) -> float:
    return min(float(max(values.max(initial=0), -values.min(initial=0))), 2.0**200)  # never inf


def _precise(
    part: Part, scale: Scale, seen: tuple[float, float | None], nodes: int, counted: int
) -> bool:
    peak, largest = seen
    if scale.bits == 64 and scale.exponent <= _finest(64, peak, nodes) + WASTE:
        return True
    error = math.ldexp(counted / 2, scale.exponent)
    return part.kind == "update" and error <= TOLERANCE * ((largest or 0) - error)


def may_be_narrow(part: Part) -> bool:
    # The total of a tiny tensor is often near zero by chance, and a redo costs far more.
    return part.kind == "update" and math.prod(part.shape) > SIGNAL_SLOTS


def _finest(bits: int, peak: float, nodes: int) -> int:
    """The smallest exponent at which `peak` does not overflow."""
    return math.ceil(math.log2(max(peak, LEVELS[1]) / node_limit(bits, nodes)))


def _wide(part: Part, peak: float, nodes: int) -> Scale:
    return Scale(64, _finest(64, peak, nodes) + SPARE[part.kind])
