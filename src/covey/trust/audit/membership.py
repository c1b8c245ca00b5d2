"""Membership inference by a row's loss (Yeom et al. 2018).

The attacker has the trained model. It calls a row a member if its loss is low, or low beside its
loss under a model that never saw it (Watson et al. 2022). It is judged at few false positives
(Carlini et al. 2022).
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn
from torch.nn import functional

from covey.core.wire import Array
from covey.learn import modules, networks
from covey.learn.local import Loss
from covey.trust.audit.findings import Finding, judge
from covey.trust.audit.references import Memoriser, yardstick
from covey.trust.audit.subject import Rows, Subject, pooled

FALSE_POSITIVES = 0.01
FALSE_ALARM = 0.0005  # for each of the two attacks, that it finds a leak in a model with none
MOST_ROWS, MEMORISED = 5000, 256
TARGETS = 8  # for each memorised row, so that no other row's are hit by luck


class Rate(NamedTuple):
    true_positives: float
    low: float  # Clopper-Pearson, at 95%, for the threshold that was used
    high: float
    chance: float  # the most that luck gives, counting the luck in that threshold
    false_positives: float  # expected at that threshold; over 1% where there are few others
    members: int
    others: int

    @property
    def leaks(self) -> bool:
        return self.true_positives > self.chance

    def __str__(self) -> str:
        return f"{self.true_positives:.1%} ({self.low:.1%} to {self.high:.1%})"


def attack(subject: Subject, rng: np.random.Generator, notes: list[str]) -> list[Finding]:
    members, others = _shuffled(subject.nodes, rng), _part(_shuffled(subject.held_out, rng))
    if not len(others.y) or len(members.y) < 2:
        return [Finding("membership", "the model", "too few rows", "inconclusive", {})]
    control = _control(members.x[:MEMORISED], others.x, rng)
    trained, loss = modules.clone(subject.trained).eval(), networks.loss_of(subject.job, members.y)
    # A confident model's losses would all round to zero in float32.
    losses = partial(_losses, loss=loss, widen=subject.job.loss is None)
    inside, outside = losses(trained, _part(members)), losses(trained, others)
    # The yardstick must have seen neither side, so it trains on the half that is not judged.
    half = min(len(members.y) // 2, MOST_ROWS)
    other = yardstick(subject.start, loss, _part(members, slice(half, None)), rng)
    beside = losses(other, _part(members, slice(half))), losses(other, others)
    rates = {
        "the model, by loss": rate(inside, outside),
        "the model, calibrated": rate(inside[:half] - beside[0], outside - beside[1]),
    }
    # With too few others, no threshold has so few false positives.
    enough = FALSE_POSITIVES * (len(others.y) + 1) >= 1
    notes.append(
        f"Membership is the share of members found at {control.false_positives:.1%} false "
        f"positives. With {len(others.y):,} non-members, luck alone could find "
        f"{max(found.chance for found in rates.values()):.1%}."
    )
    proven = judge(control.leaks)
    return [
        Finding("membership", "a memoriser", str(control), proven, control._asdict(), "control"),
        *(
            Finding(
                "membership", how, str(r), judge(r.leaks, control.leaks and enough), r._asdict()
            )
            for how, r in rates.items()
        ),
    ]


def rate(members: Array, others: Array) -> Rate:
    """From the losses of rows that trained and of rows that did not."""
    allowed, count = max(round(FALSE_POSITIVES * (len(others) + 1)) - 1, 0), len(members)
    hits = int((members < np.sort(others)[allowed]).sum())
    low, high = stats.binomtest(hits, count).proportion_ci()
    # If the two are alike, the share below that order statistic has a beta distribution.
    luck = stats.betabinom.pmf(np.arange(count + 1), count, allowed + 1, len(others) - allowed)
    most = int(np.searchsorted(luck.cumsum(), 1 - FALSE_ALARM))
    wrong = (allowed + 1) / (len(others) + 1)
    return Rate(hits / count, float(low), float(high), most / count, wrong, count, len(others))


def _shuffled(nodes: Sequence[Rows], rng: np.random.Generator) -> Rows:
    """One row for each person, since a person's rows are alike and are held out together."""
    each = []
    for x, y, people in nodes:
        first = np.arange(len(y)) if people is None else np.unique(people, return_index=True)[1]
        each.append(Rows(x[first], y[first]))
    rows = pooled(each)
    return _part(rows, rng.permutation(len(rows.y)))


def _part(rows: Rows, which: slice | Array = slice(MOST_ROWS)) -> Rows:
    return Rows(rows.x[which], rows.y[which])


@torch.no_grad()
def _losses(module: nn.Module, rows: Rows, loss: Loss, widen: bool) -> Array:
    losses = []
    for x, y in zip(rows.x.split(256), rows.y.split(256), strict=True):
        outputs = module(x)
        if not isinstance(outputs, Tensor) or len(outputs) != len(x):  # it cannot be cut by row
            each = [module(row) for row in x.split(1)]
        else:
            each = list((outputs.double() if widen else outputs).split(1))
        losses += [float(loss(*pair)) for pair in zip(each, y.split(1), strict=True)]
    return np.array(losses)


def _control(members: Tensor, others: Tensor, rng: np.random.Generator) -> Rate:
    """The same attack on a model that has learnt random targets for the same rows by heart."""
    sides = [
        Rows(x, torch.from_numpy(rng.standard_normal((len(x), TARGETS)))) for x in (members, others)
    ]
    module = Memoriser(sides[0], rng)
    return rate(*(_losses(module, rows, functional.mse_loss, widen=False) for rows in sides))
