"""The coordinator's side of boosting under differential privacy.

Choosing splits from noisy histograms would spread the budget over every column at every level. So
splits are drawn at random, from what earlier noisy totals showed, and a round asks one question:
the gradients and Hessians of each leaf. A row is in one leaf, so it moves that sum by at most 1.
"""

from dataclasses import dataclass

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.core.checkpoint import Checkpoint, Line
from covey.data.schema import Schema
from covey.horizontal.boosting.drawing import draw_splits, learn_worth, leaves_of
from covey.horizontal.boosting.grown import Grown, check_size, lay_ground
from covey.horizontal.boosting.terms import noise_scales
from covey.horizontal.private.lead import guarantee
from covey.horizontal.private.scores import score_once
from covey.horizontal.quantiles import count_between
from covey.learn.trees import RATE, Bins, outputs_for
from covey.privacy.spending import LEAVES, Spending

REACH = 4.0  # deviations on each side of the mean that a number's bins cover
DOUBT = 4.0  # deviations of a Hessian's noise that are added to it, which shrinks small leaves
LEAST_SIDE = 4.0  # deviations of a count's noise that each side of a split should hold


@dataclass
class NoisyBoosting:
    sums: Sum
    schema: Schema
    units: int  # that train; noisy

    def __post_init__(self) -> None:
        self._job, self._classes = self.sums.plan.manifest.job, len(self.schema.target.classes)
        self._grown: Grown | None = None
        check_size(self._job, self.schema)

    def step(self, state: Checkpoint) -> Line:
        job, outputs = self._job, outputs_for(self._classes)
        if "ground" not in state.arrays:
            self._survey(state)
        if (grown := self._grown) is None:
            grown = self._grown = Grown(state, self.schema, job)
        # From the seed, so that a resumed round asks the very question that sites have answered.
        random = np.random.default_rng([job.training.seed, state.round])
        hints = state.arrays["hints"]
        splits = draw_splits(
            grown.sapling(),
            grown.ground.bins,
            hints["shares"],
            hints["worth"],
            float(hints["least"]),
            random,
        )
        query = grown.query(LEAVES, state.round, True, len(grown), splits=splits)
        total = self.sums.total(query, {"sums": Part("statistic", (2 * len(splits), 2 * outputs))})
        sums = total.parts["sums"] / (scales := noise_scales(self._classes))
        doubt = DOUBT * total.deviation / scales[-1]
        sums *= leaves_of(splits)[:, None]
        learn_worth(hints["worth"], splits, sums.copy(), doubt, total.deviation / scales[0])
        sums[:, outputs:] = np.maximum(sums[:, outputs:], 0) + doubt
        # Steps shrink to nothing by the last round, which averages the noise.
        grown.add(splits, sums, (job.training.lr or RATE) * (1 - (state.round - 1) / job.rounds))
        line: Line = {"nodes": len(total.counted)}
        if state.done:
            scoring = grown.query("evaluate", 0, True, len(grown))
            line |= score_once(self.sums, scoring, self.schema, state)
            state.arrays["kept"] = grown.saved(len(grown))
            state.notes["kept"] = line | {"round": state.round}
            spending = Spending.read(job, job.rounds, self.sums.preamble)
            state.notes["protection"] = guarantee(self.sums.plan, spending, state.round)
        return line

    def _survey(self, state: Checkpoint) -> None:
        """Bins lie around the noisy means, finest near them. One sum says how full each is."""
        features, most = self.schema.features, self._job.model.bins
        grid = np.sinh(np.linspace(-1, 1, most + 1)[1:-1] * np.arcsinh(2 * REACH)) / 2
        bins = Bins(features, [feature.mean + feature.std * grid for feature in features])
        counts, deviation = count_between(self.sums, "bins", bins.edges)
        shares = []
        for feature, own in zip(features, counts, strict=True):
            gaps = max(self.units - own.sum(), 0) * feature.flags_missing
            kept = np.append(np.maximum(own - deviation / 2, 0) + 1e-6 * self.units, gaps)
            shares.append(kept / kept.sum())
        edges = [
            own[: len(own) * ordered] for own, ordered in zip(bins.edges, bins.ordered, strict=True)
        ]
        lay_ground(state, edges, np.zeros(outputs_for(self._classes)))
        state.arrays["hints"] = {
            "shares": np.concatenate(shares),
            "worth": np.zeros(len(features)),
            "least": np.array(min(LEAST_SIDE * deviation / self.units, 0.1)),
        }
