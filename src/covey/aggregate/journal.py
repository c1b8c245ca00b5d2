"""What a node must remember across a crash to keep its promises. It holds no secret of a sum."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from covey.aggregate.sum import MAX_SCALES
from covey.core.errors import require
from covey.core.files import open_database
from covey.core.task import Query
from covey.crypto.keys import digest

FORMAT = 1
TABLES = """
    CREATE TABLE IF NOT EXISTS attempts (manifest BLOB PRIMARY KEY, latest INTEGER);
    CREATE TABLE IF NOT EXISTS keys (manifest BLOB PRIMARY KEY, key BLOB);
    CREATE TABLE IF NOT EXISTS pinned (
        manifest BLOB, name TEXT, digest BLOB, PRIMARY KEY (manifest, name)
    );
    CREATE TABLE IF NOT EXISTS published (
        manifest BLOB, name TEXT, round INTEGER, version BLOB, counted TEXT,
        PRIMARY KEY (manifest, name, round, version)
    )
"""


class Journal:
    def __init__(self, manifest: bytes, path: Path | None = None) -> None:
        self._manifest = manifest
        self._db = open_database(path, FORMAT, TABLES)
        kept = self._db.execute("SELECT key FROM keys WHERE manifest = ?", (manifest,)).fetchone()
        self.shared_key: bytes | None = kept and kept[0]

    def keep_key(self, key: bytes) -> None:
        """One key a job: counts under two keys would differ by the nodes that had changed."""
        require(self.shared_key in (None, key), "the job already has a shared key")
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO keys VALUES (?, ?)", (self._manifest, key))
        self.shared_key = key

    def begin(self, attempt: int, query: Query) -> None:
        """Uses up an attempt number, before anything is sent under it.

        A round of training has one model, so a node's declining says at most one bit a round.
        """
        with self._db:
            self._use(attempt)
            self._hold(query)
            if query.sampled:
                same = self._pin(f"round {query.round}", query.digest)
                require(same, "this round began with another model")

    def build_on(self, round: int, query: str) -> None:
        """`query` is a digest in hex. A node that alone was asked otherwise would stand out."""
        pinned = self._db.execute(
            "SELECT digest FROM pinned WHERE (manifest, name) = (?, ?)",
            (self._manifest, f"round {round}"),
        ).fetchone()
        require(not pinned or pinned[0].hex() == query, f"it was asked otherwise in round {round}")

    def use(self, attempt: int) -> None:
        """For the collaborator, which is shown no query."""
        with self._db:
            self._use(attempt)

    def answer_once(self, query: Query, answer: bytes) -> None:
        """The budget covers one answer to each question.

        Under the same noise, it may be sent again.
        """
        with self._db:
            same = self._pin(f"answer {query.name} {query.round}", digest(query.digest, answer))
        require(same, "that question was answered before, and its budget is spent")

    def promise(self, values: Mapping[str, str]) -> None:
        """Each name has one value for the whole run."""
        with self._db:
            for name, value in values.items():
                require(self._pin(name, value.encode()), f"it was told otherwise of {name}")

    def answer_alike(self, query: Query, answer: bytes) -> None:
        with self._db:
            same = self._pin(f"answer {query.digest.hex()}", answer)
        require(same, "it no longer has its first answer to that question")

    def check(self, query: Query, version: bytes, counted: Collection[int]) -> None:
        """Refuses to redo a published sum over other nodes, or in too many versions."""
        earlier = dict(self.published(query.name, query.round))
        same = all(nodes == sorted(counted) for nodes in earlier.values())
        require(same, "this sum was published for other nodes")
        require(len({*earlier, version}) <= MAX_SCALES, "this sum was redone too often")

    def publish(self, query: Query, version: bytes, counted: Collection[int]) -> None:
        """Records a sum, before the first share of it leaves."""
        with self._db:
            self._db.execute(
                "INSERT OR IGNORE INTO published VALUES (?, ?, ?, ?, ?)",
                (self._manifest, query.name, query.round, version, _text(counted)),
            )

    def published(self, name: str, round: int) -> list[tuple[bytes, list[int]]]:
        """Each version of a sum that this node helped to unmask, and whom it counted."""
        rows = self._db.execute(
            "SELECT version, counted FROM published WHERE (manifest, name, round) = (?, ?, ?)",
            (self._manifest, name, round),
        )
        return [(version, json.loads(counted)) for version, counted in rows]

    def pinned(self, name: str) -> bytes | None:
        row = self._db.execute(
            "SELECT digest FROM pinned WHERE (manifest, name) = (?, ?)", (self._manifest, name)
        ).fetchone()
        return row[0] if row else None

    def hold(self, query: Query) -> None:
        """For work that no attempt asks for yet."""
        with self._db:
            self._hold(query)

    def _hold(self, query: Query) -> None:
        for name, value in query.premises.items():
            require(self._pin(name, digest(json.dumps(value).encode())), "the schema has changed")

    def _use(self, attempt: int) -> None:
        fresh = self._db.execute(
            "INSERT INTO attempts VALUES (?1, ?2) ON CONFLICT (manifest) DO UPDATE SET latest = ?2 "
            "WHERE latest < ?2",
            (self._manifest, attempt),
        ).rowcount
        require(fresh, "the attempt number was used before")

    def _pin(self, name: str, value: bytes) -> int:
        """Zero if the name is already pinned to another value."""
        return self._db.execute(
            "INSERT INTO pinned VALUES (?1, ?2, ?3) ON CONFLICT (manifest, name) DO UPDATE SET "
            "digest = ?3 WHERE digest = ?3",
            (self._manifest, name, value),
        ).rowcount

    def close(self) -> None:
        self._db.close()


def _text(nodes: Collection[int]) -> str:
    return json.dumps(sorted(nodes))
