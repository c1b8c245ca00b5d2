"""Forecasts of synthetic and measured homes."""

import json
from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest
from forecast_homes import forecast_job, synthetic, without
from polars.testing import assert_frame_equal
from support import Heard

import covey
from benchmarks.forecast import reference_homes

LOAD, WEATHER = synthetic()
START = 21 * 24  # the row of TEST_FROM
FORECASTS = ["forecast_kwh", "q10_kwh", "q90_kwh"]


def run(folder, frame=LOAD, out=None, **settings):
    return covey.simulate(forecast_job(folder, frame, **settings), out=out and folder / out)


def own(folder):
    return pl.read_parquet(folder / "homes" / "forecasts.parquet")


def test_a_back_test_writes_the_portfolio_and_homes_that_add_up_to_it(tmp_path):
    run(tmp_path, out="run")
    table = pl.read_csv(tmp_path / "run" / "forecast.csv", try_parse_dates=True)
    assert table.columns == ["timestamp", *FORECASTS, "actual_kwh"]
    assert table["timestamp"].to_list() == LOAD["timestamp"][START:].to_list()
    actual = LOAD.drop("timestamp").sum_horizontal()[START:]
    np.testing.assert_allclose(table["actual_kwh"], actual, atol=1e-6)
    assert (table["q10_kwh"] < table["forecast_kwh"]).all()
    assert (table["forecast_kwh"] < table["q90_kwh"]).all()
    homes = own(tmp_path / "run").group_by("timestamp").agg(pl.sum("forecast_kwh"))
    np.testing.assert_allclose(homes.sort("timestamp")[:, 1], table["forecast_kwh"], atol=1e-4)
    metrics = json.loads((tmp_path / "run" / "summary.json").read_text())["metrics"]
    error = (table["forecast_kwh"] - actual).abs().sum() / actual.sum()
    assert metrics["error"] == pytest.approx(error)
    assert metrics["skill_vs_yesterday"] > 0.1
    assert {"skill_vs_seven_day_mean", "home_skill_vs_local_only"} <= set(metrics)


@pytest.mark.parametrize(
    ("settings", "cases"),
    [
        ({}, [(0, 24), (72, 96)]),
        ({"cutoff": "10:00"}, [(-14, 24), (82, 120)]),
        ({"horizon": 6}, [(78, 84)]),
        ({"horizon": 48}, [(96, 144)]),
    ],
)
def test_later_readings_never_change_an_earlier_forecast(tmp_path, settings, cases):
    """`changed` and `same` are hours from the first forecast. The hour after is changed, too."""
    load = LOAD[: START + 8 * 24, :5]
    one = run(tmp_path, load, "a", **settings).model
    for changed, same in cases:
        later = pl.int_range(pl.len()) >= START + changed
        other = load.with_columns(
            pl.when(later).then(pl.col(home) * 900 - 50).otherwise(home).alias(home)
            for home in load.columns[1:]
        )
        other = without(other, ["home0"], START + changed, len(load))[:-30]
        two = run(tmp_path, other, out := str(changed), **settings).model
        assert one[FORECASTS][:same].equals(two[FORECASTS][:same])
        assert one["forecast_kwh"][same] != two["forecast_kwh"][same]
        early = pl.col("timestamp") < one["timestamp"][same]
        assert_frame_equal(*(own(tmp_path / o).filter(early)[FORECASTS] for o in ("a", out)))


@pytest.mark.parametrize(
    ("rows", "settings", "first", "count"),
    [
        (28 * 24, {}, 28 * 24, 24),
        (30 * 24, {}, 30 * 24, 23),  # the clocks go forward
        (28 * 24 + 10, {}, 29 * 24, 24),
        (28 * 24 + 1, {}, 28 * 24 + 1, 23),  # an export on another clock spills into the day
        (28 * 24, {"cutoff": "12:00", "horizon": 48}, 28 * 24, 48),
        (28 * 24 + 10, {"horizon": 5}, 28 * 24 + 10, 5),
    ],
)
def test_without_a_back_test_it_forecasts_what_comes_next(tmp_path, rows, settings, first, count):
    table = run(tmp_path, LOAD[:rows], test_from=None, **settings).model
    coming = LOAD[first : first + count]
    assert table["timestamp"].to_list() == coming["timestamp"].to_list()
    assert table["actual_kwh"].null_count() == count
    actual = coming.drop("timestamp").sum_horizontal()
    assert (table["forecast_kwh"] - actual).abs().sum() < 0.25 * actual.sum()


def test_new_homes_and_homes_with_gaps_get_a_forecast(tmp_path):
    frame = without(without(LOAD, ["home0"], 0, START + 100), ["home1"], START - 30, START + 60)
    assert run(tmp_path, frame, "run").metrics["skill_vs_yesterday"] > 0
    homes = own(tmp_path / "run")
    assert homes[FORECASTS].null_count().sum_horizontal()[0] == 0
    assert homes.filter(meter="home0")["forecast_kwh"].min() > 0


@pytest.mark.parametrize(
    ("minutes", "zone", "first"),
    [
        (15, "Europe/Berlin", datetime(2024, 9, 20, tzinfo=UTC)),  # the clocks go back
        (30, "Asia/Kolkata", datetime(2024, 9, 20, tzinfo=UTC)),
        (60, "America/Santiago", datetime(2024, 8, 1, tzinfo=UTC)),  # a day has no midnight
    ],
)
def test_it_follows_strong_weather_and_solar_at_any_interval(tmp_path, minutes, zone, first):
    load, weather = synthetic(8, 70, minutes, heating=0.2, solar=5, first=first, zone=zone)
    weather.write_csv(tmp_path / "weather.csv")
    settings = {"zone": zone, "test_from": load["timestamp"][len(load) // 2].date()}
    blind = run(tmp_path, load, **settings).metrics
    informed = run(tmp_path, load, weather=tmp_path / "weather.csv", **settings).metrics
    assert blind["skill_vs_yesterday"] > 0
    assert informed["error"] < 0.35 * blind["error"]
    assert abs(informed["bias"]) < 0.03
    assert 0.72 < informed["coverage"] < 0.88


def test_a_holiday_is_forecast_as_a_day_of_rest(tmp_path):
    good_friday_noon = 7 * 24 + 12
    usual, region, listed = (
        run(tmp_path, LOAD[: START + 8 * 24], holidays=days).model["forecast_kwh"][good_friday_noon]
        for days in ([], "DE", [date(2024, 3, 29)])
    )
    assert region == listed > 1.2 * usual


def test_the_full_protocol_and_a_resumed_run_give_the_same(tmp_path):
    job = forecast_job(tmp_path, without(LOAD[: START + 72, :5], ["home2"], 300, 400))
    expected = covey.simulate(job).model
    assert covey.simulate(job, full_protocol=True).model.equals(expected)
    for stop in (1, 2, 3):
        with pytest.raises(KeyboardInterrupt):
            covey.simulate(job, out=tmp_path / str(stop), watcher=Heard(stop_after=stop))
        assert covey.simulate(job, out=tmp_path / str(stop)).model.equals(expected)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"privacy": {"epsilon": 4.0}}, "would drown"),
        ({"privacy": {"min_nodes": 2}}, "fewer than three"),
        ({"cutoff": "10:00", "horizon": 6}, "whole days"),
        ({"cutoff": 10}, "12:00"),
        ({"weather_columns": "sun"}, "needs forecast.weather"),
        ({"holidays": "ZZ"}, "No holidays"),
        ({"weather": "absent.csv"}, "cannot be read"),
        ({"test_from": date(2025, 1, 1)}, "readings run from 2024-03-01"),
    ],
)
def test_faults_name_their_remedy(tmp_path, settings, words):
    with pytest.raises((covey.UserError, ValueError), match=words):
        run(tmp_path, **settings)


def test_a_setting_without_effect_is_refused():
    with pytest.raises(ValueError, match=r"training\.rounds means nothing"):
        covey.Job(task="forecast", training={"rounds": 5})


def test_tomorrow_needs_tomorrows_weather(tmp_path):
    WEATHER.write_parquet(path := tmp_path / "weather.parquet")
    with pytest.raises(covey.UserError, match="Add the weather forecast"):
        run(tmp_path, test_from=None, weather=path)
    assert len(run(tmp_path, LOAD[:START], test_from=None, weather=path).model) == 24


def test_on_measured_homes(tmp_path, shared_data):
    homes, settings = reference_homes(shared_data), {"zone": "Australia/Sydney"}
    metrics = run(tmp_path, homes, test_from=date(2013, 4, 1), **settings).metrics
    assert metrics["error"] <= 0.145
    assert abs(metrics["bias"]) <= 0.03
    assert 0.75 <= metrics["coverage"] <= 0.85
