"""The label holder's end: it runs its own program, and a thread for each member carries letters."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from covey.core.errors import ProtocolError, require
from covey.core.logbook import open_logbook
from covey.core.post import Letter, Post, Program, Result
from covey.core.wire import Message, decode
from covey.runtime.letters.parcel import KIND, Label, State, unwrap, wrap

BACKLOG = 1 << 24  # bytes in one request, and that may wait for a member before the sender must
ALIGNED = "held out"  # the label holder's first letter about the common rows

Ask = Callable[[str, Message], Message]  # one request to a member, and its reply


@dataclass
class _Route:
    ready: threading.Condition
    letters: deque[tuple[str, Letter]] = field(default_factory=deque)
    size: int = 0  # bytes
    state: State = "busy"

    @property
    def idle(self) -> bool:
        return self.state == "done" or (self.state == "waiting" and not self.letters)


class Office:
    """For one sitting."""

    def __init__(self, name: str, members: Sequence[str], ask: Ask, resume: int) -> None:
        self._name, self._ask, self._resume = name, ask, resume
        self._sitting, self._post, lock = os.urandom(16).hex(), Post(eager=True), threading.Lock()
        self._changed = threading.Condition(lock)
        self._routes = {member: _Route(threading.Condition(lock)) for member in members}
        self._failure: BaseException | None = None
        self._closed = False
        self._logbook = open_logbook()
        self._logbook.parties = (name, *members)
        self._logbook.switch("aligning")

    def run(self, begin: Callable[[Post], Program[Result]]) -> Result:
        """Returns once every party's program has ended."""
        couriers = [
            threading.Thread(target=self._carry, args=[m], daemon=True) for m in self._routes
        ]
        program, patience = begin(self._post), None
        try:
            for courier in couriers:
                courier.start()
            return self._drive(program)
        except KeyboardInterrupt:
            patience = 2.0
            raise
        finally:
            program.close()
            with self._changed:
                self._closed = True
                for route in self._routes.values():
                    route.ready.notify()
            for courier in filter(threading.Thread.is_alive, couriers):
                courier.join(patience)

    def _drive(self, program: Program[Result]) -> Result:
        post, routes = self._post, self._routes.values()
        try:
            while True:
                program.send(None)
                self._settle(
                    lambda: (
                        bool(post.inboxes[post.awaited])
                        if post.awaited
                        else all(r.size <= BACKLOG for r in routes)
                    )
                )
        except StopIteration as end:
            self._settle(lambda: all(route.state == "done" for route in routes))
            result: Result = end.value
            return result

    def _settle(self, ready: Callable[[], bool]) -> None:
        """Sends what the program wrote, and waits until it can go on."""
        with self._changed:
            for recipient, letter in self._post.outbox:
                if self._logbook.phase == "aligning" and decode(letter).kind == ALIGNED:
                    self._logbook.switch("training")
                self._route(self._name, recipient, letter)
            self._post.outbox.clear()
            while not (self._failure or ready()):
                require(
                    not all(route.idle for route in self._routes.values()),
                    "the parties are out of step",
                )
                self._changed.wait()
            if self._failure:
                raise self._failure

    def _carry(self, member: str) -> None:
        route, label = self._routes[member], Label(sitting=self._sitting, resume=self._resume)
        try:
            while route.state != "done" and (letters := self._collect(route)) is not None:
                reply = self._ask(member, wrap(label, letters))
                require(reply.kind == KIND, "a reply is not one of this task's")
                label, (answer, letters) = Label(sitting=self._sitting), unwrap(reply)
                with self._changed:
                    for recipient, letter in letters:
                        self._route(member, recipient, letter)
                    route.state = answer.state
                    self._changed.notify()
        except BaseException as error:  # it is raised on the label holder's thread
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify()

    def _collect(self, route: _Route) -> list[tuple[str, Letter]] | None:
        """The letters for the next request; None once the sitting is over."""
        with route.ready:
            route.ready.wait_for(lambda: self._closed or not route.idle)
            letters, before = [], route.size
            while route.letters and before - route.size < BACKLOG:
                letters.append(route.letters.popleft())
                route.size -= len(letters[-1][1])
            route.state = "busy"
            if before > BACKLOG:
                self._changed.notify()
            return None if self._closed else letters

    def _route(self, sender: str, recipient: str, letter: Letter) -> None:
        if recipient == self._name:
            self._post.inboxes[sender].append(letter)
        elif route := self._routes.get(recipient):
            route.letters.append((sender, letter))
            route.size += len(letter)
            route.ready.notify()
        else:
            raise ProtocolError("a letter is for a stranger")
