"""Virtual time: what a run would take on nodes of the stated speeds and links.

Each node has one log-normal slowness for its training, and another for its link. Groups work side
by side, so a step takes as long as its slowest group, plus the time that its bytes take at the
busiest server.
"""

from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass

import numpy as np

from covey.aggregate.attempt import Attempt, Hider
from covey.aggregate.encoding import Ring
from covey.aggregate.plan import Manifest
from covey.aggregate.ways import WAYS
from covey.core.checkpoint import Line
from covey.core.link import Traffic
from covey.core.task import Query
from covey.core.wire import Array, Arrays

BYTES_A_MEGABIT = 125_000


class Clock:
    def __init__(self, manifest: Manifest, traffic: Traffic) -> None:
        job, self._traffic = manifest.job, traffic
        self._settings = settings = job.simulation
        draws = np.random.default_rng([job.training.seed, 2]).standard_normal(
            (2, len(manifest.names))
        )
        training, link = np.exp(settings.spread * draws)
        self.training: Array = training * (settings.seconds or 1.0)  # seconds, by node
        self._a_byte = link / (BYTES_A_MEGABIT * (settings.bandwidth or np.inf))
        leader = (
            settings.bandwidth if job.training.topology == "gossip" else settings.server_bandwidth
        )
        self._a_server_byte = 1 / (BYTES_A_MEGABIT * (leader or np.inf))
        self._now = self._told = 0.0
        self._told_bytes, self._root_bytes = traffic.up + traffic.down, 0
        self._step: Hashable = None
        self._lanes, self._servers = Counter[Hashable](), Counter[Hashable]()

    @property
    def now(self) -> float:
        self._close_step()
        return self._now

    def advance_to(self, time: float) -> None:
        self._now = max(self.now, time)

    def transfer(self, nodes: Array, size: float, trips: float) -> Array:
        """Seconds for each node to move so many bytes."""
        return np.asarray(size * self._a_byte[nodes] + 2 * trips * self._settings.latency)

    def spend(
        self, step: Hashable, lane: Hashable, seconds: float, server: Hashable, size: int
    ) -> None:
        """Work in one lane adds up, and the lanes of one step run side by side."""
        if step != self._step:
            self._close_step()
        self._step = step
        self._lanes[lane] += seconds  # type: ignore[assignment]
        self._servers[server] += size
        self._root_bytes += size * (server == ())

    def costs(self) -> Line:
        """Since it was last asked."""
        seconds, moved = self.now - self._told, self._traffic.up + self._traffic.down
        costs = {
            "clock": seconds,
            "bytes": moved - self._told_bytes,
            "root_bytes": self._root_bytes,
        }
        self._told, self._told_bytes, self._root_bytes = self._now, moved, 0
        return costs

    def _close_step(self) -> None:
        levels: dict[int, int] = {}  # a tree's are passed one after another
        for server, size in self._servers.items():
            depth = len(server) if isinstance(server, tuple) else 0
            levels[depth] = max(levels.get(depth, 0), size)
        self._now += (
            max(self._lanes.values(), default=0) + sum(levels.values()) * self._a_server_byte
        )
        self._now += 2 * self._settings.latency * max(len(levels) - 1, 0)
        self._lanes.clear()
        self._servers.clear()


@dataclass
class Timed:
    """A way of hiding whose attempts move the clock on."""

    hider: Hider
    clock: Clock
    manifest: Manifest
    traffic: Traffic
    _trained: Hashable = None

    def add(self, attempt: Attempt) -> Ring:
        before, asked = self.traffic.up + self.traffic.down, np.array(attempt.group.members)
        try:
            return self.hider.add(attempt)
        finally:
            self._charge(attempt, asked, self.traffic.up + self.traffic.down - before)

    def ask(self, query: Query, nodes: Collection[int]) -> dict[int, Arrays]:
        return self.hider.ask(query, nodes)

    def share_key(self) -> Collection[int]:
        return self.hider.share_key()

    def wait_for(self, nodes: Collection[int], seconds: float) -> set[int]:
        """Nodes that are waited for come back after a typical round."""
        if back := self.hider.wait_for(nodes, seconds):
            self.clock.advance_to(
                self.clock.now + float(np.median(self.clock.training[list(back)]))
            )
        return back

    def _charge(self, attempt: Attempt, asked: Array, size: int) -> None:
        job, query, first = self.manifest.job, attempt.query, attempt.group.members[0]
        nodes = np.array(attempt.present) if attempt.present else asked
        trips = WAYS[job.aggregation].round_trips
        seconds = self.clock.transfer(nodes, size / len(asked), trips)
        work = query.round, first
        if query.sampled and work != self._trained and job.training.topology != "buffered":
            seconds = seconds + self.clock.training[nodes]
            self._trained = work
        branch = self.manifest.branch(first)
        lane = branch if job.training.edge_rounds > 1 else first
        round = -(-query.round // job.training.edge_rounds) if query.sampled else query.round
        self.clock.spend((query.name, round), lane, float(seconds.max()), branch, size)
