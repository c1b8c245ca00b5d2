"""How odd each day of a meter is, beside that meter's own recent days‡.

Scores have no unit and depend on no later reading, so homes of any size can share thresholds. They
use magnitudes, since a meter that reads low shrinks a home's exports as it does its imports.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from covey.core.wire import Array
from covey.energy.readings import Readings

KINDS = ("dead", "stuck", "spike", "lower")  # a day gets the first that fits it
MEMORY, RECENT, FEWEST_DAYS = 28, 14, 7  # days: for rare things, for levels, and to score at all
COVERAGE = 0.75  # of a day's readings, for its levels to count
IDLE_KW = 0.01  # a meter that usually reads less has nothing to fall from
LEVELS = (0.0, 0.1, 0.25, 0.5, 1.0)  # quantiles of a day; the last is its peak
LASTING = 3  # days
LASTING_GAIN = 1.75  # about √3: a fall that lasts is that much less likely to be chance


def score(readings: Readings) -> Array:
    """[meters, days, kinds] for whole local days. NaN where a day cannot be judged."""
    day = (readings.days - readings.days[0]).astype(np.int64)
    kw = np.full((len(readings.meters), day[-1] + 1, readings.slots_a_day), np.nan)
    kw[:, day, readings.slots] = np.abs(readings.kwh) * 60 / readings.step
    held = (~np.isnan(kw)).sum(2)
    known = np.where(held >= COVERAGE * readings.slots_a_day, 1.0, np.nan)
    levels = np.stack([*_quantiles(kw, *LEVELS), np.nansum(kw, 2) / np.maximum(held, 1)])
    peak, levels = levels[-2], levels * known
    (usual,) = _quantiles(_before(levels[-1], RECENT), 0.5)
    zero = readings.kwh == 0
    repeated = ~zero & (np.diff(readings.kwh, prepend=np.nan) == 0)
    dead, stuck = (_run(steps, day, readings.step, known) for steps in (zero, repeated))
    (high,) = _quantiles(_before(levels[-2], MEMORY), 0.99)  # second highest: one may be a spike
    found = np.stack([dead, stuck, peak / (high + IDLE_KW), _lower(levels, usual)], 2)
    found = np.nan_to_num(found) * (usual > IDLE_KW)[:, :, None]
    found[held == 0] = np.nan
    # Only the first silent day is a finding: a home that has left is no fault for ever.
    found[(held == 0) & (_before(held, 1)[:, :, 0] > 0)] = np.inf, 0, 0, 0
    found[(~np.isnan(_before(known, RECENT))).sum(2) < FEWEST_DAYS] = np.nan
    return np.asarray(found)


def _run(steps: Array, day: Array, step: int, known: Array) -> Array:
    """The longest run of `steps` that reaches into each day, over the meter's usual longest."""
    index = np.arange(steps.shape[1])
    lengths = index - np.maximum.accumulate(np.where(steps, -1, index), 1)
    longest = np.maximum.reduceat(lengths, np.flatnonzero(np.diff(day, prepend=-1)), 1)
    hours = np.minimum(longest * step / 60, 24)
    (usual,) = _quantiles(_before(hours * known, MEMORY), 0.8)
    return np.asarray(hours / (usual + 1))


def _lower(levels: Array, usual: Array) -> Array:
    """How far all of a day's levels fell, each in units of its own spread.

    People who go away leave the standby load as it was, and a meter that reads low does not.
    """
    floor = 0.02 * np.maximum(usual, IDLE_KW)  # so that a level of zero has a logarithm
    past = np.log(_before(levels, RECENT) + floor[:, :, None])
    (centre,) = _quantiles(past, 0.5)
    days = np.maximum((~np.isnan(past)).sum(-1), 1)
    spread = np.nansum(np.abs(past - centre[..., None]), -1) / days + 0.05
    # Each of the next few days against the same past, which the fall has not entered yet.
    padded = np.pad(levels, [(0, 0), (0, 0), (0, LASTING - 1)], constant_values=np.nan)
    ahead = np.log(sliding_window_view(padded, LASTING, -1) + floor[:, :, None])
    falls = ((centre[..., None] - ahead) / spread[..., None]).mean(0)
    # A fall that was under way the day before is not sudden, and had its chance then.
    under_way = np.fmax(_before(falls[:, :, 0], 1)[:, :, 0] - 1, 0)
    lasted = _before(falls.min(2) - under_way, LASTING - 1)[:, :, 0]
    return np.asarray(np.fmax(falls[:, :, 0] - under_way, LASTING_GAIN * lasted))


def _before(values: Array, days: int) -> Array:
    """[..., days of the grid, `days`]: the days before each, the oldest first."""
    padding = np.full((*values.shape[:-1], days), np.nan)
    return sliding_window_view(np.concatenate([padding, values[..., :-1]], -1), days, -1)


def _quantiles(values: Array, *shares: float) -> list[Array]:
    """Along the last axis and without NaN, which NumPy's own does a row at a time."""
    ordered, last = np.sort(values, -1), np.maximum((~np.isnan(values)).sum(-1) - 1, 0)
    places = ((share * last).astype(np.int64)[..., None] for share in shares)
    return [np.take_along_axis(ordered, place, -1)[..., 0] for place in places]
