"""The coordinator's side of a description under noise. Each question has a share of ε.

rows, census, detail, moments   as for a private schema
bins       histograms over the ranges, which also give the quantiles; counts of categories
spelling   the text of the common categories, which until then are known by hash
pairs      products of the standardised numbers
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.aggregate.encoding import Part
from covey.core.errors import UserError
from covey.core.task import Query
from covey.core.wire import Array
from covey.data.buckets import bucket_of
from covey.data.column import FEWEST_ROWS
from covey.data.schema import Feature
from covey.data.text import category_key
from covey.horizontal.private.agreement import DECLARE, NoisyAgreement, count_units, declare
from covey.horizontal.private.drafts import Draft, as_feature
from covey.horizontal.private.histograms import LETTERS, MOMENTS
from covey.horizontal.private.spelling import readings
from covey.horizontal.quantiles import count_between
from covey.horizontal.statistics.description import (
    NOTHING_LEFT,
    QUANTILES,
    Description,
    Summary,
    cells_of,
    correlations_of,
    few_enough,
    round_edges,
)
from covey.horizontal.statistics.noisy_follow import MOST_SPELLED, Described
from covey.privacy.spending import Stage

SLICES = 4  # of a histogram's cell, for the quantiles
CLEAR = 2.0  # deviations of its noise that a figure must exceed to be shown


@dataclass(frozen=True)
class NoisyDescriber(NoisyAgreement):
    def describe(self) -> Description:
        drafts = self._drafts()
        open_ = [draft for draft in drafts if not draft.settled]
        stages: list[Stage] = ["rows", "moments", "bins", "pairs"]
        declare(self.sums, [*stages, "census", "detail", "spelling"] if open_ else stages)
        units, drafts = count_units(self.sums), self._settle(drafts, open_)
        moments = self._ask("moments", [draft.ask("moments") for draft in drafts])
        features = [as_feature(d, *own, units) for d, own in zip(drafts, moments, strict=True)]
        cuts = [_cuts(draft) for draft in drafts]
        counts, noise = count_between(self.sums, "bins", cuts, _header(features=features))
        columns: dict[str, dict[str, Any]] = {}
        for draft, (sums, doubt), own, cells in zip(drafts, moments, cuts, counts, strict=True):
            filled, doubt = np.array([sums[0], doubt]) / (MOMENTS[0] if draft.ends else 1)
            filled = max(float(filled), 1) if units - filled > CLEAR * doubt else units
            figures = (
                _numbers(draft, sums / MOMENTS / filled, own, cells, noise)
                if draft.ends
                else _categories(draft, cells, noise)
            )
            columns[draft.name] = figures | {
                "kind": draft.kind,
                "count": round(filled),
                "missing": 1 - filled / units,
            }
        self._spell_out({d.name: columns[d.name] for d in drafts if d.hashed})
        job = self.sums.plan.manifest.job
        return Description(
            sites=len(self.sums.plan.manifest.names),
            rows=round(units),
            unit=job.unit,
            columns={name: Summary(**figures) for name, figures in columns.items()},
            correlations=self._correlate([f for f in features if f.kind != "category"]),
        )

    def _settle(self, drafts: list[Draft], open_: list[Draft]) -> list[Draft]:
        found = self._census(open_, None)[0]
        found |= self._detail(list(found.values()))
        drafts = [found.get(draft.name, draft) for draft in drafts]
        for name in (draft.name for draft in drafts if not draft.settled):
            self.notice(
                f"Column {name!r} is left out: too little of it shows through the noise. {DECLARE}"
            )
        if not (drafts := [draft for draft in drafts if draft.settled]):
            raise UserError(NOTHING_LEFT)
        return drafts

    def _spell_out(self, columns: dict[str, dict[str, Any]]) -> None:
        """A category whose letters do not give back its bucket keeps that as its name."""
        hashed = [
            (count, name, int(text[1:]))
            for name, figures in columns.items()
            for text, count in figures["categories"].items()
            if count and text.startswith("#")
        ]
        if not (hashed := sorted(sorted(hashed)[-MOST_SPELLED:], key=lambda entry: entry[1])):
            return
        spell = {name: [b for _, own, b in hashed if own == name] for _, name, _ in hashed}
        votes, noise = self._total("spelling", (len(hashed) * LETTERS * 256,), spell=spell)
        scale, texts = len(spell) ** 0.5, dict[tuple[str, str], str]()
        for (count, name, bucket), own in zip(hashed, votes.reshape(-1, LETTERS, 256), strict=True):
            for text in readings(own * scale, noise * scale, count):
                if bucket_of(category_key(text, self.data.match_case)) == bucket:
                    texts.setdefault((name, f"#{bucket}"), text)
        for name, figures in columns.items():
            known = figures["categories"].items()
            figures["categories"] = {texts.get((name, text), text): count for text, count in known}

    def _correlate(self, features: list[Feature]) -> dict[str, dict[str, float | None]]:
        if (size := len(features := few_enough(features, self.notice))) < 2:
            return {}
        products, noise = self._total("pairs", (size, size), features=features)
        squares = products.diagonal()
        spreads = np.sqrt(np.where(squares > CLEAR**2 * noise, squares, np.nan))
        matrix = (products + products.T) / 2 / np.outer(spreads, spreads)
        return correlations_of([feature.name for feature in features], matrix)

    def _total(self, stage: Stage, shape: tuple[int, ...], **asked: Any) -> tuple[Array, float]:
        total = self.sums.total(
            Query(stage, 0, _header(**asked)), {"counts": Part("statistic", shape)}
        )
        return total.parts["counts"].astype(np.float64), total.deviation


def _header(**asked: Any) -> dict[str, Any]:
    return {"described": Described(**asked).model_dump(mode="json")}


def _cuts(draft: Draft) -> Array:
    """A category's cells follow one for other texts. A number's are slices between round edges."""
    if not draft.ends:
        return np.arange(len(draft.categories)) - 0.5
    edges = _edges(draft)
    known = np.unique([*draft.ends, *edges])
    slices = np.linspace(known[:-1], known[1:], SLICES, endpoint=False)
    return np.unique(np.append(slices, known))


def _edges(draft: Draft) -> Array:
    assert draft.ends
    assert draft.kind
    return round_edges(*draft.ends, draft.kind)


def _numbers(
    draft: Draft, moments: Array, cuts: Array, counts: Array, noise: float
) -> dict[str, Any]:
    """`moments` are means over the filled rows, of places in the range from −1 to 1."""
    assert draft.ends
    (low, high), place = draft.ends, float(np.clip(moments[1], -1, 1))
    variance = float(np.clip((moments[2] + 1) / 2 - place**2, 0, 1))
    # Noise in the many empty cells would drag the outer quantiles away.
    below = np.append(0, np.where(counts > CLEAR * noise, counts, 0).cumsum())
    ends, quantiles = np.concatenate([cuts[:1], cuts, cuts[-1:]]), {}
    for share in QUANTILES:
        if min(share, 1 - share) * below[-1] > max(CLEAR * noise, FEWEST_ROWS):
            span = slice(cell := np.searchsorted(below, share * below[-1]) - 1, cell + 2)
            quantiles[share] = float(np.interp(share * below[-1], below[span], ends[span]))
    edges = _edges(draft)
    merged = np.bincount(np.searchsorted(edges, np.append(cuts, np.inf)), counts, len(edges) + 1)
    noise *= SLICES**0.5
    return {
        "mean": low + (high - low) * (place + 1) / 2,
        "std": (high - low) / 2 * variance**0.5,
        "within": draft.ends,
        "quantiles": quantiles,
        "histogram": cells_of(edges, _shown(merged, noise)),
        "noise": noise,
    }


def _categories(draft: Draft, counts: Array, noise: float) -> dict[str, Any]:
    other, *shown = _shown(counts, noise)
    ranked = sorted(zip(draft.categories, shown, strict=True), key=lambda pair: -(pair[1] or 0))
    return {"categories": dict(ranked), "other": other, "noise": noise}


def _shown(counts: Sequence[float] | Array, noise: float) -> list[int | None]:
    return [round(count) if count > max(CLEAR * noise, FEWEST_ROWS) else None for count in counts]
