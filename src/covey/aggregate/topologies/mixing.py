"""Gossip by mixing (Lian et al. 2017): each peer trains its own model, and averages nearby ones.

The first round is an ordinary sum, which gives all one schema and one model. In the last, every
peer is every other's neighbour, so that they end alike.
"""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.plan import Manifest
from covey.aggregate.sum import Sum, Total
from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import StoppedError
from covey.core.task import Query
from covey.core.wire import Arrays

Step = Callable[[Checkpoint], Line]


def neighbours(manifest: Manifest, round: int) -> list[list[int]]:
    """Each peer's, itself included. All have as many, so a plain mean keeps the mean of all."""
    count, job = len(manifest.names), manifest.job
    if job.training.graph == "complete" or round >= job.rounds:
        return [list(range(count))] * count
    # A random graph is a ring that is shuffled anew in each round.
    purpose = f"ring {round * (job.training.graph == 'random')}".encode()
    draws = hashlib.shake_256(manifest.randomness + purpose).digest(8 * count)
    order = np.frombuffer(draws, "<u8").argsort()
    places = order.argsort()
    return [sorted({int(order[(place + k) % count]) for k in (-1, 0, 1)}) for place in places]


def mixed(models: Sequence[Arrays]) -> Arrays:
    return {
        n: np.mean([m[n] for m in models], 0, np.float64).astype(a.dtype)
        for n, a in models[0].items()
    }


class MixingSum(Sum):
    """After the first round, a peer's sum counts only itself."""

    def alone(self, peer: int, step: Step, state: Checkpoint) -> Line:
        self.preamble["peer"] = peer
        try:
            return step(state)
        finally:
            del self.preamble["peer"]

    def by_group(self, query: Query, parts: Mapping[str, Part]) -> Iterator[Total]:
        if "peer" in self.preamble and not query.sampled:
            raise StoppedError("Peers that mix have no one model to score.")
        return super().by_group(query, parts)


class SimulatedMixing(MixingSum):
    """Every peer in turn. Their checkpoints are folded into the run's."""

    on_exchange: Callable[[int], None]  # hears the bytes that each peer sends

    def conduct(self, step: Step, state: Checkpoint) -> Line:
        if state.round == 1:
            return step(state)
        peers = [self._unfold(state, peer) for peer in range(len(self.plan.manifest.names))]
        lines = [self.alone(peer, step, own) for peer, own in enumerate(peers)]
        models = [own.arrays.get("weights", own.arrays["kept"]) for own in peers]
        graph = neighbours(self.plan.manifest, state.round)
        means = {near: mixed([models[peer] for peer in near]) for near in set(map(tuple, graph))}
        self.on_exchange((len(graph[0]) - 1) * sum(array.nbytes for array in models[0].values()))
        for peer, own in enumerate(peers):
            own.arrays["weights"] = own.arrays["kept"] = means[tuple(graph[peer])]
            state.arrays |= {f"{peer}/{name}": arrays for name, arrays in own.arrays.items()}
        scored = [line for line in lines if line["nodes"]]
        line = {
            n: float(np.mean([own[n] for own in scored])) for n in (scored[0] if scored else ())
        }
        line["nodes"] = len(scored)
        state.arrays["kept"] = peers[0].arrays["kept"]
        state.notes |= {name: note for name, note in peers[0].notes.items() if name == "protection"}
        state.notes |= {
            "peers": [own.notes for own in peers],
            "kept": line | {"round": state.round},
        }
        return line

    def _unfold(self, state: Checkpoint, peer: int) -> Checkpoint:
        if "peers" not in state.notes:
            arrays = {name: dict(own) for name, own in state.arrays.items()}
            return Checkpoint(state.round, state.done, arrays, copy.deepcopy(state.notes))
        prefix = f"{peer}/"
        arrays = {
            n.removeprefix(prefix): a for n, a in state.arrays.items() if n.startswith(prefix)
        }
        return Checkpoint(state.round, state.done, arrays, state.notes["peers"][peer])
