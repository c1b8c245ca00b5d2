"""Whole dispatch jobs, simulated and deployed."""

import json
from datetime import date

import numpy as np
import polars as pl
import pytest
from federating import Consortium, Hooked
from pydantic import ValidationError

import covey
from covey.api.energy import dispatch
from covey.core.errors import UserError
from covey.core.task import TRAIN
from covey.energy.dispatch.nodes import Households

pytest.importorskip("highspy")
from benchmarks import dispatch_cases as cases
from benchmarks.dispatch_reference import least_peak

HOMES = cases.synthetic_homes(12)
EVENING = {"window": ("17:00", "20:00")}


@pytest.fixture(scope="module")
def meters(tmp_path_factory):
    HOMES.write_parquet(path := tmp_path_factory.mktemp("dispatch") / "homes.parquet")
    return path


@pytest.fixture(scope="module")
def mixed(meters):
    homes = cases.drawn_devices(HOMES.columns[1:], mixed=True)
    devices = cases.write_devices(meters.parent / "devices.toml", homes)
    return {"devices": devices, "start": "12:00", **cases.WEATHER}


def moved(schedules):
    change = (pl.col("after_kw") - pl.col("before_kw")).sum()
    return schedules.group_by("timestamp").agg(change).sort("timestamp")["after_kw"].to_numpy()


def planned(run):
    return (run.model["after_kw"] - run.model["before_kw"]).to_numpy()


@pytest.mark.parametrize("step", [15, 30, 60])
@pytest.mark.parametrize(
    "goal",
    [{}, {"change": -60, **EVENING}, {"price": cases.TARIFF.tolist(), "limit": 45}],
    ids=["peak", "track", "cost"],
)
def test_thirty_rounds_come_within_a_hundredth_of_the_optimum(meters, mixed, goal, step):
    job = cases.job_for(meters, mixed | goal | {"step": step}, training={"rounds": 30})
    assert -1e-3 < cases.gaps(job, meters.parent, covey.simulate(job))[-1] < 0.01


@pytest.mark.parametrize("seed", [1, 2])
def test_a_tight_limit_is_nearly_optimal_and_any_overload_is_reported(meters, tmp_path, seed):
    devices = cases.drawn_devices(HOMES.columns[1:], True, seed)
    settings = {"devices": cases.write_devices(tmp_path / "d.toml", devices), **cases.WEATHER}
    settings |= {"start": "12:00", "step": 60, "price": cases.TARIFF.tolist()}
    fleet, stores = cases.fleet_of(cases.job_for(meters, settings), tmp_path)
    limit = 1.15 * least_peak(stores, fleet.load.sum(0), 1e3) / 1e3
    job = cases.job_for(meters, settings | {"limit": limit}, training={"rounds": 30})
    run = covey.simulate(job, out=tmp_path / "run")
    assert cases.gaps(job, tmp_path, run)[-1] < 0.01
    power = pl.read_csv(tmp_path / "run/homes/schedule.csv")["after_kw"].to_numpy()
    over = np.abs(fleet.load.sum(0) + power.reshape(-1, 24).sum(0)).max() - limit
    assert run.metrics["shortfall_kw"] == pytest.approx(max(over, 0), abs=1e-7)


def test_a_bare_job_plans_tomorrow_and_says_what_it_assumed(meters, tmp_path):
    job, told = cases.job_for(meters, {}, {"test_from": None}), Hooked()
    run = covey.simulate(job, out=tmp_path, watcher=told)
    assert "assumed to have a battery of 10 kWh" in told
    table = pl.read_csv(tmp_path / "dispatch.csv")
    assert table["timestamp"][0] == "2024-07-04T00:00:00+00:00"
    week = HOMES.drop("timestamp").to_numpy().sum(1).reshape(3, 48).mean(0) * 2
    assert table["before_kw"].to_numpy() == pytest.approx(week)
    assert week.mean() < run.metrics["peak_kw"] < 1.1 * week.mean() < week.max() / 2
    assert run.summary["dispatch"]["settled"]
    assert run.summary["rounds"] < 100
    assert len(run.personal("h3")) == 48
    assert "Peak: " in "".join(dispatch.report(run.summary, tmp_path))
    assert "48 steps of 30 minutes" in "".join(dispatch.check(job, tmp_path, told))


def test_an_unreachable_target_gives_the_nearest_plan_and_the_shortfall(meters):
    run = covey.simulate(cases.job_for(meters, {"change": -100, **EVENING}))
    most = 12 * 10 * 0.9**0.5  # every battery, from full to empty
    assert run.metrics["shortfall_kwh"] == pytest.approx(300 - most, rel=1e-3)
    assert run.model["shortfall_kw"].drop_nulls().to_list() == pytest.approx(
        [100 - most / 3] * 6, rel=0.01
    )


def test_a_limit_that_cannot_be_kept_is_reported(meters):
    run = covey.simulate(
        cases.job_for(meters, {"price": 0.2, "limit": 5, "battery": {"kwh": 1}, "step": 60})
    )
    assert 0 < run.metrics["shortfall_kwh"] <= run.metrics["shortfall_before_kwh"]


def test_dropouts_leave_the_total_true_and_show_no_load(meters, mixed, tmp_path, monkeypatch):
    sent, answer = [], Households.answer

    def listening(self, query, block):
        parts = answer(self, query, block)
        sent.extend([parts] * (query.name == TRAIN and query.round == 1))
        return parts

    monkeypatch.setattr(Households, "answer", listening)
    job = cases.job_for(meters, mixed, training={"rounds": 30}, simulation={"dropout": 0.15})
    run = covey.simulate(job, out=tmp_path)
    assert min(line["nodes"] for line in run.history) < 12
    assert moved(pl.read_csv(tmp_path / "homes/schedule.csv")) == pytest.approx(
        planned(run), abs=1e-8
    )
    assert cases.gaps(job, meters.parent, run)[-1] < 0.03
    # Two homes swap their loads, and no home's answer in a round changes.
    HOMES.with_columns(h0=HOMES["h1"], h1=HOMES["h0"]).write_parquet(
        swapped := tmp_path / "s.parquet"
    )
    covey.simulate(cases.job_for(swapped, mixed, training={"rounds": 1}))
    assert sent[0]["change"] == pytest.approx(sent[-1]["change"], abs=1e-3)


def test_the_full_protocol_and_a_resumed_run_give_the_same_plan(meters, mixed, tmp_path):
    job = cases.job_for(
        meters, mixed | {"step": 60}, training={"rounds": 4}, simulation={"dropout": 0.1}
    )

    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=tmp_path, watcher=Hooked({2: stop}))
    whole = covey.simulate(job)
    for other in covey.simulate(job, out=tmp_path), covey.simulate(job, full_protocol=True):
        assert other.model.equals(whole.model)
        assert other.personal("h1").equals(whole.personal("h1"))


def test_a_day_on_which_the_clocks_change_has_its_own_length(tmp_path):
    cases.synthetic_homes(4, 60, first=date(2024, 10, 26)).write_parquet(
        path := tmp_path / "m.parquet"
    )
    data = {"timezone": "Europe/Berlin", "test_from": date(2024, 10, 27)}
    assert len(covey.simulate(cases.job_for(path, {}, data, training={"rounds": 2})).model) == 25


def test_a_home_without_readings_is_not_dispatched(tmp_path):
    table, told = cases.synthetic_homes(4, 60, days=12, first=date(2024, 6, 21)), Hooked()
    early = pl.when(pl.int_range(pl.len()) < 24).then("h0")
    table.with_columns(early).write_parquet(path := tmp_path / "m.parquet")
    run = covey.simulate(cases.job_for(path, {}, training={"rounds": 2}), watcher=told)
    assert "Not dispatched" in told
    assert run.personal("h0").is_empty()
    with pytest.raises(UserError, match="Fewer than 3"):
        covey.simulate(cases.job_for(path, {}, {"test_from": date(2025, 1, 1)}))


@pytest.mark.parametrize(
    ("settings", "sections", "words"),
    [
        ({}, {"privacy": {"epsilon": 1.0}}, "cannot go with dispatch"),
        ({}, {"training": {"lr": 0.1}}, "training.lr"),
        ({"goal": "peak", "price": 1}, {}, "dispatch.price belongs"),
        ({"limit": 5}, {}, "needs dispatch.price"),
        ({"goal": "track"}, {}, "needs one of"),
        ({"price": [1] * 7}, {}, "divide a day"),
        ({"air_conditioner": {}}, {}, "needs dispatch.outdoor"),
        ({"sun": 1}, {}, "dispatch.sun needs"),
        ({"ev": {"arrival": "6 pm"}}, {}, "time of day"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, sections, words):
    with pytest.raises(ValidationError, match=words):
        cases.job_for("homes.parquet", settings, **sections)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[homes.h99.battery]", "h99"),
        ("[battery]\nkhw = 3", "battery.khw is not a setting"),
        ("[homes.h1.ev]", "ev of 'h1'.*dispatch.start"),
        ("[homes.h1]", "No home has a device"),
    ],
)
def test_a_faulty_file_of_devices_is_explained(meters, tmp_path, text, words):
    (path := tmp_path / "devices.toml").write_text(text)
    with pytest.raises(UserError, match=words):
        covey.simulate(cases.job_for(meters, {"devices": str(path)}))


def test_homes_and_an_aggregator_dispatch_their_own_devices_over_the_network(tmp_path):
    held = {"ann": ["h0"], "bob": ["h1"], "cy": ["h2"], "fleet": ["h3", "h4", "h5"]}
    files = {name: tmp_path / f"{name}.parquet" for name in (*held, "all")}
    for name, own in (held | {"all": HOMES.columns[1:7]}).items():
        HOMES.select("timestamp", *own).write_parquet(files[name])
    (tmp_path / "ann.devices.toml").write_text("[ev]\nkwh = 12.345")
    (tmp_path / "fleet.devices.toml").write_text("[homes.h4]")
    (tmp_path / "all.toml").write_text("[homes.h0.ev]\nkwh = 12.345\n[homes.h4]")
    settings, rounds = {"battery": {"kwh": 4}, "start": "12:00"}, {"rounds": 4}
    job = cases.job_for(files["all"], settings, training=rounds)
    served, joined = Consortium(tmp_path, {name: files[name] for name in held}).run(job)
    own = {name: pl.read_csv(home.folder / "schedule.csv") for name, home in joined.items()}
    assert set(own["ann"]["device"]) == {"ev"}
    assert set(own["fleet"]["meter"]) == {"h3", "h5"}
    assert moved(pl.concat(own.values())) == pytest.approx(planned(served), abs=1e-8)
    settings["devices"] = str(tmp_path / "all.toml")
    simulated = covey.simulate(cases.job_for(files["all"], settings, training=rounds))
    assert np.allclose(planned(served), planned(simulated), atol=1e-2)
    assert not (tmp_path / "run" / "homes").exists()
    assert "12.345" not in json.dumps(served.summary) + (tmp_path / "run/job.json").read_text()
