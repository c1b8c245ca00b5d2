"""What a party keeps besides its results: durable notes, a log, and a status for `covey status`."""

import contextlib
import json
import logging.handlers
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock

from covey.core.files import LOCK, open_database

FORMAT = 1
LOG_BYTES, OLD_LOGS = 10 << 20, 3


class Notes:
    """JSON values by name. Each is on disk before the assignment returns."""

    def __init__(self, path: Path) -> None:
        table = "CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT)"
        self._db, self._lock = open_database(path, FORMAT, table), threading.Lock()

    def get(self, name: str, default: Any = None) -> Any:
        with self._lock:
            row = self._db.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else default

    def __setitem__(self, name: str, value: Any) -> None:
        with self._lock, self._db:
            self._db.execute("REPLACE INTO notes VALUES (?, ?)", (name, json.dumps(value)))

    def clear(self) -> None:
        with self._lock, self._db:
            self._db.execute("DELETE FROM notes")

    def close(self) -> None:
        self._db.close()


class Log:
    """A line of JSON an event. Callers pass names, counts and protocol reasons, never data."""

    def __init__(self, folder: Path) -> None:
        self._file = logging.handlers.RotatingFileHandler(
            folder / "log.jsonl", maxBytes=LOG_BYTES, backupCount=OLD_LOGS, encoding="utf-8"
        )
        # A full disk is reported where it matters, by the write that the run depends on.
        self._file.handleError = lambda record: None  # type: ignore[method-assign]

    def __call__(self, event: str, **fields: str | int | float) -> None:
        line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event}
        self._file.handle(logging.makeLogRecord({"msg": json.dumps(line | fields)}))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def status_of(folder: Path, notes: Notes) -> dict[str, Any]:
    """The last status that was noted, corrected if the process has since died."""
    status: dict[str, Any] = notes.get("status", {"state": "idle"})
    try:
        with filelock.FileLock(folder / LOCK, blocking=False):
            died = status["state"] in ("waiting", "running")
            return status | {"alive": False} | ({"state": "interrupted"} if died else {})
    except filelock.Timeout:
        return status | {"alive": True}
