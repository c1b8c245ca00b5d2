"""What is known so far of a column, and what each noisy histogram adds to it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.core.values import Kind
from covey.core.wire import Array
from covey.data import rules
from covey.data.buckets import bucket_name
from covey.data.schema import Feature
from covey.horizontal.private import faint, histograms
from covey.horizontal.private.histograms import (
    EDGES,
    FALSE_TEXTS,
    MOMENTS,
    SLICES,
    Ask,
    Count,
    stands_out,
)

COVERED = 0.8  # of the rows, that a finer range or a list of classes must account for


@dataclass(frozen=True)
class Draft:
    name: str
    kind: Kind | None = None
    ends: tuple[float, float] | None = None
    categories: tuple[str, ...] = ()
    hashed: bool = False
    optional: bool = False
    doubtful: bool = False  # it is taken for numbers, but noise may have made text look so
    cramped: bool = False  # nearly all of it fell in one or two slices of its range

    @property
    def settled(self) -> bool:
        return bool(self.ends or self.categories)

    def ask(self, count: Count, weight: float = 1.0) -> Ask:
        low, high = self.ends or (0.0, 1.0)
        return Ask(
            column=self.name,
            count=count,
            kind=self.kind or "number",
            low=low,
            high=high,
            weight=weight,
        )


def rough(draft: Draft, counts: Array, deviation: float, rows: float) -> Draft:
    shown = counts * stands_out(counts, deviation)
    if draft.kind != "category" and (rows < faint.FAINT * deviation or 2 * shown.sum() < rows):
        found, ends = faint.guess(counts, deviation, rows, draft.kind)
        if ends or found == "category":
            doubtful = not draft.kind and faint.may_be_text(counts, deviation, rows)
            return replace(draft, kind=found, ends=ends, doubtful=doubtful)
    by_kind: dict[Kind, Array] = {
        "number": shown[histograms.NUMBERS],
        "date": shown[histograms.DATES],
        "category": shown[histograms.TEXT :],
    }
    kind = draft.kind or max(by_kind, key=lambda kind: by_kind[kind].sum())
    if kind == "category" or not len(filled := np.flatnonzero(by_kind[kind])):
        return replace(draft, kind=kind)
    # Each end is widened by a power of two, for the rows in bins that the noise hid.
    zero, edges = len(EDGES) // 2, np.concatenate([[2 * EDGES[0]] * 2, EDGES, [2 * EDGES[-1]] * 2])
    low = 0.0 if filled[0] == zero else edges[filled[0]]
    high = float(filled[0] == zero) if filled[-1] == zero else edges[filled[-1] + 3]
    return replace(draft, kind=kind, ends=(float(low), float(high)))


def refined(draft: Draft, counts: Array, deviation: float) -> Draft:
    if draft.kind == "category":
        filled = np.flatnonzero(stands_out(counts, deviation, FALSE_TEXTS))
        common = np.sort(filled[np.argsort(-counts[filled])[: rules.MAX_CATEGORIES]])
        return replace(draft, categories=tuple(map(bucket_name, common.tolist())), hashed=True)
    assert draft.ends
    filled = np.flatnonzero(stands_out(counts, deviation))
    if not _covers(counts, filled):
        filled = faint.crowded(counts, deviation)
    if not _covers(counts, filled):
        return draft
    edges = np.linspace(*draft.ends, SLICES + 1)
    low, high = edges[max(filled[0] - 2, 0)], edges[min(filled[-1] + 3, SLICES)]
    cramped = filled[0] > 0 and filled[-1] - filled[0] < 2  # a heap of zeros is no such case
    return replace(draft, ends=(float(low), float(high)), cramped=bool(cramped))


def _covers(counts: Array, filled: Array) -> bool:
    return bool(len(filled) and counts[filled[0] : filled[-1] + 1].sum() >= COVERED * counts.sum())


def as_feature(draft: Draft, sums: Array, deviation: float, units: float) -> Feature:
    """A figure that noise swamps gives way to that of values spread over the range."""
    assert draft.kind
    moments = MOMENTS if draft.ends else np.ones(1)
    sums, noise = sums / moments, deviation / moments
    gaps = bool(units - sums[0] > 4 * noise[0] + 0.01 * units)
    common: dict[str, Any] = {
        "name": draft.name,
        "kind": draft.kind,
        "flags_missing": gaps,
        "optional": draft.optional,
    }
    if not draft.ends:
        return Feature(**common, categories=draft.categories, hashed=draft.hashed)
    filled = max(sums[0], 4 * noise[0]) if gaps else units
    mean = float(np.clip(sums[1] / filled / (1 + 4 * (noise[1] / filled) ** 2), -1, 1))
    doubt = min(np.hypot(noise[2] / 2, 2 * mean * noise[1]) / filled, 1 / 3)
    variance = float(np.clip((sums[2] / filled + 1) / 2 - mean**2, 0, 1 - mean**2)) + doubt
    (low, high), half = draft.ends, (draft.ends[1] - draft.ends[0]) / 2
    return Feature(**common, mean=(low + high) / 2 + mean * half, std=variance**0.5 * half)
