"""How the coordinator reaches nodes. Simulation and deployment differ only here."""

from collections.abc import Collection, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from covey.core.wire import Message

SMALL = 1 << 24  # bytes; enough for any reply but an upload

# A node's side of an exchange: it yields each reply and is sent the next request.
Exchange = Generator[Message, Message, None]


@dataclass
class Traffic:
    up: int = 0  # bytes, from nodes
    down: int = 0


class Link(Protocol):
    def exchange(
        self, requests: Mapping[int, Message], most: int = SMALL
    ) -> Iterator[tuple[int, Message]]:
        """Sends each node its request and yields the replies that come, up to `most` bytes."""

    def wait_for(self, nodes: Collection[int], seconds: float) -> set[int]:
        """Blocks until any of `nodes` can be reached and returns those, or none if time is up."""
