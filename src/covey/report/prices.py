"""What a trade-off found, as a table and as a page."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from covey.report.plots import Mark, scatter
from covey.report.story import Chart, Code, Section, Table, story
from covey.report.terminal import LABELS
from covey.report.units import size

CAVEAT = (
    "This is a simulation: one machine holds every party's data and runs every party, with no "
    "network. Its scores carry no noise, and choosing a point by them is not covered by any ε."
)
LEGEND = "Seconds with ~ are scaled from the first rounds; those with > leave out the hiding."
CLOSE = 0.01  # of the best score, that the suggested point may give up
TIMINGS = {"measured": "", "estimated": "~", "hiding skipped": ">"}


@dataclass(frozen=True)
class Price:
    number: int
    sweep: str
    changes: dict[str, Any]
    lines: str  # to write in the job
    refused: str | None = None  # why it could not run
    metric: str | None = None
    score: float = math.nan  # the mean over repeats
    spread: float = 0.0  # half their range
    epsilon: float | None = None
    aggregation: str = ""
    bits: int | None = None
    bytes: int = 0  # both ways
    seconds: float = 0.0
    timing: str = "measured"


def header(prices: Sequence[Price]) -> tuple[str, ...]:
    return (
        "Point",
        "Varies",
        "ε",
        "Aggregation",
        "Bits",
        LABELS[prices[0].metric or ""],
        "Traffic",
        "Seconds",
    )


def rows(prices: Sequence[Price]) -> list[tuple[str, ...]]:
    return [
        (
            str(p.number),
            p.sweep,
            f"{p.epsilon:.3g}" if p.epsilon else "none",
            p.aggregation,
            str(p.bits or "all"),
            f"{p.score:.4g}" + f" ±{p.spread:.1g}" * bool(p.spread),
            size(p.bytes),
            f"{TIMINGS[p.timing]}{p.seconds:.3g}",
        )
        for p in prices
        if not p.refused
    ]


def footnotes(prices: Sequence[Price]) -> list[str]:
    return [LEGEND] * any(price.timing != "measured" for price in prices) + [
        f"Point {p.number} ({_label(p)}) did not run: {p.refused}" for p in prices if p.refused
    ]


def suggestion(prices: Sequence[Price]) -> Price:
    """The smallest ε that scores close to the best or, failing that, the private point that
    scores best."""
    sign = -1 if prices[0].metric == "loss" else 1
    tried = [p for p in prices if not p.refused and p.sweep in ("job", "epsilon")]
    best, private = max(sign * p.score for p in tried), [p for p in tried if p.epsilon]
    close = [p for p in private if sign * p.score >= best - CLOSE * abs(best)]
    if close:
        return min(close, key=lambda p: p.epsilon or 0)
    return max(private or tried, key=lambda p: sign * p.score)


def to_page(prices: Sequence[Price]) -> str:
    ran, score = [p for p in prices if not p.refused], header(prices)[5]

    def chart(
        axis: str, value: Callable[[Price], float | None], shown: Sequence[Price]
    ) -> list[Chart]:
        marks = [Mark(x, p.score, p.spread, str(p.number)) for p in shown if (x := value(p))]
        level = next((p.score for p in shown if not value(p)), None)
        title = f"{score} against {axis}" + "; the line is without noise" * (level is not None)
        return [scatter(title, marks, axis, level)] if marks else []

    charts = [
        *chart("ε", lambda p: p.epsilon, [p for p in ran if p.sweep in ("job", "epsilon")]),
        *chart("megabytes", lambda p: p.bytes / 1e6, ran),
        *chart("seconds", lambda p: p.seconds, ran),
    ]
    settings = [Code(f"Point {p.number}", p.lines) for p in ran]
    sections = [
        Section("The points", footnotes(prices), [Table("", header(prices), rows(prices), True)]),
        Section("Score against cost", panels=charts),
        Section("The job's lines for each point", panels=settings),
    ]
    return story("The price of each protection", sections, [CAVEAT])


def _label(price: Price) -> str:
    return (
        ", ".join(f"{key} = {value}" for key, value in price.changes.items() if value is not None)
        or "without it"
    )
