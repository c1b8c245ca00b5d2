"""The operator's side of scoring each node's contribution. `shared.py` defines the score."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.core.errors import UserError, listing, suggest
from covey.core.job import Job
from covey.core.wire import Array
from covey.data.text import Notice
from covey.energy.forecast import bounds, shared
from covey.energy.forecast.model import ForecastModel
from covey.energy.forecast.nodes import GRADIENT
from covey.energy.settling import COMMIT, TOTAL, ask_claims

ROUND = 4
PRECISION = 1e-11  # of a summed Gram matrix, relative to its largest entry, with room to spare
MOST_ROUNDING = 1e-5  # of a score, since any node can make that entry as large as it likes


def listed_meters(job: Job, names: Sequence[str]) -> Array | None:
    """[nodes]: how many meters each is paid for, if the job says."""
    if job.forecast.meters is None:
        return None
    given = {name.casefold(): count for name, count in job.forecast.meters.items()}
    if strangers := sorted(given.keys() - {name.casefold() for name in names}):
        hint = suggest(strangers[0], names) or " Remove it."
        raise UserError(f"forecast.meters lists {listing(strangers)}, which is no site.{hint}")
    return np.array([given.get(name.casefold(), 1) for name in names], float)


def settle(sums: Sum, model: ForecastModel, grams: Array, notice: Notice) -> dict[str, Any]:
    """`grams` are the groups' sums in the fit, made before any node could know what would pay."""
    context, gram, names = model.context, grams.sum(0), sums.plan.manifest.names
    model.arrays["midpoint"] = shared.midpoint(context.schedule, gram)
    gradient, meters, barred = _gradient(sums, model, notice)
    model.arrays["worth"] = worth = -shared.solved(context.schedule, gram, gradient)
    hidden = shared.in_units(shared.evidence(grams) @ worth).tolist()
    rounding = min(PRECISION * np.abs(grams).max() * np.abs(worth).sum(), MOST_ROUNDING)
    slack = 1 + int(rounding / shared.SCORE_UNIT)
    query = model.query(COMMIT, ROUND)
    query.header.update(model.scoring)
    claims, _ = ask_claims(sums, query, 1, hidden, notice, slack)
    scores = {name: int(claim[TOTAL]) * shared.SCORE_UNIT for name, claim in claims.items()}
    limits = zip(names, meters * bounds.highest_score(context, worth) + MOST_ROUNDING, strict=True)
    if inflated := [name for name, limit in limits if abs(scores.get(name, 0)) > limit]:
        notice(
            f"The pay of {listing(inflated)} is withheld: no readings could give such a score. If "
            "a site has more meters than it is credited with, list them in forecast.meters."
        )
    paid = scores.keys() - {*inflated, *barred}
    return {
        "scores": {name: score for name, score in scores.items() if name in paid},
        "withheld": [name for name in names if name not in paid],
    }


def _gradient(sums: Sum, model: ForecastModel, notice: Notice) -> tuple[Array, Array, list[str]]:
    """The summed gradient, the most meters that each node has, and the nodes that are left out."""
    manifest, query = sums.plan.manifest, model.query(GRADIENT, ROUND)
    listed = listed_meters(manifest.job, manifest.names)
    meters = np.ones(len(manifest.names)) if listed is None else listed
    # In whole numbers, so that a resumed run sets the very same terms.
    parts = {"gradient": Part("count", (model.context.inputs,)), "meters": Part("count")}
    steepest = bounds.steepest_gradient(model.context, model.arrays["midpoint"])
    gradient, barred = np.zeros(len(steepest), np.int64), []
    for group, total in zip(sums.plan.groups(query), sums.by_group(query, parts), strict=True):
        members = list(group.members)
        sites, count = [manifest.names[node] for node in sorted(members)], meters[members].sum()
        if listed is None and (extra := int(total.parts["meters"]) - len(members)) > 0:
            meters[members], count = 1 + extra, count + extra
            notice(
                f"{listing(sites)} say that they have {count:,.0f} meters, so each may score as "
                f"much as {1 + extra:,} would. To hold them to known numbers, set forecast.meters."
            )
        own = total.parts["gradient"]
        if (np.abs(own * shared.SCORE_UNIT) > count * (steepest + shared.SCORE_UNIT)).any():
            notice(f"The pay of {listing(sites)} is withheld: no readings give their gradient.")
            barred += sites
        else:
            gradient += own
    return gradient * shared.SCORE_UNIT, meters, barred
