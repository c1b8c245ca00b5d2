"""The label holder's labels, true and protected, and the loss that allows for the protection.

The loss of a protected class is the likelihood of the randomised answer (Patrini et al. 2017), so
the model estimates the probabilities of the true classes. A protected number is unbiased already.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from covey.core.errors import UserError, listing
from covey.core.job import Job
from covey.core.values import Problem
from covey.core.wire import Array
from covey.data.column import FEWEST_ROWS
from covey.data.rules import varies
from covey.data.schema import Target, look_up
from covey.data.sites import has_label
from covey.data.survey import survey_classes
from covey.data.text import Notice, category_key, column_key
from covey.learn.metrics import log_probabilities
from covey.learn.trees import outputs_for, prior
from covey.privacy.labels import Response, default_epsilon, protect_numbers
from covey.vertical.draws import Draws, Mechanism
from covey.vertical.holding import Holding, own_settings


@dataclass(frozen=True)
class Labels:
    values: Array  # class numbers, or the standardised target as [rows, 1]
    response: Response  # that the classes went through; it has no levels in a regression

    @property
    def outputs(self) -> int:
        return outputs_for(self.response.levels)

    @property
    def classifying(self) -> bool:
        return self.response.levels > 0

    def __getitem__(self, rows: Array | slice) -> Self:
        return replace(self, values=self.values[rows])

    def unbiased(self) -> Array:
        """[rows, classes] or [rows, 1]. For true labels it is one-hot, or the number."""
        return self.response.unbiased(self.values) if self.classifying else self.values

    def prior(self) -> Array:
        """The best constant outputs."""
        mean = self.unbiased().mean(0)
        return prior(mean, 0.1 / len(mean)) if self.response.protects else prior(mean)

    def posterior(self, outputs: Array) -> Array:
        """[rows, classes]: the model's belief in each true class, once it has seen the answer."""
        own = np.eye(self.response.levels)[self.values]
        if not self.response.protects:
            return own
        return np.exp(log_probabilities(log_probabilities(outputs) + self.response.epsilon * own))

    def loss(self, outputs: Array) -> float:
        if not self.classifying:
            return float(np.square(outputs - self.values).mean())
        log_p = log_probabilities(outputs)[np.arange(len(outputs)), self.values]
        response = self.response
        if response.protects:
            log_p = np.log(response.stray + (response.keep - response.stray) * np.exp(log_p))
        return float(-log_p.mean())

    def derivatives(self, outputs: Array) -> tuple[Array, Array]:
        """Each row's gradient, and its expected curvature, by output."""
        if not self.classifying:
            return outputs - self.values, np.ones_like(outputs)
        p, signal = np.exp(log_probabilities(outputs)), self.response.keep - self.response.stray
        answered = self.response.stray + signal * p
        curvature = np.square(signal * p * (1 - p)) / np.maximum(answered * (1 - answered), 1e-300)
        return (p - self.posterior(outputs))[:, -self.outputs :], curvature[:, -self.outputs :]


class Labelling(NamedTuple):
    """Of every row of the label holder's file. Rows that are not `usable` hold filler."""

    target: Target
    usable: Array
    truth: Labels  # nothing that is sent may depend on these
    protected: Labels
    ends: tuple[float, float] | None  # that a protected number is clipped to

    def take(self, rows: Array) -> "Labelling":
        return self._replace(
            usable=self.usable[rows], truth=self.truth[rows], protected=self.protected[rows]
        )


def label(holding: Holding, job: Job, draws: Draws, notice: Notice) -> Labelling:
    column, data, privacy = holding.target, own_settings(job, holding.party), job.privacy
    assert column
    usable = has_label(column, data)
    if not usable.any():
        raise UserError(
            f"No row of {column.source} has a label in {data.target!r}. Check data.target."
        )
    if not usable.all():
        notice(f"{(~usable).sum():,} rows have no {data.target!r}.")
    # A transfer hands the classes' names over, so a rare text must not be one.
    fewest = FEWEST_ROWS if job.task == "transfer" else 1
    classes = survey_classes(column.take(np.flatnonzero(usable)), data, fewest)
    stated = math.inf if privacy.label_epsilon == "off" else privacy.label_epsilon
    response = Response(stated or default_epsilon(len(classes)), len(classes))
    if not classes:
        values = np.where(usable, column.values("number"), 0.0)
        return _numbers(holding.keys, job, values, usable, response, draws)
    if privacy.label_range:
        raise UserError(
            f"privacy.label_range is for numbers, and {data.target!r} holds classes. Remove it."
        )
    codes = look_up(column, classes, data.match_case)
    if not (known := usable & (codes >= 0)).any():
        raise UserError(f"No row's {data.target!r} is one of data.classes. Correct that list.")
    if other := int(usable.sum() - known.sum()):
        notice(
            f"{other:,} rows have a label that is none of {listing(classes)}, "
            "so they count as having none."
        )
    truth = answers = np.maximum(codes, 0)
    if response.protects:
        keys = tuple(category_key(text, data.match_case) for text in classes)
        used = Mechanism(target=column_key(data.target), epsilon=response.epsilon, classes=keys)
        answers = response.answer(truth, draws.uniform(used, holding.keys, truth)[:, 0])
    problem: Problem = "multiclass" if len(classes) > 2 else "binary"
    return Labelling(
        Target(name=data.target, problem=problem, classes=classes),
        known,
        Labels(truth, replace(response, epsilon=math.inf)),
        Labels(answers, response),
        None,
    )


def _numbers(
    ids: pl.Series, job: Job, truth: Array, usable: Array, response: Response, draws: Draws
) -> Labelling:
    name, answers, ends = job.table.target, truth, None
    if response.protects:
        ends = job.privacy.label_range or draws.range_for(column_key(name), truth[usable])
        used = Mechanism(target=column_key(name), epsilon=response.epsilon, ends=ends)
        answers = protect_numbers(truth, ends, response.epsilon, draws.uniform(used, ids, truth))
    mean, std = answers[usable].mean(), answers[usable].std()
    target = Target(
        name=name, problem="regression", mean=mean, std=std if varies(mean, std) else 1.0
    )
    true, protected = ((values[:, None] - mean) / target.std for values in (truth, answers))
    return Labelling(
        target, usable, Labels(true, Response(math.inf, 0)), Labels(protected, response), ends
    )
