"""The operator's side of a baseline job: the days, the fit, the sums, and any settlement."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.core.errors import UserError, listing
from covey.core.task import Watcher
from covey.core.wire import Arrays
from covey.energy.baseline import delivery, rules
from covey.energy.baseline.measure import UNITS, are_events, by_window, windows_of
from covey.energy.baseline.nodes import COVER, FIT, MEASURE, Terms
from covey.energy.baseline.schedule import Day, Schedule, Window
from covey.energy.calendar import agree_grid
from covey.energy.presence import FEWEST, covered_total
from covey.energy.settling import COMMIT, ask_claims

SCALARS = ("error", "real", "all", "paid")


def agree_days(sums: Sum, watcher: Watcher) -> tuple[Terms, Schedule]:
    job, terms = sums.plan.manifest.job, Terms(agreed=agree_grid(sums))
    schedule = Schedule(job.baseline, terms.agreed, job.table.test_from)
    terms = terms.covering(covered_total(sums, terms.query(COVER), terms.agreed.days)[0])
    windows = windows_of(terms.days(schedule))
    why = (
        f"needs readings from {FEWEST} nodes of every group, and {job.baseline.days[1]} ordinary "
        "days before it within baseline.lookback"
    )
    lost = schedule.event_days.keys() - {window.event for window in windows}
    if not windows or (lost and len(lost) == len(schedule.event_days)):
        raise UserError(
            f"No {'event' if lost else 'day'} can be measured: each {why}. "
            "Add readings, or check data.test_from."
        )
    if lost:
        starts = [str(job.baseline.events[place].start) for place in sorted(lost)]
        watcher.notice(f"Left out: the events of {listing(starts)}. Each {why}.")
    if job.baseline.settle and (~are_events(windows)).sum() < delivery.FEWEST_DAYS:
        raise UserError(
            f"baseline.settle needs {delivery.FEWEST_DAYS} days without an event in the period, "
            "to tell delivery from noise. Set an earlier data.test_from."
        )
    return terms, schedule


def lead(sums: Sum, watcher: Watcher) -> tuple[Terms, Arrays, dict[str, Any]]:
    """The terms, the portfolio's totals, and what the summary says of a settlement."""
    settings, (terms, schedule) = sums.plan.manifest.job.baseline, agree_days(sums, watcher)
    days = terms.days(schedule)
    fitted = _fit(sums, terms, days, watcher) if settings.learned else (0.0, 0.0)
    terms, windows = terms.model_copy(update={"fitted": fitted}), windows_of(days)
    curve = Part("count", (sum(len(window.steps) for window in windows),))
    parts = {"baseline": curve, "actual": curve} | dict.fromkeys(SCALARS, Part("count"))
    groups = [total.parts for total in sums.by_group(terms.query(MEASURE), parts)]
    totals = {name: np.asarray(np.sum([group[name] for group in groups], 0)) for name in parts}
    if not settings.settle:
        return terms, totals, {}
    events = are_events(windows)
    hidden = [int(by_window(windows, g["baseline"] - g["actual"])[events].sum()) for g in groups]
    return terms, totals, _settle(sums, terms, hidden, watcher)


def scores(windows: list[Window], totals: Arrays) -> Iterator[tuple[str, float]]:
    """Energies in kWh, and the placebo's figures as percentages of its load."""
    events = are_events(windows)
    delivered = by_window(windows, totals["baseline"] - totals["actual"])
    errors = delivered[~events]
    yield from {"events": int(events.sum()), "placebo_days": len(errors)}.items()
    if events.any():
        yield "delivered_kwh", float(delivered[events].sum() / UNITS)
    if events.any() and len(errors):
        yield "placebo_kwh", float(errors.mean() * events.sum() / UNITS)
        yield "noise_kwh", float(errors.std() * np.sqrt(events.sum()) / UNITS)
    # Stand-ins have no error, so their share of the load would flatter every figure.
    real = float(totals["real"] / max(totals["all"], 1))
    if load := np.abs(by_window(windows, totals["actual"])[~events]).sum() * real:
        shares = {
            "portfolio_error": np.abs(errors).sum(),
            "bias": errors.sum(),
            "meter_error": totals["error"],
            "paid_for_nothing": totals["paid"],
            "paid_for_nothing_unsigned": (totals["error"] + errors.sum()) / 2,
        }
        if len(errors) < 2 * delivery.FEWEST_DAYS:  # too few to be both events and their placebo
            del shares["paid_for_nothing"]
        yield from ((name, float(100 * value / load)) for name, value in shares.items())
        yield "stand_ins", 100 * (1 - real)


def _fit(sums: Sum, terms: Terms, days: list[Day], watcher: Watcher) -> rules.Shares:
    if not (count := len(windows_of(days, practice=True))):
        watcher.notice(
            "No day before the period has enough history to learn from, so the baseline is the "
            "plain mean of its days. Set a later data.test_from."
        )
        return 0.0, 0.0
    parts = {"evidence": Part("statistic", (count, rules.SIGNS + 1))}
    return rules.fit(sums.total(terms.query(FIT), parts).parts["evidence"])


def _settle(sums: Sum, terms: Terms, hidden: list[int], watcher: Watcher) -> dict[str, Any]:
    claims, withheld = ask_claims(sums, terms.query(COMMIT), delivery.CLAIM, hidden, watcher.notice)
    paid = delivery.payable(np.reshape(list(claims.values()), (-1, delivery.CLAIM))) / UNITS
    return {"deliveries": dict(zip(claims, paid.tolist(), strict=True)), "withheld": withheld}
