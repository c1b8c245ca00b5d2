"""The coordinator's side of boosting without noise: it picks each split from summed histograms."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import UserError
from covey.core.task import Query
from covey.core.wire import Array
from covey.data.column import FEWEST_ROWS
from covey.data.schema import Schema
from covey.data.text import Notice
from covey.horizontal.boosting.grown import Grown, check_size, lay_ground, penalty_of
from covey.horizontal.boosting.terms import MOST_VALUES, STEP, levels
from covey.horizontal.quantiles import Cells, search
from covey.horizontal.schema.lead import Rows
from covey.learn.trees import LEAST_GAIN, RATE, ROOT, Bins, even_edges, gains, outputs_for, prior


@dataclass
class Boosting:
    sums: Sum
    schema: Schema
    rows: Rows
    evaluate: Callable[[Query], dict[str, float]]
    notice: Notice

    def __post_init__(self) -> None:
        self._job = job = self.sums.plan.manifest.job
        self._grown: Grown | None = None
        check_size(job, self.schema)
        cells = sum(
            len(f.categories) + 2 if f.categories else job.model.bins + 1
            for f in self.schema.features
        )
        width = 2 * outputs_for(len(self.schema.target.classes)) + 1
        if cells * width << max(job.model.depth - 2, 0) > MOST_VALUES:
            raise UserError(
                "The histograms of a tree's last level would be too large. Lower model.depth or "
                "model.bins, or put columns in data.ignore."
            )
        if self.rows.training < 2 * job.privacy.leaf_rows:
            raise UserError(
                f"{self.rows.training:,} rows train, too few for two leaves of privacy.leaf_rows = "
                f"{job.privacy.leaf_rows}. Lower that, or use the linear model."
            )

    def step(self, state: Checkpoint) -> Line:
        job = self._job
        if "ground" not in state.arrays:
            lay_ground(state, self._edges(), self._base())
        if (grown := self._grown) is None:
            grown = self._grown = Grown(state, self.schema, job)
        splits, sums = self._grow(grown, state.round)
        grown.add(splits, sums, job.training.lr or RATE)
        query = grown.query("loss", state.round, True, len(grown))
        loss = float(self.sums.total(query, {"loss": Part("count")}).parts["loss"]) * STEP
        loss *= self.schema.target.std**2 / (self.rows.held_out or self.rows.training)
        best = state.notes.setdefault("best", {"round": state.round, "loss": loss})
        if loss < best["loss"] or not self.rows.held_out:
            best.update(round=state.round, loss=loss)
        state.done |= bool(job.patience and state.round - best["round"] >= job.patience)
        if splits[ROOT, 0] < 0:  # later trees would find no split either
            self.notice(
                f"Tree {state.round} found no split that gains anything, so it is the last."
            )
            state.done = True
        line: Line = {"nodes": len(self.sums.plan.manifest.names), "loss": loss}
        if state.done:
            scores = self.evaluate(grown.query("evaluate", 0, False, best["round"]))
            state.arrays["kept"] = grown.saved(best["round"])
            state.notes["kept"] = line | scores | {"round": best["round"]}
        return line

    def _edges(self) -> list[Array]:
        most, ordered = self._job.model.bins, [f.kind != "category" for f in self.schema.features]

        def coarse(_: int, cells: Cells) -> Array:
            counts = cells.counts
            return np.asarray(counts > max(_bin_rows(cells, most) / 2, FEWEST_ROWS))

        found = iter(search(self.sums, sum(ordered), coarse) if any(ordered) else ())
        return [_bin_edges(next(found), most) if own else np.zeros(0) for own in ordered]

    def _base(self) -> Array:
        parts = {"sums": Part("count", (len(self.schema.target.classes) or 1,))}
        total = self.sums.total(Query("prior"), parts).parts["sums"]
        return prior(total * STEP / self.rows.training)

    def _grow(self, grown: Grown, round: int) -> tuple[Array, Array]:
        """A tree's splits, and each node's sums of gradients and Hessians."""
        job, bins, width = self._job, grown.ground.bins, grown.ground.width
        splits, fewest = grown.sapling(), job.privacy.leaf_rows
        totals = np.zeros((2 * len(splits), width), np.int64)
        asked, parents = np.array([ROOT]), None
        for level, name in enumerate(levels(job)):
            first = not level and not len(grown)
            query = grown.query(
                name, round, first, len(grown), splits=splits[: 1 << level], nodes=asked
            )
            parts = {"sums": Part("count", (len(asked), bins.cells, width))}
            found = self.sums.total(query, parts).parts["sums"].transpose(2, 0, 1)
            if parents is None:
                nodes, totals[ROOT] = asked, found[:, 0, : bins.sizes[0]].sum(1)
            else:  # the larger child is the rest of its parent
                nodes, found = np.append(asked, asked ^ 1), np.hstack([found, parents - found])
            chosen, lefts, gained = _best(bins, found, totals[nodes], fewest, penalty_of(job))
            nodes, lefts = nodes[gained], lefts[gained]
            splits[nodes] = chosen[gained]
            totals[2 * nodes], totals[2 * nodes + 1] = lefts, totals[nodes] - lefts
            rows = totals[:, -1].reshape(-1, 2)[nodes]
            onward = rows.max(1, initial=0) >= 2 * fewest
            asked = (2 * nodes + (rows[:, 1] < rows[:, 0]))[onward]
            parents = found[:, gained][:, onward]
            if not len(asked):
                break
        return splits, totals[:, :-1] * STEP


def _best(
    bins: Bins, histograms: Array, totals: Array, fewest: int, penalty: float
) -> tuple[Array, Array, Array]:
    """Each node's best candidate, the sums that it sends left, and whether it gains anything.

    `histograms` is [statistics, nodes, cells].
    """
    lefts = bins.lefts(histograms, bins.every).transpose(1, 2, 0)
    fair, sides = bins.allowed(histograms[-1], fewest, lefts[..., -1])
    found = np.where(fair, gains(lefts[..., :-1] * STEP, totals[:, None, :-1] * STEP, penalty), 0)
    best = np.arange(len(totals)), found.argmax(1)
    chosen = np.stack(bins.every.take(best[1])._replace(missing_left=sides[best]), 1)
    return chosen, lefts[best], found[best] > LEAST_GAIN


def _bin_rows(cells: Cells, most: int) -> float:
    """The rows of an even bin, where a value that more rows share takes up only one."""
    single = np.nextafter(cells.cuts[:-1], np.inf) == cells.cuts[1:]
    ties = np.sort(cells.counts[single])[::-1][: most - 1]
    rest = cells.below[-1] - np.append(0, ties.cumsum())
    return float((rest / (most - np.arange(len(rest)))).min())


def _bin_edges(cells: Cells, most: int) -> Array:
    filled = cells.counts > 0
    counts = np.minimum(cells.counts[filled], max(_bin_rows(cells, most), 1))
    lows = np.nextafter(cells.cuts[:-1][filled], np.inf)
    return even_edges(lows, cells.cuts[1:][filled], counts, most)
