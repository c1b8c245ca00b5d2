"""Writes a run's ledger as its rounds are committed, and takes it up again after a stop."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.aggregate.plan import Manifest
from covey.aggregate.trail import Trail
from covey.core.checkpoint import Checkpoint
from covey.core.files import write_atomically
from covey.core.logbook import open_logbook
from covey.core.wire import Message
from covey.crypto.keys import digest
from covey.trust.ledger.book import HISTORY, LEDGER, SEAL, SUMMARY, Book, hash_of, hash_of_file
from covey.trust.ledger.checks import check_seal
from covey.trust.ledger.entries import End, LedgerError, Round, Terms, expect
from covey.trust.ledger.payouts import scores_in

NOTE, SEALED = "ledger", "ledger sealed"  # in the checkpoint
UNSYNCED_BYTES = (
    1 << 12
)  # that ride in the checkpoint, which spares most rounds a wait for the disk
MODELS = ("weights", "latest", "trees", "kept")  # where the kinds of job keep theirs


class Scribe:
    def __init__(self, folder: Path, job: str, validation: str | None = None) -> None:
        """`job` names the file with the run's settings and the hashes of its inputs."""
        self._folder, self._job, self._validation = folder, folder / job, validation
        self.book, self.trail = Book(folder), Trail()
        self.end: End | None = None
        self._run = os.urandom(16)
        self.manifest: Manifest | None = None  # of a deployed run
        self._written = self._synced = 0  # lines

    def convened(self, run: bytes, manifest: Manifest) -> None:
        self._run, self.manifest = run, manifest
        open_logbook().charge("waiting")  # for the members to join and approve

    def resume(self, state: Checkpoint) -> None:
        """Cuts the ledger back to the checkpoint, unless it has ended. An old run has no note."""
        path, note = self._folder / LEDGER, state.notes.get(NOTE)
        data = path.read_bytes() if path.exists() else b""
        sealed = state.notes.get(SEALED) or (self._folder / SEAL).exists()
        if state.done and b'\n{"kind":"end"' in data:
            self.book = Book(self._folder, data)
            self.end = next(self.book.each(End))
            if sealed:  # or a new seal would hide that lines were cut off
                check_seal(self.book)
        elif state.done and sealed:  # it may have held a settlement
            raise LedgerError(f"{LEDGER} is lost or cut short")
        elif note:
            synced = b"".join(data.splitlines(keepends=True)[: note["synced"]])
            self.book = Book(self._folder, synced + note["rest"].encode())
            same = self.book.root(len(self.book.lines)) == note["root"]
            expect(same, f"{LEDGER} is not what its checkpoint was made with")
            (self._folder / SEAL).unlink(missing_ok=True)
            write_atomically(path, self.book.text())
        self._written = self._synced = len(self.book.lines)

    def round(self, state: Checkpoint, line: bytes) -> None:
        """Before the checkpoint is saved, so that no site is shown a line that a crash undoes."""
        self._begin(state.round - 1)
        book, trail, sums = self.book, self.trail, self.trail.sums
        if not self.manifest:  # no site will look for its own group, and there may be thousands
            sums = {n: {r: [_folded(each)] for r, each in by.items()} for n, by in sums.items()}
        below = self.manifest and self.manifest.branches  # edges keep their groups to themselves
        entry = Round(
            round=state.round,
            line=hash_of(line),
            model=_model_hash(state),
            trained=trail.trained,
            sums=sums,
            partial=bool(trail.unfinished or below),
        )
        book.add([entry])
        trail.clear()
        with (self._folder / LEDGER).open("ab" if self._written else "wb") as file:
            file.write(book.text(self._written))
            self._written = len(book.lines)
            if len(rest := book.text(self._synced)) > UNSYNCED_BYTES:
                file.flush()
                os.fsync(file.fileno())
                self._synced, rest = self._written, b""
        root = book.root(self._written)
        state.notes[NOTE] = {"synced": self._synced, "rest": rest.decode(), "root": root}

    def finish(self, rounds: int, names: Collection[str], sent: bytes | None) -> None:
        """`names` are the run's files. A ledger ends once."""
        if self.end:
            if not (self._folder / SEAL).exists():
                self.book.seal()
            return
        self._begin(rounds)
        files = {n: found for n in sorted(names) if (found := hash_of_file(self._folder / n))}
        end = End(rounds=rounds, files=files, sent=hash_of(sent) if sent else None)
        self.end = end.model_copy(update={"trimmed": bool(sent) and not end.sent_as_stored})
        self.book.add([*scores_in(json.loads((self._folder / SUMMARY).read_bytes())), self.end])
        self.book.sign_off()

    def _begin(self, rounds: int) -> None:
        """`rounds` are those that went before, in a run that began without a ledger."""
        if self.book.lines:
            return
        manifest = self.manifest
        roster = {name: key.hex() for name, key in manifest.roster.items()} if manifest else {}
        self.book.begin(self._run.hex(), manifest.digest.hex() if manifest else None, roster)
        lines = (self._folder / HISTORY).read_bytes().splitlines()[:rounds]
        earlier = (Round(round=n, line=hash_of(line)) for n, line in enumerate(lines, 1))
        terms = Terms(job=hash_of(self._job.read_bytes()), validation=self._validation)
        self.book.add([terms, *earlier])


def validation_in(identity: Mapping[str, Any]) -> str | None:
    """The hash of the rows that scores are measured against. In Python those are `test`."""
    inputs, trust = identity.get("inputs", {}), identity.get("settings", {}).get("trust") or {}
    test = inputs.get("test") if trust.get("contributions") else None
    found: str | None = inputs.get("validation", test)
    return found


def write_own_ledger(folder: Path, run: bytes, manifest: Manifest, job: str, model: str) -> None:
    """For a peer in gossip, where no one leads for long enough to keep a ledger for all."""
    (scribe := Scribe(folder, job)).convened(run, manifest)
    rounds = len((folder / HISTORY).read_bytes().splitlines())
    scribe.finish(rounds, {job, model, HISTORY, SUMMARY}, None)


def _model_hash(state: Checkpoint) -> str | None:
    """Where a round leaves no model as such, this covers all that it does leave."""
    names = [name for name in MODELS if state.arrays.get(name)][:1] or sorted(state.arrays)
    found = hashlib.sha256()
    for name in names:
        for piece in Message(name, arrays=dict(sorted(state.arrays[name].items()))).pieces():
            found.update(piece)
    return found.hexdigest() if names else None


def _folded(certificates: Sequence[str]) -> str:
    return digest(*map(bytes.fromhex, certificates)).hex()
