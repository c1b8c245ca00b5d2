"""`covey tradeoff`."""

import json
import tomllib
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
import torch
from support import hospitals, tensor_nodes
from typer.testing import CliRunner

import covey
from covey.api import prices as sweeping
from covey.api.prices.points import points_for
from covey.cli import app
from covey.report import prices

JOB = """\
[data]
files = "*.csv"
target = "sick"
problem = "binary"
[data.categories]
ward = ["north", "south", "west"]
[training]
rounds = 6
"""


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(sweeping, "TIMED_SECONDS", 0)
    monkeypatch.setattr("covey.api.prices.points.AGGREGATIONS", ("plain", "masked", "shared"))
    monkeypatch.setattr("covey.api.prices.points.BITS", (8,))


def test_the_command_prices_each_point_and_gives_lines_that_make_it(tmp_path):
    for name, table in hospitals(3, rows=900).items():
        table.write_csv(tmp_path / f"{name}.csv")
    (job := tmp_path / "job.toml").write_text(JOB)
    command = ["tradeoff", str(job), "--epsilon", "8", "--epsilon", "0.01"]
    result = CliRunner().invoke(app, [*command, "--repeats", "1", "--out", str(tmp_path / "out")])

    assert result.exit_code == 0
    assert "This is a simulation" in result.stdout
    points = json.loads((tmp_path / "out" / "tradeoff.json").read_text())["points"]
    own, mild, harsh, plain, shared = points[:5]
    assert (mild["epsilon"], plain["aggregation"], shared["aggregation"]) == (8, "plain", "shared")
    assert own["score"] == plain["score"] == shared["score"] > 0.75
    assert mild["score"] > own["score"] - 0.1
    assert "noise" in harsh["refused"]
    assert plain["bytes"] < own["bytes"]
    page = (tmp_path / "out" / "tradeoff.html").read_text()
    charts = [
        ElementTree.fromstring("<svg" + part.partition("</svg>")[0] + "</svg>")
        for part in page.split("<svg")[1:]
    ]
    ran = sum(not point["refused"] for point in points)
    assert [len(chart.findall(".//{*}circle")) for chart in charts] == [1, ran, ran]
    chosen = CliRunner().invoke(app, [*command, "--choose", "2"])
    assert tomllib.loads(chosen.stdout) == {"privacy": {"epsilon": 8.0}}


def test_fewer_bits_send_fewer_bytes():
    nodes = tensor_nodes([60] * 4)
    net = torch.nn.Sequential(torch.nn.Linear(6, 2000), torch.nn.ReLU(), torch.nn.Linear(2000, 3))
    job = covey.Job(model=net, training={"rounds": 6, "lr": 0.01})
    found = covey.tradeoff(job, nodes, test=nodes[0], epsilons=[4], repeats=1)

    assert found[-1].bits == 8
    assert found[-1].bytes < 0.8 * found[0].bytes
    assert found[-1].score == pytest.approx(found[0].score, abs=0.02)


def test_a_vertical_job_is_priced_by_its_labels(tmp_path):
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"id": range(200), "a": rng.normal(size=200), "b": rng.normal(size=200)})
    table.select("id", "a", y=pl.col("a") + pl.col("b")).write_csv(tmp_path / "bank.csv")
    table.drop("a").write_csv(tmp_path / "shop.csv")
    parties = {name: tmp_path / f"{name}.csv" for name in ("bank", "shop")}
    job = covey.Job(task="vertical", data={"id": "id", "target": "y"}, parties=parties)
    own, off, _, paillier = covey.tradeoff(job, epsilons=[1], repeats=1)

    assert (own.epsilon, off.epsilon, paillier.aggregation) == (2, None, "paillier")
    assert off.score == pytest.approx(1, abs=1e-3)
    assert own.score < off.score


def test_a_private_job_is_compared_with_itself_without_noise():
    data = {"files": "*.csv", "target": "y", "ranges": {"x": (0, 1)}}
    job = covey.Job(data=data, privacy={"epsilon": 4, "delta": 1e-5})
    off = points_for(job, [4])[1]

    assert off.apply(job) == covey.Job(data={"files": "*.csv", "target": "y"})
    assert "# remove delta" in off.lines


def test_the_suggestion_is_the_smallest_epsilon_that_scores_close_to_the_best():
    scores = {None: 0.9, 8: 0.899, 2: 0.895, 1: 0.85}
    found = [
        prices.Price(n, "epsilon", {}, "", metric="auc", score=score, epsilon=epsilon)
        for n, (epsilon, score) in enumerate(scores.items())
    ]
    assert prices.suggestion(found).epsilon == 2
