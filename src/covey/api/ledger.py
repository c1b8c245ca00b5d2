"""`verify` and `settle`: what can be done with a finished run's ledger, offline."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import polars as pl

from covey.core.errors import UserError, listing, suggest
from covey.core.files import holding
from covey.core.task import Watcher
from covey.report.spreadsheet import require_csv, write_csv, write_text
from covey.trust.ledger.book import LEDGER, LEDGER_FILES, Book
from covey.trust.ledger.checks import check_receipt, checked_book
from covey.trust.ledger.entries import Budget, Cosigned, End, Entry, LedgerError, Payout, Score
from covey.trust.ledger.payouts import cents_in, divide, earns, money
from covey.trust.ledger.receipts import RECEIPT, Receipt, compare, receipt_for

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Verified:
    """What held. Where only receipts were checked, `files` is empty."""

    key: str
    lines: int
    root: str  # of those lines; publish it to fix the history
    budget: Decimal | None  # of the latest settlement
    scores: dict[str, float] = field(repr=False)
    withheld: dict[str, str] = field(repr=False)
    payouts: dict[str, Decimal] = field(repr=False)
    receipts: tuple[str, ...]  # whose
    rounds: int = 0
    files: tuple[str, ...] = ()
    roster: tuple[str, ...] = ()  # none in a simulation
    cosigners: tuple[str, ...] = ()  # of the finished run


def verify(run: Place, receipts: Iterable[Place] = ()) -> Verified:
    """Checks a run's ledger against its files and any receipts, or raises `LedgerError`.

    In place of a run, a receipt is checked alone, or against the others. Receipts that only the
    ledger could compare raise `UserError`.
    """
    path = Path(run)
    held = [Receipt.read(Path(receipt)) for receipt in receipts]
    if path.name == LEDGER:
        path = path.parent
    alone = path.is_file() or ((path / RECEIPT).exists() and not (path / LEDGER).exists())
    with _naming(path):
        if alone:
            return _receipts_alone([Receipt.read(path), *held])
        book = checked_book(path)
        for receipt in held:
            receipt.entries()
            check_receipt(book, receipt)
    end, ended = next(book.each(End)), book.ended
    cosigners = {name for e in book.each(Cosigned) if e.head.size == ended for name in e.by}
    return Verified(
        book.start.key,
        len(book.lines),
        book.root(len(book.lines)),
        *_accounts(book.entries),
        receipts=tuple(receipt.node for receipt in held),
        rounds=end.rounds,
        files=tuple(end.files),
        roster=tuple(book.start.roster),
        cosigners=tuple(sorted(cosigners)),
    )


def receipt(run: Place, node: str, out: Place) -> None:
    """Writes the proof of one node's score and payout, which shows nothing of the others'."""
    with _naming(Path(run)):
        book = checked_book(Path(run))
    known = list(dict.fromkeys([*book.start.roster, *(score.node for score in book.each(Score))]))
    if node not in known:
        raise UserError(f"The ledger names no node {node!r}.{suggest(node, known)}")
    _spare_the_run(book, Path(out))
    write_text(receipt_for(book, node).model_dump_json(indent=1) + "\n", Path(out))


def settle(
    run: Place,
    budget: str | int | Decimal,
    out: Place | None = None,
    watcher: Watcher | None = None,
) -> pl.DataFrame:
    """Divides `budget` by the ledger's scores, and records it. Returns node, score and payout.

    The same budget again records nothing. Another replaces the earlier settlement.
    """
    folder, cents, watcher = Path(run), cents_in(budget), watcher or Watcher()
    Book.require(folder)  # or taking the lock would make the folder
    with holding(folder), _naming(folder):
        book = checked_book(folder)
        if out is not None:
            _spare_the_run(book, Path(out))
            require_csv(Path(out))
        payouts = _record(book, cents, scores := _payable(book), watcher)
    if withheld := [score.node for score in scores if score.withheld]:
        watcher.notice(f"The pay of {listing(withheld)} is withheld, and goes to the others.")
    table = pl.DataFrame(
        {
            "node": [score.node for score in scores],
            "score": [score.score for score in scores],
            "payout": pl.Series(
                [money(payout.cents) for payout in payouts], dtype=pl.Decimal(38, 2)
            ),
        }
    )
    if out is not None:
        write_csv(table, Path(out))
    return table


def _payable(book: Book) -> list[Score]:
    if not (scores := list(book.each(Score))):
        raise UserError(
            f"The run in {book.folder} scored no node. Set contributions = true under [trust], or "
            "settle = true under [forecast] or [baseline], and run the job in a new folder."
        )
    if not any(map(earns, scores)):
        raise UserError("No node has earned anything: each score is withheld, or not above zero.")
    return scores


def _record(book: Book, cents: int, scores: Sequence[Score], watcher: Watcher) -> list[Payout]:
    payouts, earlier = divide(cents, scores), [budget.cents for budget in book.each(Budget)]
    if earlier[-1:] == [cents]:
        watcher.notice("This budget was settled before. These are the same payouts: pay them once.")
        return payouts
    book.add([Budget(cents=cents), *payouts])
    book.sign_off()
    if earlier:
        watcher.notice(
            f"This replaces the settlement of {money(earlier[-1])}, which stays in the ledger. If "
            "that was paid, pay only the difference."
        )
    return payouts


def _receipts_alone(receipts: Sequence[Receipt]) -> Verified:
    ordered = sorted(receipts, key=lambda receipt: receipt.head.size)
    entries = [entry for receipt in ordered for entry in receipt.entries()]
    compare(receipts)
    latest = ordered[-1]
    return Verified(
        latest.key,
        latest.head.size,
        latest.head.root,
        *_accounts(entries),
        receipts=tuple(receipt.node for receipt in receipts),
    )


def _accounts(
    entries: Sequence[Entry],
) -> tuple[Decimal | None, dict[str, float], dict[str, str], dict[str, Decimal]]:
    budgets = [money(entry.cents) for entry in entries if isinstance(entry, Budget)]
    scores = [entry for entry in entries if isinstance(entry, Score)]
    return (
        budgets[-1] if budgets else None,
        {score.node: score.score for score in scores},
        {score.node: score.withheld for score in scores if score.withheld},
        {entry.node: money(entry.cents) for entry in entries if isinstance(entry, Payout)},
    )


def _spare_the_run(book: Book, out: Path) -> None:
    own = (*LEDGER_FILES, *next(book.each(End)).files)
    if out.resolve() in {(book.folder / name).resolve() for name in own}:
        raise UserError(f"{out} is one of the run's own files. Choose another --out.")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except LedgerError as error:
        raise LedgerError(f"{path} does not verify: {error}.") from None
