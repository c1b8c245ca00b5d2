"""A member's side of a run: it agrees the manifest, then hands requests to its host.

Everything that it promises is on disk first, so after a crash it carries on from any request.
"""

import contextlib
import functools
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.aggregate.journal import Journal
from covey.aggregate.member import Member
from covey.aggregate.noising import PUBLIC
from covey.aggregate.plan import Manifest, Plan
from covey.aggregate.topologies.buffered import Readied
from covey.core.errors import ProtocolError, SplitChangedError, UserError, require
from covey.core.files import write_atomically
from covey.core.job import Job
from covey.core.task import Block, Contribution, Follower, Query, Watcher
from covey.core.wire import Message, decode, parsed
from covey.crypto.keys import derive, digest
from covey.runtime.deployment.allowance import afford, spend
from covey.runtime.deployment.answers import Answers
from covey.runtime.deployment.cosigning import COSIGN, Witness
from covey.runtime.deployment.enlistment import Ending, Nonces, Roster, commitment, digest_of
from covey.runtime.deployment.home import Home
from covey.runtime.followers import as_the_job_asks
from covey.runtime.host import Host
from covey.runtime.letters.correspondent import Correspondent
from covey.runtime.policy import Policy
from covey.runtime.stored_states import StoredStates

OFFER = "offer.bin"
UNREPORTED = "unreported"  # the note of a run whose model is stored, until its operator is told


class Part(ABC):
    """A site's part in one job. It reads no data until asked for its digest."""

    job: Job
    attachment: str  # what came with the job besides its settings, in words
    own_base = False  # whether the site brought frozen tensors, which the final model then lacks

    @property
    @abstractmethod
    def data_digest(self) -> str: ...

    @property
    def split_digest(self) -> str:
        """Of the held-out rows, where the privacy rests on their staying the same."""
        return ""


class Summing(Part):
    served: Any = None  # the coordinator's side of the same job, for a peer to lead with

    @abstractmethod
    def follower(self, names: Sequence[str], node: int) -> Follower: ...

    @abstractmethod
    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        """Checks the model and keeps it. The coordinator sees a failure, so it reads no rows."""

    def make_own(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        """After `finish`: whatever puts the model to the site's rows. A failure stays here."""


class Corresponding(Part):
    @abstractmethod
    def correspondent(self, manifest: Manifest, run: bytes) -> Correspondent:
        """Its program keeps its own results."""


@dataclass
class Assisting(Part):
    """The collaborator's part in a horizontal job."""

    job: Job
    attachment: str = ""

    @property
    def data_digest(self) -> str:
        return ""


AnyPart = Summing | Corresponding | Assisting


class SupersededError(Exception):
    """The coordinator has moved on, so the request in hand is not worth finishing."""


@dataclass
class _Run:
    id: bytes
    offer: str  # its digest
    part: AnyPart
    manifest: Manifest | None = None
    host: Host | Correspondent | None = None


class Attendant:
    def __init__(
        self,
        home: Home,
        policy: Callable[[], Policy],
        take_up: Callable[[Message, Policy], AnyPart],
        approve: Callable[[Manifest, Part], bool],
        watcher: Watcher,
    ) -> None:
        self._watcher = watcher
        self._vetted: tuple[Policy, bytes] | None = None
        self._home, self._policy, self._take_up, self._approve = home, policy, take_up, approve
        self._run: _Run | None = None
        self._closing = contextlib.ExitStack()
        self._check: Callable[[], None] = lambda: None
        self.ending: Ending | None = None
        self._status: dict[str, str | int] = {}

    def handle(self, run: bytes, data: memoryview, superseded: Callable[[], bool]) -> Message:
        def check() -> None:
            if superseded():
                raise SupersededError

        request, self._check = decode(data), check
        if request.kind == "end":
            self._end(run, request)
            return Message("agreed")
        if request.kind == COSIGN:
            return self._cosign(run, request)
        steps = {"offer": self._offered, "roster": self._rostered, "start": self._started}
        if step := steps.get(request.kind):
            return Message("agreed", {"value": step(run, request)})
        (host, manifest), policy = self._host(run), self._policy()
        policy.check(self._home.name, manifest.job, self._home.name == manifest.collaborator)
        if not self._vetted or self._vetted[0] is not policy or self._vetted[1] != run:
            policy.check_roster(self._home.name, manifest)  # its cost grows with the roster
            self._vetted = policy, run
        if self._status.get("state") != "running":
            self.show(state="running", run=run.hex())
        return host.handle(data) if isinstance(host, Host) else host.handle(request)

    def started(self, run: bytes) -> tuple[AnyPart, Manifest]:
        """For a peer, which goes on without the coordinator."""
        return self._open(run).part, self._host(run)[1]

    def show(self, **status: str | int) -> None:
        """For `covey status`. A full disk is reported by the write that the run depends on."""
        if status != self._status:
            self._status = status
            with contextlib.suppress(sqlite3.OperationalError):
                self._home.notes["status"] = status

    def keep(self, run: bytes, model: bytes, summary: dict[str, Any]) -> None:
        """Stores the final model, which also ends what the operator approved."""
        approved, final = self._home.notes.get(f"run {run.hex()}"), digest(model).hex()
        require(approved, "it has not approved this run")
        require("nonces" in approved, "this run has not started")
        require(approved.get("final", final) == final, "this run ended with another model")
        if not isinstance(part := self._open(run).part, Summing):
            raise ProtocolError("this run ends with no model to send")
        folder = self._home.run_folder(run)
        names = Roster(**approved["roster"]).manifest(part.job, run, []).parties
        with contextlib.closing(StoredStates(folder)) as states:
            own = Block([names.index(self._home.name)], states=states)
            part.finish(model, summary, folder, own)
            try:
                part.make_own(model, summary, folder, own)
            except Exception as error:  # the coordinator could craft a model to fail on one row
                self._watcher.notice(
                    "The coordinator's model is stored, but scoring or personalising it on this "
                    f"site's rows failed: {str(error) or repr(error)}"
                )
        Answers(folder).discard()
        self._home.notes[f"run {run.hex()}"] = approved | {"final": final}
        self._home.notes[UNREPORTED] = run.hex()

    def close(self) -> None:
        if self._run and self._run.host:
            self._run.host.close()
        self._closing.close()
        self._run = None

    def _offered(self, run: bytes, offer: Message) -> str:
        if not self._home.notes.get(f"run {run.hex()}"):
            self.close()
            self.show(state="waiting")
            part = self._take_up(offer, self._policy())
            afford(self._home, run, part.job, self._policy())
            write_atomically(self._home.folder / OFFER, offer.encode())
            self._run = _Run(run, digest_of(offer), part)  # only now is it the offer on disk
        return commitment(run, self._home.name, self._nonce(run))

    def _rostered(self, run: bytes, request: Message) -> str:
        home, roster, current = self._home, parsed(Roster, request.header), self._open(run)
        if approved := home.notes.get(f"run {run.hex()}"):
            require(approved["roster"] == roster.model_dump(), "this run has another roster")
            return self._nonce(run)
        require(roster.offer == current.offer, "the roster is for another job")
        columns = (roster.names, roster.identities, roster.commitments)
        require(
            all(len(c) == len(set(c)) == len(roster.names) for c in columns), "a site is repeated"
        )
        own = (home.name, home.identity.public.hex(), commitment(run, home.name, self._nonce(run)))
        require(own in zip(*columns, strict=True), "this site is not on the roster as itself")
        manifest = roster.manifest(current.part.job, run, [])
        assisting = isinstance(current.part, Assisting)
        require(assisting == (home.name == manifest.collaborator), "it has no such role")
        self._policy().check_roster(home.name, manifest)
        if not self._approve(manifest, current.part):
            raise UserError("You declined the job.", public="its operator declined the job")
        approved = {"roster": roster.model_dump(), "data": current.part.data_digest}
        approved["split"] = current.part.split_digest
        self._home.run_folder(run).mkdir(parents=True, exist_ok=True)
        write_atomically(self._home.run_folder(run) / OFFER, (home.folder / OFFER).read_bytes())
        home.notes[f"run {run.hex()}"] = approved
        return self._nonce(run)

    def _started(self, run: bytes, request: Message) -> str:
        approved = self._home.notes.get(f"run {run.hex()}")
        require(approved, "it has not approved this run")
        nonces = parsed(Nonces, request.header).nonces
        require(len(nonces) == len(approved["roster"]["names"]), "a nonce is missing")
        manifest = Roster(**approved["roster"]).manifest(self._unchanged(run).part.job, run, nonces)
        self._home.notes[f"run {run.hex()}"] = approved | {"nonces": nonces}
        return manifest.digest.hex()

    def _cosign(self, run: bytes, request: Message) -> Message:
        approved = self._home.notes.get(f"run {run.hex()}", {})
        require("nonces" in approved, "it has not approved this run")
        part = self._open(run).part
        manifest = Roster(**approved["roster"]).manifest(part.job, run, approved["nonces"])
        try:
            return Witness(self._home, run).cosign(request, manifest, part.own_base)
        except ProtocolError as error:
            self._watcher.notice(f"This site did not cosign the coordinator's ledger: {error}.")
            raise

    def _end(self, run: bytes, request: Message) -> None:
        ending = parsed(Ending, request.header)
        if "model" in request.arrays:
            model = request.array("model", "|u1", -1).tobytes()
            Witness(self._home, run).check_model(model)
            self.keep(run, model, ending.summary)
        elif ending.state == "finished" and (approved := self._home.notes.get(f"run {run.hex()}")):
            self._home.notes[f"run {run.hex()}"] = {"final": ""} | approved
        self.close()
        self.ending = ending
        self.show(state=ending.state, reason=ending.reason, run=run.hex())

    def _open(self, run: bytes) -> _Run:
        """The run in hand or, after a restart, the one on disk."""
        if not self._run or self._run.id != run:
            self.close()
            approved = self._home.notes.get(f"run {run.hex()}")
            path = (self._home.run_folder(run) if approved else self._home.folder) / OFFER
            require(path.exists(), "it was never offered this run")
            offer = decode(path.read_bytes())
            same = not approved or approved["roster"]["offer"] == digest_of(offer)
            require(same, "the job on its disk is not the one that it approved")
            self._run = _Run(run, digest_of(offer), self._take_up(offer, self._policy()))
        return self._run

    def _unchanged(self, run: bytes) -> _Run:
        """An approved run, for adding to its sums. Receiving its model needs no such check."""
        current = self._open(run)
        approved = self._home.notes.get(f"run {run.hex()}")
        if approved["data"] != current.part.data_digest:
            self.close()  # so that the data is read again, once it is restored
            raise UserError(
                "This site's data has changed since the run began, and two totals would give "
                "away the change. Restore the data, or ask for a new run.",
                public="its data changed during the run",
            )
        if approved.get("split") not in (None, current.part.split_digest):
            raise SplitChangedError
        return current

    def _host(self, run: bytes) -> tuple[Host | Correspondent, Manifest]:
        if self._run and self._run.id == run and self._run.host and self._run.manifest:
            return self._run.host, self._run.manifest
        approved = self._home.notes.get(f"run {run.hex()}", {})
        require("nonces" in approved, "it has not approved this run")
        require("final" not in approved, "this run has finished")
        current = self._unchanged(run)
        manifest = Roster(**approved["roster"]).manifest(current.part.job, run, approved["nonces"])
        part, current.manifest = current.part, manifest
        current.host = (
            part.correspondent(manifest, run)
            if isinstance(part, Corresponding)
            else self._summing_host(run, part, manifest)
        )
        return current.host, manifest

    def _summing_host(self, run: bytes, part: Summing | Assisting, manifest: Manifest) -> Host:
        home = self._home
        node, secret = manifest.parties.index(home.name), derive(home.seed, b"covey noise" + run)
        if isinstance(part, Summing):  # the collaborator's host never asks for a contribution
            follower = as_the_job_asks(
                part.follower(manifest.names, node), manifest.job, len(manifest.names)
            )
            afford(home, run, manifest.job, self._policy())
        pay = functools.cache(lambda: spend(home, run, manifest.job, self._policy()))

        answers, states = Answers(home.run_folder(run)), StoredStates(home.run_folder(run))
        self._closing.callback(states.close)

        def contribute(query: Query, shared_key: bytes | None) -> Contribution:
            def compute() -> Contribution:
                block = Block([node], shared_key, self._check, secret, states)
                self.show(state="running", run=run.hex(), round=query.round)
                follower.blocks(query, block)
                return follower.contribute(query, block)

            if query.name != PUBLIC:  # so a run that ends before it asks of the rows costs nothing
                pay()
            return answers.to(query, compute)

        journal = Journal(manifest.digest, home.folder / "journal.db")
        member = Member(node, home.identity, Plan(manifest), journal, contribute, secret)
        member.watcher = self._watcher
        if manifest.job.training.topology == "buffered":
            Readied(member)
        return Host(member, self._policy())

    def _nonce(self, run: bytes) -> str:
        return derive(self._home.seed, b"covey nonce" + run).hex()
