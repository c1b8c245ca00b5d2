"""Long work and its time left: bars in a terminal or a notebook, and plain lines in a pipe."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from covey.report.units import duration

TICK = 0.2  # seconds between redraws
BRIEF = 0.5  # seconds; shorter work is never shown
PLAIN_SECONDS = 2.0  # between lines in a pipe
ROUNDS = ""  # the name of the rounds' own bar


@dataclass
class Work:
    text: str
    done: int
    total: int
    may_end_early: bool
    began: float
    first: int  # what was done when it began, as in a resumed run
    pace: float | None = None  # seconds a step

    def advance(self, text: str, done: int, total: int) -> None:
        self.text, self.done, self.total = text, done, total
        if done > self.first:
            self.pace = self.age / (done - self.first)

    @property
    def age(self) -> float:
        return time.monotonic() - self.began

    @property
    def timing(self) -> str:
        if self.pace is None:
            return f"{duration(round(self.age))} so far"
        left = duration(max(round(self.pace * (self.total - self.done)), 1))
        return f"{'up to ' * self.may_end_early}{left} left"


class Screen(Protocol):
    def show(self, works: Sequence[Work]) -> None: ...

    def clear(self) -> None: ...


class Progress:
    """Several parties' threads may report at once. One of its own draws, while there is work."""

    def __init__(self, console: Console) -> None:
        self.draws = console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal)
        self._screen: Screen = (
            _Cell(self) if console.is_jupyter else _Bars(console) if self.draws else _Lines(console)
        )
        self._works: dict[str, Work] = {}
        self._lock, self._ticking = threading.Lock(), False

    def report(self, name: str, text: str, done: int, total: int) -> Work:
        with self._lock:
            fresh, now = name not in self._works, time.monotonic()
            work = self._works.get(name) or Work(text, done, total, name == ROUNDS, now, done)
            work.advance(text, done, total)
            if done < total:
                self._works[name] = work
            else:
                self._works.pop(name, None)
            if fresh and name == ROUNDS and self.draws:
                self._show()
            if self._works and not self._ticking:
                self._ticking = True
                threading.Thread(target=self._tick, daemon=True).start()
            return work

    def end(self, name: str) -> None:
        with self._lock:
            self._works.pop(name, None)

    def rest(self) -> None:
        with self._lock:
            self._works.clear()
            self._screen.clear()

    def _tick(self) -> None:
        while True:
            time.sleep(TICK)
            with self._lock:
                if not self._works:
                    self._ticking = False
                    self._screen.clear()
                    return
                self._show()

    def _show(self) -> None:
        works = self._works.items()
        self._screen.show([work for name, work in works if name == ROUNDS or work.age > BRIEF])


def _bars(works: Sequence[Work]) -> Table:
    table = Table.grid(padding=(0, 1))
    for work in works:
        bar = ProgressBar(work.total, work.done, width=12, pulse=not work.done)
        table.add_row(bar, Text(f"{work.timing}  {work.text}", no_wrap=True, overflow="ellipsis"))
    return table


class _Bars:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live: Live | None = None

    def show(self, works: Sequence[Work]) -> None:
        if works and not self._live:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        if self._live:
            self._live.update(_bars(works), refresh=True)

    def clear(self) -> None:
        live, self._live = self._live, None
        if live:
            live.stop()


class _Cell:
    """Rich's own live display needs ipywidgets. This needs only the notebook's kernel."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._handle: Any = None

    def show(self, works: Sequence[Work]) -> None:
        if self._handle:
            self._handle.update(_bars(works))
        elif works:
            from IPython.display import display  # type: ignore[import-not-found,unused-ignore]

            self._handle = display(_bars(works), display_id=True)
            self._events().register("post_run_cell", self._after_cell)

    def clear(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            handle.update({"text/plain": ""}, raw=True)
            self._events().unregister("post_run_cell", self._after_cell)

    def _after_cell(self, result: object) -> None:
        """Work that failed never says that it has ended."""
        self._progress.rest()

    @staticmethod
    def _events() -> Any:
        from IPython import get_ipython  # type: ignore[import-not-found,unused-ignore]

        return get_ipython().events


class _Lines:
    """Work that has not moved is told of once. Rounds have lines of their own."""

    def __init__(self, console: Console) -> None:
        self._console, self._printed = console, 0.0
        self._told: dict[str, int] = {}

    def show(self, works: Sequence[Work]) -> None:
        if time.monotonic() - self._printed < PLAIN_SECONDS:
            return
        for work in works:
            news = self._told.get(work.text) != work.done
            if news and work.age > PLAIN_SECONDS and not work.may_end_early:
                share = f"{work.done / work.total:.0%}, " * bool(work.done)
                self._console.print(Text(f"{work.text}: {share}{work.timing}"), soft_wrap=True)
                self._told[work.text], self._printed = work.done, time.monotonic()

    def clear(self) -> None:
        self._told.clear()
