"""Each home's score for the shared model, on synthetic homes."""

import math
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from federating import Consortium
from forecast_homes import TEST_FROM, ZONE, forecast_job, synthetic
from support import Heard

import covey
from covey.core.errors import ProtocolError
from covey.core.task import Block
from covey.energy.forecast import bounds, lead, nodes, shared
from covey.energy.forecast.features import LEVEL, inputs_of
from covey.energy.forecast.model import ForecastModel
from covey.energy.forecast.nodes import ForecastNodes
from covey.energy.forecast.shared import SCORE_UNIT
from covey.energy.homes import Homes
from covey.energy.readings import load_readings
from covey.runtime.policy import Policy

LOAD, WEATHER = synthetic(homes=8)


def settled(folder, frame, watcher=None, kept=False, **settings):
    job = forecast_job(folder, frame, settle=True, **settings)
    return covey.simulate(job, out=folder / "run" if kept else None, watcher=watcher).summary[
        "contributions"
    ]


def model_in(folder):
    return ForecastModel.parse((folder / "run" / "model.safetensors").read_bytes(), 24)


def test_scores_are_the_shapley_values_by_enumeration(tmp_path):
    frame, homes = LOAD[:, :5], range(4)
    found, model = settled(tmp_path, frame, kept=True), model_in(tmp_path)
    kwh, schedule = frame.drop("timestamp").to_numpy().T, model.context.schedule
    inputs = inputs_of(model.context, kwh)
    grams, flat = shared.training_gram(schedule, inputs, kwh), np.eye(inputs.x.shape[1])[LEVEL]
    whole = grams.sum(0)[:-1, :-1] + shared.PULL * 24 * np.eye(len(flat))
    shares = np.stack([np.linalg.solve(whole, g[:-1, -1] - g[:-1, :-1] @ flat) for g in grams])
    base = model.arrays["weights"] - shares.sum(0)
    x, y = inputs.x[..., schedule.start :], (kwh - inputs.mean)[:, schedule.start :]

    y_flat = y - x[:, LEVEL]

    def loss(*members):
        errors = (base + shares[list(members)].sum(0)) @ x - y
        return ((errors**2).mean(1) / (y_flat**2).mean(1)).sum()

    exact = [
        sum(
            (loss(*others) - loss(*others, home)) / math.comb(3, size) / 4
            for size in homes
            for others in combinations(set(homes) - {home}, size)
        )
        for home in homes
    ]
    assert list(found["scores"].values()) == pytest.approx(exact, abs=1e-7)
    assert min(exact) > 0
    assert found["withheld"] == []


def test_noise_zeros_and_a_stuck_meter_earn_about_nothing(tmp_path):
    rng = np.random.default_rng(1)
    idle = {
        "noise": rng.gamma(2, 0.4, len(LOAD)),
        "loud": rng.normal(0, 5, len(LOAD)),
        "shuffled": rng.permutation(LOAD["home0"].to_numpy()),
        "zeros": np.zeros(len(LOAD)),
        "stuck": np.full(len(LOAD), 0.5),
    }
    scores = settled(tmp_path, LOAD.hstack(pl.DataFrame(idle)))["scores"]
    usual = np.mean([scores[home] for home in LOAD.columns[1:]])
    assert all(scores[name] < 0.05 * usual for name in idle)
    assert scores["zeros"] == scores["stuck"] == 0 < usual


def test_a_meter_that_falls_to_zero_does_not_decide_the_others_scores(tmp_path):
    dead = pl.when(pl.int_range(pl.len()) < 12 * 24).then("home0").otherwise(0)
    scores = settled(tmp_path, LOAD.with_columns(home0=dead))["scores"]
    assert all(0.3 < scores[home] < 1 for home in LOAD.columns[2:])


def test_an_inflated_score_withholds_its_group_alone(tmp_path, monkeypatch):
    honest = ForecastNodes.scores

    def inflated(self, model, block):
        return honest(self, model, block) + 10**5 * (np.array(block.nodes) == 0)

    monkeypatch.setattr(ForecastNodes, "scores", inflated)
    found = settled(tmp_path, LOAD, heard := Heard(), privacy={"group": 4})
    assert "home0" in found["withheld"]
    assert len(found["withheld"]) == len(found["scores"].keys() - found["withheld"]) == 4
    assert "do not add up" in heard


def test_a_huge_entry_in_a_gram_matrix_buys_no_room_to_inflate(tmp_path, monkeypatch):
    honest, settle = ForecastNodes.scores, lead.settle

    def inflated(self, model, block):
        return honest(self, model, block) + round(0.01 / SCORE_UNIT) * (np.array(block.nodes) == 0)

    def padded(sums, model, grams, notice):
        grams[0, -1, -1] += 1e15  # the corner that no fit reads
        return settle(sums, model, grams, notice)

    monkeypatch.setattr(ForecastNodes, "scores", inflated)
    monkeypatch.setattr(lead, "settle", padded)
    assert "home0" in settled(tmp_path, LOAD)["withheld"]


def altered(monkeypatch, **factors):
    """The first home's software scales parts of its answers, and claims the score that follows."""
    answer, scores = ForecastNodes.answer, ForecastNodes.scores

    def scaled(values, block, name):
        values[np.array(block.nodes) == 0] *= factors.get(name, 1)
        return values

    def answering(self, query, block):
        return {n: scaled(part, block, n) for n, part in answer(self, query, block).items()}

    def scoring(self, model, block):
        gram = nodes._fit(model.context, self._summable(block, model))["gram"]
        claims = shared.in_units(
            shared.evidence(scaled(gram, block, "gram")) @ model.arrays["worth"]
        )
        return claims if "gram" in factors else scores(self, model, block)

    monkeypatch.setattr(ForecastNodes, "answer", answering)
    monkeypatch.setattr(ForecastNodes, "scores", scoring)


@pytest.mark.parametrize("factor", [15, 10_000])
def test_a_home_that_scales_its_evidence_is_withheld_alone(tmp_path, monkeypatch, factor):
    altered(monkeypatch, gram=factor)
    found = settled(tmp_path, LOAD, heard := Heard())
    assert (found["withheld"], list(found["scores"])) == (["home0"], LOAD.columns[2:])
    assert "no readings could give such a score" in heard


def test_made_up_meters_are_told_of_and_earn_nothing_where_the_job_lists_them(
    tmp_path, monkeypatch
):
    altered(monkeypatch, gram=50, meters=50)
    assert settled(tmp_path, LOAD, heard := Heard())["withheld"] == []
    assert "say that they have 57 meters" in heard
    job = forecast_job(tmp_path, LOAD, settle=True, meters={})
    assert covey.simulate(job).summary["contributions"]["withheld"] == ["home0"]
    job = forecast_job(tmp_path, LOAD, settle=True, meters={"Home0": 50})
    assert covey.simulate(job).summary["contributions"]["withheld"] == []
    with pytest.raises(covey.UserError, match="'hom1', which is no site"):
        covey.simulate(forecast_job(tmp_path, LOAD, settle=True, meters={"hom1": 2}))


def test_an_impossible_gradient_is_left_out_with_its_group(tmp_path, monkeypatch):
    altered(monkeypatch, gradient=10_000)
    found = settled(tmp_path, LOAD, privacy={"group": 4})
    assert "home0" in found["withheld"]
    assert [0 < score < 1 for score in found["scores"].values()] == [True] * 4


def test_no_readings_pass_the_bounds_whatever_is_scored(tmp_path):
    rng, steps = np.random.default_rng(2), np.arange(len(LOAD))
    odd = {
        "repeating": np.resize(LOAD["home0"][:24], len(LOAD)),
        "ramps": steps % 7 + steps / 50,
        "walk": rng.normal(size=len(LOAD)).cumsum(),
        "bursts": 20.0 * (steps % 171 == 0),
        "late": np.where(steps > 450, LOAD["home1"], np.nan),
        "dying": np.where(steps < 200, LOAD["home2"], 0),
    }
    frame = LOAD[:, :4].hstack(pl.DataFrame(odd))
    WEATHER.write_parquet(weather := tmp_path / "weather.parquet")
    assert settled(tmp_path, frame, kept=True, weather=weather)["withheld"] == []
    context, kwh = model_in(tmp_path).context, frame.drop("timestamp").to_numpy().T
    given = context.schedule, inputs_of(context, kwh), kwh
    evidence, held_out = shared.evidence(shared.training_gram(*given)), shared.held_out_gram(*given)
    for weights in (*np.eye(context.inputs), *evidence, *rng.normal(size=(20, context.inputs))):
        assert (abs(evidence @ weights) <= bounds.highest_score(context, weights) + 1e-9).all()
        steepest = bounds.steepest_gradient(context, weights)
        assert (abs(shared.gradient(held_out, weights)) <= steepest).all()


def test_a_resumed_run_under_masks_gives_the_same_scores(tmp_path):
    job = forecast_job(tmp_path, LOAD[:, :5], settle=True)
    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=tmp_path / "run", full_protocol=True, watcher=Heard(stop_after=3))
    resumed = covey.simulate(job, out=tmp_path / "run", full_protocol=True)
    assert resumed.summary["contributions"] == covey.simulate(job).summary["contributions"]


def test_a_node_gives_no_score_on_terms_that_could_change(tmp_path):
    settled(tmp_path, LOAD[:, :4], kept=True)
    job, model = forecast_job(tmp_path, LOAD[:, :4], settle=True), model_in(tmp_path)
    readings = load_readings(job.table, [tmp_path / "load_kwh.parquet"], print)
    query = model.query("reveal", 4)
    query.header.update(model.scoring)
    query.arrays["worth"] = -query.arrays["worth"]
    with pytest.raises(ProtocolError, match="terms are open"):
        ForecastNodes(job, Homes.each_alone(readings)).answer(query, Block([0]))


def test_deployed_sites_score_as_simulated_and_see_only_their_own(tmp_path):
    meters = {"ada": ["home0"], "ben": ["home1"], "pool": ["home2", "home3"]}
    files = {name: tmp_path / f"{name}_kwh.parquet" for name in meters}
    for name, own in meters.items():
        LOAD.select("timestamp", *own).write_parquet(files[name])
    data = {"timezone": ZONE, "test_from": TEST_FROM}
    job = covey.Job(task="forecast", data=data, forecast={"settle": True})
    run, joined = Consortium(tmp_path, files).run(job)
    (tmp_path / "alone").mkdir()
    alone = settled(tmp_path / "alone", LOAD[:, :5])["scores"]
    expected = {name: sum(alone[meter] for meter in own) for name, own in meters.items()}
    assert run.summary["contributions"] == {"scores": pytest.approx(expected), "withheld": []}
    own = {name: site.summary["own_contribution"] for name, site in joined.items()}
    assert own == run.summary["contributions"]["scores"]
    assert not any("contributions" in site.summary for site in joined.values())


def test_it_needs_consent_and_held_out_readings(tmp_path):
    job = forecast_job(tmp_path, LOAD, settle=True)
    assert job.preset == "heavy"
    with pytest.raises(covey.UserError, match=r"forecast.settle = true.*set deliveries = true"):
        Policy(tasks=["forecast"]).check("a", job)
    with pytest.raises(ValueError, match=r"set data\.test_from"):
        forecast_job(tmp_path, LOAD, test_from=None, settle=True)
