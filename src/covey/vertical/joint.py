"""A vertical job from each party's seat: align, prepare, train, score; and later, predict.

Every party with data runs these same functions. The label holder alone has a `Labelling`.
"""

import importlib
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import polars as pl

from covey.core.job import Job
from covey.core.wire import Array, Arrays
from covey.data.schema import Inputs
from covey.data.table import Table
from covey.learn import metrics
from covey.learn.calibration import Calibration, calibrate
from covey.learn.predictions import spell_out
from covey.vertical.holding import Holding, own_settings
from covey.vertical.labels import Labelling, Labels
from covey.vertical.part import About, Part
from covey.vertical.rows import FEWEST_COMMON, Rows, common_rows, set_aside, survey
from covey.vertical.seat import Seat

CHUNK = 1 << 15  # rows that are predicted at a time


class Learner(Protocol):
    """A kind of model: one of the modules `linear`, `trees` and `split`."""

    async def train(self, seat: Seat, rows: Rows, labels: Labelling | None) -> Arrays:
        """This party's weights."""

    async def outputs(self, seat: Seat, weights: Arrays, inputs: Inputs, table: Table) -> Array:
        """[rows, outputs]. Only the label holder's mean anything."""

    def is_calibrated(self, job: Job, labels: Labels) -> bool: ...


@dataclass(frozen=True)
class Trained:
    model: bytes | None  # what this party keeps
    facts: dict[str, Any] = field(default_factory=dict)  # for its summary


def learner_of(job: Job) -> Learner:
    name = job.kind if job.kind in ("linear", "trees") else "split"  # only the last needs PyTorch
    return importlib.import_module(f"covey.vertical.{name}")


async def prepare(
    seat: Seat, holding: Holding, labels: Labelling | None
) -> tuple[Rows, Labelling | None]:
    among = np.flatnonzero(labels.usable) if labels else None
    aligned = await common_rows(seat, holding, FEWEST_COMMON, among)
    order, training = await set_aside(seat, aligned.rows)
    data = own_settings(seat.job, seat.name)
    inputs = survey(seat, holding, data, order[:training], needed=not seat.leads)
    return Rows(inputs, holding.table.take(order), training), labels and labels.take(order)


async def train(seat: Seat, holding: Holding, labels: Labelling | None, model: str) -> Trained:
    rows, labels = await prepare(seat, holding, labels)
    weights, calibration, scores = await _fit(seat, rows, labels)
    facts: dict[str, Any] = {"aligned_rows": len(rows.table)}
    facts["rows"] = {"training": rows.training, "held_out": rows.held_out}
    if labels:
        facts["metrics"] = scores
        facts["alone"] = await _score_alone(seat, rows, labels)
    about = About(
        model=model,
        party=seat.name,
        cast=seat.cast.model_copy(update={"collaborator": None}),
        job=seat.job.settings(),
        inputs=rows.inputs,
        target=labels.target if labels else None,
        calibration=calibration,
    )
    return Trained(Part(about, weights).save(), facts)


async def predict(seat: Seat, holding: Holding, part: Part) -> pl.DataFrame | None:
    """At the label holder, a row for each common id, in the order of its own file."""
    about, rows = part.about, (await common_rows(seat, holding, 1)).rows
    outputs = await _outputs(seat, part.weights, about.inputs, holding.table, rows)
    if not about.target:
        return None
    if unmatched := len(holding.keys) - len(rows):
        seat.watcher.notice(
            f"{unmatched:,} rows of {holding.table.source} are not at every party, "
            "and get no prediction."
        )
    order = np.argsort(rows)
    predictions = spell_out(about.calibration(outputs[order]), about.target)
    ids = holding.spelled_ids(rows[order])
    clashing = {name: f"{name}_id" for name in ids.columns if name in predictions}
    return ids.rename(clashing).hstack(predictions)


def score(outputs: Array, labels: Labelling) -> dict[str, float]:
    return metrics.scores(metrics.count_scores(outputs, labels.truth.values), labels.target.std)


async def _fit(
    seat: Seat, rows: Rows, labels: Labelling | None
) -> tuple[Arrays, Calibration, dict[str, float]]:
    """The calibration and the scores use the true labels, and so stay with the label holder."""
    learner, calibration = learner_of(seat.job), Calibration()
    weights = await learner.train(seat, rows, labels)
    outputs = await _outputs(seat, weights, rows.inputs, rows.table, rows.scored)
    if not labels:
        return weights, calibration, {}
    scored = labels.take(rows.scored)
    if not learner.is_calibrated(seat.job, labels.protected):
        calibration = calibrate(outputs, scored.truth.unbiased())
    return weights, calibration, score(calibration(outputs), scored)


async def _score_alone(seat: Seat, rows: Rows, labels: Labelling) -> dict[str, float]:
    """The same kind of model on the label holder's own columns, which needs no protection."""
    return (await _fit(seat.alone(), rows, labels._replace(protected=labels.truth)))[2]


async def _outputs(seat: Seat, weights: Arrays, inputs: Inputs, table: Table, rows: Array) -> Array:
    learner, outputs = learner_of(seat.job), []
    for start in range(0, len(rows), CHUNK):
        chunk = table.take(rows[start : start + CHUNK])
        outputs.append(await learner.outputs(seat, weights, inputs, chunk))
        seat.watcher.progress(f"{seat.name}: predicting", min(start + CHUNK, len(rows)), len(rows))
        await seat.post.breathe()
    return np.concatenate(outputs)
