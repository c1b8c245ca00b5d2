"""Runs a task's lead over the network, and sees that every member hears how it ended."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from covey.aggregate.attempt import reason_in
from covey.aggregate.plan import Manifest, Plan, buffer_sizes, needs_collaborator
from covey.aggregate.sum import Sum
from covey.core.checkpoint import Line
from covey.core.errors import CoveyError, StoppedError, UserError, listing
from covey.core.files import holding
from covey.core.job import Job
from covey.core.link import SMALL
from covey.core.task import Forwarding, Watcher
from covey.core.wire import Arrays, Message
from covey.runtime.deployment.branches import POLL_SECONDS, Branches
from covey.runtime.deployment.cosigning import Canvass
from covey.runtime.deployment.enlistment import (
    NO_ROWS,
    DeclinedError,
    EmptySitesError,
    Ending,
    Enlistment,
    digest_of,
)
from covey.runtime.deployment.federation import Federation, Party
from covey.runtime.deployment.home import STATE
from covey.runtime.deployment.leading import networked_sum
from covey.runtime.deployment.reception import Reception
from covey.runtime.deployment.state import Log, Notes
from covey.runtime.network.frames import RUN_BYTES
from covey.runtime.network.switchboard import GRACE, Board, Switchboard
from covey.runtime.run_folder import COORDINATOR, Record

MOST_PEERS = 64
UPKEEP_SECONDS = 1.0  # how soon a revocation takes hold, and `covey status` shows a change
DELIVERY_SECONDS = 20.0  # that a finished run waits for an absent site to fetch the model
RETURN_SECONDS = 5.0  # that a resumed run gives its sites to redial, so as to leave none out

Check = Callable[[Manifest], object]


@dataclass(frozen=True)
class Options:
    bind: str | None = None
    wait: float = 86_400.0  # seconds, for sites to join and approve
    quorum: int | None = None


class Coordinator(Forwarding):
    """A context. It is also the task's watcher, so that the status follows the rounds."""

    def __init__(
        self,
        folder: Path,
        out: Path,
        record: Record,
        offer: Message,
        inputs: dict[str, str],
        options: Options,
        watcher: Watcher,
        holds_data: bool = False,
    ) -> None:
        """`inputs` hashes what else shapes the run, such as its initial weights."""
        self._folder, self._out, self._record, self._offer = folder, out, record, offer
        self._inputs, self._options, self._watcher = inputs, options, watcher
        self._holds_data = holds_data
        self._status: dict[str, Any] = {"state": "waiting", "out": str(out.resolve())}
        self._status["round"] = record.checkpoint.round
        self._failure: Exception | None = None  # of an enrolment, which runs on another thread
        self._collaborator: str | None = None  # of a horizontal job
        self._canvass: Canvass | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._federation = stack.enter_context(closing(Federation(self._folder)))
            stack.enter_context(holding(self._folder))
            self._own = stack.enter_context(closing(Notes(self._folder / STATE)))
            self._notes = stack.enter_context(closing(Notes(self._out / COORDINATOR)))
            self._log = stack.enter_context(closing(Log(self._folder)))
            self._run = self._recall_run()
            allow_many_files()
            door = replace(self._federation.door(self._options.bind), certify=self._certify)
            traffic, parties = self._record.traffic, self._federation.parties
            board = Reception(door, self._run, self._out, traffic, self._log, parties)
            self.board = stack.enter_context(closing(board))
            self._reach: Board = board
            self._log("listening", address=" ".join(door.addresses), run=self._run.hex())
            self.inform(f"Listening on {' and '.join(door.addresses)}.")
            stack.enter_context(rechecking(board, self._federation, self._publish))
            self._stack = stack.pop_all()
        return self

    def enlist(self, job: Job) -> Sum:
        helper = self._collaborator = self._choose_collaborator(job)
        if job.training.topology == "tree":
            self._reach = Branches(self.board, self._federation.parties)
            self._await_edges()
        manifest = self.convene(job, lambda p: p.role == "site" or p.name == helper, _check)
        if isinstance(self._reach, Branches):
            agreed = {name: self._notes.get(name) for name in ("roster", "nonces")}
            agreed |= {"job": self._offer.header, "deadline": job.training.deadline, "branch": []}
            self._reach.brief = Message("brief", agreed)
        return networked_sum(manifest, self._reach, self._notes, self, self._lose)

    def introduce(self, manifest: Manifest, start: Arrays) -> None:
        """Gives peers each other's addresses, after which they need no coordinator."""
        names = manifest.names
        if not self._notes.get("cards"):
            self._notes["cards"] = self._ask_all(names, Message("card"), [])
        told = {"cards": self._notes.get("cards"), "deadline": manifest.job.training.deadline}
        self._ask_all(names, Message("cards", told, start), self._notes.get("introduced", []))
        self._status["state"] = "finished"

    def _ask_all(self, names: Sequence[str], request: Message, done: list[str]) -> list[Any]:
        headers, ends = dict[str, Any].fromkeys(done), time.monotonic() + self._options.wait
        while owed := [name for name in names if name not in headers]:
            if not (ready := self.board.wait_for(owed, ends - time.monotonic())):
                raise StoppedError(
                    f"{listing(owed)} did not come back. Run this again once they have."
                )
            for name, reply in self.board.exchange(
                dict.fromkeys(ready, request), self._options.wait, SMALL
            ):
                if reply.kind != "agreed":
                    raise StoppedError(f"{name!r} cannot be a peer: {reason_in(reply)}.")
                headers[name] = reply.header
                if request.kind == "cards":
                    self._notes["introduced"] = list(headers)
        return [headers[name] for name in names]

    def _await_edges(self) -> None:
        """The roster cannot be drawn up until each has said who is under it."""
        ends, told = time.monotonic() + self._options.wait, False
        while not self._notes.get("roster") and (
            silent := [p.name for p in self._parties() if p.role == "edge" and p.expected]
        ):
            if time.monotonic() > ends:
                raise StoppedError(
                    f"The edges {listing(silent)} did not join. Run this again once they will, or "
                    "revoke them."
                )
            if not told:
                self.inform(f"Waiting for {listing(silent)} to join.")
            told = True
            time.sleep(POLL_SECONDS)

    def convene(self, job: Job, wanted: Callable[[Party], bool], check: Check) -> Manifest:
        """`check` may refuse a roster before any operator is asked about it."""
        manifest = self._agree(job, wanted, check)
        if scribe := self._record.scribe:
            scribe.convened(self._run, manifest)
            self._canvass = Canvass(scribe.book, manifest, self._reach, self)
        if not self._record.checkpoint.done:
            self._muster(manifest.parties)
        self._status |= {"state": "running", "sites": len(manifest.names)}
        self._log("started", sites=len(manifest.names), round=self._record.checkpoint.round)
        return manifest

    def round(self, line: Line, most: int) -> None:
        self._status["round"] = line["round"]
        self._log("round", round=line["round"], nodes=line["nodes"], seconds=line["seconds"])
        if self._canvass:
            self._canvass.after_round()
        super().round(line, most)

    def deliver(self, model: bytes | None, summary: dict[str, Any], deadline: float) -> None:
        """Gives the roster's sites the model. Run again, it serves those that it missed."""
        self._record.conclude(model := self._record.as_recorded(model))
        self._status["state"] = "finished"
        ending = Ending(state="finished", summary=summary).model_dump()
        message = Message("end", ending, {"model": np.frombuffer(model, np.uint8)} if model else {})
        bare = Message("end", Ending(state="finished").model_dump())  # no model, and no scores
        roster, delivered = self._notes.get("roster")["names"], self._notes.get("delivered", [])
        owed = [name for name in roster if name not in delivered]
        ends = time.monotonic() + DELIVERY_SECONDS
        while owed and (ready := self._reach.wait_for(owed, ends - time.monotonic())):
            if self._canvass:
                self._canvass.at_end(ready)
            requests = {name: bare if name == self._collaborator else message for name in ready}
            replies = self._reach.exchange(requests, deadline, SMALL)
            took = {name for name, reply in replies if reply.kind == "agreed"}
            owed = [name for name in owed if name not in took]
            self._notes["delivered"] = [name for name in roster if name not in owed]
            if took:  # a large model may have used up the others' time
                ends = time.monotonic() + DELIVERY_SECONDS
            elif time.monotonic() > ends:
                break
            else:
                time.sleep(UPKEEP_SECONDS)  # a site that cannot store it would spin
        if model and (lacking := [name for name in owed if name != self._collaborator]):
            self.notice(
                f"{listing(lacking)} did not confirm getting the model. "
                "If they lack it, run this again when they are back."
            )
        elif owed:
            self.notice(f"{listing(owed)} left before the end, but had done all that was needed.")
        self._tell(self.board.connected() - set(roster), Ending(state="finished"))

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, StoppedError) and self.board.given_up:  # so it cannot be resumed
            error.args = (
                f"The run cannot go on without {listing(self.board.given_up)}, whose membership "
                "was revoked. Start a new run in another folder.",
            )
        with self._stack:
            # A finished run stays so, and a site that is owed the model keeps waiting for it.
            if error is not None and self._status["state"] != "finished":
                ending = _ending(error, self._holds_data)
                self._status |= ending.model_dump(exclude={"summary"})
                roster = self._notes.get("roster", {"names": []})["names"]
                members = {*roster, *self.board.connected()}
                if self._collaborator and isinstance(error, UserError):  # it may quote totals
                    reason = "The coordinator found a fault in the job or the sites' data."
                    self._tell(
                        members & {self._collaborator}, Ending(state="failed", reason=reason)
                    )
                    members.discard(self._collaborator)
                self._tell(members, ending)
                if isinstance(error, UserError | DeclinedError) and not self._record.history:
                    self._notes.clear()  # the job or the data must change, so start afresh
            self._log("ended", state=self._status["state"])

    def _choose_collaborator(self, job: Job) -> str | None:
        if not needs_collaborator(job):
            return None
        if roster := self._notes.get("roster"):
            return str(roster["names"][-1])
        for party in self._parties():
            if party.role == "collaborator" and party.expected:
                return party.name
        raise UserError(
            f"privacy.aggregation = {job.aggregation!r} needs a collaborator, who holds no data. "
            f"Invite one (covey invite {self._folder} NAME --collaborator --out FILE), or choose "
            "'masked', which needs none."
        )

    def _agree(self, job: Job, wanted: Callable[[Party], bool], check: Check) -> Manifest:
        """Sites look at their rows only after approving, so an empty one means a new roster."""
        wait, quorum, empty = self._options.wait, self._options.quorum, set[str]()

        def parties() -> list[Party]:
            return [party for party in self._parties() if wanted(party) and party.name not in empty]

        enlistment = Enlistment(
            self._reach, parties, self._notes, self, wait, quorum, job.vertical, self._collaborator
        )
        while True:
            try:
                return enlistment.agree(job, self._run, self._offer, check)
            except EmptySitesError as error:
                empty |= error.names
                self.notice(f"The run goes on without {listing(sorted(error.names))}: {NO_ROWS}.")
                self._notes.clear()
                self._run = self.board.run = self._recall_run()

    def _certify(self, caller: str, petition: Message) -> Message:
        try:
            return self._federation.certify(caller, petition)
        except sqlite3.OperationalError as error:
            self._failure = error
            raise

    def _parties(self) -> list[Party]:
        """With a full disk no site can enrol, so waiting for them would be in vain."""
        if self._failure:
            raise self._failure
        return (self._reach if isinstance(self._reach, Branches) else self._federation).parties()

    def _muster(self, roster: Sequence[str]) -> None:
        parties = self._parties()
        members = {party.name for party in parties if party.state == "enrolled"}
        if any(party.role == "edge" and party.expected for party in parties):
            members |= set(roster)  # a silent edge may yet speak for them
        if gone := [name for name in roster if name not in members]:
            self.notice(
                f"This run began with {listing(gone)}, no longer in the federation. If it cannot "
                "go on without them, start a new run in another folder."
            )
        away, ends = members.intersection(roster), time.monotonic() + RETURN_SECONDS
        while away and (back := self._reach.wait_for(away, ends - time.monotonic())):
            away -= back

    def _lose(self, names: list[str], reason: str) -> None:
        self._log("dropped", sites=listing(names), reason=reason)
        role = "The collaborator" if names == [self._collaborator] else "Site"
        self.notice(f"{role}{'s' * (len(names) > 1)} {listing(names)} dropped out: {reason}.")

    def _tell(self, names: Collection[str], ending: Ending) -> None:
        request = Message("end", ending.model_dump())
        list(self._reach.exchange(dict.fromkeys(names, request), 2 * GRACE, SMALL))

    def _recall_run(self) -> bytes:
        """Sites hold a round to the model that it began with, so other inputs need a new run."""
        job = {"offer": digest_of(self._offer), "inputs": self._inputs}
        if self._notes.get("run", {}).get("job") != job:
            if self._record.checkpoint.round:
                raise UserError(f"{self._out} holds a run of a different job. Choose a new folder.")
            self._notes.clear()
            self._notes["run"] = {"job": job, "id": os.urandom(RUN_BYTES).hex()}
        self._status["run"] = self._notes.get("run")["id"]
        return bytes.fromhex(self._status["run"])

    def _publish(self) -> None:
        status = self._status | {"connected": sorted(self.board.connected())}
        with contextlib.suppress(sqlite3.OperationalError):  # a full disk stops the run itself
            if status != self._own.get("status"):
                self._own["status"] = status


@contextlib.contextmanager
def rechecking(
    board: Switchboard, federation: Federation, publish: Callable[[], None]
) -> Iterator[None]:
    """Hangs up on revoked members, and keeps the status fresh."""

    def keep_up() -> None:
        barred = None
        while not done.wait(UPKEEP_SECONDS):
            publish()
            if barred != (barred := federation.parties()):
                board.recheck()

    done, thread = threading.Event(), threading.Thread(target=keep_up, daemon=True)
    publish()
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        publish()


def _check(manifest: Manifest) -> None:
    Plan(manifest)
    if manifest.job.training.topology == "buffered":
        buffer_sizes(manifest.job, len(manifest.names))
    if manifest.job.training.topology == "gossip" and len(manifest.names) > MOST_PEERS:
        raise UserError(
            f"Every peer dials every other, so gossip takes at most {MOST_PEERS} sites."
        )


def _ending(error: BaseException, holds_data: bool) -> Ending:
    if holds_data and isinstance(error, UserError):  # its text may quote that data
        return Ending(state="failed", reason=f"The label holder stopped: {error.public}.")
    if isinstance(error, KeyboardInterrupt):
        return Ending(
            state="cancelled",
            reason="The coordinator's operator cancelled it. Join again to resume.",
        )
    if isinstance(error, StoppedError | UserError):
        state = "stopped" if isinstance(error, StoppedError) else "failed"
        return Ending.model_validate({"state": state, "reason": str(error)[:2000]})
    if isinstance(error, OSError | sqlite3.OperationalError):
        return Ending(state="stopped", reason="The coordinator cannot write to its disk.")
    reason = str(error) if isinstance(error, CoveyError) else "The coordinator met an error."
    return Ending(state="failed", reason=reason[:2000])


def allow_many_files() -> None:
    """Each member takes a file descriptor, and many systems start a process with 1,024."""
    with contextlib.suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))
