"""A party's whole subtree, reached as if each site dialled it.

Edges pass enlistment's messages on, one copy of each. Sums are not passed on: an edge leads its
own.
"""

import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from covey.aggregate.attempt import reason_in
from covey.core.errors import ProtocolError, UserError, listing
from covey.core.link import SMALL
from covey.core.task import TRAIN
from covey.core.wire import Message, decode, parsed
from covey.runtime.deployment.federation import Party
from covey.runtime.deployment.reception import REVOKED
from covey.runtime.network.switchboard import Switchboard

POLL_SECONDS = 0.2
HOP_SECONDS = 10.0  # that an edge may take on top of its sites
MOST_DEPTH = 16
RELAYED = 1 << 30  # bytes of one edge's replies

_Members = TypeAdapter(
    tuple[list[Party], set[str]], config={"ser_json_bytes": "hex", "val_json_bytes": "hex"}
)
_Places = TypeAdapter(dict[str, Annotated[int, Field(ge=0)]])


class _Relay(BaseModel):
    seconds: Annotated[float, Field(ge=0)]
    most: Annotated[int, Field(ge=0)]


class Branches:
    def __init__(self, board: Switchboard, own: Callable[[], list[Party]]) -> None:
        """`own` lists this party's own federation."""
        self._board, self._own = board, own
        self._known: dict[str, tuple[list[Party], set[str]]] = {}  # as each edge last told
        self._routes: dict[str, str] = {}  # by site below: the edge that leads to it
        self.brief: Message | None = None  # what an edge must know of the run to sum for it

    def edges(self) -> list[str]:
        return [party.name for party in self._own() if party.role == "edge" and party.expected]

    def parties(self) -> list[Party]:
        """An edge that has not said who is under it stands for them, as an edge."""
        self._refresh()
        found = [p for p in self._own() if p.role != "edge" or p.name not in self._known]
        for edge, (parties, _) in self._known.items():
            found += [party._replace(branch=(edge, *party.branch)) for party in parties]
        names = [party.name.casefold() for party in found if party.expected]
        if len(set(names)) < len(names):
            twice = sorted({name for name in names if names.count(name) > 1})
            raise UserError(
                f"Under different edges, {listing(twice)} name more than one member. Rename them."
            )
        return [party for party in found if len(party.branch) <= MOST_DEPTH]

    def connected(self) -> set[str]:
        own = self._board.connected()
        return own.union(*(below for edge, (_, below) in self._known.items() if edge in own))

    def wait_for(self, names: Collection[str], seconds: float) -> set[str]:
        if {party.name for party in self._own()}.issuperset(names):
            return self._board.wait_for(names, seconds)
        ends = time.monotonic() + seconds
        while True:
            self._refresh()
            if (found := self.connected() & set(names)) or time.monotonic() >= ends:
                return found
            time.sleep(POLL_SECONDS)

    def exchange(
        self, requests: Mapping[str, Message], seconds: float, most: int
    ) -> Iterator[tuple[str, Message]]:
        own = {party.name for party in self._own()}
        if not own.issuperset(requests) and not requests.keys() - own <= self._routes.keys():
            self._refresh()
        below: dict[str, dict[str, Message]] = {}
        for name in (name for name in requests if name not in own and name in self._routes):
            below.setdefault(self._routes[name], {})[name] = requests[name]
        limits = {"seconds": seconds, "most": most}
        relays = {edge: _bundle("relay", limits, messages) for edge, messages in below.items()}
        direct = {name: requests[name] for name in requests if name in own and name not in relays}
        longer, larger = seconds + HOP_SECONDS * bool(relays), RELAYED if relays else most
        for name, reply in self._board.exchange(direct | relays, longer, larger):
            if name not in relays:
                yield name, reply
            elif reply.kind == "relayed":
                yield from (
                    (site, m) for site, m in _unbundle(reply).items() if site in below[name]
                )
        # An edge is asked one thing at a time, and hears of an end only after its sites.
        yield from self._board.exchange(
            {e: requests[e] for e in relays if e in requests}, seconds, most
        )

    def ask(
        self, edges: Sequence[str], request: Message, seconds: float, most: int
    ) -> Iterator[tuple[str, Message]]:
        """For a sum. An edge that is new to the run is briefed, and asked again."""
        strangers = []
        for edge, reply in self._board.exchange(dict.fromkeys(edges, request), seconds, most):
            if reply.kind == "unbriefed":
                strangers.append(edge)
            else:
                yield edge, reply
        if strangers and self.brief:
            told = {
                e: Message(
                    "brief", self.brief.header | {"branch": [*self.brief.header["branch"], e]}
                )
                for e in strangers
            }
            list(self._board.exchange(told, seconds, SMALL))
            yield from self._board.exchange(dict.fromkeys(strangers, request), seconds, most)

    def answer(self, request: Message) -> Message:
        """An edge's side of "members" and "relay"."""
        if request.kind == "members":
            listed = _Members.dump_json((self.parties(), self.connected()))
            return Message("members", arrays={"json": np.frombuffer(listed, np.uint8)})
        limits = parsed(_Relay, request.header)
        return _bundle(
            "relayed", {}, dict(self.exchange(_unbundle(request), limits.seconds, limits.most))
        )

    def _refresh(self) -> None:
        edges = self.edges()
        requests = dict.fromkeys(self._board.connected().intersection(edges), Message("members"))
        for edge, reply in self._board.exchange(requests, MOST_DEPTH * HOP_SECONDS, RELAYED):
            if reply.kind == "members":
                self._known[edge] = _from_json(_Members, reply)
        self._known = {edge: told for edge, told in self._known.items() if edge in edges}
        self._routes = {p.name: edge for edge, (parties, _) in self._known.items() for p in parties}


class NetworkEdges:
    def __init__(self, branches: Branches, seconds: float) -> None:
        self._branches, self._seconds = branches, seconds

    def ask(
        self, edges: Sequence[str], request: Message, most: int
    ) -> Iterator[tuple[str, Message]]:
        """Only training can do without an edge, so no other sum waits for one that is revoked."""
        for edge, reply in self._branches.ask(edges, request, self._seconds, most):
            if reason_in(reply) == REVOKED and request.header["name"] != TRAIN:
                text = f"{REVOKED}, and a sum needs it. Start a new run in another folder."
                yield edge, Message("stopped", {"text": text})
            else:
                yield edge, reply

    def pause(self, seconds: float) -> bool:
        time.sleep(seconds)
        return True


def _bundle(kind: str, header: dict[str, Any], messages: Mapping[str, Message]) -> Message:
    distinct = {id(message): message for message in messages.values()}
    encoded = [m.encode() for m in distinct.values()]
    places = {key: k for k, key in enumerate(distinct)}
    listed = json.dumps({name: places[id(message)] for name, message in messages.items()}).encode()
    arrays = {"json": listed, "data": b"".join(encoded)}
    sizes = {"sizes": np.array([len(data) for data in encoded], np.int64)}
    return Message(kind, header, {n: np.frombuffer(a, np.uint8) for n, a in arrays.items()} | sizes)


def _unbundle(bundle: Message) -> dict[str, Message]:
    pieces = np.split(bundle.array("data", "|u1", -1), bundle.array("sizes", "<i8", -1).cumsum())
    messages = [decode(piece.tobytes()) for piece in pieces[:-1]]
    return {
        name: messages[k] for name, k in _from_json(_Places, bundle).items() if k < len(messages)
    }


def _from_json(adapter: TypeAdapter[Any], message: Message) -> Any:
    try:
        return adapter.validate_json(message.array("json", "|u1", -1).tobytes())
    except ValidationError:
        raise ProtocolError("an edge's message is malformed") from None
