"""Receipts alone pass only where they prove one history."""

from itertools import permutations

import pytest

import covey
from covey.runtime.run_folder import open_run
from covey.trust.ledger.book import Book
from covey.trust.ledger.receipts import Receipt


@pytest.fixture
def receipts(tmp_path):
    """Of three nodes, after one settlement each. Each proves that it goes on from the last."""
    with open_run(run := tmp_path / "run", {"settings": {}, "inputs": {}}) as record:
        record.checkpoint.round, record.checkpoint.done = 1, True
        record.commit({"round": 1})
        record.write("summary.json", b'{"deliveries": {"a": 1, "b": 2, "c": 3}}')
    since = None
    for budget, node in enumerate("abc", 1):
        covey.settle(run, budget)
        book = Book.read(run)
        Receipt.issue(book, node, book.entries[-1], since, [book.ended - 1]).write(tmp_path / node)
        since = book.entries[-1]
    return [tmp_path / node for node in "abc"]


def test_receipts_that_no_proof_ties_are_refused_until_the_folder_is_given(receipts, tmp_path):
    first, _, last = receipts
    with pytest.raises(covey.UserError, match="'a' and 'c' cannot be compared"):
        covey.verify(first, [last])
    assert covey.verify(tmp_path / "run", [first, last]).receipts == ("a", "c")


def test_a_receipt_between_them_ties_them(receipts):
    for first, *others in permutations(receipts):
        assert covey.verify(first, others).root == Receipt.read(receipts[-1]).head.root
