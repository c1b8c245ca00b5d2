"""One row of the table: when it applies, and the three parts of its refusal."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from covey.core.job import Job


class Clash(NamedTuple):
    applies: Callable[["Job"], object]
    what: str
    why: str
    remedy: str
