"""How a run speaks when it is called from Python: through the `covey` logger.

In a notebook it also shows its progress, since no one there sees a log of information.
"""

import logging
import sys

from covey.core.checkpoint import Line
from covey.core.task import Watcher

logger = logging.getLogger("covey")


class LogWatcher(Watcher):
    def __init__(self) -> None:
        self._bars = Watcher()
        if "IPython" in sys.modules:  # a script is spared the import of Rich
            from covey.report.terminal import Terminal

            self._bars = terminal if (terminal := Terminal()).in_notebook else self._bars

    def notice(self, text: str) -> None:
        logger.warning("%s", text)

    def inform(self, text: str) -> None:
        logger.info("%s", text)

    def progress(self, work: str, done: int, total: int) -> None:
        self._bars.progress(work, done, total)

    def round(self, line: Line, most: int) -> None:
        logger.info("%s", line)
        self._bars.round(line, most)

    def rest(self) -> None:
        self._bars.rest()
