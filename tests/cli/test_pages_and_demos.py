"""The ways to follow a run, and the demos."""

import json
import urllib.error
import urllib.request
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from pages import Page
from support import Heard, hospitals, table_job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import covey
from covey.cli.demos import DEMOS, run_demo
from covey.report.listeners import Relay, TensorBoard
from covey.report.live import LivePage
from covey.report.plots import lines
from covey.runtime.simulation.overheard import overheard

OWN_PLOTS = {
    "private": "The largest weights",
    "describe": "diagnosis: 569 values, 0.0% missing",
    "vertical": "Accuracy",
    "transfer": "Accuracy",
    "reinforce": "Return (higher is better)",
}


def test_a_chart_of_a_long_run_stays_small_and_keeps_its_last_round():
    chart = lines("Loss", range(100_000), {"loss": [1.0] * 99_999 + [None]}).svg
    assert len(chart) < 60_000
    assert "99999" in chart


def test_a_chart_leaves_gaps_for_values_that_no_axis_can_hold():
    assert lines("Loss", range(4), {"loss": [1.0, 1e308, np.nan, 2.0]}).svg.count("<circle") == 2


def test_each_round_reaches_a_callback_and_tensorboard(tmp_path):
    heard = []
    run = covey.simulate(table_job(tmp_path, hospitals(3, 200)), on_round=heard.append)
    assert heard == run.history
    with closing(TensorBoard(tmp_path / "board")) as board:
        for line in heard:
            board(line)
    written = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("seconds")
    assert [event.step for event in written] == [line["round"] for line in heard]
    assert written[-1].value == pytest.approx(heard[-1]["seconds"])


def test_the_live_page_follows_a_resumed_run_and_answers_only_its_own_name(tmp_path):
    opener, seen = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
    job, out = table_job(tmp_path, hospitals(3, 200)), tmp_path / "run"

    def look(line=None):
        with opener.open(page.address) as reply:
            seen.append(Page(reply.read().decode()))

    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=out, watcher=Heard(stop_after=2))
    relay = Relay(Heard(), [look])
    with closing(LivePage(0, relay)) as page:
        look()
        covey.simulate(job, out=out, watcher=relay)
        with pytest.raises(urllib.error.HTTPError, match="403"):
            opener.open(urllib.request.Request(page.address, headers={"Host": "example.org"}))
    assert "Reading the data" in seen[0].text
    assert "Running: round 3 of" in seen[1].text
    assert "for 3 rounds" in seen[1].text
    assert "Training loss (lower is better)" in seen[1].charts


def test_overheard_uploads_hide_the_values_and_give_their_total():
    counts = np.arange(4 * 48).reshape(4, 48)
    uploads, total = overheard(counts)
    assert (total == counts.sum(0)).all()
    assert all(0.3 < (upload / 2.0**64).mean() < 0.7 for upload in uploads.values())


@pytest.mark.parametrize("name", sorted(set(DEMOS) - {"digits", "trees", "vpp"}))
def test_a_demo_ends_with_a_run(name, tmp_path):
    run_demo(name, tmp_path)
    assert json.loads((tmp_path / "run" / "summary.json").read_bytes())["rounds"] > 0
    covey.verify(tmp_path / "run")
    assert OWN_PLOTS[name] in Page.of(tmp_path / "run").charts


def test_the_power_plant_pays_the_homes_that_answered(tmp_path):
    run_demo("vpp", tmp_path)
    payouts = pl.read_csv(tmp_path / "payouts.csv").sort("node")["payout"]
    assert payouts.sum() == pytest.approx(500)
    assert payouts[:14].sum() > 480
    page = Page.of(tmp_path)
    assert "synthetic" in page.text
    assert len(page.charts) == 12
    assert "Yesterday's load" in Page.of(tmp_path / "forecast").text
    for task in ("forecast", "anomalies", "dispatch"):  # only a simulation has the homes' own files
        assert "home-0" not in Page.of(tmp_path / task).text
