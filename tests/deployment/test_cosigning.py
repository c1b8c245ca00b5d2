"""Sites check the ledger that they are shown, sign its head, and keep receipts."""

import subprocess
import sys
from decimal import Decimal

import pytest
from federating import PATIENCE, Consortium, Hooked, businesses, sites_taking_turns
from support import hospitals, table_job

import covey
from covey.core.errors import ProtocolError
from covey.core.wire import Message
from covey.crypto.merkle import Tree
from covey.runtime import scribe
from covey.runtime.deployment import cosigning
from covey.trust.ledger.book import Book
from covey.trust.ledger.entries import Cosigned, End, Round, Score, encode
from covey.trust.ledger.receipts import Receipt


@pytest.fixture(autouse=True)
def every_round(monkeypatch):
    monkeypatch.setattr(cosigning, "INTERVAL_SECONDS", 0)


@pytest.fixture
def refused(monkeypatch):
    """Why sites refuse the model. They then take it, or they would wait for the right one."""
    reasons, check = [], cosigning.Witness.check_model

    def noting(witness, model):
        try:
            check(witness, model)
        except ProtocolError as error:
            reasons.append(str(error))

    monkeypatch.setattr(cosigning.Witness, "check_model", noting)
    return reasons


def receipts_of(consortium):
    return sorted(consortium.folder.glob("homes/*/runs/*/receipt.json"))


def paid_run(folder, watcher=None):
    tables, training = hospitals(3), {"rounds": 3, "lr": 0.2}
    job = table_job(folder, tables, training=training, trust={"contributions": True})
    with sites_taking_turns():
        (consortium := Consortium(folder, tables)).run(job, watcher)
    return consortium


def test_sites_in_their_own_processes_cosign_across_a_restart(tmp_path):
    def stop():
        raise KeyboardInterrupt

    consortium = Consortium(tmp_path, tables := hospitals(3))
    job, sites = table_job(tmp_path, tables, training={"rounds": 4}), []
    try:
        for name, path in consortium.data.items():
            words = [tmp_path / f"{name}.invite", "--home", consortium.home(name), "--data", path]
            command = [sys.executable, "-m", "covey", "join", *words, "--yes", "--stay"]
            sites.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stopped = consortium.serve(job, watcher=Hooked({2: stop})).exception(PATIENCE)
        assert isinstance(stopped, KeyboardInterrupt)
        consortium.serve(job, watcher=(heard := Hooked())).result(PATIENCE)
    finally:
        for site in sites:
            site.kill()
            site.wait()
    assert "did not cosign" not in heard
    first, *others = receipts = receipts_of(consortium)
    found = covey.verify(tmp_path / "run", receipts)
    assert found.cosigners == found.receipts == found.roster == ("h0", "h1", "h2")
    assert len(list(Book.read(tmp_path / "run").each(Cosigned))) >= 4
    assert covey.verify(first, others).receipts == found.roster


def test_a_site_proves_its_payout_from_the_head_that_it_signed(tmp_path):
    own = receipts_of(paid_run(tmp_path))[1]
    table = covey.settle(tmp_path / "run", "250.00")
    covey.receipt(tmp_path / "run", "h1", tmp_path / "h1.json")
    found = covey.verify(tmp_path / "h1.json", [own])
    assert found.payouts == {"h1": table["payout"][1]}
    assert found.payouts["h1"] > Decimal(0)
    assert covey.verify(own.parent).scores == {"h1": table["score"][1]}
    assert "h2" not in own.read_text()


@pytest.mark.parametrize(
    ("kind", "lie", "words"),
    [
        (Round, {"trained": "0" * 64}, "began with another model"),
        (Round, {"sums": {"train": {1: ["0" * 64]}}}, "not the sum that it took part in"),
        (Score, {"score": 0.0}, "the score that it revealed"),
        (End, {"sent": "0" * 64}, "stores another model than it sends"),
        (End, {"sent": "0" * 64, "trimmed": True}, "stores another model than it sends"),
        (End, {"sent": None, "files": {}}, "stores another model than it sends"),
    ],
)
@pytest.mark.usefixtures("refused")
def test_no_site_signs_what_it_did_not_see(tmp_path, monkeypatch, kind, lie, words):
    class Lying(Book):
        def add(self, entries):
            super().add(e.model_copy(update=lie) if isinstance(e, kind) else e for e in entries)

    monkeypatch.setattr(scribe, "Book", Lying)
    paid_run(tmp_path, heard := Hooked())
    assert words in heard
    book = Book.read(tmp_path / "run")
    first_lie = book.entries.index(next(book.each(kind)))
    assert all(entry.head.size <= first_lie for entry in book.each(Cosigned))


def test_an_end_that_was_kept_from_a_site_is_not_cosigned(tmp_path, monkeypatch, refused):
    issue = Receipt.issue

    def hiding(book, node, head, since, lines):
        return issue(book, node, head, since, [] if book.ended else lines)

    monkeypatch.setattr(Receipt, "issue", hiding)
    monkeypatch.setattr(
        cosigning.Canvass, "_signature", lambda *given: given[-1].header["signature"]
    )
    own = receipts_of(paid_run(tmp_path))[0]
    assert ["signed no end" in reason for reason in refused] == [True] * 3
    with pytest.raises(covey.LedgerError, match="the cosignature of 'h0'"):
        covey.verify(tmp_path / "run")
    book = Book.read(tmp_path / "run")
    Book(book.folder, b"".join(line + b"\n" for line in book.lines[: book.ended])).sign_off()
    assert covey.verify(book.folder).cosigners == ()
    with pytest.raises(covey.LedgerError, match="'h0' was not shown the end"):
        covey.verify(book.folder, [own])


def test_a_site_keeps_the_end_that_it_signed(tmp_path, monkeypatch):
    witnesses, cosign = {}, cosigning.Witness.cosign

    def noting(witness, request, *rest):
        witnesses[request.header["node"]] = witness, rest
        return cosign(witness, request, *rest)

    monkeypatch.setattr(cosigning.Witness, "cosign", noting)
    own = receipts_of(paid_run(tmp_path))[0]
    (witness, rest), book, before = witnesses["h0"], Book.read(tmp_path / "run"), own.read_bytes()
    later = Receipt.issue(book, "h0", book.entries[-1], Receipt.read(own).head, [])
    with pytest.raises(ProtocolError, match="already signed the ledger's end"):
        witness.cosign(Message("cosign", later.model_dump()), *rest)
    assert own.read_bytes() == before
    witness.check_model((tmp_path / "run/model.safetensors").read_bytes())
    with pytest.raises(ProtocolError, match="not the one in the ledger"):
        witness.check_model(b"swapped")


def test_a_rewritten_history_is_refused_and_the_receipts_expose_it(tmp_path, monkeypatch, refused):
    class Rewriting(Book):
        def add(self, entries):
            super().add(entries)
            if isinstance(last := self.entries[-1], Round) and last.round == 2:
                self.lines[2] = encode(self.entries[2].model_copy(update={"model": "0" * 64}))
                self.tree = Tree(self.lines)
                self.lines[3] = encode(Cosigned(head=self.head(3), by={}))
                self.tree = Tree(self.lines)

    monkeypatch.setattr(scribe, "Book", Rewriting)
    consortium = Consortium(tmp_path, tables := hospitals(3))
    consortium.run(table_job(tmp_path, tables, training={"rounds": 3}), heard := Hooked())
    assert "not the one that it signed before" in heard
    assert len(refused) == 3
    assert covey.verify(tmp_path / "run").cosigners == ()
    with pytest.raises(covey.LedgerError, match="different histories"):
        covey.verify(tmp_path / "run", receipts_of(consortium)[:1])


def test_a_vertical_host_cosigns_the_finished_run(tmp_path):
    businesses()["bank"].write_csv(tmp_path / "bank.csv")
    consortium = Consortium(tmp_path, {"shop": businesses()["shop"]}, collaborators=["notary"])
    parties = {name: tmp_path / f"{name}.csv" for name in ("bank", "shop")}
    data = {"id": "customer", "target": "late"}
    consortium.run(covey.Job(task="vertical", data=data, parties=parties, training={"rounds": 2}))
    assert "shop" in covey.verify(tmp_path / "run", receipts_of(consortium)).cosigners
