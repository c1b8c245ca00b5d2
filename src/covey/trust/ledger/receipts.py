"""A node's evidence: signed heads, and its own entries with proofs that the ledger holds them."""

from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Self

from pydantic import Field

from covey.core.errors import UserError
from covey.core.files import write_atomically
from covey.crypto import merkle
from covey.trust.ledger.book import Book, refuse_newer
from covey.trust.ledger.entries import (
    FORMAT,
    Budget,
    Cosigned,
    Count,
    End,
    Entry,
    Hash,
    Head,
    LedgerError,
    Payout,
    Score,
    Strict,
    expect,
    parse,
)

RECEIPT = "receipt.json"
FORKED = "the coordinator showed different histories"


class Proof(Strict):
    index: Count
    line: str
    path: list[Hash]

    @classmethod
    def of(cls, book: Book, index: int, size: int) -> Self:
        path = [step.hex() for step in book.tree.inclusion(index, size)]
        return cls(index=index, line=book.lines[index].decode(), path=path)

    def entry(self, head: Head) -> Entry:
        root, path = bytes.fromhex(head.root), list(map(bytes.fromhex, self.path))
        where = f"line {self.index + 1}"
        held = merkle.includes(root, head.size, self.index, self.line.encode(), path)
        expect(held, f"{where} is not under the signed head")
        return parse(self.line, where)


class Receipt(Strict):
    format: int = FORMAT
    node: str
    run: str
    key: Hash
    head: Head
    # Heads that came before. With a path, it is proved that `head` only added to that one.
    earlier: list[Head] = Field(default_factory=list)
    path: list[Hash] | None = None
    proofs: list[Proof]

    @classmethod
    def issue(
        cls, book: Book, node: str, head: Head, since: Head | None, lines: Iterable[int]
    ) -> Self:
        path = book.tree.consistency(since.size, head.size) if since else None
        return cls(
            node=node,
            run=book.start.run,
            key=book.start.key,
            head=head,
            earlier=[since] if since else [],
            path=None if path is None else [step.hex() for step in path],
            proofs=[Proof.of(book, index, head.size) for index in lines],
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        path = path / RECEIPT if path.is_dir() else path
        if not path.is_file():
            raise UserError(f"There is no {path}. A site's receipt is in HOME/runs/RUN/{RECEIPT}.")
        refuse_newer(data := path.read_bytes(), path)
        try:
            return cls.model_validate_json(data)
        except ValueError:
            raise UserError(f"{path} is not a receipt, or is damaged.") from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1).encode() + b"\n")

    @property
    def heads(self) -> list[Head]:
        return [*self.earlier, self.head]

    def includes(self, head: Head) -> bool:
        """Anyone can list a head as earlier. Only `path` ties one to `head`: see `entries`."""
        proved = self.heads[-1 if self.path is None else -2 :]
        return any((own.size, own.root) == (head.size, head.root) for own in proved)

    def entries(self) -> list[Entry]:
        """Raises unless every signature and proof holds."""
        for head in self.heads:
            expect(head.signed(self.run, "head", self.key), "a receipt's head is not signed")
        if self.path is not None:
            expect(self.earlier, "a receipt lacks the head that it goes on from")
            old, new = self.heads[-2:]
            root, old_root, *path = map(bytes.fromhex, (new.root, old.root, *self.path))
            expect(merkle.extends(root, new.size, old_root, old.size, path), FORKED)
        entries = [proof.entry(self.head) for proof in self.proofs]
        owners = {entry.node for entry in entries if isinstance(entry, Score | Payout)}
        expect(owners <= {self.node}, f"the receipt of {self.node!r} holds another node's entry")
        return entries


def receipt_for(book: Book, node: str) -> Receipt:
    """From a ledger that has been checked. It needs no key, and says nothing of other nodes."""
    if not isinstance(head := book.entries[-1], Head):
        raise LedgerError("the ledger ends in no head")
    latest = {
        type(entry): index
        for index, entry in enumerate(book.entries)
        if isinstance(entry, End | Budget)
        or (isinstance(entry, Score | Payout) and entry.node == node)
    }
    cosigned = [entry.head for entry in book.each(Cosigned) if node in entry.by]
    return Receipt.issue(book, node, head, cosigned[-1] if cosigned else None, latest.values())


def compare(receipts: Sequence[Receipt]) -> None:
    """Of checked receipts. Raises unless they prove one history, and as LedgerError on a fork."""
    for place, one in enumerate(receipts):
        for other in receipts[:place]:
            if one.run != other.run:
                raise UserError("These receipts are of different runs. Name those of one run.")
            both = f"{FORKED} to {other.node!r} and {one.node!r}"
            expect(one.key == other.key, f"{both}, under different keys")
            common = [(a, b) for a, b in product(one.heads, other.heads) if a.size == b.size]
            for own, theirs in common:
                expect(own.root == theirs.root, f"{both}: it signed two heads of {own.size} lines")
    latest, *earlier = sorted(receipts, key=lambda receipt: -receipt.head.size)
    tied = [latest]
    for receipt in earlier:
        if not any(later.includes(receipt.head) for later in tied):
            raise UserError(
                f"The receipts of {receipt.node!r} and {latest.node!r} cannot be compared: they "
                "end at different heads, and no proof ties one to the other. "
                "Check them against the run's folder, with covey verify RUN --receipt RECEIPT."
            )
        tied.append(receipt)
