"""Which of `torchrun`'s processes this is. It imports no PyTorch, since most runs have just one."""

import os
from contextvars import ContextVar

# Whether the processes share the work in hand. Only `simulate` does; each does any other alone.
sharing = ContextVar("sharing", default=False)


class AssistedError(Exception):
    """A process other than the first has done its part, and has no results."""


def size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def rank() -> int:
    return int(os.environ["RANK"]) if size() > 1 else 0


def neighbours() -> int:
    """The processes on this machine, which share its cores."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if size() > 1 else 1
