"""The switchboard as a task sees it: nodes by number, and a deadline for each step."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from covey.aggregate.attempt import SILENT, reason_in
from covey.core.link import SMALL
from covey.core.logbook import Logbook, open_logbook
from covey.core.wire import Message
from covey.runtime.network.switchboard import Board


@dataclass(frozen=True)
class NetworkLink:
    board: Board
    names: Sequence[str]
    deadline: float  # seconds, for each step
    on_loss: Callable[[list[str], str], None]  # hears who has dropped out, and why
    _lost: dict[str, str] = field(default_factory=dict)
    _logbook: Logbook = field(default_factory=open_logbook)

    def exchange(
        self, requests: Mapping[int, Message], most: int = SMALL
    ) -> Iterator[tuple[int, Message]]:
        nodes = {self.names[node]: node for node in requests}
        by_name = {name: requests[node] for name, node in nodes.items()}
        reasons = dict.fromkeys(nodes, SILENT)
        for name, reply in self.board.exchange(by_name, self.deadline, most):
            if reply.kind == "refused":
                reasons[name] = reason_in(reply)
            else:
                del reasons[name]
            yield nodes[name], reply
        self._logbook.answered()
        self._report(nodes, reasons)

    def wait_for(self, nodes: Collection[int], seconds: float) -> set[int]:
        back = self.board.wait_for([self.names[node] for node in nodes], seconds)
        return {node for node in nodes if self.names[node] in back}

    def _report(self, asked: Collection[str], reasons: dict[str, str]) -> None:
        """Once for each absence, and again if a site that was silent gives a reason."""
        news = {name: why for name, why in reasons.items() if self._is_news(name, why)}
        for name in asked:
            if name not in reasons:
                self._lost.pop(name, None)
        self._lost.update(news)
        for reason in dict.fromkeys(news.values()):
            self.on_loss([name for name in news if news[name] == reason], reason)

    def _is_news(self, name: str, reason: str) -> bool:
        return name not in self._lost or reason not in (SILENT, self._lost[name])
