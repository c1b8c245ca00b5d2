"""Progress and results in a terminal. Users' text is printed as text, never as markup."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from covey.core.checkpoint import Line
from covey.core.task import Watcher

LABELS = {
    "train_loss": "training loss",
    "loss": "loss",
    "accuracy": "accuracy",
    "auc": "AUC",
    "f1": "F1",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}
PLAIN_LINES, PLAIN_SECONDS = 20, 2.0  # when piped: every round at first, then now and again


def printable(text: str) -> str:
    """A control character in a name could rewrite the screen."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def format_scores(line: Mapping[str, Any]) -> str:
    return "  ".join(f"{label} {line[name]:.4g}" for name, label in LABELS.items() if name in line)


class Terminal(Watcher):
    """Results go to standard output; notices and progress, to standard error."""

    def __init__(self) -> None:
        self._out, self._err = Console(highlight=False), Console(stderr=True, highlight=False)
        self._progress: Progress | None = None
        self._printed = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress:
            self._progress.stop()

    def notice(self, text: str) -> None:
        self._err.print(Text(f"Note: {printable(text)}", "yellow"), soft_wrap=True)

    def inform(self, text: str) -> None:
        self._err.print(Text(printable(text)), soft_wrap=True)

    def round(self, line: Line, most: int) -> None:
        text = f"round {line['round']}  {format_scores(line)}"
        if self._err.is_terminal:
            text = "  ".join(text.split("  ")[:4])  # the bar needs room on an 80-column screen
            if not self._progress:
                columns = (BarColumn(12), TimeElapsedColumn(), TextColumn("{task.description}"))
                self._progress = Progress(*columns, console=self._err, transient=True)
                self._progress.add_task(text, total=most)
                self._progress.start()
            self._progress.update(
                self._progress.task_ids[0], completed=line["round"], description=text
            )
        elif line["round"] <= PLAIN_LINES or time.monotonic() - self._printed > PLAIN_SECONDS:
            self._err.print(Text(text), soft_wrap=True)
            self._printed = time.monotonic()

    def say(self, text: str = "", style: str = "") -> None:
        self._out.print(Text(printable(text), style), soft_wrap=not self._out.is_terminal)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(box=None, pad_edge=False)
        for name in header:
            table.add_column(name, overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        self._out.print(table)

    def own_result(self, summary: Mapping[str, Any], model: Path) -> None:
        """At a site, whose summary came from the coordinator."""
        rows = "held-out" if summary["own_held_out"] else "training"
        scores = format_scores(summary["own_metrics"])
        self.say(f"On this site's {summary['own_rows']:,} {rows} rows: {scores}", "bold")
        self.say(f"The model is in {model}")

    def result(self, summary: Mapping[str, Any], model: Path) -> None:
        rows, privacy = summary["rows"], summary["privacy"]
        self.say(
            f"Trained on {rows['training']:,} rows at {summary['sites']:,} sites in "
            f"{summary['rounds']} rounds, {summary['seconds']:.1f} s; kept round "
            f"{summary['kept_round']}."
        )
        if privacy["aggregation"] == "plain":
            self.say("Sums were plain: the coordinator would see each site's update.")
        elif privacy["full_protocol"]:
            self.say("Sums were masked, with the full protocol.")
        else:
            self.say("Sums were masked; the masks, which cancel, were skipped (--full-protocol).")
        scored = f"{rows['held_out']:,} held-out" if rows["held_out"] else "the training"
        self.say(f"On {scored} rows: {format_scores(summary['metrics'])}", "bold")
        self.say(f"The model is in {model}")
