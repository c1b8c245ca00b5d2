"""What a released Covey stored must open whole.

`format-1.tar.xz` was written by commit f69e6f0 from made-up rows, and is never written again. It
has finished runs with their predictions, runs stopped after round 2, and a federation and a site's
home after a private job. Its keys guard nothing.
"""

import json
import tarfile
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

import covey
from covey.cli import app
from covey.runtime.run_folder import open_run

pytestmark = pytest.mark.usefixtures("stored")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def command(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_predicts_as_before(run, kind):
    files = ["clinic=clinic.csv", "lab=lab.csv"] if kind == "vertical" else ["rows.csv"]
    command("predict", run, *files, "--out", "now.csv")
    assert_frame_equal(pl.read_csv("now.csv"), pl.read_csv(f"{kind}.predicted.csv"))


@pytest.mark.parametrize("kind", ["linear", "mlp", "trees", "vertical"])
def test_a_finished_run_opens_verifies_and_predicts_as_before(kind):
    summary = json.loads(Path(kind, "summary.json").read_bytes())
    assert covey.simulate(f"{kind}.toml", out=kind).metrics == summary["metrics"]
    command("verify", kind)
    assert_predicts_as_before(kind, kind)


@pytest.mark.parametrize("kind", ["linear", "mlp", "trees"])
def test_a_stopped_run_resumes_to_the_unbroken_model(kind):
    rounds = []
    covey.simulate(f"{kind}.toml", out=f"{kind}-stopped", on_round=rounds.append)
    assert rounds[0]["round"] == 3
    command("verify", f"{kind}-stopped")
    assert_predicts_as_before(f"{kind}-stopped", kind)


def test_a_site_keeps_its_identity_its_spent_budget_and_its_receipt():
    fingerprint = "e52d e198 703b a5ff 007c f4ae fe17 1eda"
    members = json.loads(command("status", "fed", "--json"))["members"]
    assert [member["name"] for member in members] == ["a", "b", "c"]
    assert members[0]["fingerprint"] == fingerprint
    assert json.loads(command("status", "home-a", "--json"))["fingerprint"] == fingerprint
    (spent,) = json.loads(command("budget", "home-a", "--json"))
    assert (spent["epsilon"], spent["delta"]) == (8, 1e-6)
    (receipt,) = Path("home-a").glob("runs/*/receipt.json")
    command("verify", "private", "--receipt", str(receipt))


def test_a_finished_run_sends_late_sites_the_model_that_its_ledger_names():
    identity = json.loads(Path("private", "job.json").read_bytes())
    with open_run(Path("private"), identity) as record:
        sent = record.as_recorded(b"as this release would save it")
    assert sent == next(Path("home-a").glob("runs/*/model.safetensors")).read_bytes()
