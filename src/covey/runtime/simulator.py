"""Runs every node in this process, with the full protocol or without the masks that cancel.

Both share the plan, the encoding, the dropouts and the rules for going on or giving up, and they
give the same integer totals.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from covey.aggregate.attempt import SILENT, Attempt, Held, Hider
from covey.aggregate.encoding import TOO_LARGE, Ring
from covey.aggregate.journal import Journal
from covey.aggregate.member import Member
from covey.aggregate.noising import add_noise
from covey.aggregate.plan import Manifest, Plan, needs_collaborator
from covey.aggregate.sum import Sum
from covey.aggregate.topologies.tree import even_tree
from covey.aggregate.trust import credit
from covey.aggregate.trust.claims import REFUSED, Claims
from covey.aggregate.ways import WAYS, OverLink
from covey.core.crew import Crew, cores
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.link import SMALL, Traffic
from covey.core.logbook import open_logbook
from covey.core.states import MemoryStates, NodeStates
from covey.core.task import Contribution, Follower, Query, Watcher
from covey.core.wire import Arrays, Message, decode
from covey.crypto.identity import Identity
from covey.crypto.keys import digest, new_secret
from covey.privacy.noise import Stream
from covey.runtime.followers import as_the_job_asks
from covey.runtime.host import Host
from covey.runtime.policy import Policy
from covey.runtime.simulation import world
from covey.runtime.simulation.adding import Adder, Adding, Order
from covey.runtime.simulation.clock import Clock, Timed
from covey.runtime.simulation.topologies import Scene, Stale, online
from covey.runtime.simulation.verdicts import verdicts
from covey.runtime.workers import Computed, Workers

COLLABORATOR = "(collaborator)"  # a name that no deployed site can have


@contextmanager
def simulated_sum(
    job: Job,
    names: Sequence[str],
    follower: Follower,
    watcher: Watcher,
    traffic: Traffic,
    full_protocol: bool = False,
    states: NodeStates | None = None,
) -> Iterator[Sum]:
    identities = [Identity() for _ in names] if full_protocol else []
    randomness = digest(b"covey simulation", job.training.seed.to_bytes(8))
    manifest = Manifest(job, tuple(names), randomness, tuple(i.public for i in identities))
    if needs_collaborator(job):
        identities.append(own := Identity())
        manifest = replace(manifest, collaborator=COLLABORATOR, collaborator_key=own.public)
    if job.training.topology == "tree":
        manifest = replace(manifest, branches=even_tree(job, len(names)))
    plan, clock = Plan(manifest), Clock(manifest, traffic)
    follower = as_the_job_asks(follower, job, len(names))
    follower = Stale(follower) if job.training.topology == "buffered" else follower
    with ExitStack() as stack:
        workers, adder = _workers(job, follower, states or MemoryStates(), full_protocol, stack)
        hider: Hider = SkipMasks(job, workers, adder, traffic)
        if full_protocol:
            protocol = FullProtocol(plan, identities, workers, traffic, watcher)
            hider = stack.enter_context(closing(protocol))
        timed = job.simulation.timed or job.training.topology != "star"
        hider = Timed(hider, clock, manifest, traffic) if timed else hider
        sums = Scene(plan, hider, watcher, clock, traffic).sums(follower)
        sums.clock = clock.costs if timed else None
        yield sums


def _workers(
    job: Job, follower: Follower, states: NodeStates, full_protocol: bool, stack: ExitStack
) -> tuple[Workers, Adder]:
    """Under `torchrun`, every process but the first does all of its work in here."""
    if not world.sharing.get():
        workers = stack.enter_context(closing(Workers(follower, job.simulation.workers, states)))
        return workers, Adding(workers)
    if (
        full_protocol
        or job.training.topology == "buffered"
        or job.trust.contributions
        or job.proves
    ):
        raise UserError(
            "The full protocol, buffered rounds, norm proofs and contributions run in one "
            "process. Leave torchrun out."
        )
    from covey.runtime.simulation import ranks  # it needs PyTorch

    lent, count = ranks.Lent(), job.simulation.workers or max(cores() // world.neighbours(), 1)
    workers = stack.enter_context(
        closing(Workers(follower, count, lent if world.rank() else states))
    )
    # A client has state of its own, so it always runs in the same process.
    workers.takes = lambda index, block: (
        (block[0] if job.kind == "client" else index) % world.size() == world.rank()
    )
    if world.rank():
        ranks.assist(Adding(workers), lent)
        raise world.AssistedError
    return workers, ranks.Spread(Adding(workers), states)


class Outages:
    """Nodes that leave a training round just before they upload, the costliest moment.

    Those that are offline are never asked.
    They stay away for that sum, unless it cannot go on and the coordinator waits for them.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._share, self._seed = job, job.simulation.dropout, job.training.seed
        self._drawn_for: tuple[Query, tuple[int, ...]] | None = None
        self.away: set[int] = set()

    def draw(self, attempt: Attempt) -> None:
        query, members = attempt.query, attempt.group.members
        if self._drawn_for != (query, members):
            self._drawn_for, self.away = (query, members), set()
            if query.sampled and self._share:
                draws = np.random.default_rng([self._seed, query.round, min(members), 1])
                self.away = {node for node in members if draws.random() < self._share}
            if query.sampled and self._job.training.topology != "buffered":  # those have trained
                offline = set(members) - online(self._job, members, query.round)
                attempt.absent |= dict.fromkeys(offline, SILENT)
                self.away |= offline

    def wait_for(self, nodes: Collection[int], seconds: float) -> set[int]:
        """Simulated nodes are back at once, and nothing else ever returns."""
        back, self.away = self.away.intersection(nodes), set()
        return back


class SkipMasks:
    """The nodes' encodings, added as they are."""

    def __init__(self, job: Job, workers: Workers, adder: Adder, traffic: Traffic) -> None:
        self._workers = workers
        self._way, self._adder, self._traffic = job.privacy.aggregation, adder, traffic
        self._job, self._outages = job, Outages(job)
        self._shared_key: bytes | None = None

    def add(self, attempt: Attempt) -> Ring:
        self._outages.draw(attempt)
        invited = len(attempt.present)
        self._traffic.down += invited * attempt.opening(self._way).size()
        attempt.absent |= dict.fromkeys(self._outages.away, SILENT)
        if attempt.claims:
            self._judge(attempt, attempt.claims)
        hoped = attempt.group.whole(attempt.present) if attempt.counted is None else attempt.counted
        total = self._add(attempt, hoped)
        attempt.counted = attempt.countable()
        if attempt.counted != hoped:  # a node declined, and took its mate out with it
            total = self._add(attempt, attempt.counted)
        if noise := attempt.noise:  # the parties' noise adds up to this, so it is drawn at once
            variance = len(attempt.counted) * noise.node + noise.collaborator
            add_noise(attempt.encoding.unpacked(total), variance, Stream(new_secret()))
        overhead = WAYS[self._way].overhead(self._job, attempt, invited)
        self._traffic.up += len(attempt.present) * total.message().size() + overhead.up
        self._traffic.down += overhead.down
        return total

    def ask(self, query: Query, nodes: Collection[int]) -> dict[int, Arrays]:
        found = {
            node: {name: part[row] for name, part in answers.parts.items()}
            for block, answers in _computed(self._workers, query, sorted(nodes), None)
            for row, node in enumerate(block)
        }
        self._traffic.down += len(found) * credit.request(query).size()
        self._traffic.up += (
            len(found) * Message("answer", arrays=next(iter(found.values()), {})).size()
        )
        return found

    def share_key(self) -> Collection[int]:
        self._shared_key = new_secret()
        return ()

    def wait_for(self, nodes: Collection[int], seconds: float) -> set[int]:
        return self._outages.wait_for(nodes, seconds)

    def _judge(self, attempt: Attempt, claims: Claims) -> None:
        scored = bool(self._job.trust.contributions)
        found = verdicts(self._workers, attempt, claims, self._shared_key, keep=scored)
        attempt.absent |= dict.fromkeys(found.declined, TOO_LARGE)
        judged = attempt.countable()  # only uploads that could count are verified
        attempt.absent |= dict.fromkeys(judged & found.refused, REFUSED)
        if scored:
            values = {node: found.values[node] for node in attempt.countable()}
            attempt.held = Held(attempt.encoding, values, None)

    def _add(self, attempt: Attempt, counted: frozenset[int]) -> Ring:
        members, encoding = attempt.group.members, attempt.encoding
        order = Order(attempt.query, members, counted, encoding, attempt.noise, self._shared_key)
        total, declined = self._adder.add(order)
        attempt.absent.update(dict.fromkeys(declined, TOO_LARGE))
        return total


class FullProtocol:
    """A link to a host for each node. Every key, share, signature, mask and byte is real.

    The group's values are still computed in blocks, when its first node asks for them.
    """

    def __init__(
        self,
        plan: Plan,
        identities: Sequence[Identity],
        workers: Workers,
        traffic: Traffic,
        watcher: Watcher,
    ) -> None:
        self._plan, self._identities = plan, identities
        self._workers, self._traffic = workers, traffic
        self._crew, self._watcher = Crew(), watcher
        self._outages = Outages(plan.manifest.job)
        self._hosts: dict[int, Host] = {}
        self._rows: dict[tuple[bytes, int], Contribution] = {}
        self._protocol = OverLink(self, plan.manifest)
        self.way = WAYS[plan.manifest.job.privacy.aggregation]

    def add(self, attempt: Attempt) -> Ring:
        self._outages.draw(attempt)
        try:
            return self._protocol.add(attempt)
        finally:
            for node in attempt.group.members:
                self.host(node).rest()

    def ask(self, query: Query, nodes: Collection[int]) -> dict[int, Arrays]:
        sites = sorted(node for node in nodes if node < len(self._plan.manifest.names))
        self._rows = {
            (query.digest, n): own for n, own in _each(self._workers, query, sites, None).items()
        }
        return self._protocol.ask(query, nodes)

    def share_key(self) -> Collection[int]:
        return self._protocol.share_key()

    def exchange(
        self, requests: Mapping[int, Message], most: int = SMALL
    ) -> Iterator[tuple[int, Message]]:
        last, data = None, b""
        for node, request in requests.items():
            if request is not last:  # a broadcast is encoded once
                last, data = request, request.encode()
            self._traffic.down += len(data)
            if node in self._outages.away and request.kind == self.way.upload:
                continue
            reply = self.host(node).handle(data).encode()
            self._traffic.up += len(reply)
            yield node, decode(reply)
        open_logbook().answered()

    def wait_for(self, nodes: Collection[int], seconds: float) -> set[int]:
        return self._outages.wait_for(nodes, seconds)

    def host(self, node: int) -> Host:
        if node not in self._hosts:
            manifest = self._plan.manifest
            journal, contribute = Journal(manifest.digest), partial(self._contribute, node)
            member = Member(node, self._identities[node], self._plan, journal, contribute)
            member.crew, member.watcher = self._crew, self._watcher
            self._hosts[node] = Host(member, Policy.consenting_to(manifest.job))
        return self._hosts[node]

    def close(self) -> None:
        for host in self._hosts.values():
            host.close()

    def _contribute(self, node: int, query: Query, shared_key: bytes | None) -> Contribution:
        if (query.digest, node) not in self._rows:
            group = next(group for group in self._plan.groups(query) if node in group.members)
            rows = _each(self._workers, query, group.members, shared_key)
            self._rows = {(query.digest, member): own for member, own in rows.items()}
        return self._rows[query.digest, node]


def _each(
    workers: Workers, query: Query, nodes: Sequence[int], key: bytes | None
) -> dict[int, Contribution]:
    blocks = _computed(workers, query, nodes, key)
    return {node: found.row(row) for block, found in blocks for row, node in enumerate(block)}


def _computed(workers: Workers, query: Query, nodes: Sequence[int], key: bytes | None) -> Computed:
    for computed in workers.run(query, nodes, key, list) if nodes else ():
        yield from computed
