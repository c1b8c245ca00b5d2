import datetime

import numpy as np
import polars as pl
import pytest
from support import Heard, assert_same_weights, hospitals, table_job

import covey


def agree(folder, tables, target="sick", **data):
    heard = Heard()
    checked = covey.check(table_job(folder, tables, target, {"holdout": 0} | data), watcher=heard)
    return checked, {feature.name: feature for feature in checked.schema.features}, heard


def with_column(tables, name, make):
    return {site: t.with_columns(pl.Series(name, make(site, len(t)))) for site, t in tables.items()}


def test_order_case_and_spacing_do_not_change_the_model(tmp_path):
    tables = {name: t.rename({"dose": "daily dose"}) for name, t in hospitals().items()}
    clean = covey.simulate(table_job(tmp_path / "clean", tables))
    tables["h1"] = tables["h1"].select(reversed(tables["h1"].columns))
    tables["h2"] = tables["h2"].rename({"daily dose": "Daily_Dose", "age": " AGE", "sick": "Sick"})
    tables["h3"] = tables["h3"].with_columns(pl.col("ward").str.to_uppercase())
    messy = covey.simulate(table_job(tmp_path / "messy", tables))
    assert_same_weights(messy.model, clean.model)
    assert messy.schema == clean.schema


def test_a_site_column_gives_the_model_of_a_file_a_site(tmp_path):
    tables = hospitals()
    one = pl.concat(table.with_columns(hospital=pl.lit(name)) for name, table in tables.items())
    split = covey.simulate(
        table_job(tmp_path / "a", {"all": one}, data={"site_column": "hospital"})
    )
    assert_same_weights(split.model, covey.simulate(table_job(tmp_path / "b", tables)).model)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_means_and_deviations_equal_float64(tmp_path, offset):
    rng = np.random.default_rng(0)
    tables = with_column(hospitals(rows=5000), "x", lambda _, n: rng.uniform(1, 1000, n) + offset)
    tables = with_column(tables, "tiny", lambda _, n: rng.normal(0, 1e-9, n))
    _, features, _ = agree(tmp_path, tables)
    for name in ("x", "tiny"):
        pooled = pl.concat(tables.values())[name].to_numpy()
        assert features[name].mean == pytest.approx(pooled.mean(), rel=1e-12, abs=0)
        assert features[name].std == pytest.approx(pooled.std(), rel=1e-12, abs=0)


def test_sites_with_different_classes_share_one_label_map(tmp_path):
    held = {"h0": [0, 1], "h1": [1, 10], "h2": [10]}
    tables = with_column(hospitals(3), "grade", lambda site, n: np.resize(held[site], n))
    checked, _, _ = agree(tmp_path, tables, "grade")
    assert checked.schema.target.classes == ("0", "1", "10")
    assert checked.rows.training == sum(map(len, tables.values()))


def test_a_category_needs_five_rows_but_not_at_one_site(tmp_path):
    own = {"h0": ["ice"] * 2 + ["rare"] * 4, "h1": ["ice"] * 3, "h2": ["own"] * 5, "h3": []}
    tables = with_column(hospitals(), "c", lambda s, n: own[s] + ["usual"] * (n - len(own[s])))
    assert agree(tmp_path, tables)[1]["c"].categories == ("ice", "own", "usual")


def test_a_column_needs_three_sites(tmp_path):
    tables = hospitals()
    tables["h0"] = tables["h0"].drop("dose", "ward")
    tables["h1"] = tables["h1"].drop("ward")
    _, features, heard = agree(tmp_path, tables)
    assert {name: f.optional for name, f in features.items()} == {"age": False, "dose": True}
    assert features["dose"].flags_missing
    assert "'ward'" in heard


def test_ids_row_numbers_and_free_text_are_left_out_unless_declared(tmp_path):
    tables = with_column(hospitals(), "PatientID", lambda _, n: [f"p{i % 9}" for i in range(n)])
    tables = with_column(tables, "line", lambda _, n: np.arange(n))
    tables = with_column(tables, "note", lambda site, n: [f"{site} said {i}x" for i in range(n)])
    _, features, heard = agree(tmp_path, tables)
    assert list(features) == ["age", "dose", "ward"]
    assert all(f"'{name}' is left out" in heard for name in ("PatientID", "line", "note"))
    assert "line" in agree(tmp_path, tables, columns={"line": "number"})[1]


def test_a_declared_schema_is_used_as_it_stands(tmp_path):
    declared = {"classes": ["yes", "no"], "categories": {"ward": ["west", "east"]}}
    checked, features, _ = agree(tmp_path, hospitals(), **declared)
    assert checked.schema.target.classes == ("yes", "no")
    assert features["ward"].categories == ("east", "west")


def test_unlabelled_rows_and_sites_are_left_out_and_counted(tmp_path):
    tables = hospitals(5)
    tables["h0"] = tables["h0"].with_columns(sick=pl.when(pl.int_range(pl.len()) >= 7).then("sick"))
    tables["h4"] = tables["h4"].clear()
    checked, _, heard = agree(tmp_path, tables)
    assert (checked.rows.unlabelled, len(checked.sites)) == (7, 4)
    assert "7 rows with no 'sick'" in heard
    assert "'h4'" in heard


@pytest.mark.parametrize(
    ("values", "setting", "problem"),
    [
        ([0, 1], None, "binary"),
        ([0.5, 1.5], None, "binary"),
        ([True, False], None, "binary"),
        (["a", "b", "c"], None, "multiclass"),
        ([3, 4, 5, 6], None, "multiclass"),
        ([3, 4, 5, 6], "regression", "regression"),
        (np.r_[np.arange(400) % 9, 9:14][::-1], None, "regression"),
        ([0.5, 1.25, 3.0], None, "regression"),
        (np.arange(40) * 7 % 40, None, "regression"),
        (np.arange(40) * 7 % 40, "multiclass", "multiclass"),
    ],
)
def test_the_problem_is_told_from_the_target_or_set(tmp_path, values, setting, problem):
    tables = with_column(hospitals(), "y", lambda _, n: np.resize(values, n))
    assert agree(tmp_path, tables, "y", problem=setting)[0].schema.target.problem == problem


def test_dates_and_gaps_become_inputs_that_prediction_repeats(tmp_path):
    rng, start = np.random.default_rng(0), datetime.date(2023, 1, 1)

    def site(rows):
        days, gaps = rng.integers(700, size=rows), rng.random(rows) < 0.2
        when = [start + datetime.timedelta(int(day)) for day in days]
        x = np.where(gaps, np.nan, rng.normal(size=rows))
        y = days / 10 + np.where(gaps, 5, x)
        return pl.DataFrame({"when": when, "x": x, "y": y}).fill_nan(None)

    covey.simulate(table_job(tmp_path, {n: site(60) for n in "abc"}, "y"), out=tmp_path / "run")
    (new := site(30)).drop("y").write_csv(tmp_path / "new.csv", date_format="%d %b %Y")
    found = covey.predict(tmp_path / "run", tmp_path / "new.csv")["prediction"]
    np.testing.assert_allclose(found, new["y"], atol=1e-6)


def test_text_at_one_site_and_numbers_at_another_names_both(tmp_path):
    tables = hospitals()
    tables["h2"] = tables["h2"].with_columns(dose=pl.lit("high"))
    with pytest.raises(covey.UserError, match=r"'dose' holds text at site 'h2'.*data\.ignore"):
        agree(tmp_path, tables)
