"""Under noise, every answer is bounded, and all that sites will answer adds up to ε."""

from unittest import mock

import dp_accounting
import numpy as np
import polars as pl
import pytest
from support import Heard, hospitals, patients, table_job

import covey
from benchmarks.forest import adult_auc
from covey.aggregate import sum as summing
from covey.aggregate.noising import PUBLIC, noise_for
from covey.api import statistics
from covey.core.errors import ProtocolError
from covey.core.states import MemoryStates
from covey.core.task import Block, Query
from covey.data.sites import load_sites
from covey.data.units import by_units
from covey.horizontal.boosting.nodes import TreeNodes
from covey.horizontal.statistics.nodes import DescribingNodes
from covey.horizontal.statistics.sites import load_whole_sites

TREES = {"model": "trees", "training": {"rounds": 5}}


def asked(run, job):
    """Each noisy question of a run: its query, its plan, its parts and its noise."""
    seen = []

    def noting(plan, query, group, parts):
        noise = noise_for(plan, query, group, parts)
        if query.name != PUBLIC:
            seen.append((query, plan, parts, noise))
        return noise

    with mock.patch.object(summing, "noise_for", noting):
        return run(job), seen


def with_people(table):
    return table.with_columns(who=pl.format("p{}", pl.int_range(pl.len()) // 3))


@pytest.mark.parametrize("unit", ["record", "person", "node"])
@pytest.mark.parametrize("target", ["sick", "ward", "dose", None])
def test_one_unit_moves_no_answer_by_more_than_one(tmp_path, unit, target):
    privacy = {"epsilon": 50} | ({"person": "who"} if unit == "person" else {"unit": unit})
    data = {"holdout": 0.0, "ignore": ["who"] * (unit != "person")}
    if unit == "node":  # three sites show nothing through the noise
        data |= {"ranges": {"age": [0, 100], "dose": [0, 40]}}
        data |= {"categories": {"ward": ["north", "south", "west"], "sick": ["no", "yes"]}}
    tables = {name: with_people(table) for name, table in hospitals(3, 200).items()}
    job = table_job(tmp_path, tables, target or "sick", data, privacy=privacy, **TREES)
    queries = [query for query, *_ in asked(covey.simulate if target else covey.describe, job)[1]]
    job = job if target else statistics.described_job(job)[0]

    def answers(table):
        table.write_csv(path := tmp_path / "own.csv")
        if target:
            site = by_units(load_sites(job.table, [path], 0, print)[0], job)
            nodes = TreeNodes(job, "abc", {0: site}, print, False)
        else:
            nodes = DescribingNodes(job, 3, {0: load_whole_sites(job, [path], print)[0]}, print)
        block = Block([0], b"k" * 32, states=MemoryStates())
        found = (nodes.contribute(query, block).parts.values() for query in queries)
        return [np.concatenate([part.ravel() for part in parts]) for parts in found]

    odd = patients(40 if unit == "person" else 1, 9).with_columns(
        age=1e9, dose=-1e9, who=pl.lit("x")
    )
    more = answers(pl.concat([tables["h0"], odd]))
    less = [0] * len(more) if unit == "node" else answers(tables["h0"])
    moves = [np.linalg.norm(a - b) for a, b in zip(more, less, strict=True)]
    assert 0.5 < max(moves) <= 1 + 1e-9


@pytest.mark.parametrize("run", [covey.simulate, covey.describe])
def test_the_noise_of_all_questions_adds_up_to_epsilon_and_no_other_is_answered(tmp_path, run):
    privacy = {"epsilon": 4, "noise": "central"}
    job = table_job(tmp_path, hospitals(3, 1500), data={"holdout": 0.0}, privacy=privacy, **TREES)
    seen = asked(run, job)[1]
    assert len({(query.name, query.round) for query, *_ in seen}) == len(seen)
    precision = sum(noise.deviation(3) ** -2 for *_, noise in seen)
    assert 3.9 < dp_accounting.get_epsilon_gaussian(precision**-0.5, 1e-6) <= 4
    query, plan, parts, _ = seen[-1]
    extras = [("train", 1), ("leaves", 0), ("leaves", 6), ("bins", 1), ("level 0", 0), ("loss", 1)]
    for name, round in extras + ([("leaves", 1)] if run is covey.describe else [("pairs", 0)]):
        with pytest.raises(ProtocolError):
            noise_for(plan, Query(name, round, query.header), plan.everyone[0], parts)


def test_private_trees_resume_and_run_the_full_protocol(tmp_path):
    job = table_job(
        tmp_path, hospitals(3, 1500), privacy={"epsilon": 8}, model="trees", training={"rounds": 20}
    )
    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=tmp_path / "run", watcher=Heard(stop_after=15))
    run = covey.simulate(job, out=tmp_path / "run", full_protocol=True)
    assert len(run.model.trees.values) == 20
    assert run.metrics["auc"] > 0.75
    assert 7.99 < run.summary["privacy"]["epsilon"] <= 8


def test_a_private_description_is_near_the_truth_and_spells_its_categories(tmp_path):
    tables = hospitals(3, 3000)
    found, pooled = (
        covey.describe(table_job(tmp_path, tables, privacy={"epsilon": 4})),
        pl.concat(tables.values()),
    )
    age = found.columns["age"]
    assert found.rows == pytest.approx(len(pooled), rel=0.01)
    expected = [pooled["age"].mean(), pooled["age"].std(), pooled["age"].median()]
    assert [age.mean, age.std, age.quantiles[0.5]] == pytest.approx(expected, abs=1.5)
    assert age.mean != pooled["age"].mean()
    wards = {text: n for text, n in found.columns["ward"].categories.items() if n and n > 100}
    assert wards == pytest.approx(dict(pooled["ward"].value_counts().rows()), abs=50)
    assert found.correlations["age"]["dose"] == pytest.approx(0, abs=0.1)


def test_private_trees_are_of_use_on_adult(shared_data):
    assert adult_auc(shared_data, privacy={"epsilon": 1}) >= 0.88
