"""A loop that tells a watcher how far it has got."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from covey.core.task import Watcher

Item = TypeVar("Item")


class Tracked(list[Item]):
    """A list, so that whoever loops over it needs no watcher. The work ends however a loop does."""

    def __init__(self, watcher: Watcher, work: str, items: Iterable[Item]) -> None:
        super().__init__(items)
        self._watcher, self._work = watcher, work

    def __iter__(self) -> Iterator[Item]:
        try:
            for done in range(len(self)):
                self._watcher.progress(self._work, done, len(self))
                yield self[done]
        finally:
            if self:
                self._watcher.progress(self._work, len(self), len(self))
