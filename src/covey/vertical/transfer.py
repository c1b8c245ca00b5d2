"""Federated transfer learning, after Liu et al. 2018: the party with no labels ends with a model.

The label holder fits a model of its own to all of its labelled rows. On the few shared rows, the
other party's model is then fitted to two things at once: the labels, and the first model's view of
each row, which aligns the two parties' representations and mends most randomised labels. That fit
is a vertical regression to which the label holder brings no columns, and it is protected alike.
"""

from typing import Any

import numpy as np
import safetensors.numpy

from covey.core.errors import UserError
from covey.core.values import Section
from covey.core.wire import Array, Arrays, parsed
from covey.data.schema import Schema, Target
from covey.learn.calibration import Calibration, calibrate
from covey.learn.metrics import log_probabilities
from covey.learn.table_model import model_metadata
from covey.vertical import linear
from covey.vertical.holding import Holding, own_settings
from covey.vertical.joint import Trained, score
from covey.vertical.labels import Labelling, Labels
from covey.vertical.linear.goal import goal_for, soft_goal
from covey.vertical.rows import FEWEST_COMMON, Rows, common_rows, set_aside, survey
from covey.vertical.seat import Seat
from covey.vertical.totals import add_up

ALIGNMENT = 0.5  # the weight of the label holder's model, against that of the labels
ROWS_AN_INPUT = 4  # held out, beyond which the learner cannot solve for them
LABELLED = 0.9  # the share of held-out rows that makes a fit to their labels alone worth while


class _Handover(Section):
    target: Target
    calibration: Calibration


async def prepare(seat: Seat, holding: Holding) -> tuple[Rows, Array]:
    """The shared rows, and where they are in the file. Every own row helps to scale the columns."""
    order, training = await set_aside(seat, (await common_rows(seat, holding, FEWEST_COMMON)).rows)
    every = np.arange(len(holding.keys))
    inputs = survey(seat, holding, own_settings(seat.job, seat.name), every, needed=True)
    return Rows(inputs, holding.table.take(order), training), order


async def train(seat: Seat, holding: Holding, labels: Labelling | None, model: str) -> Trained:
    rows, order = await prepare(seat, holding)
    facts: dict[str, Any] = {"aligned_rows": len(order)}
    facts["rows"] = {"training": rows.training, "held_out": rows.held_out}
    if labels:
        return Trained(None, facts | await _teach(seat, holding, rows, order, labels))
    return Trained(await _learn(seat, rows), facts)


async def _teach(
    seat: Seat, holding: Holding, rows: Rows, order: Array, labels: Labelling
) -> dict[str, Any]:
    x = Rows(rows.inputs, holding.table, len(holding.table)).encode()
    own = np.setdiff1d(np.flatnonzero(labels.usable), order[rows.training :])
    if not len(own):
        raise UserError(
            f"Every labelled row of {holding.table.source} is held out, so none is left to learn "
            "from. Lower data.holdout, or label more rows."
        )
    shared, nothing = labels.take(order), np.zeros((len(order), 0))
    targets = _targets(await _own_view(seat, x[own], labels.protected[own], x[order]), shared)
    _, outputs = await _fit(seat, rows, nothing, targets)
    await _teach_again(seat, rows, targets, shared)
    calibration = calibrate(outputs, targets[rows.scored])
    handover = _Handover(target=labels.target, calibration=calibration)
    await seat.post.send(seat.cast.hosts, "handover", handover.model_dump(mode="json"))
    known = shared.usable[rows.scored]
    if not known.any():
        return {"metrics": {}, "alone": {}}
    scored = order[rows.scored][known]
    alone = await _own_view(seat, x[own], labels.truth[own], x[scored])
    return {
        "metrics": score(calibration(outputs[known]), labels.take(scored)),
        "alone": score(alone, labels.take(scored)),
    }


async def _learn(seat: Seat, rows: Rows) -> bytes:
    first, _ = await _fit(seat, rows, x := rows.encode(), None)
    weights = await _learn_again(seat, rows, x) or first
    letter = await seat.post.receive(seat.cast.holder, "handover")
    handover, inputs = parsed(_Handover, letter.header), rows.inputs
    schema = Schema(features=inputs.features, target=handover.target, reading=inputs.reading)
    weight = weights["weight"] * handover.calibration.scale
    bias = handover.calibration(weights["bias"])
    return safetensors.numpy.save(
        {"weight": weight.copy(order="C"), "bias": bias}, model_metadata("linear", schema)
    )


async def _fit(seat: Seat, rows: Rows, x: Array, targets: Array | None) -> tuple[Arrays, Array]:
    """The weights for the rows that train, and the outputs for those that are scored."""
    goal = None if targets is None else soft_goal(seat.job, targets[: rows.training])
    weights = await linear.fit(seat, x[: rows.training], goal, not seat.leads, "first fit")
    return weights, await add_up(seat, linear.own_term(weights, x[rows.scored]))


async def _teach_again(seat: Seat, rows: Rows, targets: Array, labels: Labelling) -> None:
    """Shared rows are scarce, so once the held-out ones are scored, the model is fitted to all.

    The two fits differ by those rows alone, and unless they are many, the learner could solve for
    each one's target. It is then only the protected label, and says nothing of the columns.
    """
    (learner,), held_out = seat.cast.hosts, slice(rows.training, None)
    many = (await seat.post.receive(learner, "many", "few")).kind == "many"
    known = labels.usable[held_out]
    again = many or (len(known) > 0 and known.mean() >= LABELLED)
    await seat.post.send(learner, "again" if again else "enough")
    if not again:
        return
    if not many:
        told = labels.protected[held_out]
        own = (
            told.posterior(np.zeros((len(known), told.outputs)))
            if told.classifying
            else told.values
        )
        own = np.where(known[:, None], own, targets[: rows.training].mean(0))
        targets = np.vstack([targets[: rows.training], own])
    await linear.fit(
        seat, np.zeros((len(targets), 0)), soft_goal(seat.job, targets), False, "refit"
    )


async def _learn_again(seat: Seat, rows: Rows, x: Array) -> Arrays | None:
    many = rows.held_out > ROWS_AN_INPUT * (x.shape[1] + 1)
    await seat.post.send(seat.cast.holder, "many" if many else "few")
    if (await seat.post.receive(seat.cast.holder, "again", "enough")).kind == "enough":
        return None
    return await linear.fit(seat, x, None, True, "refit")


async def _own_view(seat: Seat, x: Array, labels: Labels, shared: Array) -> Array:
    """What a model of the label holder's own makes of the `shared` rows."""
    alone = seat.alone()
    weights = await linear.fit(alone, x, goal_for(alone, labels), intercept=True)
    return linear.squashed(alone, linear.own_term(weights, shared))


def _targets(view: Array, labels: Labelling) -> Array:
    """[rows, classes] of probabilities or [rows, 1]. A shared row needs no label of its own."""
    protected, told = labels.protected, labels.protected.values
    if protected.classifying:
        view, told = np.exp(log_probabilities(view)), protected.posterior(view)
    return np.where(labels.usable[:, None], ALIGNMENT * view + (1 - ALIGNMENT) * told, view)
