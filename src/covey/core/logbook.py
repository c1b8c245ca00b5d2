"""What whoever leads sees of a run's course: where its time and bytes go, and who drops out.

Every moment and byte is charged to exactly one phase, so the phases add up to the run's totals.
Like a tracer's span, the open logbook is found by context, and no task has to pass it along.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from covey.core.link import Traffic

Phase = Literal[
    "earlier",  # rounds of a resumed run that were stored without phases
    "waiting",
    "agreeing",
    "aligning",
    "measuring",
    "training",
    "summing",
    "scoring",
    "storing",
]
MOST_NAMED = 200  # sites whose dropouts are kept by name, since every checkpoint holds them

_open: ContextVar["Logbook"] = ContextVar("logbook")


class Logbook:
    def __init__(self, traffic: Traffic, notes: Mapping[str, Any], phase: Phase) -> None:
        """`notes` are those of the checkpoint that the run resumes from."""
        self.phase, self._traffic = phase, traffic
        self._spent: dict[str, dict[str, float]] = dict(notes.get("phases", {}))
        if "seconds" in notes and not self._spent:
            self._add("earlier", notes["seconds"], traffic.up, traffic.down)
        self._mark = time.perf_counter(), traffic.up, traffic.down
        dropouts = notes.get("dropouts", {})
        self._dropouts: int = dropouts.get("count", 0)
        self._by_site: dict[str, int] = dict(dropouts.get("sites", {}))
        self._away: set[str] = set()  # in this round
        self.plan: Any = None  # of the run's sums
        self.parties: tuple[str, ...] = ()  # of a vertical run, the label holder first

    @contextmanager
    def opened(self) -> Iterator[None]:
        token = _open.set(self)
        try:
            yield
        finally:
            _open.reset(token)

    def charge(self, phase: Phase) -> None:
        """With all since the last charge."""
        (seconds, up, down), traffic = self._mark, self._traffic
        self._mark = now = time.perf_counter(), traffic.up, traffic.down
        self._add(phase, now[0] - seconds, now[1] - up, now[2] - down)

    def switch(self, phase: Phase) -> None:
        self.charge(self.phase)
        self.phase = phase

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before = self.phase
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(before)

    def answered(self) -> None:
        """Nodes train before their first reply, so a training sum's later steps only hide it."""
        if self.phase == "training":
            self.switch("summing")

    def lose(self, sites: Iterable[str]) -> None:
        self._away.update(sites)

    def end_round(self) -> None:
        for site in sorted(self._away):
            if site in self._by_site or len(self._by_site) < MOST_NAMED:
                self._by_site[site] = self._by_site.get(site, 0) + 1
        self._dropouts += len(self._away)
        self._away = set()
        self.charge(self.phase)

    def notes(self) -> dict[str, Any]:
        """For the checkpoint. Another thread may ask too."""
        dropouts = {"count": self._dropouts, "sites": dict(self._by_site)}
        return {"phases": dict(self._spent), "dropouts": dropouts}

    def _add(self, phase: Phase, seconds: float, up: int, down: int) -> None:
        before = self._spent.get(phase, {})
        costs = {"seconds": seconds, "bytes_up": up, "bytes_down": down}
        self._spent[phase] = {name: before.get(name, 0) + cost for name, cost in costs.items()}


def open_logbook() -> Logbook:
    """Outside a recorded run, one that no one reads."""
    return _open.get(None) or Logbook(Traffic(), {}, "agreeing")
