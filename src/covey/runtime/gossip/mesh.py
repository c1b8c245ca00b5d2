"""Every peer listens, and dials every peer, itself included. So whoever leads reaches all alike."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from covey.core.errors import ProtocolError, StoppedError, UserError
from covey.core.link import Traffic
from covey.core.task import Watcher
from covey.core.wire import Message, refusal
from covey.runtime.deployment.attendant import SupersededError
from covey.runtime.deployment.home import Home
from covey.runtime.deployment.state import Log
from covey.runtime.gossip.cards import Calling, Card, door_for
from covey.runtime.network.dialer import FAREWELL_SECONDS, Dialer, Request
from covey.runtime.network.switchboard import Switchboard

RETRY_SECONDS = 2.0  # after a peer has turned this one away

Answer = Callable[[str, Request], Message]  # given the peer that asks


class Mesh:
    def __init__(
        self,
        home: Home,
        run: bytes,
        names: Sequence[str],
        cards: Sequence[Card],
        bind: str | None,
        most: int,
        traffic: Traffic,
        log: Log,
        watcher: Watcher,
    ) -> None:
        self._home, self._run, self.most, self._watcher = home, run, most, watcher
        self._peers, self._closed = dict(zip(names, cards, strict=True)), threading.Event()
        self._stack = ExitStack()
        self._lock = threading.Lock()
        self._replying = dict[str, Request]()
        door = door_for(home, names, cards, bind)
        self.board = self._stack.enter_context(
            closing(Switchboard(door, run, home.folder, traffic, log))
        )
        self.failure: Exception | None = None  # of this site's own, on a thread that answers

    def open(self, answer: Answer) -> None:
        for name in self._peers:
            threading.Thread(target=self._attend, args=(name, answer), daemon=True).start()

    def close(self) -> None:
        for request in list(self._replying.values()):
            request.sent.wait(FAREWELL_SECONDS / len(self._peers))
        with self._lock:
            self._closed.set()
        self._stack.close()

    def _attend(self, name: str, answer: Answer) -> None:
        card = self._peers[name]
        while not self._closed.is_set():
            with self._lock:
                if self._closed.is_set():
                    return
                caller = Calling(self._home, card.address, card.authority)
                dialer = self._stack.enter_context(
                    closing(Dialer(caller, math.inf, self.most, lambda _: None))
                )
            try:
                while True:
                    self._reply(name, dialer.next(), answer)
            except (StoppedError, UserError) as error:
                if not self._closed.wait(RETRY_SECONDS):
                    self._watcher.notice(f"Peer {name!r}: {error}")

    def _reply(self, name: str, request: Request, answer: Answer) -> None:
        self._replying[name] = request
        try:
            if request.run != self._run:
                raise ProtocolError("it is a peer of another run")
            request.answer(answer(name, request))
        except SupersededError:
            del self._replying[name]
        except ProtocolError as error:
            request.answer(refusal(str(error)))
        except Exception as error:  # its text may quote data, so only a fixed one travels
            public = error.public if isinstance(error, UserError) else "it met an error of its own"
            request.answer(refusal(public))
            self.failure = error
