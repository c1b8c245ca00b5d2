"""The ways to hide a sum, by their name in `privacy.aggregation`."""

from collections.abc import Collection
from dataclasses import dataclass

from covey.aggregate import masked, plain, shared_key
from covey.aggregate.aided import paillier, shared
from covey.aggregate.attempt import Attempt
from covey.aggregate.encoding import Ring
from covey.aggregate.plan import Manifest
from covey.aggregate.trust import credit
from covey.core.link import Link
from covey.core.task import Query
from covey.core.wire import Arrays

WAYS = {"masked": masked.WAY, "plain": plain.WAY, "shared": shared.WAY, "paillier": paillier.WAY}


@dataclass(frozen=True)
class OverLink:
    """Runs the job's way of hiding in full, over any link."""

    link: Link
    manifest: Manifest

    def add(self, attempt: Attempt) -> Ring:
        way = WAYS[self.manifest.job.privacy.aggregation]
        return way.lead(self.link, self.manifest, attempt)

    def ask(self, query: Query, nodes: Collection[int]) -> dict[int, Arrays]:
        replies = self.link.exchange(dict.fromkeys(nodes, credit.request(query)))
        return {node: reply.arrays for node, reply in replies if reply.kind == "answer"}

    def share_key(self) -> Collection[int]:
        return shared_key.lead(self.link, self.manifest)

    def wait_for(self, nodes: Collection[int], seconds: float) -> set[int]:
        return self.link.wait_for(nodes, seconds)
