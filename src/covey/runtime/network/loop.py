"""One event loop for all of a process's connections, on a thread of its own.

Tasks and training stay on the caller's thread, where they may block, prompt and be interrupted.
"""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")

_started: list[asyncio.AbstractEventLoop] = []
_lock = threading.Lock()


def event_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if not _started:
            _started.append(asyncio.new_event_loop())
            threading.Thread(target=_started[0].run_forever, name="covey-net", daemon=True).start()
    return _started[0]


def start(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop())
