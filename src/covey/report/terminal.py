"""Progress and results in a terminal. Users' text is printed as text, never as markup."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from rich.console import Console
from rich.table import Table
from rich.text import Text

from covey.core.checkpoint import Line
from covey.core.task import Watcher
from covey.report.progress import PLAIN_SECONDS, ROUNDS, Progress

LABELS = {
    "train_loss": "training loss",
    "loss": "loss",
    "accuracy": "accuracy",
    "auc": "AUC",
    "return": "return",
    "saving": "saving",
    "peak_kw": "peak kW",
    "f1": "F1",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}
PLAIN_LINES = 20  # when piped: every scored round at first, then now and again
WIDE = 10_000  # characters
READING = "reading the data"
OPENING = " "  # the name of that work, which no other has


def printable(text: str) -> str:
    """A control character in a name could rewrite the screen."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def format_scores(line: Mapping[str, Any]) -> str:
    return "  ".join(f"{label} {line[name]:.4g}" for name, label in LABELS.items() if name in line)


class Terminal(Watcher):
    """Results go to standard output; notices and progress, to standard error."""

    def __init__(self, opening: str = "") -> None:
        """`opening` is the work that comes first, and cannot tell how far it has got."""
        self._out, self._err = Console(highlight=False), Console(stderr=True, highlight=False)
        self.in_notebook = self._err.is_jupyter
        self._progress, self._opening, self._printed = Progress(self._err), opening, 0.0

    def __enter__(self) -> Self:
        if self._opening:
            self._progress.report(OPENING, self._opening, 0, 1)
        return self

    def __exit__(self, *_: object) -> None:
        self.rest()

    def rest(self) -> None:
        self._progress.rest()

    def notice(self, text: str) -> None:
        self._err.print(Text(f"Note: {printable(text)}", "yellow"), soft_wrap=True)

    def inform(self, text: str) -> None:
        self._progress.end(OPENING)
        self._err.print(Text(printable(text)), soft_wrap=True)

    def progress(self, work: str, done: int, total: int) -> None:
        self._progress.end(OPENING)
        self._progress.report(work, printable(work), done, total)

    def round(self, line: Line, most: int) -> None:
        self._progress.end(OPENING)
        number, scores = line["round"], format_scores(line)
        text = f"round {number}  {scores}".rstrip()
        work = self._progress.report(ROUNDS, text, number, most)
        early = number == 1 or (scores and number <= PLAIN_LINES)
        due = early or time.monotonic() - self._printed > PLAIN_SECONDS
        if due and not self._progress.draws:
            timing = f"  ({work.timing})" * (work.age > PLAIN_SECONDS and number < most)
            self._err.print(Text(text + timing), soft_wrap=True)
            self._printed = time.monotonic()

    def say(self, text: str = "", style: str = "") -> None:
        self._out.print(Text(printable(text), style), soft_wrap=not self._out.is_terminal)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(box=None, pad_edge=False)
        for name in header:
            table.add_column(Text(printable(name)), overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        if self._out.is_terminal or self.in_notebook:
            self._out.print(table)
            return
        # A pipe has no width, and what reads it needs each row on one line.
        for line in self._out.render_lines(table, self._out.options.update_width(WIDE), pad=False):
            self.say("".join(part.text for part in line).rstrip())
