"""The operator's side of an anomalies job.

Counts cover the whole period. Counts by day would date the day that one home came or went.
"""

from typing import Any

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.core.errors import UserError
from covey.core.task import Watcher
from covey.energy.anomalies.nodes import ALERT, COUNT, COVER, FIT, Terms
from covey.energy.anomalies.scores import FEWEST_DAYS, KINDS
from covey.energy.anomalies.thresholds import BINS, thresholds
from covey.energy.calendar import agree_grid
from covey.energy.named import ask_by_name
from covey.energy.presence import FEWEST


def agree_days(sums: Sum) -> Terms:
    terms, split = Terms(agreed=agree_grid(sums)), sums.plan.manifest.job.table.test_from
    fitting, judged, _ = _count_nodes(sums, terms, 1)
    for counts, when in ((fitting, "before"), (judged, "from")):
        if min(counts) < FEWEST:
            raise UserError(
                f"Fewer than {FEWEST} nodes of a group have a day to score"
                f"{f' {when} data.test_from' if split else ''}, and a count over so few would "
                f"show a home. A day needs {FEWEST_DAYS} days of readings before it, and these "
                f"run from {terms.agreed.first} to {terms.agreed.last}. Add readings"
                f"{', or move data.test_from' if split else ''}."
            )
    return terms


def _count_nodes(sums: Sum, terms: Terms, round: int) -> list[tuple[int, ...]]:
    """By group: how many nodes have days to fit to, are judged, and are judged but silent."""
    totals = sums.by_group(terms.query(COVER, round), {"nodes": Part("count", (3,))})
    return list(zip(*(total.parts["nodes"].tolist() for total in totals), strict=True))


def lead(sums: Sum, watcher: Watcher) -> tuple[Terms, dict[str, Any]]:
    settings, terms = sums.plan.manifest.job.anomalies, agree_days(sums)
    scores = sums.total(terms.query(FIT), {"scores": Part("count", (len(KINDS), BINS))}).parts
    limits = thresholds(scores["scores"], settings.false_alarms)
    terms = terms.model_copy(update={"fitted": tuple(limits.tolist())})
    by_kind = Part("count", (len(KINDS),))
    parts = {"flagged": by_kind, "meters": by_kind, "days": Part("count")}
    totals = sums.total(terms.query(COUNT), parts).parts
    found = {name: values.tolist() for name, values in totals.items()}
    if settings.alerts:
        found["alerts"] = _alerts(sums, terms, watcher)
    return terms, found


def _alerts(sums: Sum, terms: Terms, watcher: Watcher) -> list[list[Any]]:
    """Rows of a site, a kind and its flagged meter-days."""
    *_, silent = _count_nodes(sums, terms, 2)  # a site may have withdrawn its consent by now
    names, asked = sums.plan.manifest.names, [not 0 < count < FEWEST for count in silent]
    if not all(asked):
        watcher.notice(
            f"No alerts were asked of {asked.count(False)} group(s) in which fewer than {FEWEST} "
            "sites decline them: the counts less the others' alerts would show those sites."
        )
    return sorted(
        [names[node], kind, count]
        for members, rows in ask_by_name(sums, terms.query(ALERT), len(KINDS), asked)
        for node, row in zip(members, rows.tolist(), strict=True)
        for kind, count in zip(KINDS, row, strict=True)
        if count
    )
