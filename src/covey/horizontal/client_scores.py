"""Clients' own metrics, as means weighted by rows. Their names are agreed by a tally."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.aggregate.tally import follow as tally
from covey.aggregate.tally.lead import Tally
from covey.core.errors import DivergedError, require
from covey.core.job import Job
from covey.core.task import Block, Contribution, Follower, Query, Watcher
from covey.core.wire import Arrays
from covey.horizontal.averaging.terms import Terms
from covey.learn.clients import MAX_METRICS, Clients

NAMES, EVALUATE = "metrics", "evaluate"


class _Naming(BaseModel):
    scored: int  # the round whose metrics are meant


class _Scoring(BaseModel):
    names: Annotated[list[str], Field(max_length=2 * MAX_METRICS)]
    proofs: frozenset[str]


@dataclass(frozen=True)
class ClientScores:
    """The coordinator's side. Every node is scored, so a small cohort is scored less often."""

    sums: Sum
    terms: Terms
    watcher: Watcher

    def __call__(self, weights: Arrays, round: int) -> dict[str, float]:
        job, nodes = self.terms.job, len(self.sums.plan.manifest.names)
        every = 1 if job.patience else math.ceil(nodes / (job.cohort or nodes))
        if round % every and round < job.rounds:
            return {}
        if not (header := self.sums.memory.get(NAMES, None)):  # it lasts as long as the nodes' key
            header = self.sums.memory[NAMES] = self._agree(weights, round)
        names = header["names"]
        parts = {name: Part("statistic") for place in range(len(names)) for name in _parts(place)}
        if not parts:
            return {}
        totals = self.sums.total(Query(EVALUATE, round, header, weights), parts).parts
        sums, rows = np.array([totals[name] for name in parts]).reshape(-1, 2).T.tolist()
        scores = {
            n: total / count for n, total, count in zip(names, sums, rows, strict=True) if count
        }
        if job.patience and "loss" not in scores:
            raise DivergedError(
                "Too few clients have a finite loss for training.patience to watch."
            )
        return scores

    def _agree(self, weights: Arrays, round: int) -> dict[str, list[str]]:
        self.sums.share_key()
        counting = Tally(self.sums, NAMES, {"scored": round}, proofs := set[str](), weights)
        entries, fewest = counting.count(), _fewest(self.terms.job, self.sums.plan.manifest.names)
        common = [entry for entry in entries if entry.count >= fewest]
        if rare := len(entries) - len(common):
            self.watcher.notice(
                f"{rare} of the clients' metrics are left out, since fewer than {fewest} report "
                "them and a mean would describe those few."
            )
        return {"names": sorted(counting.reveal(common)), "proofs": sorted(proofs)}


class ScoredClients:
    """The nodes' side, around their training."""

    def __init__(self, terms: Terms, clients: Clients, training: Follower, names: int) -> None:
        self._terms, self._clients, self._training, self._nodes = terms, clients, training, names
        self._scored: dict[int, tuple[int, dict[str, tuple[float, int]]]] = {}

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        return self._clients.blocks(block.nodes)

    def contribute(self, query: Query, block: Block) -> Contribution:
        if query.name not in (NAMES, EVALUATE):
            return self._training.contribute(query, block)
        (node,), key = block.nodes, block.key()
        if query.name == NAMES:
            own = self._metrics(node, query, query.parsed(_Naming).scored)
            items = {tally.Item(0, NAMES, name, name): 1 for name in own}
            fewest = _fewest(self._terms.job, range(self._nodes))
            return Contribution.stack([tally.answer(query, items, fewest, key, node, self._nodes)])
        asked = query.parsed(_Scoring)
        own = self._metrics(node, query, query.round)
        parts = Arrays()
        for place, name in enumerate(asked.names):
            require(tally.proof(key, NAMES, name).hex() in asked.proofs, "a metric was guessed")
            value, rows = own.get(name, (0.0, 0))
            pair = (value * rows, rows) if math.isfinite(value) else (0, 0)
            parts |= dict(zip(_parts(place), np.array(pair, np.float64)[:, None], strict=True))
        return Contribution(parts, np.ones(1), repeats=False)

    def _metrics(self, node: int, query: Query, round: int) -> dict[str, tuple[float, int]]:
        """Each with its rows. A round is scored once, however many sums ask."""
        if self._scored.get(node, (None,))[0] != round:
            weights = self._terms.unpacked(
                {n: query.arrays[n] for n in query.arrays if n.isdigit()}
            )
            scored = self._clients.evaluate(node, weights, round)
            own = {name: (value, scored.rows) for name, value in scored.metrics.items()}
            last, fitted = self._clients.fits.get(node, (None, None))
            if fitted and last == round:
                for name, value in fitted.metrics.items():
                    own["train_" + name.removeprefix("train_")] = value, fitted.rows
            self._scored[node] = round, own
        return self._scored[node][1]


def _parts(place: int) -> tuple[str, str]:
    return f"total {place}", f"rows {place}"


def _fewest(job: Job, names: range | tuple[str, ...]) -> int:
    return 1 if job.aggregation == "plain" else min(job.privacy.min_nodes, len(names))
