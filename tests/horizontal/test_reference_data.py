"""Published results on public data."""

import gzip

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import covey

ADULT = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,"
    "sex,capital-gain,capital-loss,hours-per-week,native-country,income\n"
)


def test_heart_equals_the_pooled_fit(tmp_path, shared_data):
    table = pl.read_csv(shared_data / "heart" / "fed_heart_disease.csv", infer_schema_length=None)
    train, test = (table.filter(split=part).drop("split", "line") for part in ("train", "test"))
    train.write_csv(tmp_path / "train.csv")
    test.write_csv(tmp_path / "test.csv")
    data = covey.Data(
        files=tmp_path / "train.csv", site_column="center", target="disease", holdout=0
    )
    run = covey.simulate(covey.Job(data=data), out=tmp_path / "run", full_protocol=True)

    guesses = covey.predict(tmp_path / "run", tmp_path / "test.csv")["prediction"]
    assert (guesses.cast(int) == test["disease"]).mean() >= 0.79
    x = StandardScaler().fit_transform(train[run.schema.inputs].to_numpy())
    pooled = LogisticRegression(tol=1e-10, max_iter=1000).fit(x, train["disease"])
    assert len(run.schema.inputs) == 13
    np.testing.assert_allclose(run.model.weight.diff(dim=0).detach(), pooled.coef_, atol=1e-4)
    np.testing.assert_allclose(run.model.bias.diff().detach(), pooled.intercept_, atol=1e-4)


@pytest.mark.parametrize(("kind", "auc"), [("linear", 0.903), ("mlp", 0.905)])
def test_raw_adult_split_by_workclass(tmp_path, shared_data, kind, auc):
    train, test = (
        gzip.decompress((shared_data / "adult" / f"adult.{part}.gz").read_bytes()).decode()
        for part in ("data", "test")
    )
    rows = test.split("\n", 1)[1]
    (tmp_path / "train.csv").write_text(ADULT + train)
    (tmp_path / "test.csv").write_text(ADULT + rows)
    data = covey.Data(files=tmp_path / "train.csv", site_column="workclass", target="income")
    run = covey.simulate(covey.Job(data=data, model=kind), out=tmp_path / "run")

    scores = covey.predict(tmp_path / "run", tmp_path / "test.csv")["probability_>50K"]
    assert run.summary["rows"]["training"] + run.summary["rows"]["held_out"] == 32_561
    assert roc_auc_score([">50K" in row for row in rows.splitlines() if row], scores) >= auc
