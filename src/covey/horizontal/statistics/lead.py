"""The coordinator's side of a description without noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.tally.lead import Entry, Tally
from covey.core.errors import UserError
from covey.core.task import Query
from covey.core.wire import Array, Arrays
from covey.data import rules
from covey.data.column import FEWEST_ROWS
from covey.data.text import category_key
from covey.horizontal.quantiles import Cells, pack_cuts, roundest, search
from covey.horizontal.schema.lead import Agreement, Draft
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
from covey.horizontal.statistics.follow import ALONE, BOTH, FILLED

# A quantile is narrowed until it is this near in rank, as a share of the rows, and in deviations.
NEAR_RANK, NEAR_VALUE = 0.001, 0.01

Figures = dict[Draft, dict[str, Any]]  # the fields of each column's `Summary`, as they are found


@dataclass(frozen=True)
class Describer(Agreement):
    def describe(self) -> Description:
        self.sums.share_key()
        rows, drafts = self._count_rows(()).training, self._thick(self._drafts())
        filled, means, stds = self._moments(drafts, ())
        found: Figures = {}
        for place, (draft, count) in enumerate(zip(drafts, filled.tolist(), strict=True)):
            found[draft] = {"kind": draft.kind, "count": count, "missing": 1 - count / rows}
            if place in means:
                std = stds.get(place, 0.0) * math.sqrt(count / (count - 1))
                found[draft] |= {"mean": means[place], "std": std}
        self._count_categories(found)
        self._find_quantiles(found)
        self._count_cells(found)
        if not found:
            raise UserError(NOTHING_LEFT)
        return Description(
            sites=len(self.sums.plan.manifest.names),
            rows=rows,
            columns={draft.name: Summary(**own) for draft, own in found.items()},
            correlations=self._correlate(found),
        )

    def _thick(self, drafts: list[Draft]) -> list[Draft]:
        thick = self._common(FILLED, drafts, self.proofs) if drafts else {}
        for place, draft in enumerate(drafts):
            if str(place) not in thick:
                self.notice(f"Column {draft.name!r} is left out: under {FEWEST_ROWS} rows fill it.")
        if not thick:
            raise UserError(NOTHING_LEFT)
        return [draft for place, draft in enumerate(drafts) if str(place) in thick]

    def _count_categories(self, found: Figures) -> None:
        data, drafts = self.data, [draft for draft in found if draft.kind == "category"]
        tally, kept = Tally(self.sums, "texts", self._about(drafts), set()), list[Entry]()
        entries = tally.count() if drafts else []
        for place, draft in enumerate(drafts):
            own = [entry for entry in entries if entry.list == place]
            counts = [entry.count for entry in own]
            if fewest := rules.category_floor(data, draft.name, counts, found[draft]["count"]):
                kept += [entry for entry in own if entry.count >= fewest]
            elif not rules.declared_kind(data, draft.name):
                self.notice(rules.left_out(draft.name, rules.FREE_TEXT))
                del found[draft]
        named = sorted(
            zip(tally.reveal(kept), kept, strict=True), key=lambda p: (-p[1].count, p[0])
        )
        for place, draft in ((place, d) for place, d in enumerate(drafts) if d in found):
            texts = {text: entry.count for text, entry in named if entry.list == place}
            keys = {category_key(text, data.match_case) for text in texts}
            listed = rules.declared_categories(data, draft.name)
            thin = [text for text in listed if category_key(text, data.match_case) not in keys]
            other = found[draft]["count"] - sum(texts.values())
            found[draft]["categories"] = texts | dict.fromkeys(thin)
            found[draft]["other"] = None if 0 < other < FEWEST_ROWS else other

    def _find_quantiles(self, found: Figures) -> None:
        ranks = {d: _ranks(own["count"]) for d, own in found.items() if d.kind != "category"}
        if not (drafts := [draft for draft in ranks if ranks[draft]]):
            return

        def holding(draft: Draft, cells: Cells) -> Array:
            return np.asarray(np.searchsorted(cells.below, list(ranks[draft].values())) - 1)

        def coarse(place: int, cells: Cells) -> Array:
            own, counts = found[drafts[place]], cells.counts
            many = counts > max(NEAR_RANK * own["count"], FEWEST_ROWS)
            wide = np.diff(cells.cuts) > NEAR_VALUE * own["std"]
            wanted = np.isin(np.arange(len(counts)), holding(drafts[place], cells))
            return np.asarray(wanted & (many | wide))

        searched = search(self.sums, len(drafts), coarse, self._about(drafts))
        for draft, cells in zip(drafts, searched, strict=True):
            places = holding(draft, cells)
            values = roundest(cells.cuts[places], cells.cuts[places + 1]).tolist()
            found[draft]["quantiles"] = dict(zip(ranks[draft], values, strict=True))

    def _count_cells(self, found: Figures) -> None:
        """The outermost cells are open, and begin within the quantiles, so no extreme shows."""
        known = {d: own["quantiles"].values() for d, own in found.items() if "quantiles" in own}
        edges = {d: round_edges(min(own), max(own), d.kind) for d, own in known.items()}
        if not edges:
            return
        counts = self._common("cells", list(edges), set(), pack_cuts(list(edges.values())))
        first = 0
        for draft, own in edges.items():
            cells = range(first, first := first + len(own) + 1)
            found[draft]["histogram"] = cells_of(own, [counts.get(str(cell)) for cell in cells])

    def _correlate(self, found: Figures) -> dict[str, dict[str, float | None]]:
        """Over the rows with both. Where under five have one alone, its own moments stand in."""
        drafts = few_enough([draft for draft, own in found.items() if own.get("std")], self.notice)
        if (size := len(drafts)) < 2:
            return {}
        proofs = set(self.proofs)
        counts = {topic: np.zeros((size, size)) for topic in (BOTH, ALONE)}
        for text, count in self._common("pairs", drafts, proofs).items():
            topic, first, second = text.split()
            counts[topic][int(first), int(second)] = count
        rows, *scales = np.array(
            [[found[d][key] for d in drafts] for key in ("count", "mean", "std")]
        )
        header = self._about(drafts) | {"proofs": sorted(proofs)}
        query = Query("products", 0, header, {"scales": np.array(scales)})
        total = self.sums.total(query, {"sums": Part("statistic", (3, size, size))})
        both, apart = counts[BOTH] + counts[BOTH].T, counts[ALONE] > 0
        with np.errstate(all="ignore"):
            products, means, squares = total.parts["sums"] / both
            variances = np.where(apart, squares - means**2, (1 - 1 / rows)[:, None])
            variances[variances < 1e-12] = np.nan
            matrix = (products - means * means.T) / np.sqrt(variances * variances.T)
        return correlations_of([draft.name for draft in drafts], matrix)

    def _common(
        self, name: str, drafts: Sequence[Draft], proofs: set[str], arrays: Arrays | None = None
    ) -> dict[str, int]:
        """The counts of a tally's items that enough rows hold, by their spelling."""
        tally = Tally(self.sums, name, self._about(drafts), proofs, arrays)
        entries = [entry for entry in tally.count() if entry.count >= FEWEST_ROWS]
        return dict(zip(tally.reveal(entries), (entry.count for entry in entries), strict=True))

    def _about(self, drafts: Sequence[Draft]) -> dict[str, Any]:
        return self._header(columns=[d.name for d in drafts], kinds=[d.kind for d in drafts])


def _ranks(rows: int) -> dict[float, int]:
    """Of the quantiles that have five rows on each side."""
    ranks = {share: math.ceil(round(share * rows, 6)) for share in QUANTILES}
    return {
        share: rank for share, rank in ranks.items() if FEWEST_ROWS < rank <= rows - FEWEST_ROWS
    }
