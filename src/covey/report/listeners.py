"""What else can hear a run's rounds: a callback, or TensorBoard."""

from collections.abc import Callable, Sequence
from pathlib import Path

from covey.core.checkpoint import Line
from covey.core.extras import needing
from covey.core.task import Forwarding, Watcher
from covey.report.course import Course

Listener = Callable[[Line], object]


class Relay(Forwarding):
    """A watcher, and listeners that each get their own copy of a round's line."""

    def __init__(self, watcher: Watcher, listeners: Sequence[Listener]) -> None:
        self._watcher, self._listeners = watcher, listeners
        self.course: Callable[[], Course] | None = None  # of the run, once it has a folder

    def round(self, line: Line, most: int) -> None:
        super().round(line, most)
        for listener in self._listeners:
            listener(dict(line))


class TensorBoard:
    """A listener that writes each number of a round as a scalar."""

    def __init__(self, folder: str | Path) -> None:
        with needing("tensorboard"):
            from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(str(folder))

    def __call__(self, line: Line) -> None:
        for name, value in line.items():
            if name != "round" and isinstance(value, int | float):
                self._writer.add_scalar(name, value, line["round"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
