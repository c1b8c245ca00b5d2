"""A federation's switchboard, which neither asks nor waits for a member that has been revoked."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from covey.core.link import Traffic
from covey.core.wire import Message, refusal
from covey.runtime.deployment.federation import Party
from covey.runtime.network.switchboard import Door, Log, Switchboard

REVOKED = "it was revoked"
GLANCE_SECONDS = 0.5  # between looks at the members, during a wait


class Reception(Switchboard):
    def __init__(
        self,
        door: Door,
        run: bytes,
        spool: Path,
        traffic: Traffic,
        log: Log,
        parties: Callable[[], list[Party]],
    ) -> None:
        super().__init__(door, run, spool, traffic, log)
        self._parties = parties
        self.given_up: list[str] = []  # the revoked, if they alone were last awaited or asked

    def exchange(
        self, requests: Mapping[str, Message], seconds: float, most: int
    ) -> Iterator[tuple[str, Message]]:
        revoked = self._revoked(requests.keys() - self.connected())
        others = {name: request for name, request in requests.items() if name not in revoked}
        if revoked and not others:
            self.given_up = sorted(revoked)
        yield from ((name, refusal(REVOKED)) for name in revoked)
        yield from super().exchange(others, seconds, most)

    def wait_for(self, names: Collection[str], seconds: float) -> set[str]:
        self.given_up, ends = [], time.monotonic() + seconds
        back = super().wait_for(names, 0)
        while not back:
            if self._revoked(names) == set(names):
                self.given_up = sorted(names)
                break
            if (left := ends - time.monotonic()) <= 0:
                break
            back = super().wait_for(names, min(left, GLANCE_SECONDS))
        return back

    def _revoked(self, names: Collection[str]) -> set[str]:
        parties = self._parties() if names else ()
        return {party.name for party in parties if party.state == "revoked"}.intersection(names)
