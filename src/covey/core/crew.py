"""Spreads big-integer work over the cores. It takes processes, since gmpy2's steps are too short
to hand the interpreter's lock between threads."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")

WORTH_STARTING = 0.4  # seconds of work, in one piece or in all so far
WORTH_SENDING = 0.01
IDLE_SECONDS = 120  # after which a worker ends, even if its parent was killed


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _ignore_ctrl_c() -> None:
    """A terminal sends it to the workers too, and their parent ends them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class Crew:
    """Workers start once there is enough to do. Several parties' threads may share them."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size or cores()
        self._pool: Any = None
        self._lock, self._seconds = threading.Lock(), 0.0

    def map(
        self, function: Callable[..., Result], tasks: Iterable[tuple[Any, ...]], seconds: float
    ) -> Iterator[Result]:
        """Results in order. `seconds` is a rough guess at all the work, on one core."""
        if not (pool := self._pool_for(seconds)):
            yield from (function(*task) for task in tasks)
            return
        running: deque[Future[Result]] = deque()
        for task in tasks:
            running.append(pool.submit(function, *task))
            if len(running) > 2 * self.size:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def spans(self, count: int, most: int) -> list[slice]:
        """Even pieces of at most `most` items, as many for each worker."""
        pieces = min(count, -(-count // (most * self.size)) * self.size)
        return [slice(count * k // pieces, count * (k + 1) // pieces) for k in range(pieces)]

    def close(self) -> None:
        with self._lock:
            self.size, pool, self._pool = 1, self._pool, None
        if pool:
            pool.shutdown(kill_workers=True)

    def _pool_for(self, seconds: float) -> Any:
        with self._lock:
            if self.size == 1 or seconds < WORTH_SENDING:
                return None
            self._seconds += seconds
            if not self._pool and self._seconds > WORTH_STARTING:
                # Unlike the standard pool, it neither forks threads nor runs the user's script.
                from loky import ProcessPoolExecutor

                single = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
                self._pool = ProcessPoolExecutor(
                    self.size, timeout=IDLE_SECONDS, env=single, initializer=_ignore_ctrl_c
                )
            return self._pool
