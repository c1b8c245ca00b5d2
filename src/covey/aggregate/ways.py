"""The ways to hide a sum, by their name in `privacy.aggregation`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from covey.aggregate import plain, shared_key
from covey.aggregate.attempt import Attempt
from covey.aggregate.encoding import Ring
from covey.aggregate.masked import follow as masked_follow
from covey.aggregate.masked import lead as masked_lead
from covey.aggregate.member import Member
from covey.aggregate.plan import Manifest
from covey.core.link import Exchange, Link, Traffic
from covey.core.wire import Message


class Way(NamedTuple):
    lead: Callable[[Link, Manifest, Attempt], Ring]
    follow: Callable[[Member, Message], Exchange]
    overhead: Callable[[Attempt, int], Traffic] = lambda attempt, advertised: Traffic()


WAYS = {
    "masked": Way(masked_lead.lead, masked_follow.follow, masked_lead.overhead),
    "plain": Way(plain.lead, plain.follow),
}


@dataclass(frozen=True)
class OverLink:
    """Runs the job's way of hiding in full, over any link."""

    link: Link
    manifest: Manifest

    def add(self, attempt: Attempt) -> Ring:
        way = WAYS[self.manifest.job.privacy.aggregation]
        return way.lead(self.link, self.manifest, attempt)

    def share_key(self) -> Collection[int]:
        return shared_key.lead(self.link, self.manifest)

    def wait_for(self, nodes: Collection[int], seconds: float) -> set[int]:
        return self.link.wait_for(nodes, seconds)
