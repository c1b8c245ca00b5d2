"""Scores from counts that one unit can move by at most 1 in length."""

import numpy as np

from covey.aggregate.encoding import layout
from covey.aggregate.sum import Sum
from covey.core.checkpoint import Checkpoint
from covey.core.task import Query
from covey.core.wire import Array, Arrays
from covey.data.schema import Schema
from covey.learn import metrics
from covey.learn.table_model import no_rows

RANKS = 12  # bins of log-odds on each side of even
LOG_ODDS = np.sinh(np.linspace(-1, 1, 2 * RANKS + 1)[1:-1] * np.arcsinh(8))
WORST_LOSS = 4.0  # of one row: a log loss, or an error in deviations of the target
# What each kind of count is multiplied by. A row's counts then have a squared length of at most 1.
BINARY = {"loss": 0.3**0.5, "ranks": 0.7**0.5}
CLASSES = {"loss": 0.2**0.5, "right": 0.6**0.5, "guessed": 0.2**0.5}
ERRORS = dict.fromkeys(("rows", "loss", "absolute", "mean", "square"), 0.2**0.5)


def bounded_counts(outputs: Array, y: Array, weights: Array) -> Arrays:
    """`weights` add up to 1 over each unit's rows."""
    outputs = np.nan_to_num(np.asarray(outputs, np.float64), posinf=1e30, neginf=-1e30)
    if y.ndim == 2:
        error, value = (
            np.clip(np.nan_to_num(v[:, 0]) / WORST_LOSS, -1, 1) for v in (outputs - y, y)
        )
        terms = (error**0, error**2, np.abs(error), value, value**2)
        return {
            name: np.asarray(ERRORS[name] * weights @ t)
            for name, t in zip(ERRORS, terms, strict=True)
        }
    log_p = metrics.log_probabilities(outputs)
    classes, guesses = log_p.shape[1], log_p.argmax(1)
    losses = np.minimum(-log_p[np.arange(len(y)), y] / WORST_LOSS, 1)
    counts = {"loss": np.asarray(weights @ losses)}
    if classes == 2:
        bins = np.searchsorted(LOG_ODDS, log_p[:, 1] - log_p[:, 0])
        counts["ranks"] = np.bincount(y * 2 * RANKS + bins, weights, 4 * RANKS)
    else:
        counts["right"] = np.bincount(2 * y + (y == guesses), weights, 2 * classes)
        counts["guessed"] = np.bincount(guesses, weights, classes)
    scales = BINARY if classes == 2 else CLASSES
    return {name: np.asarray(scales[name] * values, np.float64) for name, values in counts.items()}


def score_once(sums: Sum, query: Query, schema: Schema, state: Checkpoint) -> dict[str, float]:
    """The coordinator's side. It notes how many units were scored, and how noisy the scores are."""
    like = bounded_counts(*no_rows(schema), np.zeros(0))
    total = sums.total(query, layout("statistic", like))
    scores, units = noisy_scores(total.parts, schema.target.std)
    if sums.plan.manifest.job.table.holdout:
        state.notes["rows"]["held_out"] = max(round(units), 1)
    noise = score_noise(total.parts, total.deviation, units)
    state.notes["facts"] = {"score_noise": float(f"{noise:.2g}")}
    return scores


def score_noise(totals: Arrays, deviation: float, units: float) -> float:
    """Roughly, the deviation of an accuracy or an R² that these totals give."""
    if "rows" in totals:
        return float(WORST_LOSS**2 / ERRORS["loss"] * deviation / units)
    bins = totals["ranks"].size / 2 if "ranks" in totals else totals["guessed"].size
    return float(bins**0.5 * deviation / units)


def noisy_scores(totals: Arrays, unit: float) -> tuple[dict[str, float], float]:
    """The scores, kept within what is possible, and the number of units that they are of."""
    scales = ERRORS if "rows" in totals else BINARY if "ranks" in totals else CLASSES
    sums = {name: np.asarray(totals[name], np.float64) / scale for name, scale in scales.items()}
    if scales is ERRORS:
        counts = {
            "rows": np.maximum(np.rint(sums["rows"]), 1),
            "loss": np.maximum(sums["loss"], 0) * WORST_LOSS**2,
        }
        counts["absolute"] = np.maximum(sums["absolute"], 0) * WORST_LOSS
        counts["moments"] = np.array([sums["mean"] * WORST_LOSS, sums["square"] * WORST_LOSS**2])
        return metrics.scores(counts, unit), float(counts["rows"])
    counts = {"loss": np.maximum(sums["loss"], 0) * WORST_LOSS}
    if scales is BINARY:
        counts["ranks"] = sums["ranks"].reshape(1, 2, -1)
        table = np.maximum(sums["ranks"].reshape(2, 2, RANKS).sum(2), 0.5)  # [actual, guessed]
        counts["classes"] = np.stack([table.sum(1), table.sum(0), table.diagonal()])
    else:
        wrong, right = np.maximum(sums["right"].reshape(-1, 2), 0.5).T
        counts["classes"] = np.stack([wrong + right, np.maximum(sums["guessed"], right), right])
    scores = metrics.scores(counts)
    bounded = {name: min(max(value, 0.0), 1.0) for name, value in scores.items() if name != "loss"}
    return scores | bounded, float(counts["classes"][0].sum())
