"""A loop that tells a watcher how far it has got."""

from collections.abc import Collection, Iterator
from typing import TypeVar

from covey.core.task import Watcher

Item = TypeVar("Item")


def tracked(watcher: Watcher, work: str, items: Collection[Item]) -> Iterator[Item]:
    """The work ends however the loop does."""
    try:
        for done, item in enumerate(items):
            watcher.progress(work, done, len(items))
            yield item
    finally:
        if items:
            watcher.progress(work, len(items), len(items))
