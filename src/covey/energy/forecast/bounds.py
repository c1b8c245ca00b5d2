"""The most that any readings can make of a score or a gradient‡, by Cauchy and Schwarz.

A meter's sums of products are divided by a variance (`shared._scale`). In its units, the target,
the target less the flat forecast, and each own input have a root mean square of at most 1, and the
meter's size one of at most 1/√STEADIEST. Every other input is that size times a public series.
"""

import numpy as np

from covey.core.wire import Array
from covey.energy.forecast.features import OWN_INPUTS, Context
from covey.energy.forecast.shared import STEADIEST


def highest_score(context: Context, worth: Array) -> float:
    """Of one meter, which scores ⟨X worth, y − X flat⟩ over the steps that are learned from."""
    steps = context.schedule.trained
    return steps * float(_longest(context, worth[None], slice(steps))[0])


def steepest_gradient(context: Context, weights: Array) -> Array:
    """[inputs]: of one meter's held-out error, which is 2 Xᵀ(X weights − y) a step."""
    later = slice(context.schedule.start, None)
    error = 1 + _longest(context, weights[None], later)
    return np.asarray(2 * error * _longest(context, np.eye(len(weights)), later))


def _longest(context: Context, weights: Array, steps: slice) -> Array:
    """[k]: the largest root mean square of X w, for each w of `weights` [k, inputs]."""
    own, shared = np.split(weights, [OWN_INPUTS], axis=1)
    series = np.abs(shared @ np.nan_to_num(context.shared[:, steps]))
    return np.asarray(np.abs(own).sum(1) + series.max(1) / STEADIEST**0.5)
