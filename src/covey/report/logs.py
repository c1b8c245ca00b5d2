"""How a run speaks when it is called from Python: through the `covey` logger."""

import logging

from covey.core.checkpoint import Line
from covey.core.task import Watcher

logger = logging.getLogger("covey")


class LogWatcher(Watcher):
    def notice(self, text: str) -> None:
        logger.warning("%s", text)

    def inform(self, text: str) -> None:
        logger.info("%s", text)

    def round(self, line: Line, most: int) -> None:
        logger.info("%s", line)
