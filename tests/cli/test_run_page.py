"""What a run's page says, against what is known by other means."""

import json
import time

import numpy as np
import polars as pl
import pytest
from federating import Consortium, businesses
from pages import Page
from support import Heard, Vectors, hospitals, summing, table_job

import covey
from covey.core.link import Traffic
from covey.core.logbook import Logbook
from covey.report.disclosure import in_words
from covey.report.parties import describe_parties
from covey.report.spreadsheet import to_csv
from covey.runtime.checkpoints import load_checkpoint, save_checkpoint

COSTS = ("seconds", "bytes_up", "bytes_down")


def assert_phases_add_up(summary, *busy):
    phases = summary["phases"]
    for cost in COSTS:
        total = sum(phase[cost] for phase in phases.values())
        assert total == pytest.approx(summary[cost], abs=0.5 if cost == "seconds" else 0)
    assert {name for name, phase in phases.items() if phase["bytes_up"]} == set(busy)


def assert_says(page, lines):
    said = [line.strip().removeprefix("- ").removesuffix(":") for line in lines]
    assert len(said) > 10
    assert [line for line in said if line not in page.texts] == []


def stop_after(round, job, out):
    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=out, watcher=Heard(stop_after=round))


def test_each_moment_and_byte_is_charged_to_one_phase(monkeypatch):
    now, traffic = [0.0], Traffic()
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def work(amount):
        now[0], traffic.up = now[0] + amount, traffic.up + amount

    logbook = Logbook(traffic, {}, "agreeing")
    work(1)
    logbook.switch("training")
    with logbook.during("training"):
        work(2)
        logbook.answered()
        work(4)
    work(8)
    with logbook.during("scoring"):
        logbook.answered()
        work(16)
    found = {name: (p["seconds"], p["bytes_up"]) for name, p in logbook.notes()["phases"].items()}
    expected = {"agreeing": 1, "training": 10, "summing": 4, "scoring": 16}
    assert found == {name: (amount, amount) for name, amount in expected.items()}


def test_the_page_has_the_score_its_baseline_and_the_words_of_check(tmp_path):
    job = table_job(tmp_path, hospitals())
    run, checked = covey.simulate(job, out=tmp_path / "run"), covey.check(job)
    page = Page.of(tmp_path / "run")
    tables = hospitals()
    sick = np.concatenate([tables[s.name]["sick"].to_numpy()[s.held_out] for s in checked.sites])
    commonest = max((sick == "yes").mean(), (sick == "no").mean())
    assert page.row("Federated", 1) == [f"{run.metrics['accuracy']:.1%}"]
    assert page.row("The commonest class", 1) == [f"{commonest:.1%}"]
    assert "commonest" not in run.summary  # which sites are sent
    assert_says(page, in_words(checked.plan))
    assert_phases_add_up(run.summary, "agreeing", "training", "scoring")


def test_a_regression_stands_beside_the_mean(tmp_path):
    job = table_job(tmp_path, hospitals(), target="age", data={"holdout": 0})
    covey.simulate(job, out=tmp_path / "run")
    ages = pl.concat(hospitals().values())["age"]
    assert Page.of(tmp_path / "run").row("The mean", 1) == [f"{ages.std(ddof=0):.4g}"]


def test_a_stopped_run_has_a_page_and_its_phases_survive(tmp_path):
    job, out = table_job(tmp_path, hospitals()), tmp_path / "run"
    stop_after(2, job, out)
    assert "Stopped after round 2" in Page.of(out).text
    resumed, whole = covey.simulate(job, out=out).summary, covey.simulate(job).summary
    assert "Stopped" not in Page.of(out).text
    assert_phases_add_up(resumed, "agreeing", "training", "scoring")
    sent = [summary["phases"]["training"]["bytes_up"] for summary in (resumed, whole)]
    assert sent[0] == pytest.approx(sent[1], rel=0.01)
    page = (out / "report.html").read_bytes()
    (out / "report.html").unlink()
    covey.simulate(job, out=out)
    assert (out / "report.html").read_bytes() == page
    covey.verify(out)


def test_a_failed_runs_page_does_not_quote_the_error(tmp_path):
    def fail(line):
        raise RuntimeError("a patient's name")

    with pytest.raises(RuntimeError):
        covey.simulate(table_job(tmp_path, hospitals()), out=tmp_path / "run", on_round=fail)
    assert "Failed after round 1" in (text := Page.of(tmp_path / "run").text)
    assert "patient" not in text


def test_a_run_stored_without_phases_resumes(tmp_path):
    job, out = table_job(tmp_path, hospitals()), tmp_path / "run"
    stop_after(2, job, out)
    state = load_checkpoint(out / "checkpoint.safetensors")
    del state.notes["phases"], state.notes["dropouts"]
    save_checkpoint(out / "checkpoint.safetensors", state)
    summary = covey.simulate(job, out=out).summary
    assert summary["phases"]["earlier"]["bytes_up"] == state.notes["traffic"]["up"]
    assert_phases_add_up(summary, "earlier", "agreeing", "training", "scoring")
    assert "None dropped out" not in Page.of(out).text
    covey.verify(out)


def test_dropouts_are_those_that_a_sum_went_without():
    vectors, logbook, missed = Vectors(np.ones((12, 3))), Logbook(Traffic(), {}, "training"), []
    settings = {"simulation": {"dropout": 0.1}, "privacy": {"aggregation": "plain", "pairs": False}}
    with logbook.opened(), summing(vectors, 12, **settings) as sums:
        for round in range(1, 9):
            missed += [f"site{n}" for n in set(range(12)) - vectors.total(sums, round).counted]
            logbook.end_round()
    assert missed
    by_site = {site: missed.count(site) for site in missed}
    assert logbook.notes()["dropouts"] == {"count": len(missed), "sites": by_site}


def test_a_simulation_shows_dropouts_but_not_who_attacked(tmp_path):
    chaos = {"dropout": 0.2, "attackers": 0.1, "attack": "label-flip"}
    training = {"algorithm": "fedavg", "rounds": 4}
    job = table_job(tmp_path, hospitals(10, 30), training=training, simulation=chaos)
    assert covey.simulate(job, out=tmp_path / "run").summary["attackers"]
    page = Page.of(tmp_path / "run")
    assert "Dropouts, by site" in page.charts
    assert "attack" not in page.text


def test_a_deployed_run_shows_all_that_its_simulation_does(tmp_path):
    tables = hospitals(3)
    job = table_job(tmp_path, tables)
    run, _ = Consortium(tmp_path, tables).run(job)
    covey.simulate(job, out=tmp_path / "simulated")
    deployed, simulated = Page.of(tmp_path / "run"), Page.of(tmp_path / "simulated")
    assert_phases_add_up(run.summary, "waiting", "agreeing", "training", "summing", "scoring")
    assert "This was a deployed run" in deployed.text
    assert deployed.charts == simulated.charts
    assert deployed.row("The commonest class", 2) == simulated.row("The commonest class", 2)
    assert_says(deployed, in_words(covey.check(job).plan))


def test_a_vertical_run_is_shown_as_the_label_holder_sees_it(tmp_path):
    for party, table in businesses().items():
        table.write_csv(tmp_path / f"{party}.csv")
    job = covey.Job(
        task="vertical",
        data={"id": "customer", "target": "late"},
        parties={party: tmp_path / f"{party}.csv" for party in ("shop", "bank")},
        training={"rounds": 3},
    )
    run, checked = covey.simulate(job, out=tmp_path / "run"), covey.check(job)
    page = Page.of(tmp_path / "run")
    assert_phases_add_up(run.summary, "aligning", "training", "scoring")
    assert page.row("bank alone", 1) == [f"{run.summary['alone']['accuracy']:.1%}"]
    assert_says(page, list(describe_parties(job, checked.cast, "train", checked.protection))[1:])
    assert "spend" not in page.text
    assert json.loads((tmp_path / "run" / "summary.json").read_bytes()) == run.summary


def test_a_formula_stays_text_in_any_cell_or_header():
    table = pl.DataFrame(
        {
            "=cmd()": ["=cmd()", "\t@x", "-5"],
            "kind": pl.Series(["+a", "b", "-"], dtype=pl.Categorical),
        }
    )
    assert to_csv(table).splitlines() == ["'=cmd(),kind", "'=cmd(),'+a", "'\t@x,b", "-5,-"]
