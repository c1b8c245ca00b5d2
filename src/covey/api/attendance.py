"""A member's side of deployed jobs: its operator, its policy, and the loop that answers."""

import contextlib
import json
import math
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from covey.aggregate.plan import Manifest, Plan
from covey.api.edge import Edge
from covey.api.gossip import GOSSIP, INTRODUCTIONS, Gossip
from covey.api.holdings import Holdings
from covey.api.parts import SUMMARY, Joined, sent_model
from covey.api.tasks import task_named
from covey.api.vertical.member import VerticalPart
from covey.core.errors import CoveyError, ProtocolError, StoppedError, UserError
from covey.core.files import holding, write_atomically
from covey.core.task import Watcher
from covey.core.wire import Message, decode, refusal
from covey.report.disclosure import in_words, neighbours_in_words
from covey.runtime.deployment.attendant import (
    UNREPORTED,
    AnyPart,
    Attendant,
    Part,
    SupersededError,
)
from covey.runtime.deployment.home import POLICY, Home
from covey.runtime.deployment.invitation import Invitation
from covey.runtime.deployment.state import Log
from covey.runtime.network.dialer import Dialer, Request
from covey.runtime.policy import Policy, default_policy

FAREWELL_SECONDS = 3.0  # for a last reply to leave before the process does
RECEIPT_SECONDS = 5.0  # that a site with the model dials on, to tell the coordinator so


@dataclass(frozen=True)
class Serving:
    """For a member that others dial."""

    lead: Path | None = None  # an edge's own federation
    listen: str | None = None  # a peer's public address
    bind: str | None = None


@dataclass
class Attendance:
    """One `covey join`."""

    folder: Path
    holdings: Holdings
    approve: Callable[[str, Manifest, str, Iterable[str]], bool]
    watcher: Watcher
    on_finish: Callable[[Joined], None] = lambda joined: None
    serving: Serving = field(default_factory=Serving)
    _introduced: bool = False
    _done: list[Joined] = field(default_factory=list)
    _policy_read: tuple[bytes, Policy] | None = None

    def run(self, invitation: Path | None, address: str | None, wait: float, stay: bool) -> Joined:
        ticket = Invitation.read(invitation) if invitation else None
        with ExitStack() as stack:
            with contextlib.suppress(OSError):  # `holding` words the failure
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(holding(self.folder))
            home = self._home = Home(self.folder, ticket, address)
            stack.callback(home.notes.close)
            self._log = stack.enter_context(closing(Log(self.folder)))
            if (home.role == "edge") != bool(self.serving.lead):
                raise UserError(
                    "--lead goes with an invitation that was made with --edge, and names the "
                    "edge's own federation."
                )
            self._check_data()
            patience = math.inf if stay else wait
            if self.serving.lead:
                edge = stack.enter_context(
                    closing(Edge(home, self.serving.lead, self.serving.bind, self.watcher))
                )
                edge.serve(stack.enter_context(self._dial(patience, self._connection)), stay)
                self.on_finish(Joined())
                return Joined()
            attendant = Attendant(home, self._policy, self._take_up, self._ask, self.watcher)
            stack.callback(attendant.close)
            self._gossip = Gossip(
                home, attendant, self.serving.listen, self.serving.bind, self.watcher
            )
            if not stay and (unreported := home.notes.get(UNREPORTED)):
                home.notes[GOSSIP] = None
                return self._conclude(attendant, bytes.fromhex(unreported))
            while True:
                among_peers = self._gossip.unfinished
                if not among_peers and (joined := self._attend(attendant, patience, stay)):
                    return joined
                self._gossip.take_part(self._policy().max_message_mb << 20, self._log)
                self._report(joined := self._done.pop())
                if not stay:
                    return joined

    def _attend(self, attendant: Attendant, patience: float, stay: bool) -> Joined | None:
        """Answers the coordinator. None means that the run goes on among peers."""
        if (shown := self._home.notes.get("status", {})).get("state") == "finished" and not stay:
            folder = self._home.run_folder(bytes.fromhex(shown["run"]))
            self.watcher.inform(
                f"This site's last run is finished, in {folder}. Waiting for a new one."
            )
        attendant.show(state="waiting")
        with self._dial(patience, self._connection) as dialer:
            while True:
                request = dialer.next()
                try:
                    joined = self._serve(attendant, request)
                except CoveyError as error:
                    if not stay:
                        request.sent.wait(FAREWELL_SECONDS)
                        raise
                    self.watcher.notice(str(error))
                    continue
                if joined or self._introduced:
                    request.sent.wait(FAREWELL_SECONDS)
                if self._introduced:
                    self._introduced = False
                    return None
                if joined:
                    self._report(joined)
                    if not stay:
                        return joined

    def _dial(self, patience: float, tell: Callable[[str | None], None]) -> closing[Dialer]:
        return closing(Dialer(self._home, patience, self._policy().max_message_mb << 20, tell))

    def _conclude(self, attendant: Attendant, run: bytes) -> Joined:
        """After a crash with the model stored, when the coordinator may be gone for good."""
        folder = self._home.run_folder(run)
        self.watcher.inform(f"The model of this site's last run is already in {folder}.")
        try:
            summary = json.loads((folder / SUMMARY).read_bytes())
            task = task_named(summary.get("task"))
            if task and not task.hands_over_model:  # its results are all written
                self._done.append(Joined(folder, summary))
            else:
                attendant.keep(run, sent_model(folder).read_bytes(), summary)
        except (CoveyError, FileNotFoundError):
            self._home.notes[UNREPORTED] = None  # or it would bar the way to later jobs
            raise
        attendant.show(state="finished", run=run.hex())
        dialling = self._dial(RECEIPT_SECONDS, lambda trouble: None)
        with dialling as dialer, contextlib.suppress(CoveyError):
            if (request := dialer.next()).run == run:
                request.answer(Message("agreed"))
                request.sent.wait(FAREWELL_SECONDS)
        self._report(joined := self._done.pop())
        return joined

    def _report(self, joined: Joined) -> None:
        with contextlib.suppress(sqlite3.OperationalError):
            self._home.notes[UNREPORTED] = None
        self.watcher.rest()
        self.on_finish(joined)

    def _serve(self, attendant: Attendant, request: Request) -> Joined | None:
        """Answers one request, and returns or raises if that ends the run for this site."""
        if request.superseded.is_set():
            return None
        try:
            if (message := decode(request.data)).kind in INTRODUCTIONS:
                reply = self._gossip.introduce(request.run, message)
                self._introduced = message.kind == "cards"
            else:
                reply = attendant.handle(request.run, request.data, request.superseded.is_set)
        except SupersededError:
            return None
        except ProtocolError as error:
            reply = refusal(str(error))
        except Exception as error:  # its text may quote data, so only a fixed one travels
            full = isinstance(error, OSError | sqlite3.OperationalError)
            reason = "it cannot write to its disk" if full else "it met an error of its own"
            reason = error.public if isinstance(error, UserError) else reason
            request.answer(refusal(reason))
            self._log("failed", reason=reason)
            attendant.show(state="failed", reason=reason)
            if not isinstance(error, CoveyError):
                request.sent.wait(FAREWELL_SECONDS)
            raise
        finally:
            request.data, message = memoryview(b""), Message("")
        if reply.kind == "refused":
            self._log("refused", reason=reply.header["reason"])
        request.answer(reply)
        ending, attendant.ending = attendant.ending, None
        if ending is None:
            return None
        self._log("ended", state=ending.state, run=request.run.hex())
        done, self._done[:] = self._done[-1:], []
        if ending.state != "finished":
            raise StoppedError(f"Run {ending.state}. {ending.reason}")
        return done[0] if done else self._kept(request.run)

    def _kept(self, run: bytes) -> Joined:
        """A vertical party stores its results before the run ends, and may since have restarted."""
        summary = self._home.run_folder(run) / SUMMARY
        if not summary.exists():
            return Joined()
        return Joined(summary.parent, json.loads(summary.read_bytes()))

    def _ask(self, manifest: Manifest, part: Part) -> bool:
        task = task_named(manifest.job.task)
        words = (
            part.disclosure(manifest)
            if isinstance(part, VerticalPart)
            else in_words(Plan(manifest), task.totals(manifest.job) if task else None)
        )
        self.watcher.rest()
        shown = [*words, *neighbours_in_words(manifest, self._home.name)]
        return self.approve(self._home.name, manifest, part.attachment, shown)

    def _take_up(self, offer: Message, policy: Policy) -> AnyPart:
        done = self._done.append
        return self.holdings.take_up(offer, self._home, policy, self._policy, self.watcher, done)

    def _check_data(self) -> None:
        data = self.holdings.data
        if not (self.folder / POLICY).exists():
            text = default_policy(data.resolve() if isinstance(data, Path) else None)
            write_atomically(self.folder / POLICY, text.encode())
        if data is None and (named := self._policy().data):
            data = self.folder / named
        if data is None and self._home.role == "site":
            raise UserError("This site has no data. Name its table with --data.")
        if isinstance(data, Path) and not data.exists():  # a folder may hold meter files
            raise UserError(f"There is no file {data}. Name the site's table with --data.")

    def _policy(self) -> Policy:
        text = (self.folder / POLICY).read_bytes()
        if not self._policy_read or self._policy_read[0] != text:
            self._policy_read = text, Policy.read(self.folder / POLICY)
        return self._policy_read[1]

    def _connection(self, trouble: str | None) -> None:
        self._log("unreachable" if trouble else "connected", address=self._home.address)
        if trouble:
            self.watcher.notice(f"{trouble} Trying again.")
        else:
            self.watcher.inform(f"Connected to {self._home.address} as {self._home.name!r}.")
