"""Simulated runs' ledgers: what `verify` catches, and how `settle` divides."""

import json
import shutil
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import polars as pl
import pytest
from federating import businesses
from hypothesis import assume, given
from hypothesis import strategies as st
from support import Heard, hospitals, patients, table_job

import covey
from covey.cli.ledger import show_verdict
from covey.runtime.checkpoints import load_checkpoint, save_checkpoint
from covey.runtime.run_folder import open_run
from covey.trust.ledger.book import LEDGER, LEDGER_FILES, SEAL, Book, hash_of_file
from covey.trust.ledger.entries import Budget, End, Payout, Round, Score, Start, Terms
from covey.trust.ledger.payouts import cents_in, divide
from covey.trust.ledger.receipts import Receipt

SCORES = {"a": 3.0, "=b()": 1.0, "harmful": -2.0, "cheat": 9.0, "ü\u2028\n": 2.0}
PAID = {"contributions": {"scores": SCORES, "withheld": {"cheat": "it lied"}}}


def stored_run(folder, summary=PAID, rounds=3):
    with open_run(folder, {"settings": {}, "inputs": {}}) as record:
        for round in range(1, rounds + 1):
            record.checkpoint.round, record.checkpoint.done = round, round == rounds
            record.commit({"round": round})
        record.write("model.safetensors", b"weights")
        record.write("summary.json", json.dumps(summary).encode())
    return folder


@pytest.fixture
def run(tmp_path):
    covey.settle(folder := stored_run(tmp_path / "run"), "100")
    return folder


def test_every_edit_drop_swap_repeat_and_cut_is_caught(run):
    whole = (run / LEDGER).read_bytes()
    lines = whole.splitlines(keepends=True)
    forgeries = [whole[:-1], whole[:-2] + b" }\n"]
    for n, line in enumerate(lines):
        forgeries += [b"".join(lines[:n]), b"".join(lines[:n] + lines[n + 1 :])]
        forgeries += [b"".join(lines[: n + 1] + lines[n:])]
        forgeries += [b"".join([*lines[: n - 1], line, lines[n - 1], *lines[n + 1 :]])] * bool(n)
    forgeries += [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 5)
    ]
    for forgery in forgeries:
        (run / LEDGER).write_bytes(forgery)
        with pytest.raises(covey.LedgerError):
            covey.verify(run)
    (run / LEDGER).write_bytes(whole)
    assert covey.verify(run).lines == len(lines)


def test_a_settlement_cannot_be_cut_off_with_the_seal_or_behind_a_receipt(tmp_path):
    run = stored_run(tmp_path / "run")
    before = {name: (run / name).read_bytes() for name in (LEDGER, SEAL)}
    covey.settle(run, 100)
    covey.receipt(run, "a", tmp_path / "a.json")
    (run / LEDGER).write_bytes(before[LEDGER])
    (run / SEAL).write_bytes(before[LEDGER].splitlines()[-1])
    with pytest.raises(covey.LedgerError, match="is not this ledger's"):
        covey.verify(run)
    (run / SEAL).unlink()
    with pytest.raises(covey.LedgerError, match="is missing"):
        covey.verify(run)
    (run / SEAL).write_bytes(before[SEAL])
    with pytest.raises(covey.LedgerError, match="cut short of what 'a' was shown"):
        covey.verify(run, [tmp_path / "a.json"])


@pytest.mark.parametrize("name", ["model.safetensors", "summary.json", "metrics.jsonl", "job.json"])
def test_a_swapped_or_lost_file_is_named_and_nothing_is_paid(run, name):
    (run / name).write_bytes((run / name).read_bytes() + b" ")
    with pytest.raises(covey.LedgerError, match=f"{name} is not the file"):
        covey.settle(run, 5)
    (run / name).unlink()
    with pytest.raises(covey.LedgerError, match=f"{name} is missing"):
        covey.verify(run)


def test_signed_payouts_are_still_recomputed(run):
    book = Book.read(run)
    book.add([Budget(cents=5), *(Payout(node=node, cents=1) for node in SCORES)])
    book.sign_off()
    with pytest.raises(covey.LedgerError, match="do not follow from the scores"):
        covey.verify(run)


def test_a_receipt_proves_one_payout_and_shows_no_other(run, tmp_path):
    covey.receipt(run, "a", path := tmp_path / "a.json")
    shutil.rmtree(run)
    found, text = covey.verify(path), path.read_text()
    assert (found.payouts, found.scores, found.budget) == ({"a": Decimal(50)}, {"a": 3}, 100)
    assert "harmful" not in text
    path.write_text(text.replace('cents\\":5000', 'cents\\":9000'))
    with pytest.raises(covey.LedgerError, match="not under the signed head"):
        covey.verify(path)


def test_two_receipts_show_a_fork(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    for folder, node, budget in (run, "a", 7), (other, "cheat", 8):
        covey.settle(folder, budget)
        covey.receipt(folder, node, tmp_path / node)
    for first in tmp_path / "a", run:
        with pytest.raises(covey.LedgerError, match="different histories"):
            covey.verify(first, [tmp_path / "cheat"])
    covey.settle(run, 9)
    covey.receipt(run, "cheat", tmp_path / "cheat")
    with pytest.raises(covey.UserError, match="cannot be compared"):
        covey.verify(tmp_path / "a", [tmp_path / "cheat"])


def test_listing_a_head_does_not_relate_a_fork_to_it(run, tmp_path):
    fork, own, proof = shutil.copytree(run, tmp_path / "fork"), tmp_path / "own", tmp_path / "proof"
    for folder, budget in (run, 7), (fork, 8), (fork, 9):
        covey.settle(folder, budget)
    covey.receipt(run, "a", own)
    covey.receipt(fork, "a", proof)
    held = Receipt.read(own).head
    Receipt.read(proof).model_copy(update={"earlier": [held]}).write(proof)
    with pytest.raises(covey.UserError, match="cannot be compared"):
        covey.verify(proof, [own])
    book = Book.read(fork)
    honest = Receipt.issue(book, "a", book.entries[-1], book.head(3), [])
    honest.model_copy(update={"earlier": [held, *honest.earlier]}).write(proof)
    with pytest.raises(covey.UserError, match="cannot be compared"):
        covey.verify(own, [proof])


@pytest.mark.parametrize(
    ("kind", "lie", "words"),
    [
        (Start, lambda _: {"roster": {"a": "0" * 64}}, "has a score, but is not on the roster"),
        (Terms, lambda _: {"job": "0" * 64}, "not the one that the run began with"),
        (End, lambda _: {"sent": "0" * 64}, "not the one that sites were sent"),
        (
            End,
            lambda end: {
                "sent": "0" * 64,
                "files": {n: h for n, h in end.files.items() if n != "model.safetensors"},
            },
            "not the one that sites were sent",
        ),
    ],
)
def test_signed_entries_must_agree_with_each_other(run, kind, lie, words):
    true, book = Book.read(run), Book(run)
    entries = true.entries[: true.ended]
    book.add(e.model_copy(update=lie(e)) if isinstance(e, kind) else e for e in entries)
    book.sign_off()
    with pytest.raises(covey.LedgerError, match=words):
        covey.settle(run, 5)


@pytest.mark.parametrize(
    ("lost", "words"), [((), "cut short"), ((SEAL,), "missing"), ((SEAL, LEDGER), "lost")]
)
def test_running_again_does_not_hide_a_cut(run, lost, words):
    book = Book.read(run)
    (run / LEDGER).write_bytes(b"".join(line + b"\n" for line in book.lines[: book.ended + 1]))
    for name in lost:
        (run / name).unlink()
    with pytest.raises(covey.UserError, match=words):
        stored_run(run, rounds=0)


def test_a_run_that_stopped_before_its_seal_gets_one(tmp_path, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Book, "seal", stop)
        with pytest.raises(KeyboardInterrupt):
            stored_run(tmp_path)
    assert covey.verify(stored_run(tmp_path, rounds=0)).rounds == 3


def test_settling_again_says_so(run):
    before, heard = (run / LEDGER).read_bytes(), Heard()
    assert covey.settle(run, "100.00", watcher=heard)["payout"].sum() == 100
    assert "settled before" in heard
    assert (run / LEDGER).read_bytes() == before
    covey.settle(run, Decimal("0.07"), watcher=heard)
    assert "replaces the settlement of 100.00" in heard
    assert sum(covey.verify(run).payouts.values()) == Decimal("0.07")


def test_deliveries_are_paid_like_scores(tmp_path):
    summary = {"deliveries": {"h1": 1.5, "h2": 0.0, "h3": 3.0}, "withheld": ["h4"]}
    table = covey.settle(stored_run(tmp_path, summary), 1)
    assert {node: str(paid) for node, _, paid in table.rows()} == {
        "h1": "0.33",
        "h2": "0.00",
        "h3": "0.67",
        "h4": "0.00",
    }
    assert list(covey.verify(tmp_path).withheld) == ["h4"]


@given(
    st.integers(0, 10**17),
    st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.booleans())),
)
def test_cents_add_up_and_each_is_within_one_of_its_share(cents, drawn):
    scores = [
        Score(node=str(n), score=score, withheld="why" if withheld else None)
        for n, (score, withheld) in enumerate(drawn)
    ]
    claims = [Fraction(0 if withheld else max(score, 0)) for score, withheld in drawn]
    assume(any(claims))
    payouts = divide(cents, scores)
    assert sum(payout.cents for payout in payouts) == cents
    for payout, claim in zip(payouts, claims, strict=True):
        assert abs(payout.cents - cents * claim / sum(claims)) < 1
    assert divide(cents, scores[::-1]) == payouts[::-1]


def test_ties_go_by_name_and_amounts_are_exact():
    assert [p.cents for p in divide(100, [Score(node=n, score=0.1) for n in "cab"])] == [33, 34, 33]
    amounts = "0.29", "1.1", 7, Decimal("1E+3"), "999999999999999.990"
    assert list(map(cents_in, amounts)) == [29, 110, 700, 100_000, 10**17 - 1]


@pytest.mark.parametrize("budget", ["-1", "0.001", "nan", "1e3", "1,000", "", "٣", "9" * 16, True])
def test_a_bad_budget_is_refused(run, budget):
    with pytest.raises(covey.UserError, match="whole cents"):
        covey.settle(run, budget)


def test_refusals_name_the_remedy(run, tmp_path):
    harmful = {"contributions": {"scores": {"a": -1.0}, "withheld": {}}}
    for words, folder, out in [
        ("contributions = true", stored_run(tmp_path / "unscored", {}), None),
        ("No node has earned", stored_run(tmp_path / "harmful", harmful), None),
        ("Name a run's folder", tmp_path / "absent", None),
        ("the run's own files", run, run / LEDGER),
    ]:
        with pytest.raises(covey.UserError, match=words):
            covey.settle(folder, 1, out)
    lost = shutil.copytree(run, tmp_path / "lost", ignore=shutil.ignore_patterns(LEDGER))
    with pytest.raises(covey.UserError, match="lost or cut short"):
        stored_run(lost)
    (run / "ledger.key").unlink()
    assert covey.verify(run).budget == 100
    with pytest.raises(covey.UserError, match="Restore it"):
        covey.settle(run, 1)
    (run / LEDGER).write_bytes((run / LEDGER).read_bytes().replace(b'"format":1', b'"format":2'))
    with pytest.raises(covey.UserError, match="newer Covey"):
        covey.verify(run)


def test_the_commands(tmp_path, capsys):
    def covey_(*words):
        command = [sys.executable, "-X", "importtime", "-m", "covey", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert "Traceback" not in done.stderr
        assert " torch\n" not in done.stderr
        return done.returncode, done.stdout

    stored_run(tmp_path / "run")
    assert covey_("settle", "run", "--budget", "10.01", "--out", "pay.csv")[0] == 0
    table = pl.read_csv(tmp_path / "pay.csv", infer_schema=False)
    assert table.columns == ["node", "score", "payout"]
    assert table["payout"].to_list() == ["5.00", "1.67", "0.00", "0.00", "3.34"]
    assert table["node"][1] == "'=b()"
    assert "No site cosigned" in covey_("verify", "run", "--node", "a", "--out", "a.json")[1]
    show_verdict(tmp_path / "a.json", [], None, None)
    assert "is paid 5.00 of 10.01" in capsys.readouterr().out
    (tmp_path / "run/model.safetensors").write_bytes(b"other")
    assert covey_("verify", "run")[0] == 1


@pytest.mark.parametrize("mishap", ["torn", "unsynced", "old"])
def test_a_stopped_run_ends_with_a_whole_ledger(tmp_path, mishap):
    patients(200, 9).write_csv(tmp_path / "validation.csv")
    trust = {"contributions": True, "validation": tmp_path / "validation.csv"}
    job, out = table_job(tmp_path, hospitals(), training={"rounds": 4}, trust=trust), tmp_path / "r"
    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=out, watcher=Heard(stop_after=2))
    with pytest.raises(covey.LedgerError, match="has not finished"):
        covey.verify(out)
    written = (out / LEDGER).read_bytes()
    (out / LEDGER).write_bytes(written + b'{"kind":"rou' if mishap == "torn" else b"")
    if mishap == "old":
        del (state := load_checkpoint(out / "checkpoint.safetensors")).notes["ledger"]
        save_checkpoint(out / "checkpoint.safetensors", state)
        for name in LEDGER_FILES:
            (out / name).unlink(missing_ok=True)
    scores = covey.simulate(job, out=out).summary["contributions"]["scores"]
    covey.settle(out, 10)
    covey.simulate(job, out=out)
    found, book = covey.verify(out), Book.read(out)
    assert (found.rounds, found.scores, found.budget) == (4, scores, 10)
    assert next(book.each(Terms)).validation == hash_of_file(tmp_path / "validation.csv")
    assert len({round.model for round in book.each(Round)} - {None}) == 4 - 2 * (mishap == "old")
    assert mishap == "old" or book.text().startswith(written)


def test_resuming_does_not_sign_an_edited_ledger(tmp_path):
    with open_run(tmp_path, {"settings": {}}) as record:
        for round in range(1, 61):
            record.checkpoint.round = round
            record.commit({"round": round})
    whole = (tmp_path / LEDGER).read_bytes()
    (tmp_path / LEDGER).write_bytes(whole.replace(b'"round":2,', b'"round":3,'))
    with pytest.raises(covey.UserError, match="damaged"), open_run(tmp_path, {"settings": {}}):
        pass


@pytest.mark.parametrize("kind", ["linear", "trees", "vertical"])
def test_each_kind_of_job_verifies(tmp_path, kind):
    if kind == "vertical":
        parties = {name: tmp_path / f"{name}.csv" for name in ("bank", "shop")}
        for name, path in parties.items():
            businesses()[name].write_csv(path)
        data = {"id": "customer", "target": "late"}
        job = covey.Job(task="vertical", data=data, parties=parties, training={"rounds": 2})
    else:
        job = table_job(tmp_path, hospitals(), model={"kind": kind}, training={"rounds": 3})
    run, found = covey.simulate(job, out=tmp_path / "run"), covey.verify(tmp_path / "run")
    assert found.rounds == len(run.history)
    assert "model.safetensors" in found.files
    assert ("parties/shop/model.safetensors" in found.files) == (kind == "vertical")
