"""One peer. It is a site to whoever leads, and leads a round when its turn comes.

A round has one leader. If that one is lost, so is the round: the next peer claims a later number,
and goes on from the latest checkpoint that anyone has. Sites hold every leader to the usual rules,
so a race between two can waste a round, and cannot reveal more.
"""

import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from covey.aggregate.encoding import Part
from covey.aggregate.plan import Manifest, Plan
from covey.aggregate.sum import LostRoundError, Sum, Total
from covey.aggregate.topologies.mixing import MixingSum, Step, mixed, neighbours
from covey.aggregate.ways import OverLink
from covey.core.checkpoint import Checkpoint, Line
from covey.core.errors import StoppedError, UserError, listing, require
from covey.core.link import SMALL
from covey.core.task import Query, Watcher
from covey.core.wire import Arrays, Message, decode, parsed
from covey.runtime.deployment.attendant import Attendant
from covey.runtime.deployment.state import Notes
from covey.runtime.gossip.mesh import Mesh
from covey.runtime.gossip.record import PeerRecord, TurnOverError
from covey.runtime.network.dialer import Request
from covey.runtime.network.link import NetworkLink
from covey.runtime.run_folder import Record

POLL_SECONDS = 0.25
STATUS_SECONDS = 10.0
MUSTER_SECONDS = 5.0  # that a peer gives the others to dial it, before it counts them as lost
LINGER_SECONDS = 10.0  # that a peer that mixes waits for the others to fetch its last model
COORDINATORS = ("offer", "roster", "start", "end")  # requests that no peer may make

Lead = Callable[[Sum, Record, Watcher], None]
Round = Annotated[int, Field(ge=0, lt=2**30)]


class _Status(BaseModel):
    round: Round = 0  # of its checkpoint; in a request for a model, the one that is wanted
    claimed: Round = 0  # the highest that it knows anyone to have begun
    leading: bool = False


class Peer:
    def __init__(
        self,
        name: str,
        manifest: Manifest,
        mesh: Mesh,
        attendant: Attendant,
        record: PeerRecord,
        notes: Notes,
        watcher: Watcher,
    ) -> None:
        self._me, self._manifest, self._plan = manifest.names.index(name), manifest, Plan(manifest)
        self._mesh, self._attendant, self._record = mesh, attendant, record
        self._notes, self._watcher, self._job = notes, watcher, manifest.job
        self._site_lock, self._claim_lock, self._leading = threading.Lock(), threading.Lock(), False
        self._round = record.checkpoint.round  # on disk, which a turn in progress is ahead of
        self._inbox: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()
        self._models: dict[int, Arrays] = {}  # its own, as it shows them to its neighbours
        self._fetched: set[str] = set()  # those that have had its last one
        self.halted = False  # for good, by a fault that joining again would not mend

    def run(self, lead: Lead) -> None:
        self._mesh.open(self._answer)
        away, ends = set(self._manifest.names), time.monotonic() + MUSTER_SECONDS
        while away and (back := self._mesh.board.wait_for(away, ends - time.monotonic())):
            away -= back
        state = self._record
        while not (state.checkpoint.done or (self._job.mixes and state.checkpoint.round)):
            if self._await_turn():
                self._take_turn(lead)
        if not state.checkpoint.done:
            self._mix(lead)

    def _await_turn(self) -> bool:
        """False if the checkpoint has moved on in the meantime."""
        names, ends = self._manifest.names, time.monotonic() + self._job.training.deadline
        while not self._receive(0):
            statuses = self._poll()
            if (
                newest := max(statuses, key=lambda n: statuses[n].round, default=None)
            ) and statuses[newest].round > self._round:
                for _, reply in self._ask(
                    [newest], Message("fetch"), self._mesh.most, self._job.training.deadline
                ):
                    self._inbox.put(reply.array("saved", "|u1", -1).tobytes())
            elif any(status.leading for status in statuses.values()):
                ends = time.monotonic() + self._job.training.deadline
            elif 2 * len(statuses) > len(names):  # or two halves of a cut network could both go on
                first = self._record.checkpoint.notes.get("leader", 0)
                if min((names.index(name) - first) % len(names) for name in statuses) == (
                    self._me - first
                ) % len(names):
                    self._claim(max(status.claimed for status in statuses.values()))
                    return True
            if time.monotonic() > ends:
                absent = [name for name in names if name not in statuses]
                raise StoppedError(
                    f"Too few peers are left, without {listing(absent)}. Once they are back, join "
                    f"again. To give the run up, delete {self._record.path}."
                )
            if self._receive(POLL_SECONDS):
                break
        return False

    def _take_turn(self, lead: Lead) -> None:
        record, round = self._record, max(self._notes.get("claimed", 0), self._round) + 1
        self._leading, record.last_round = True, round
        try:
            self._claim(round)
            self._poll(round)
            notes = record.checkpoint.notes
            notes["leader"] = (self._me + 1) % len(self._manifest.names)
            memory = notes["memory"] = notes.get("memory", {}) | {"starts": round - 1}
            sums = _Turn(self._plan, self._hider(), self._watcher, memory)
            sums.round = round
            lead(sums, record, self._watcher)
        except TurnOverError:
            self._round = record.checkpoint.round
            self._watcher.round(record.history[-1], self._job.rounds)
            saved = {"saved": np.frombuffer(record.saved(), np.uint8)}
            others = [name for node, name in enumerate(self._manifest.names) if node != self._me]
            self._leading = False
            list(
                self._ask(
                    others, Message("handover", arrays=saved), SMALL, self._job.training.deadline
                )
            )
        except StoppedError:
            if not any(status.claimed > round for status in self._poll().values()):
                raise
            record.rewind()  # another peer has taken over
        except UserError:
            self.halted = True
            list(self._ask(self._manifest.names, Message("halt"), SMALL, STATUS_SECONDS))
            raise
        finally:
            self._leading, record.last_round = False, None

    def _mix(self, lead: Lead) -> None:
        self._notes["starts"] = max(self._notes.get("starts", 0), self._notes.get("claimed", 0))
        sums = _Mixing(self._plan, self._hider(), self._watcher, self._notes)
        sums.peer, sums.exchange = self._me, self._exchange
        lead(sums, self._record, self._watcher)
        ends = time.monotonic() + LINGER_SECONDS
        while self._mesh.board.connected() - self._fetched and time.monotonic() < ends:
            time.sleep(POLL_SECONDS / 5)

    def _exchange(self, round: int, own: Arrays) -> list[Arrays]:
        """The models of those neighbours that can be reached, in the roster's order."""
        self._models = {r: m for r, m in self._models.items() if r == round - 1} | {round: own}
        names = [self._manifest.names[peer] for peer in neighbours(self._manifest, round)[self._me]]
        found, ends = dict[str, Arrays](), time.monotonic() + self._job.training.deadline
        shapes = {name: array.shape for name, array in own.items()}
        request = Message("model", {"round": round})
        while (
            owed := self._mesh.board.connected().intersection(names) - found.keys()
        ) and time.monotonic() < ends:
            self._receive(0)
            for name, reply in self._ask(owed, request, self._mesh.most, ends - time.monotonic()):
                fits = {n: a.shape for n, a in reply.arrays.items()} == shapes
                if fits and all(
                    np.isfinite(a).all() or not np.isfinite(own[n]).all()
                    for n, a in reply.arrays.items()
                ):
                    found[name] = reply.arrays
            time.sleep(0 if owed <= found.keys() else POLL_SECONDS / 10)
        if absent := [name for name in names if name not in found]:
            self._watcher.notice(f"Round {round} goes without the models of {listing(absent)}.")
        return [found[name] for name in names if name in found] or [own]

    def _receive(self, seconds: float) -> bool:
        """Whether a later checkpoint has come."""
        if self._mesh.failure:
            raise self._mesh.failure
        try:
            saved = self._inbox.get(timeout=seconds) if seconds else self._inbox.get_nowait()
        except queue.Empty:
            return False
        if isinstance(saved, Exception):
            raise saved
        if self._job.mixes and self._round:  # each has its own from then on
            return False
        if line := self._record.adopt(saved):
            self._round = self._record.checkpoint.round
            self._watcher.round(line, self._job.rounds)
        return bool(line)

    def _answer(self, asker: str, request: Request) -> Message:
        message = decode(request.data)
        match message.kind:
            case "status":
                self._claim(parsed(_Status, message.header).claimed)
                own = _Status(
                    round=self._round, claimed=self._notes.get("claimed", 0), leading=self._leading
                )
                return Message("agreed", own.model_dump())
            case "fetch":
                return Message(
                    "agreed", arrays={"saved": np.frombuffer(self._record.saved(), np.uint8)}
                )
            case "handover":
                self._inbox.put(message.array("saved", "|u1", -1).tobytes())
            case "halt":
                self.halted = True
                self._inbox.put(
                    StoppedError(
                        f"Peer {asker!r} found a fault in the job or the data, and stopped the run."
                    )
                )
            case "model":
                require(self._job.mixes, "the job does not mix models")
                round, models = parsed(_Status, message.header).round, self._models
                later = [own for kept, own in sorted(models.items()) if kept >= round]
                self._fetched |= {asker} if later and round >= self._job.rounds else set()
                return Message("agreed", arrays=later[0] if later else {})
            case kind:
                require(kind not in COORDINATORS, "a peer may not ask that")
                with self._site_lock:
                    return self._attendant.handle(
                        request.run, request.data, request.superseded.is_set
                    )
        return Message("agreed")

    def _claim(self, round: int) -> None:
        with self._claim_lock:
            if round > self._notes.get("claimed", 0):
                self._notes["claimed"] = round

    def _poll(self, claimed: int = 0) -> dict[str, _Status]:
        names, request = self._mesh.board.connected(), Message("status", {"claimed": claimed})
        return {
            name: parsed(_Status, reply.header)
            for name, reply in self._ask(names, request, SMALL, STATUS_SECONDS)
        }

    def _ask(
        self, names: Collection[str], request: Message, most: int, seconds: float
    ) -> Iterator[tuple[str, Message]]:
        replies = self._mesh.board.exchange(dict.fromkeys(names, request), seconds, most)
        return ((name, reply) for name, reply in replies if reply.kind == "agreed")

    def _hider(self) -> OverLink:
        def lose(names: list[str], reason: str) -> None:
            self._watcher.notice(f"{listing(names)} dropped out: {reason}.")

        link = NetworkLink(
            self._mesh.board, self._manifest.names, self._job.training.deadline, lose
        )
        return OverLink(link, self._manifest)


class _Turn(Sum):
    round: int

    def by_group(self, query: Query, parts: Mapping[str, Part]) -> Iterator[Total]:
        if query.sampled and query.round < self.round:
            raise LostRoundError("Its leader was lost.")
        return super().by_group(query, parts)


class _Mixing(MixingSum):
    peer: int
    exchange: Callable[[int, Arrays], list[Arrays]]

    def share_key(self) -> None:
        """It would serve no sum, and wait for each peer that is training its next round."""
        if "peer" in self.preamble:
            raise StoppedError("Peers that mix share no sums.")
        super().share_key()

    def conduct(self, step: Step, state: Checkpoint) -> Line:
        line = self.alone(self.peer, step, state)
        models = self.exchange(state.round, state.arrays.get("weights", state.arrays["kept"]))
        state.arrays["weights"] = state.arrays["kept"] = mixed(models)
        return line | {"nodes": len(models)}
