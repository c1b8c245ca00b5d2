"""What someone new types by mistake, and what they then have to read."""

import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from covey.cli import main
from covey.report.terminal import Terminal

JOB = '[data]\nfiles = "site-*.csv"\ntarget = "ill"\n'
VERTICAL = 'task = "vertical"\nparties = {a = "a.csv", b = "b.csv"}\n[data]\nid = "id"\n'


@pytest.fixture
def covey(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for site in range(3):
        columns = {"age": rng.normal(50, 9, 60), "smokes": [0, 0, 1] * 20, "ill": [0, 1] * 30}
        pl.DataFrame(columns).write_csv(f"site-{site}.csv")
    Path("job.toml").write_text(JOB)

    def call(words):
        monkeypatch.setattr(sys, "argv", ["covey", *words.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


def test_slips_in_predicting_are_named_and_write_nothing(covey):
    assert covey("simulate job.toml --out run")[0] == 0
    for name in ("out.xlsx", "out.PARQUET"):
        status, said = covey(f"predict run site-0.csv --out {name}")
        assert (status, "Name it out.csv" in said, Path(name).exists()) == (2, True, False)
    status, said = covey("predict site-0.csv run")
    assert status == 2
    assert "covey predict run site-0.csv" in said


def test_a_table_in_place_of_a_job_gets_the_job_to_write(covey):
    status, said = covey("check site-0.csv")
    assert status == 2
    assert "[data]\nfiles = " in said


@pytest.mark.parametrize(
    ("job", "remedy"),
    [
        (JOB + "holdout = 20", "write 0.2"),
        (JOB + "[simulation]\ndropout = 10", "write 0.2"),
        ('task = "forecast"\n[data]\ntest_from = "01/06/2013"', "year-month-day"),
        (VERTICAL + "[privacy]\nepsilon = 3", "set privacy.label_epsilon"),
    ],
)
def test_a_setting_gets_its_remedy(covey, job, remedy):
    Path("job.toml").write_text(job)
    status, said = covey("check job.toml")
    assert status == 2
    assert remedy in said


def test_a_column_of_codes_is_described_without_its_empty_cells(covey):
    said = covey("describe job.toml")[1]
    rows = said.split("smokes: 180 values")[1].split("\n\n")[0].splitlines()[1:]
    assert [row.split()[-2] for row in rows] == ["120", "60"]


def test_a_private_page_says_how_to_name_its_categories(covey):
    for site in Path().glob("site-*.csv"):
        table = pl.concat([pl.read_csv(site)] * 10)
        table.with_columns(smokes=pl.Series(["daily", "never"] * 300)).write_csv(site)
    Path("job.toml").write_text(JOB + "[training]\nrounds = 2\n[privacy]\nepsilon = 20")
    assert covey("simulate job.toml --out run")[0] == 0
    page = Path("run/report.html").read_text("utf-8")
    assert "smokes=#" in page
    assert "lists it under [data.categories]" in page


def test_a_pipe_gets_each_row_on_one_line(capsys):
    Terminal().table(("Name", "Fingerprint"), [("basel", "ab " * 60 + "cd"), ("bern", "")])
    assert capsys.readouterr().out.splitlines() == [
        "Name   Fingerprint",
        "basel  " + "ab " * 60 + "cd",
        "bern",
    ]


def test_a_pipe_gets_no_run_of_rounds_that_say_nothing(capsys, monkeypatch):
    monkeypatch.setattr("covey.report.terminal.PLAIN_SECONDS", float("inf"))
    with Terminal() as terminal:
        for number in range(1, 5):
            terminal.round({"round": number}, 5)
        terminal.round({"round": 5, "loss": 0.5}, 5)
    assert capsys.readouterr().err.splitlines() == ["round 1", "round 5  loss 0.5"]
