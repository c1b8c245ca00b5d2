"""One masked sum under the full protocol, with the uploads kept as the coordinator gets them."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

from covey.aggregate.encoding import Part
from covey.aggregate.plan import Manifest, Plan
from covey.aggregate.sum import Sum
from covey.core.job import Job
from covey.core.link import SMALL, Traffic
from covey.core.states import MemoryStates
from covey.core.task import Block, Contribution, Query, Watcher
from covey.core.wire import Array, Message
from covey.crypto.identity import Identity
from covey.runtime.simulator import FullProtocol
from covey.runtime.workers import Workers


def overheard(counts: Array) -> tuple[dict[int, Array], Array]:
    """Each node's upload in words of 64 bits, and the total of `counts` [nodes, values]."""
    identities, names = [Identity() for _ in counts], tuple(map(str, range(len(counts))))
    plan = Plan(Manifest(Job(), names, b"", tuple(identity.public for identity in identities)))
    with (
        closing(Workers(_Holding(counts), 1, MemoryStates())) as workers,
        closing(_Tapped(plan, identities, workers, Traffic(), Watcher())) as protocol,
    ):
        protocol.uploads = {}
        parts = {"counts": Part("count", counts.shape[1:])}
        total = Sum(plan, protocol, Watcher(), {}).total(Query("counts"), parts)
        return protocol.uploads, total.parts["counts"]


@dataclass(frozen=True)
class _Holding:
    counts: Array

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        return [list(block.nodes)]

    def contribute(self, query: Query, block: Block) -> Contribution:
        return Contribution.stack([{"counts": self.counts[node]} for node in block.nodes])


class _Tapped(FullProtocol):
    uploads: dict[int, Array]

    def exchange(
        self, requests: Mapping[int, Message], most: int = SMALL
    ) -> Iterator[tuple[int, Message]]:
        for node, reply in super().exchange(requests, most):
            if requests[node].kind == self.way.upload:
                self.uploads[node] = reply.arrays["wide"].copy()
            yield node, reply
