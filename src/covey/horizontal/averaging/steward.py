"""A round's sum under the job's `[trust]`: the bound, the robust rule, and the nodes' scores."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import LostRoundError, Sum, Total, added
from covey.aggregate.trust import bounds, robust
from covey.aggregate.trust.paymaster import Paymaster
from covey.aggregate.trust.room import longest_under_noise
from covey.core.checkpoint import Checkpoint
from covey.core.errors import UserError, listing
from covey.core.task import Query, Watcher
from covey.core.weighting import public_weights
from covey.core.wire import Array, Arrays
from covey.horizontal.averaging.terms import LOSSES, WEIGHT, Terms
from covey.privacy.clipping import SLOT_SHARE, WITHIN

MOST_LOSS = 1e4  # that a node can report under proofs
FIRST_PRIVATE_BOUND = 1.0  # a guess, since a round to find it would spend the budget


@dataclass(frozen=True)
class Steward:
    sums: Sum
    terms: Terms
    state: Checkpoint
    watcher: Watcher

    def total(self, query: Query, parts: dict[str, Part], weights: Arrays) -> Total:
        job, notes = self.terms.job, self.state.notes
        if not (job.trust.robust or job.trust.contributions or job.bounded):
            return self.sums.total(query, parts)
        query = replace(query, header=query.header | {"parameters": list(self.terms.parameters)})
        bound = math.inf
        adapting = job.bounded or (job.proves and job.noises_each_step)
        if job.proves:
            query = replace(query, header=query.header | self._terms_of_proof(parts))
        if adapting:
            bound = notes.get("bound") or job.trust.bound or self._first_bound(query)
            notes["bound"] = bound
            query = replace(query, header=query.header | {"bound": bound})
            parts = parts | {bounds.SIZE: Part("update")}
        if job.rule:
            totals = robust.sound_totals(self.sums, query, parts)
        else:
            totals = list(map(self._publicly_weighed, self.sums.by_group(query, parts)))
        self._name_refused()
        trained = self.terms.parameters
        total = robust.combined(job.rule, totals, trained) if job.rule else added(iter(totals))
        if not total:
            raise LostRoundError(f"Sites kept leaving round {query.round}. Run the job again.")
        if (mass := float(total.parts.get(WEIGHT, len(total.counted)))) > 0:
            if adapting and not job.trust.bound:
                size = float(total.parts[bounds.SIZE]) / mass
                move = min(max(size, -bounds.MOST_MOVE), bounds.MOST_MOVE)
                notes["bound"] = bounds.moved(bound, move)
            if job.trust.contributions:
                step = {name: total.parts[name] / mass for name in trained}
                self._paymaster.credit(weights, totals, step, bound, self._shares)
        return total

    def unless_wrecked(self) -> AbstractContextManager[None]:
        paid = self.terms.job.trust.contributions
        return self._paymaster.unless_wrecked() if paid else nullcontext()

    def settle(self) -> None:
        if self.terms.job.trust.contributions:
            self.state.notes["contributions"] = self._paymaster.settle()

    @property
    def _paymaster(self) -> Paymaster:
        return Paymaster(self.sums, self.state, self.watcher)

    @property
    def _shares(self) -> Array:
        names = self.sums.plan.manifest.names
        shares = public_weights(self.terms.job.training, names)
        return np.ones(len(names)) if shares is None else shares

    def _terms_of_proof(self, parts: dict[str, Part]) -> dict[str, Any]:
        """For the header; see `bounds.Bound`."""
        job, algorithm = self.terms.job, self.terms.algorithm
        if algorithm.vectors or algorithm.numbers:
            raise UserError(
                "Norm proofs bound the update alone, and this algorithm sends more. Choose "
                "another algorithm, or remove [trust]."
            )
        if not job.private:
            return {"limits": {WEIGHT: 1.0, LOSSES: MOST_LOSS, bounds.SIZE: bounds.MOST_MOVE}}
        if not job.noises_each_step:
            return {"bound": longest_under_noise(parts)}
        each = max(part.length for part in parts.values()) * self.sums.preamble["batches"]
        within = 2 * math.sqrt(SLOT_SHARE) * max(each, 1) * job.training.epochs
        return {"limits": {WITHIN: within, bounds.SIZE: bounds.MOST_MOVE}}

    def _publicly_weighed(self, total: Total) -> Total:
        """A cheater that understated its weight would lengthen the step."""
        if not (self.terms.job.proves and WEIGHT in total.parts):
            return total
        mass = np.asarray(self._shares[list(total.counted)].sum())
        return replace(total, parts=total.parts | {WEIGHT: mass})

    def _name_refused(self) -> None:
        names = [self.sums.plan.manifest.names[node] for node in sorted(self.sums.refused)]
        self.sums.refused.clear()
        rounds = self.state.notes.setdefault("refused", {}) if names else {}
        if new := [name for name in names if name not in rounds]:
            self.watcher.notice(
                f"Round {self.state.round} refused {listing(new)}: no valid proof that the update "
                "is within the bound. The summary counts each site's refusals."
            )
        rounds |= {name: rounds.get(name, 0) + 1 for name in names}

    def _first_bound(self, first: Query) -> float:
        """Every node trains once more for this, so that no round goes unbounded."""
        if self.terms.job.private:
            return FIRST_PRIVATE_BOUND
        query = Query(bounds.NORMS, 0, first.header | {"bound": 1.0}, first.arrays)
        if self.terms.job.proves:
            votes = self.sums.total(query, {bounds.SIZE: Part("statistic", bounds.RUNGS.shape)})
            return bounds.moved(1.0, bounds.balance(votes.parts[bounds.SIZE]))
        parts = dict.fromkeys((bounds.SIZE, WEIGHT), Part("statistic"))
        guarded = self.sums.plan.guards(query)
        totals = (
            robust.sound_totals(self.sums, query, parts)
            if guarded
            else [self.sums.total(query, parts)]
        )
        sizes = [total.parts[bounds.SIZE] / max(total.parts[WEIGHT], 1) for total in totals]
        return bounds.moved(1.0, float(np.median(sizes)))
