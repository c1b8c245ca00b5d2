"""Some nodes' devices, solved together, and what each node keeps between rounds."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from covey.core.errors import require
from covey.core.states import NodeStates
from covey.core.task import Query
from covey.core.wire import Array, Arrays
from covey.energy.dispatch.fleet import Fleet
from covey.energy.dispatch.nearest import nearest
from covey.energy.dispatch.terms import Offer, Progress

DEVICES = 512  # solved at once: enough to amortise a pass over time, and few enough for the cache
LARGEST_PUSH = 1e9  # kW; beyond it, single precision could overflow
HELD, KEPT = 0, 1  # a state is [devices, 2, steps]: the last power, and that of the best round


class Batch:
    def __init__(
        self, fleet: Fleet, meters: Mapping[int, Sequence[int]], nodes: Sequence[int]
    ) -> None:
        owned = [fleet.owned(meters[node]) for node in nodes]
        self.devices = np.array([device for devices in owned for device in devices], int)
        self._nodes, self._starts = nodes, np.cumsum([0, *map(len, owned)])
        self._slices = [slice(*ends) for ends in pairwise(self._starts.tolist())]
        places = range(0, max(len(self.devices), 1), DEVICES)
        self._pieces = [fleet.stores(self.devices[at : at + DEVICES]) for at in places]
        self.usual = np.hstack([stores.usual for stores in self._pieces])

    def survey(self) -> Arrays:
        reach = np.hstack([(stores.most > stores.least) * stores.size for stores in self._pieces])
        return {"load": self._by_node(self.usual), "reach": self._by_node(reach)}

    def recall(
        self, progress: Progress, query: Query, states: NodeStates
    ) -> tuple[list[int], Array, Array]:
        """Each node's last counted round, the power that it holds, and that of the kept round."""
        versions = [states.recall(node, progress.rounds(node, query)) for node in self._nodes]
        rounds = [version.round for version in versions]
        both = np.concatenate(
            [
                arrays["power"] if round else np.stack([self.usual.T[own]] * 2, 1)
                for (round, arrays), own in zip(versions, self._slices, strict=True)
            ]
        )
        unchanged = np.repeat(rounds, np.diff(self._starts)) <= progress.kept
        kept = np.where(unchanged[:, None], both[:, HELD], both[:, KEPT])
        return rounds, np.ascontiguousarray(both[:, HELD].T), kept.T

    def respond(self, query: Query, states: NodeStates) -> Arrays:
        offer = query.parsed(Offer)
        push = offer.stride * query.arrays.get("price", np.zeros(0))
        fits = push.shape == (len(self.usual),) and np.abs(push).max() <= LARGEST_PUSH
        require(fits, "the price does not fit the day")
        bases, held, kept = self.recall(offer, query, states)
        # Falling back to an older round would set a node apart from its mate.
        stated = [offer.lost.get(node, query.round - 1) for node in self._nodes]
        require(bases == stated, "it has no schedule from the round that is said to have counted")
        power, wear = np.empty_like(held), np.empty(len(self.devices))
        for number, stores in enumerate(self._pieces):
            some = slice(number * DEVICES, (number + 1) * DEVICES)
            old, pull = held[:, some], offer.stride * stores.size * stores.wear
            power[:, some] = new = nearest(stores, old - push[:, None] * stores.size, pull)
            wear[some] = stores.worn(new) - stores.worn(old)
        both = np.stack([power.T, kept.T], 1).copy()
        owners = zip(self._nodes, bases, self._slices, strict=True)
        states.store(
            query.round, {node: (base, {"power": both[own]}) for node, base, own in owners}
        )
        return {"change": self._by_node(power - held), "wear": self._by_node(wear)}

    def _by_node(self, values: Array) -> Array:
        """Adds up [..., devices] to [k, ...]."""
        counts = np.diff(self._starts)
        if (counts == 1).all():
            return np.ascontiguousarray(values.T)
        totals = np.zeros((len(counts), *values.shape[:-1]))
        if (some := counts > 0).any():
            totals[some] = np.add.reduceat(values, self._starts[:-1][some], -1).T
        return totals
