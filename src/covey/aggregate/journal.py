"""What a node must remember across a crash to keep its promises. It holds no secrets."""

import json
import sqlite3
from collections.abc import Collection
from pathlib import Path

from covey.aggregate.sum import MAX_SCALES
from covey.core.errors import UserError, require
from covey.core.task import Query

FORMAT = 1


class Journal:
    def __init__(self, manifest: bytes, path: Path | None = None) -> None:
        self._manifest = manifest
        self._db = sqlite3.connect(path or ":memory:", isolation_level=None)
        if self._db.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
            raise UserError(f"{path} was written by a newer Covey. Upgrade to go on.")
        self._db.executescript(f"""
            PRAGMA synchronous = FULL;
            PRAGMA user_version = {FORMAT};
            CREATE TABLE IF NOT EXISTS attempts (manifest BLOB PRIMARY KEY, latest INTEGER);
            CREATE TABLE IF NOT EXISTS published (
                manifest BLOB, name TEXT, round INTEGER, version BLOB, counted TEXT,
                PRIMARY KEY (manifest, name, round, version)
            );
        """)

    def begin(self, attempt: int) -> None:
        """Uses up an attempt number, before anything is sent under it."""
        changed = self._db.execute(
            "INSERT INTO attempts VALUES (?1, ?2) "
            "ON CONFLICT (manifest) DO UPDATE SET latest = ?2 WHERE latest < ?2",
            (self._manifest, attempt),
        ).rowcount
        require(changed, "the attempt number was used before")

    def check(self, query: Query, version: bytes, counted: Collection[int]) -> None:
        """Refuses to redo a published sum over other nodes, or in too many versions."""
        earlier = dict(
            self._db.execute(
                "SELECT version, counted FROM published WHERE (manifest, name, round) = (?, ?, ?)",
                (self._manifest, query.name, query.round),
            )
        )
        require(set(earlier.values()) <= {_text(counted)}, "this sum was published for other nodes")
        require(len({*earlier, version}) <= MAX_SCALES, "this sum was redone too often")

    def publish(self, query: Query, version: bytes, counted: Collection[int]) -> None:
        """Records a sum, before the first share of it leaves."""
        self._db.execute(
            "INSERT OR IGNORE INTO published VALUES (?, ?, ?, ?, ?)",
            (self._manifest, query.name, query.round, version, _text(counted)),
        )

    def close(self) -> None:
        self._db.close()


def _text(nodes: Collection[int]) -> str:
    return json.dumps(sorted(nodes))
