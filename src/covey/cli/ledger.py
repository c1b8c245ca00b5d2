"""`covey verify` and `covey settle`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from covey.api import ledger
from covey.core.errors import UserError, listing
from covey.report.spreadsheet import to_csv
from covey.report.terminal import Terminal


def show_verdict(run: Path, receipts: Sequence[Path], node: str | None, out: Path | None) -> None:
    if (node is None) != (out is None):
        raise UserError("--node and --out go together: they write that node's receipt.")
    found, terminal = ledger.verify(run, receipts), Terminal()
    terminal.say("\n".join([*(_of_run if found.files else _of_receipts)(found), *_of_nodes(found)]))
    terminal.say(f"Key:  {found.key}\nHead: {found.root} ({found.lines:,} lines)")
    if node is not None and out is not None:
        ledger.receipt(run, node, out)
        terminal.say(f"Wrote the receipt of {node!r} to {out}.")


def show_payouts(run: Path, budget: str, out: Path | None) -> None:
    table = ledger.settle(run, budget, out, terminal := Terminal())
    if out is None:
        sys.stdout.write(to_csv(table))
    else:
        paid = sum(payout > 0 for payout in table["payout"])
        total = sum(table["payout"])
        terminal.say(f"{total} goes to {paid:,} of {len(table):,} nodes. Wrote {out}.")


def _of_run(found: ledger.Verified) -> Iterator[str]:
    rounds = f"{found.rounds:,} round{'s' * (found.rounds != 1)}"
    yield f"The ledger is whole, and matches {rounds} and {listing(found.files)}."
    if found.budget is not None:
        yield f"The payouts follow from the scores, and add up to {found.budget}."
    if not found.roster:
        yield "No site cosigned it: a simulation signs with its own key alone."
    else:
        yield f"{len(found.cosigners):,} of {len(found.roster):,} members cosigned its end."
    if found.receipts:
        yield f"It holds the history that was shown to {listing(found.receipts)}."
    else:
        yield (
            "Whoever has ledger.key could have written it all anew. To rule that out, give a "
            "site's --receipt, or compare the head with one that was published."
        )


def _of_receipts(found: ledger.Verified) -> Iterator[str]:
    yield f"The signatures and proofs hold for {listing(found.receipts)}."
    if len(found.receipts) > 1:
        yield "They were shown one history."
    yield "Without the run's folder, neither its files nor the division of a budget are checked."


def _of_nodes(found: ledger.Verified) -> Iterator[str]:
    for node in (node for node in dict.fromkeys(found.receipts) if node in found.scores):
        paid = f"is paid {found.payouts[node]} of {found.budget}" if node in found.payouts else None
        why = f" (withheld: {found.withheld[node]})" if node in found.withheld else ""
        yield f"{node!r} scored {found.scores[node]:.6g}{why}, and {paid or 'has no payout yet'}."
