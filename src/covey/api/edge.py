"""An edge: a member of its parent's federation, and the coordinator of a federation of its own."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from covey.aggregate.topologies.tree import TreeSum
from covey.api.offer import read_offer, stand_ins
from covey.core.errors import ProtocolError, StoppedError, UserError, listing, require
from covey.core.files import holding
from covey.core.link import SMALL, Traffic
from covey.core.task import Watcher
from covey.core.values import Positive
from covey.core.wire import Message, decode, parsed, refusal
from covey.runtime.deployment.branches import Branches
from covey.runtime.deployment.coordinator import allow_many_files, rechecking
from covey.runtime.deployment.enlistment import Ending, Hex, Roster
from covey.runtime.deployment.federation import Federation
from covey.runtime.deployment.home import Home
from covey.runtime.deployment.leading import networked_sum
from covey.runtime.deployment.reception import Reception
from covey.runtime.deployment.state import Log, Notes
from covey.runtime.network.dialer import FAREWELL_SECONDS, Dialer
from covey.runtime.network.frames import RUN_BYTES
from covey.runtime.network.switchboard import GRACE
from covey.runtime.run_folder import COORDINATOR


class _Brief(BaseModel):
    job: dict[str, Any]
    roster: Roster
    nonces: list[Hex]
    deadline: Positive
    branch: tuple[str, ...]


class Edge:
    """It holds no data, and keeps nothing of a run but its attempt numbers."""

    def __init__(self, home: Home, federation: Path, bind: str | None, watcher: Watcher) -> None:
        self._home, self._watcher = home, watcher
        self._run: tuple[bytes, TreeSum] | None = None
        with ExitStack() as stack:
            members = stack.enter_context(closing(Federation(federation)))
            stack.enter_context(holding(federation))
            log, door = stack.enter_context(closing(Log(federation))), members.door(bind)
            allow_many_files()
            board = Reception(door, bytes(RUN_BYTES), home.folder, Traffic(), log, members.parties)
            self._board = stack.enter_context(closing(board))
            stack.enter_context(rechecking(board, members, lambda: None))
            self._branches = Branches(board, members.parties)
            self._notes = stack.enter_context(ExitStack())
            watcher.inform(f"Listening on {' and '.join(door.addresses)}.")
            self.close = stack.pop_all().close

    def serve(self, dialer: Dialer, stay: bool) -> None:
        while True:
            request = dialer.next()
            self._board.run, ending = request.run, None
            try:
                message = decode(request.data)
                ending = parsed(Ending, message.header) if message.kind == "end" else None
                request.answer(self._answer(request.run, message))
            except (ProtocolError, UserError) as error:
                self._watcher.notice(str(error))
                request.answer(refusal(str(error)))
            self._home.notes["status"] = {"state": ending.state if ending else "running"}
            if ending and not stay:
                request.sent.wait(FAREWELL_SECONDS)
                if ending.state != "finished":
                    raise StoppedError(f"Run {ending.state}. {ending.reason}")
                return

    def _answer(self, run: bytes, request: Message) -> Message:
        if request.kind in ("members", "relay"):
            return self._branches.answer(request)
        if request.kind == "sum":
            briefed = self._run and self._run[0] == run
            return self._run[1].answer(request) if self._run and briefed else Message("unbriefed")
        if request.kind == "brief":
            self._take_up(run, request)
        else:
            require(request.kind == "end", "it is an edge, and holds no data")
            others = dict.fromkeys(self._board.connected(), Message("end", request.header))
            list(self._board.exchange(others, 2 * GRACE, SMALL))
        return Message("agreed")

    def _take_up(self, run: bytes, request: Message) -> None:
        brief, folder = parsed(_Brief, request.header), self._home.run_folder(run)
        offer = Message("offer", brief.job, {"attached": np.zeros(0, np.uint8)})
        manifest = brief.roster.manifest(read_offer(offer, *stand_ins(offer))[0], run, brief.nonces)
        require(manifest.branches, "the job has no edges")
        folder.mkdir(parents=True, exist_ok=True)
        self._notes.close()
        notes = self._notes.enter_context(closing(Notes(folder / COORDINATOR)))
        sums = networked_sum(
            manifest.waiting(brief.deadline),
            self._branches,
            notes,
            self._watcher,
            self._lose,
            brief.branch,
        )
        assert isinstance(sums, TreeSum)
        self._run, self._branches.brief = (run, sums), request

    def _lose(self, names: list[str], reason: str) -> None:
        self._watcher.notice(f"{listing(names)} dropped out: {reason}.")
