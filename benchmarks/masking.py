"""One sum under the full protocol, in CPU time of all parties, beside Flower's SecAgg+."""

import time
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks.common import peer, report
from covey.aggregate.encoding import Part
from covey.core.job import Job
from covey.core.link import Traffic
from covey.core.task import TRAIN, Contribution, Query, Watcher, chunks
from covey.runtime.simulator import Outages, simulated_sum

ROUNDS, WEIGHT = 6, 256.0


class Fixed:
    """Nodes that need no training."""

    def __init__(self, updates):
        self.updates = updates

    def blocks(self, query, group):
        return chunks(group.nodes, 1)

    def contribute(self, query, block):
        (node,) = block.nodes
        parts = {"update": self.updates[node : node + 1], "weight": np.ones(1)}
        return Contribution(parts, np.full(1, WEIGHT))


def measure(nodes, size, dropouts):
    updates = 0.1 * np.random.default_rng(0).standard_normal((nodes, size), dtype="f4")
    parts, traffic = {"update": Part("update", (size,)), "weight": Part("statistic")}, Traffic()
    names, seconds = list(map(str, range(nodes))), []

    def drop(outages, attempt):  # each from another pair, which costs the most to recover
        outages.away = {unit[0] for unit in attempt.group.units[:dropouts]}

    with (
        patch.object(Outages, "draw", drop),
        simulated_sum(Job(), names, Fixed(updates), Watcher(), traffic, full_protocol=True) as sums,
    ):
        for round in range(1, ROUNDS + 1):
            query = Query(TRAIN, round, arrays={"model": np.zeros(size, "f4")})
            traffic.up, started = 0, time.process_time()
            total = sums.total(query, parts)
            mean = total.parts["update"] / total.parts["weight"]
            seconds.append(time.process_time() - started)
    error = abs(mean - updates[sorted(total.counted)].mean(0, dtype="f8")).max()
    return seconds[0], median(seconds[1:]), traffic.up / (nodes - dropouts) / size, error


def run():
    for nodes, size, threshold, dropouts, target in (
        (20, 1_000_000, 11, 2, 8),
        (50, 100_000, 30, 4, 40),
    ):
        theirs = peer("flower_secagg", nodes, size, nodes, threshold, dropouts)
        first, ours, sent, error = measure(nodes, size, dropouts)
        what, ratio = f"{nodes} x {size:,}, {dropouts} dropouts", theirs["seconds"] / ours
        figures = (
            f"{ours:.3f} CPU s, error {error:.1e}; Flower {theirs['seconds']:.2f} s, error "
            f"{theirs['max_error']:.1e}; {ratio:.1f}x"
        )
        report(what, figures, f"{target}x", ratio >= target)
        report(
            "  a job's first sum, which probes", f"{first:.3f} s; {theirs['seconds'] / first:.1f}x"
        )
        limit = ("4.1", sent <= 4.1) if size == 1_000_000 else ()
        report("  uploaded", f"{sent:.3f} bytes a value", *limit)
