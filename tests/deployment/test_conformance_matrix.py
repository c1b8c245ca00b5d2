"""Each task runs on each link, to the simulator's result, or is refused before anything starts.

The table is the one in docs/deployment.md. A new task joins with a line there and one in TASKS.
Each task's own tests, and test_conformance.py, run it in a star.
"""

import copy
import functools
import json
import re
from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from chaos import forks
from federating import PATIENCE, Consortium, businesses, free_port, sites_taking_turns
from metered import PERIOD, ZONE, changed, during, homes
from polars.testing import assert_frame_equal
from ranking import simulate_as_rank
from support import Mover, hospitals

import covey
from covey.core.job import Task

ROUNDS = {"rounds": 3}
TOPOLOGIES = {"Buffered": "buffered", "Tree": "tree", "Gossip": "gossip"}


def documented():
    """Whether each (task, link) is said to run."""
    page = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text("utf-8")
    lines = re.search(r"## Tasks and links\n.*?(\|.*?)\n\n", page, re.DOTALL)[1].splitlines()
    (_, *links), _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return {
        (task, link): cell == "Yes"
        for task, *cells in rows
        for link, cell in zip(links, cells, strict=True)
    }


def cells(runs, *links):
    return [cell for cell, said in documented().items() if said == runs and cell[1] in links]


# Each of these gives a job's settings, and what each site holds.


def tables(folder, data=(("target", "sick"),), **settings):
    files = {name: folder / f"{name}.csv" for name in hospitals(3)}
    for name, table in hospitals(3, 40).items():
        table.write_csv(files[name])
    return {"data": {"files": folder / "*.csv", **dict(data)}, **settings}, files


def clients(_):
    return {"training": ROUNDS}, {str(n): Mover(float(n), 10 + 30 * n) for n in range(3)}


def parties(folder, task):
    files = {name: folder / f"{name}.csv" for name in ("bank", "shop")}
    for name, file in files.items():
        businesses()[name].write_csv(file)
    settings = {"data": {"id": "customer", "target": "late"}, "privacy": {"label_epsilon": "off"}}
    return {"task": task, "parties": files, **settings}, files


def agents(folder):
    lengths = {str(n): 0.3 + n / 10 for n in range(3)}
    for name, length in lengths.items():
        (folder / f"{name}.toml").write_text(f"length = {length}")
    each = [{"length": length} for length in lengths.values()]
    environment = {"name": "CartPole-v1", "steps": 40, "passes": 2, "each": each}
    files = {name: folder / f"{name}.toml" for name in lengths}
    return {"task": "reinforce", "environment": environment, "training": ROUNDS}, files


def meters(folder, task):
    load = changed(homes(5, days=49), ["h0", "h4"], during(PERIOD), lambda load: 0)
    files = {name: folder / f"{name}.parquet" for name in load.columns[1:]}
    for name, file in files.items():
        load.select("timestamp", name).write_parquet(file)
    data = {"meters": folder / "*.parquet", "timezone": ZONE, "test_from": PERIOD}
    return {"task": task, "data": data}, files


TASKS = {
    "linear": functools.partial(tables, training=ROUNDS | {"algorithm": "fedavg"}),
    "exact": functools.partial(tables, training={"algorithm": "exact"}),
    "mlp": functools.partial(tables, model={"kind": "mlp", "hidden": [8]}, training=ROUNDS),
    "trees": functools.partial(tables, model={"kind": "trees", "depth": 2}, training=ROUNDS),
    "Clients": clients,
    "describe": functools.partial(tables, data=(), task="describe"),
    **{task: functools.partial(parties, task=task) for task in ("vertical", "transfer")},
    "reinforce": agents,
    **{
        task: functools.partial(meters, task=task)
        for task in ("forecast", "baseline", "anomalies", "dispatch")
    },
}


class Case:
    def __init__(self, task, folder):
        self.settings, self.sites = TASKS[task](folder)
        self.folder, self.is_clients = folder, task == "Clients"

    def job(self, link="Star"):
        topology = {"topology": TOPOLOGIES[link]} if link in TOPOLOGIES else {}
        return covey.Job(
            **self.settings | {"training": self.settings.get("training", {}) | topology}
        )

    def nodes(self):
        return copy.deepcopy(list(self.sites.values())) if self.is_clients else None

    @functools.cached_property
    def simulated(self):
        covey.simulate(self.job(), self.nodes(), out=self.folder / "simulated")
        return self.folder / "simulated"


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    return functools.cache(lambda task: Case(task, tmp_path_factory.mktemp(task)))


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def assert_alike(run, expected, tolerance, homes_too=False):
    """Scores, weights and tables. Only a simulation has the homes' own files beside the others."""
    found, wanted = summary_of(run), summary_of(expected)
    assert (found["rounds"], found["sites"]) == (wanted["rounds"], wanted["sites"])
    assert found["metrics"] == pytest.approx(wanted["metrics"], abs=tolerance, rel=tolerance)
    kinds = (".safetensors", ".csv", ".parquet")
    files = [
        path.relative_to(expected)
        for path in (expected.rglob if homes_too else expected.glob)("*")
        if (path.suffix in kinds and "checkpoint" not in path.name) or path.stem == "description"
    ]
    assert files
    for file in files:
        pair = run / file, expected / file
        if file.suffix == ".safetensors":
            ours, theirs = map(safetensors.numpy.load_file, pair)
            for name, weights in theirs.items():
                np.testing.assert_allclose(ours[name], weights, tolerance, tolerance, err_msg=name)
        elif file.suffix == ".json":
            assert pair[0].read_text() == pair[1].read_text()
        else:
            read = pl.read_csv if file.suffix == ".csv" else pl.read_parquet
            assert_frame_equal(*map(read, pair), abs_tol=tolerance)


def test_the_table_has_every_task_and_link():
    links = ("Simulator", "torchrun", "Star", *TOPOLOGIES)
    assert set(documented()) == {(task, link) for task in TASKS for link in links}
    assert set(get_args(Task)) - {"horizontal"} <= set(TASKS)
    assert not cells(False, "Simulator", "Star")


@pytest.mark.parametrize(("task", "link"), cells(False, *TOPOLOGIES))
def test_a_topology_that_cannot_carry_a_task_is_refused_with_the_job(case_of, task, link):
    assert case_of(task).job()
    with pytest.raises(ValueError, match=r"(topology|training means).*; .*remove it|use topology"):
        case_of(task).job(link)


@pytest.mark.parametrize(("task", "link"), cells(False, "torchrun"))
def test_torchrun_is_refused_before_a_rank_waits_for_another(case_of, task, link, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(covey.UserError, match="Leave torchrun out"):
        covey.simulate(case_of(task).job())


def test_under_torchrun_a_verb_that_shares_no_work_runs_alone(case_of, monkeypatch):
    expected = covey.describe(job := case_of("describe").job())
    for name, value in {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert covey.describe(job) == expected


def test_two_ranks_give_each_task_the_files_of_one_process(case_of):
    cases, port = [case_of(task) for task, _ in cells(True, "torchrun")], free_port()
    runs = [(case.job(), case.nodes(), case.folder / "ranks") for case in cases]
    ranks = [forks.Process(target=simulate_as_rank, args=(rank, port, runs)) for rank in range(2)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(2 * PATIENCE)
            assert rank.exitcode == 0
    finally:
        for rank in ranks:
            rank.kill()
    for case in cases:
        assert_alike(case.folder / "ranks", case.simulated, 1e-5, homes_too=True)


@pytest.mark.parametrize(("task", "link"), cells(True, *TOPOLOGIES))
@pytest.mark.usefixtures("brief_grace")
def test_a_deployed_task_ends_as_the_simulated_one(case_of, task, link, tmp_path):
    case, edge = case_of(task), "north" if link == "Tree" else None
    job, sites = case.job(link), copy.deepcopy(case.sites)
    consortium = Consortium(tmp_path, sites, edge=edge)
    with sites_taking_turns():
        start = sites["0"].get_parameters({}) if case.is_clients else None
        served = consortium.serve(job, start=start)
        others = [consortium.join(edge, lead=tmp_path / f"{edge}-fed")] if edge else []
        joins = [
            consortium.join(name, listen=f"127.0.0.1:{free_port()}" if link == "Gossip" else None)
            for name in sites
        ]
        *_, last = (party.result(PATIENCE) for party in (served, *others, *joins))
    run = last.folder if link == "Gossip" else tmp_path / "run"
    assert_alike(run, case.simulated, 1e-3)  # three sites fill every buffer, so none is stale
    assert "This was a deployed run" in (run / "report.html").read_text("utf-8")
