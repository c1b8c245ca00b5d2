"""Writes that leave either the old file or the new one, whenever the process dies."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from covey.core.errors import UserError

PARTIAL, LOCK = ".partial", ".lock"
OWNER_ONLY = 0o600
LOCK_SECONDS = 1.0  # `covey status` takes the lock for a moment, to see whether it is free


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of `path`."""
    draft = path.with_name(path.name + PARTIAL)
    draft.unlink(missing_ok=True)
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
        _sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Or a power cut could undo a renaming that other parties have since relied on."""
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, data: bytes, private: bool = False) -> None:
    with replacing(path) as draft:
        draft.touch(OWNER_ONLY if private else 0o666, exist_ok=False)
        draft.write_bytes(data)


def open_database(path: Path | None, format: int, tables: str) -> sqlite3.Connection:
    """Readable by its owner alone, and on disk at each commit. With no path, it is in memory."""
    if path and not path.exists():  # closing a file that is open elsewhere would drop its locks
        path.touch(OWNER_ONLY)
    database = sqlite3.connect(path or ":memory:", timeout=30, check_same_thread=False)
    stored = database.execute("PRAGMA user_version").fetchone()[0]
    if stored > format:
        database.close()
        raise UserError(f"{path} was written by a newer Covey. Upgrade to go on.")
    database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
    if not stored:
        database.executescript(f"BEGIN; {tables}; PRAGMA user_version = {format}; COMMIT;")
    return database


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and keeps other Covey processes out of it."""
    lock = filelock.FileLock(folder / LOCK, timeout=LOCK_SECONDS)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another Covey process is using {folder}. Wait for it to end.") from None
    except OSError as error:
        raise UserError(f"Cannot use the folder {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
