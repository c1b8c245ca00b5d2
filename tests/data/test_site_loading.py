"""From a job's files to its sites, and on to a model and its predictions."""

import numpy as np
import polars as pl
import pytest

from covey import api
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.job_file import load_job
from covey.core.sections import Data
from covey.data import sites


def load(folder, text, **settings):
    (folder / "all.csv").write_text(text)
    data = Data(files="*.csv", target="y", site_column="site", **settings)
    return sites.load_sites(data, sites.find_files(data, folder), 0, print)


def frame(seed):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "dose": rng.normal(2000, 900, 40).round(2),
            "day": pl.Series(rng.integers(19_000, 20_000, 40)).cast(pl.Date),
            "code": rng.choice(["007", "7", "10-11-12"], 40),
            "y": rng.integers(0, 2, 40),
        }
    )


def test_a_site_column_loses_no_row(tmp_path):
    found = load(tmp_path, "site,x,y\n10,1,0\n2,2,1\nA,3,1\n,4,0\n2.0,5,0\nA,6,\na,7,1\n")
    assert {site.name: site.table.columns["x"].values("number").tolist() for site in found} == {
        "2": [2, 5],
        "10": [1],
        "(missing)": [4],
        "A": [3, 7],
    }
    assert [site.unlabelled for site in found] == [0, 0, 0, 1]
    assert found[-1].table.rows.tolist() == [4, 8]


def test_misspelt_names_and_too_many_sites_are_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"ignore names 'wieght'.*Did you mean 'weight'"):
        load(tmp_path, "site,weight,y\na,1,0\n", ignore="wieght")
    with pytest.raises(UserError, match=r"no column 'y'.*header row"):
        load(tmp_path, "a,1,0\nb,2,1\n")
    monkeypatch.setattr(sites, "MAX_SITES", 1)
    with pytest.raises(UserError, match="'site' has 2 different values"):
        load(tmp_path, "site,x,y\na,1,0\nb,1,0\n")


def test_text_at_one_site_of_a_file_names_site_and_column(tmp_path):
    rows = [f"{s},{'high' if s == 'c' else i},{i % 2}" for s in "abc" for i in range(10)]
    (tmp_path / "all.csv").write_text("\n".join(["site,dose,y", *rows]))
    with pytest.raises(UserError, match="'dose' holds text at site 'c'"):
        api.check(Job(data=Data(files=tmp_path / "all.csv", target="y", site_column="site")))


def test_every_format_gives_the_same_predictions(tmp_path):
    for name in ("clean", "mixed"):
        (tmp_path / name).mkdir()
    for seed, name in enumerate("abc"):
        frame(seed).write_csv(tmp_path / f"clean/{name}.csv")
    a, b, c = (frame(seed).with_columns(pl.col("y") * 1.0) for seed in range(3))
    a.write_excel(tmp_path / "mixed/a.xlsx")
    b.select(b.columns[::-1]).write_parquet(tmp_path / "mixed/b.parquet")
    german = {"separator": ";", "decimal_comma": True, "date_format": "%d.%m.%Y"}
    c.rename(str.upper).write_csv(tmp_path / "mixed/c.CSV", **german)
    frame(9).write_csv(tmp_path / "new.csv")
    frame(9).head(1).drop("y").write_excel(tmp_path / "one.xlsx")
    predictions = []
    for name in ("clean", "mixed"):
        data = Data(files=tmp_path / name / "*", target="y", columns={"code": "category"})
        run = api.simulate(Job(data=data), out=tmp_path / f"{name}-run")
        assert run.schema.features[0].categories == ("007", "10-11-12", "7")
        predictions.append(api.predict(tmp_path / f"{name}-run", tmp_path / "new.csv")[:, 2])
    np.testing.assert_allclose(*predictions, atol=1e-9)
    one = api.predict(tmp_path / "clean-run", tmp_path / "one.xlsx")["probability_1"]
    np.testing.assert_allclose(one, predictions[0][:1], atol=1e-12)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("holdout = 0,2", "line 4.*'holdout = 0,2'"),
        ('holdout = "0.2"', "data.holdout = '0.2' must be a number, written without quotes"),
        ("holdut = 0.2", "Did you mean 'holdout'"),
        ("ignore = [", "Close each quote and bracket"),
    ],
)
def test_a_mistake_in_the_job_file_is_named(tmp_path, line, message):
    path = tmp_path / "job.toml"
    path.write_text(f'[data]\nfiles = "*.csv"\ntarget = "y"\n{line}\n', encoding="utf-8-sig")
    with pytest.raises(UserError, match=message):
        load_job(path)
