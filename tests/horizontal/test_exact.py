"""The linear model equals scikit-learn's fit of the pooled rows."""

import numpy as np
import polars as pl
import pytest
from sklearn import datasets
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.preprocessing import scale
from support import Heard, assert_same_weights, hospitals, table_job

import covey


def federate(folder, x, y, sites=4, **job):
    table = pl.DataFrame(x, schema=[f"x{n:03}" for n in range(x.shape[1])], orient="row")
    table = table.with_columns(y=y).sort("x000")  # so that the sites differ
    tables = dict(enumerate(table.iter_slices(len(table) // sites + 1)))
    return table_job(folder, tables, "y", {"holdout": 0}, **job), tables


def logistic(penalty=1.0):
    return LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-12, max_iter=200)


def assert_equal_fits(run, reference, tolerance=1e-6):
    weight, bias = run.model.weight.detach().numpy(), run.model.bias.detach().numpy()
    if len(weight) == 2:
        weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
    np.testing.assert_allclose(weight, reference.coef_, atol=tolerance)
    np.testing.assert_allclose(bias, reference.intercept_, atol=10 * tolerance)


@pytest.mark.parametrize("penalty", [0.01, 1.0, 30.0])
@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_wine])
def test_logistic_regression(tmp_path, load, penalty):
    x, y = load(return_X_y=True)
    job, _ = federate(tmp_path, x, y, model={"penalty": penalty})
    assert_equal_fits(covey.simulate(job), logistic(penalty).fit(scale(x), y), 1e-5)


def test_a_model_too_large_for_newton_reaches_the_same_optimum_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.horizontal.exact.NEWTON_SIZE", 100)
    x, y = datasets.load_digits(return_X_y=True)
    job, _ = federate(tmp_path, x[:700], y[:700])
    run = covey.simulate(job)
    assert_equal_fits(run, logistic().fit(scale(x[:700]), y[:700]), 1e-4)
    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=tmp_path / "run", watcher=Heard(run.summary["rounds"] // 4))
    assert_same_weights(covey.simulate(job, out=tmp_path / "run").model, run.model)


@pytest.mark.parametrize(("penalty", "reference"), [(None, LinearRegression()), (5.0, Ridge(5.0))])
def test_least_squares_with_collinear_and_constant_columns(tmp_path, penalty, reference):
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    x = np.column_stack([x, 2 * x[:, 3], np.full(len(x), 0.1)])
    job, tables = federate(tmp_path, x, y, model={"penalty": penalty})
    run = covey.simulate(job, out=tmp_path / "run")
    pooled = pl.concat(tables.values())
    pooled.write_csv(tmp_path / "all.csv")
    inputs = scale(pooled.drop("y").to_numpy()[:, :-1])
    predictions = covey.predict(tmp_path / "run", tmp_path / "all.csv")["prediction"]
    np.testing.assert_allclose(
        predictions, reference.fit(inputs, pooled["y"]).predict(inputs), atol=1e-6
    )
    assert run.metrics["r2"] == pytest.approx(reference.score(inputs, pooled["y"]))


def test_preset_weights_equal_sample_weights(tmp_path):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    shares = {"0": 5.0, "1": 1.0, "2": 1.0, "3": 3.0}
    job, tables = federate(tmp_path, x, y, training={"weights": shares})
    pooled = pl.concat(tables.values())
    each = np.concatenate(
        [[shares[str(n)] / 10 * len(y) / len(t)] * len(t) for n, t in tables.items()]
    )
    reference = logistic().fit(scale(pooled.drop("y").to_numpy()), pooled["y"], sample_weight=each)
    assert_equal_fits(covey.simulate(job), reference, 1e-5)


def test_the_full_protocol_and_a_resumed_run_give_the_same_file(tmp_path):
    job = table_job(tmp_path, hospitals())
    covey.simulate(job, out=tmp_path / "skipped")
    covey.simulate(job, out=tmp_path / "full", full_protocol=True)
    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=tmp_path / "resumed", watcher=Heard(stop_after=2))
    covey.simulate(job, out=tmp_path / "resumed")
    files = {
        (tmp_path / r / "model.safetensors").read_bytes() for r in ("skipped", "full", "resumed")
    }
    assert len(files) == 1


def test_too_few_rounds_are_said_to_be(tmp_path):
    covey.simulate(
        table_job(tmp_path, hospitals(), training={"rounds": 2}), watcher=(heard := Heard())
    )
    assert "not converged" in heard
