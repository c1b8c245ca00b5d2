"""The coordinator's side of a sum: groups, scales and retries, whatever hides the values."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from covey.aggregate import scales
from covey.aggregate.attempt import SILENT, Attempt, Hider, ShortfallError
from covey.aggregate.encoding import TOO_LARGE, Part
from covey.aggregate.plan import Group, Plan
from covey.core.errors import DivergedError, StoppedError, listing, require
from covey.core.task import Query, Watcher
from covey.core.wire import Arrays

MAX_SCALES = 4  # versions of one sum that a node will help to unmask
MAX_WAITS = 5  # times that one sum waits for nodes that come back and leave again


@dataclass(frozen=True)
class Total:
    parts: Arrays
    counted: frozenset[int]


class Sum:
    def __init__(self, plan: Plan, hider: Hider, watcher: Watcher) -> None:
        self.plan, self._hider, self._watcher = plan, hider, watcher
        self.seen: dict[str, scales.Seen] = {}  # by query; a checkpoint must keep it
        self.preamble: dict[str, Any] = {}  # added to the header of every query
        self._numbers = itertools.count(1)

    def total(self, query: Query, parts: Mapping[str, Part]) -> Total:
        """The sum over the query's whole cohort."""
        totals = self.by_group(query, parts)
        first = next(totals)
        sums, counted = first.parts, set(first.counted)
        for total in totals:
            for name, values in total.parts.items():
                sums[name] += values
            counted |= total.counted
        return Total(sums, frozenset(counted))

    def by_group(self, query: Query, parts: Mapping[str, Part]) -> Iterator[Total]:
        query = replace(query, header=self.preamble | query.header)
        for group in self.plan.groups(query):
            yield self._sum_group(query, parts, group)

    def share_key(self) -> None:
        for _ in range(MAX_WAITS):
            if not (missed := self._hider.share_key()):
                return
            if not self._hider.wait_for(missed, self.plan.manifest.job.training.deadline):
                break
        raise self._stop(dict.fromkeys(missed, SILENT))

    def _sum_group(self, query: Query, parts: Mapping[str, Part], group: Group) -> Total:
        seen = self.seen.setdefault(query.name, {})
        attempt = Attempt(0, query, group, scales.predict(parts, seen, len(group.members)))
        if not query.sampled:
            attempt.counted = frozenset(group.members)
        deadline, waits, redone = None, 0, 0
        while True:
            try:
                attempt.countable()
            except ShortfallError:
                deadline = deadline or time.monotonic() + self.plan.manifest.job.training.deadline
                waits += 1
                self._wait(attempt, deadline - time.monotonic() if waits <= MAX_WAITS else 0)
            attempt = replace(attempt, number=next(self._numbers))
            try:
                ring = self._hider.add(attempt)
            except ShortfallError:
                continue
            counted, readings = attempt.counted or frozenset(), attempt.encoding.decode(ring)
            if any(math.isinf(reading.peak) for reading in readings.values()):
                raise DivergedError(f"At some site, {TOO_LARGE}.")
            better = scales.review(attempt.encoding, readings, len(counted), seen)
            if better is None:
                self._report_declines(attempt)
                return Total({name: reading.values for name, reading in readings.items()}, counted)
            redone += 1
            require(redone < MAX_SCALES, "the nodes' values keep changing within one sum")
            attempt.encoding = better

    def _wait(self, attempt: Attempt, seconds: float) -> None:
        """Invites the absent nodes again once some are back, if they could make a difference."""
        declined = {node: why for node, why in attempt.absent.items() if why == TOO_LARGE}
        try:
            replace(attempt, absent=declined).countable()
        except ShortfallError:
            raise DivergedError(f"At {self._sites(declined)}, {TOO_LARGE}.") from None
        if seconds <= 0 or not self._hider.wait_for(attempt.absent.keys() - declined, seconds):
            raise self._stop(attempt.absent)
        attempt.absent = declined

    def _report_declines(self, attempt: Attempt) -> None:
        if declined := {node: why for node, why in attempt.absent.items() if why == TOO_LARGE}:
            self._watcher.notice(
                f"Round {attempt.query.round} went on without {self._sites(declined)}: {TOO_LARGE}."
            )

    def _stop(self, absent: Mapping[int, str]) -> StoppedError:
        causes = [
            f"{self._sites({n: w for n, w in absent.items() if w == why})}: {why}"
            for why in dict.fromkeys(absent.values())
        ]
        return StoppedError(
            f"Too few sites are left for a sum ({'; '.join(causes)}). "
            "Once they are back, run the job again and it resumes."
        )

    def _sites(self, nodes: Mapping[int, str]) -> str:
        names = [self.plan.manifest.names[node] for node in sorted(nodes)]
        return f"site{'s' * (len(names) > 1)} {listing(names)}"
