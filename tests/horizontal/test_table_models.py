import numpy as np
import polars as pl
import pytest
import torch
from support import Heard, assert_same_weights, hospitals, patients, table_job
from torch import nn

import covey


def new_rows(folder, table=None):
    (patients(50, seed=99) if table is None else table).write_csv(folder / "new.csv")
    return folder / "new.csv"


def test_an_mlp_stops_early_keeps_its_best_round_and_resumes(tmp_path):
    job = table_job(tmp_path, hospitals(), model="mlp")
    run = covey.simulate(job)
    losses = [line["loss"] for line in run.history]
    assert run.summary["kept_round"] < len(losses) <= run.summary["kept_round"] + job.patience
    assert run.metrics["loss"] == min(losses)
    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=tmp_path / "run", watcher=Heard(len(losses) - 2))
    assert_same_weights(covey.simulate(job, out=tmp_path / "run").model, run.model)


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_the_reported_scores_are_the_saved_models_on_the_held_out_rows(tmp_path, kind):
    from sklearn import metrics

    tables = hospitals()
    job = table_job(tmp_path, tables, model=kind)
    run, sites = covey.simulate(job, out=tmp_path / "run"), covey.check(job).sites
    held_out = pl.concat(tables[site.name].filter(site.held_out) for site in sites)
    found = covey.predict(tmp_path / "run", new_rows(tmp_path, held_out))
    truth, p = held_out["sick"] == "yes", found["probability_yes"]
    assert len(held_out) == run.summary["rows"]["held_out"] == 132
    assert run.metrics["accuracy"] == (found["prediction"] == held_out["sick"]).mean()
    assert run.metrics["loss"] == pytest.approx(metrics.log_loss(truth, p), rel=1e-5)
    assert run.metrics["auc"] == pytest.approx(metrics.roc_auc_score(truth, p), abs=1e-3)


def test_an_mlp_learns_a_curve_in_the_targets_own_units(tmp_path):
    curve = (1000 * (pl.col("age") / 10 - 6) ** 2 + 5e4).alias("cost")
    tables = {name: table.with_columns(curve) for name, table in hospitals(rows=300).items()}
    run = covey.simulate(table_job(tmp_path, tables, "cost", model="mlp"), out=tmp_path / "run")
    found = covey.predict(tmp_path / "run", new_rows(tmp_path, tables["h2"]))["prediction"]
    assert run.metrics["r2"] > 0.95
    assert (found - tables["h2"]["cost"]).abs().mean() < 300


def test_a_new_category_counts_as_none_of_the_known(tmp_path):
    run = covey.simulate(table_job(tmp_path, hospitals()), out=tmp_path / "run")
    age, dose, _ = run.schema.features
    row = pl.DataFrame({"ward": ["attic"], "dose": [dose.mean], "age": [age.mean]})
    found = covey.predict(tmp_path / "run", new_rows(tmp_path, row))
    assert found["probability_yes"][0] == pytest.approx(run.model.bias.softmax(0)[1].item())


def test_a_users_module_trains_on_tables(tmp_path):
    def module():
        return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))

    job = table_job(tmp_path, hospitals(), model=module(), training={"rounds": 10})
    run = covey.simulate(job, out=tmp_path / "run")
    found = covey.predict(tmp_path / "run", tmp_path / "sites" / "h0.csv", model=module())
    x = run.schema.encode(covey.check(job).sites[0].table, np.float32)
    expected = run.model(torch.from_numpy(x)).softmax(1)[:, 1].detach()
    np.testing.assert_allclose(found["probability_yes"], expected, atol=1e-6)
    assert run.metrics["auc"] > 0.75
    with pytest.raises(covey.UserError, match=r"\[rows, 5\] to \[rows, 2\]"):
        covey.simulate(table_job(tmp_path, hospitals(), model=nn.Linear(4, 2)))


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_a_job_goes_on_from_an_earlier_model_under_its_schema(tmp_path, kind):
    first = covey.simulate(table_job(tmp_path, hospitals(), model=kind), out=tmp_path / "run")
    later = {name: patients(100, seed, shift=9) for seed, name in enumerate("abc", 50)}
    training = {"start_from": tmp_path / "run", "algorithm": "fedavg", "rounds": 1, "lr": 1e-7}
    second = covey.simulate(table_job(tmp_path / "later", later, model=kind, training=training))
    assert second.schema == first.schema
    assert_same_weights(second.model, first.model, 1e-5)


def test_a_class_that_the_earlier_model_lacks_is_refused(tmp_path):
    covey.simulate(table_job(tmp_path, tables := hospitals()), out=tmp_path / "run")
    tables["h0"] = tables["h0"].with_columns(sick=pl.lit("unsure"))
    with pytest.raises(covey.UserError, match="120 rows have a label"):
        covey.simulate(table_job(tmp_path, tables, training={"start_from": tmp_path / "run"}))


def test_each_file_is_read_once(tmp_path, monkeypatch):
    from covey.data import sites

    read, calls = sites.read_table, []
    monkeypatch.setattr(sites, "read_table", lambda *a, **k: calls.append(1) or read(*a, **k))
    covey.simulate(table_job(tmp_path, hospitals(), model="mlp", training={"rounds": 5}))
    assert len(calls) == 4
