"""The coordinator's side of a sum: groups, scales and retries, whatever hides the values."""

import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from covey.aggregate import scales
from covey.aggregate.attempt import SILENT, Attempt, Held, Hider, ShortfallError
from covey.aggregate.encoding import TOO_LARGE, Part, Ring
from covey.aggregate.noising import Noise, add_noise, noise_for, stream_for
from covey.aggregate.plan import Group, Plan
from covey.aggregate.trail import Trail
from covey.aggregate.trust.claims import REFUSED, claims_for
from covey.core.checkpoint import Checkpoint, Line, Memory
from covey.core.errors import DivergedError, StoppedError, listing, require
from covey.core.logbook import Phase, open_logbook
from covey.core.task import Query, Watcher
from covey.core.tracking import Tracked
from covey.core.wire import Arrays
from covey.crypto.keys import new_secret

MAX_SCALES = 4  # versions of one sum that a node will help to unmask
MAX_WAITS = 10  # times that one sum waits for nodes that come back and leave again
REDO_SECONDS = 10.0  # that a training sum waits for the very nodes that it was published for
EVALUATE = "evaluate"
# By a query's name. Any other sum belongs to the phase that it is asked in.
PHASES: dict[str, Phase] = {
    **dict.fromkeys((EVALUATE, "loss", "metrics", "personal", "validate"), "scoring"),
    **dict.fromkeys(("span", "cover", "ready"), "agreeing"),
}


class LostRoundError(StoppedError):
    """A published training sum had to be redone, and some of its nodes have left since."""


@dataclass(frozen=True)
class Total:
    parts: Arrays
    counted: frozenset[int]
    deviation: float = 0.0  # of the privacy noise in each value
    held: Held | None = None


def added(totals: Iterator[Total]) -> Total | None:
    if (first := next(totals, None)) is None:
        return None
    sums, counted, deviation = dict(first.parts), set(first.counted), first.deviation
    for total in totals:
        for name, values in total.parts.items():
            sums[name] = np.add(sums[name], values, dtype=np.result_type(values, np.int64))
        counted |= total.counted
        deviation = math.hypot(deviation, total.deviation)
    return Total(sums, frozenset(counted), deviation)


class Sum:
    def __init__(self, plan: Plan, hider: Hider, watcher: Watcher, memory: Memory) -> None:
        """`memory` lets a restarted coordinator keep to what the nodes' journals hold it to."""
        self.plan, self._hider, self._watcher, self.memory = plan, hider, watcher, memory
        self.seen: dict[str, scales.Seen] = {}  # by query; a checkpoint must keep it
        self.preamble: dict[str, Any] = {}  # added to the header of every query
        memory["starts"] = starts = memory.get("starts", 0) + 1
        self._numbers = itertools.count(starts << 32)
        self.patient = True  # whether a sum waits for nodes that are away
        self.validation: Any = None  # what contributions are scored against; see `trust.credit`
        self.refused: set[int] = set()  # whose proofs failed, since this was last emptied
        self.clock: Callable[[], Line] | None = None  # what a simulated round has cost
        self.trail: Trail | None = None  # of a run that has a ledger
        self.scored: Arrays = {}  # the totals behind the latest scores
        self.logbook = open_logbook()
        self.logbook.plan = plan

    def conduct(self, step: Callable[[Checkpoint], Line], state: Checkpoint) -> Line:
        """Takes one round. A topology may do more around the algorithm's `step`."""
        return step(state)

    @contextmanager
    def optional(self, last: bool) -> Iterator[None]:
        """For sums that the run can do without. It leaves the block if a node is away."""
        before, self.patient = self.patient, False
        try:
            with suppress(StoppedError):
                yield
        finally:
            self.patient = before

    @cached_property
    def _secret(self) -> bytes:
        """For the coordinator's own noise.

        It outlives a crash, so that a redone sum is the same.
        """
        self.memory["noise"] = secret = self.memory.get("noise", None) or new_secret().hex()
        return bytes.fromhex(secret)

    def total(self, query: Query, parts: Mapping[str, Part]) -> Total:
        """The sum over the query's whole cohort."""
        with self._phase_of(query):
            total = added(self.by_group(query, parts))
        if total is None:
            raise LostRoundError(f"Sites kept leaving round {query.round}. Run the job again.")
        if query.name == EVALUATE:
            self.scored = total.parts
        return total

    def by_group(self, query: Query, parts: Mapping[str, Part]) -> Iterator[Total]:
        query = replace(query, header=self.preamble | query.header)
        return self._each(query, parts, self.plan.groups(query))

    def _each(
        self, query: Query, parts: Mapping[str, Part], groups: list[Group]
    ) -> Iterator[Total]:
        work = f"{self._phase(query)}: {query.name}" if not query.sampled else "this round"
        for group in Tracked(self._watcher, work, groups):
            try:
                yield self._sum_group(query, parts, group)
            except StoppedError as error:
                if not isinstance(error, LostRoundError) and (self.patient or not query.sampled):
                    raise
                self._watcher.notice(f"Round {query.round} lost a group's sum. {error}")

    def _phase(self, query: Query) -> Phase:
        return PHASES.get(query.name, self.logbook.phase)

    def _phase_of(self, query: Query) -> AbstractContextManager[None]:
        return self.logbook.during(self._phase(query))

    def of_group(
        self, query: Query, parts: Mapping[str, Part], group: Group, patient: bool
    ) -> Total:
        before, self.patient = self.patient, self.patient and patient
        try:
            return self._sum_group(
                replace(query, header=self.preamble | query.header), parts, group
            )
        finally:
            self.patient = before

    def ask(self, query: Query, nodes: Collection[int], patient: bool) -> dict[int, Arrays]:
        """Each node's own answer, in the clear. A node answers only what its job provides for."""
        with self.logbook.during("scoring"):
            found, deadline = self._hider.ask(query, nodes), self._deadline()
            for _ in range(MAX_WAITS * patient):
                owed = set(nodes) - found.keys()
                if owed and (back := self._await_any(owed, deadline)):
                    found |= self._hider.ask(query, back)
        return found

    def share_key(self) -> None:
        deadline, waits = None, 0
        with self.logbook.during("agreeing"):
            while missed := set(self._hider.share_key()):
                deadline, waits = deadline or self._deadline(), waits + 1
                while missed:
                    if waits > MAX_WAITS or not (back := self._await_any(missed, deadline)):
                        raise self._stop(dict.fromkeys(missed, SILENT))
                    missed -= back

    def _sum_group(self, query: Query, parts: Mapping[str, Part], group: Group) -> Total:
        # Under a robust rule, one group's absurd values must not set the scale for the rest.
        own = f" {group.members[0]}" * self.plan.guards(query)
        seen = self.seen.setdefault(query.name + own, {})
        nodes, noise = len(group.members), noise_for(self.plan, query, group, parts)
        bits = self.plan.manifest.job.bits_for(query.sampled)
        if claims := claims_for(self.plan.manifest, query, parts, nodes, noise):
            encoding = claims.encoding
        elif noise:
            encoding = noise.encoding(parts, nodes, query.round, bits)
        else:
            encoding = scales.predict(parts, seen, nodes, group.wraps)
            encoding = scales.compress(encoding, seen, bits, query.round) if bits else encoding
        attempt = Attempt(0, query, group, encoding, noise=noise, claims=claims)
        if query.sampled:
            self._recall_published(attempt)
        else:
            attempt.counted = frozenset(group.members)
        deadline, redo_by, waits, redone = None, None, 0, 0
        if self.trail:
            self.trail.unfinished += 1
        while True:
            if not attempt.can_finish():
                deadline, waits = deadline or self._deadline(), waits + 1
                if query.sampled and replace(attempt, counted=None).can_finish():
                    redo_by = redo_by or min(deadline, time.monotonic() + REDO_SECONDS)
                    self._wait_or_skip(attempt, redo_by if waits <= MAX_WAITS else 0)
                else:
                    self._wait(attempt, deadline if waits <= MAX_WAITS else 0)
            attempt = replace(attempt, number=next(self._numbers))
            try:
                with self._phase_of(query):
                    ring = self._hider.add(attempt)
            except ShortfallError:
                continue
            finally:
                self._note_absent(attempt.absent)
            counted = attempt.counted or frozenset()
            if noise:
                return self._noted(attempt, self._noised_total(attempt, noise, ring))
            readings = attempt.encoding.decode(ring)
            if any(math.isinf(reading.peak) for reading in readings.values()):
                raise DivergedError(f"At some site, {TOO_LARGE}.")
            better = (
                None if claims else scales.review(attempt.encoding, readings, len(counted), seen)
            )
            if better is None:
                self._report_declines(attempt)
                if bits:
                    scales.note_spreads(readings, seen)
                values = {name: reading.values for name, reading in readings.items()}
                return self._noted(attempt, Total(values, counted, held=attempt.held))
            redone += 1
            require(redone < MAX_SCALES, "the nodes' values keep changing within one sum")
            attempt.encoding = better

    def _note_absent(self, absent: Mapping[int, str]) -> None:
        manifest = self.plan.manifest
        self.refused |= {node for node, why in absent.items() if why == REFUSED}
        self.logbook.lose(
            manifest.names[node] if node < len(manifest.names) else str(manifest.collaborator)
            for node, why in absent.items()
            if why != REFUSED
        )

    def _noted(self, attempt: Attempt, total: Total) -> Total:
        if self.trail:
            self.trail.note(attempt)
        return total

    def _noised_total(self, attempt: Attempt, noise: Noise, ring: Ring) -> Total:
        stream = stream_for(self._secret, attempt.query, attempt.group)
        add_noise(attempt.encoding.unpacked(ring), noise.coordinator, stream)
        readings, counted = attempt.encoding.decode(ring), attempt.counted or frozenset()
        if any(reading.overflow for reading in readings.values()):
            raise LostRoundError("It outgrew compression.bits, and a private sum is never redone.")
        values = {name: reading.values for name, reading in readings.items()}
        return Total(values, counted, noise.deviation(len(counted)))

    def _recall_published(self, attempt: Attempt) -> None:
        """Only the round in hand can be redone, so only its sets are kept."""
        group, round = str(attempt.group.members[0]), attempt.query.round
        noted = self.memory.get("published", {})
        noted = noted if noted.get("round") == round else {"round": round}

        def note(counted: frozenset[int]) -> None:
            self.memory["published"] = noted | {group: sorted(counted)}

        attempt.before_publishing = note
        if group in noted:
            attempt.counted = frozenset(noted[group])

    def _wait(self, attempt: Attempt, deadline: float) -> None:
        """Invites absent nodes again as they come back, until there are enough."""
        declined = {node: why for node, why in attempt.absent.items() if why == TOO_LARGE}
        if not replace(attempt, absent=declined).can_finish():
            raise DivergedError(f"At {self._sites(declined)}, {TOO_LARGE}.")
        refused = {node: why for node, why in attempt.absent.items() if why == REFUSED}
        declined |= refused  # asking again would give the same answer
        if not replace(attempt, absent=declined).can_finish():
            if attempt.query.sampled and self.plan.manifest.job.cohort:
                raise LostRoundError(f"Too few sites are left without {self._sites(declined)}.")
            raise self._stop(declined)
        while not attempt.can_finish():
            if not (back := self._await_any(attempt.absent.keys() - declined, deadline)):
                absent = attempt.absent.items()
                raise self._stop({node: attempt.excuses.get(node, why) for node, why in absent})
            attempt.absent = {node: why for node, why in attempt.absent.items() if node not in back}

    def _wait_or_skip(self, attempt: Attempt, deadline: float) -> None:
        """Enough nodes are here for a new round, so one that left need not stop the run."""
        try:
            self._wait(attempt, deadline)
        except StoppedError:
            gone = [node for node in attempt.counted or () if node in attempt.absent]
            raise LostRoundError(f"It could not be redone without {self._sites(gone)}.") from None

    def _await_any(self, nodes: Collection[int], deadline: float) -> set[int]:
        """Past the deadline none is back, or a node that is only slow would be asked for ever."""
        if (seconds := deadline - time.monotonic()) <= 0:
            return set()
        if back := self._hider.wait_for(nodes, 0):
            return back
        self._watcher.notice(f"Waiting up to {seconds:.0f} s for {self._sites(nodes)}.")
        with self.logbook.during("waiting"):
            return self._hider.wait_for(nodes, seconds)

    def _deadline(self) -> float:
        return time.monotonic() + self.plan.manifest.job.training.deadline * self.patient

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
        aidless = len(self.plan.manifest.names) in absent
        what = "A sum cannot be finished" if aidless else "Too few sites are left for a sum"
        return StoppedError(
            f"{what} ({'; '.join(causes)}). Once they are back, run the job again and it resumes."
        )

    def _sites(self, nodes: Collection[int]) -> str:
        manifest = self.plan.manifest
        names = [manifest.names[node] for node in sorted(nodes) if node < len(manifest.names)]
        sites = [f"site{'s' * (len(names) > 1)} {listing(names)}"] * bool(names)
        collaborator = [f"the collaborator {manifest.collaborator!r}"] * (len(names) < len(nodes))
        return " and ".join(sites + collaborator)
