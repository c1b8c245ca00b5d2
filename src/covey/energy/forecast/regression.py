"""Ridge regression from sums of products, pulled towards a prior, and refitted as time passes."""

import numpy as np

from covey.core.wire import Array
from covey.energy.forecast.schedule import Schedule

HALF_LIFE = 120  # days; habits and seasons change
PASSES = 3
QUIETEST = 1e-3  # the least share of the variance that is taken for noise
TINY = 1e-12  # kWh², for a meter that reads nothing but zero


def products(x: Array, y: Array) -> Array:
    """[meters, inputs + 2, inputs + 2]: the Gram matrix of x, y and 1, where there is a y."""
    there = ~np.isnan(y)[:, None]
    rows = np.concatenate([x, np.where(there, y[:, None], 0), there], axis=1)
    rows *= there
    return np.asarray(rows @ rows.transpose(0, 2, 1))


def variance(gram: Array) -> Array:
    return np.asarray(gram[:, -2, -2] / np.maximum(gram[:, -1, -1], TINY) + TINY)


def solve(gram: Array, prior: Array, pull: float) -> Array:
    """The prior counts as much as `pull` rows whose inputs are as large as the noise.

    The noise is what an earlier pass left unexplained: where weather drives the load, that is far
    less than the target's variance. A shorter prior leaves the last inputs out.
    """
    used, whole = len(prior), variance(gram)
    xx, xy, noise = gram[:, :used, :used], gram[:, :used, -2:-1], whole
    for _ in range(PASSES):
        ridge = (pull * noise)[:, None, None]
        weights = np.linalg.solve(xx + ridge * np.eye(used), xy + ridge * prior[:, None])
        explained = (weights * (2 * xy - xx @ weights)).sum((1, 2))
        noise = np.maximum(whole - explained / np.maximum(gram[:, -1, -1], TINY), QUIETEST * whole)
    return np.pad(weights[..., 0], ((0, 0), (0, gram.shape[1] - 2 - used)))


def rolling(
    schedule: Schedule, x: Array, y: Array, priors: list[Array], pull_days: float, every: int
) -> Array:
    """[priors, meters, steps]: each step's prediction by a fit to what was known before it."""
    slots = schedule.times.slots_a_day
    gram, predicted = products(x[..., :0], y[:, :0]), np.zeros((len(priors), *y.shape))
    for new, served in schedule.periods(every):
        gram *= 0.5 ** ((new.stop - new.start) / slots / HALF_LIFE)
        gram += products(x[..., new], y[:, new])
        weights = np.stack([solve(gram, prior, pull_days * slots) for prior in priors], axis=1)
        predicted[..., served] = (weights @ x[..., served]).transpose(1, 0, 2)
    return predicted
