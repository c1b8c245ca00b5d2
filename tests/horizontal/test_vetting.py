"""Sites refuse a coordinator that asks about what it has only guessed."""

import copy

import numpy as np
import polars as pl
import pytest
from support import Heard, hospitals, summing, table_job

import covey
from covey.aggregate.encoding import Part
from covey.core.task import Query
from covey.horizontal.table_task import TableTask


@pytest.fixture
def agreed(tmp_path):
    """A sum whose sites have agreed a schema, and the header that says so."""
    tables = hospitals()
    tables["h0"] = tables["h0"].with_columns(own=pl.col("age") * 2)
    tables["h0"][0, "sick"], tables["h0"][1, "ward"] = "kuru", "attic"
    tables = {
        n: t.with_columns(patient_id=pl.int_range(pl.len()), tier=pl.lit("a"))
        for n, t in tables.items()
    }
    job = table_job(tmp_path, tables, data={"categories": {"tier": ["a", "b"]}})
    task, sites = TableTask(job, Heard()), dict(enumerate(covey.check(job).sites))
    with summing(task.follower(list(tables), sites), 4, full_protocol=True) as sums:
        task.agree(sums)
        yield sums, sums.preamble.pop("agreed")


def ask(sums, name, header, round=0, **arrays):
    return sums.total(Query(name, round, header, arrays), {"counts": Part("count", (4,))})


@pytest.mark.parametrize(
    ("name", "header", "why"),
    [
        ("means", {"columns": ["own"], "kinds": ["number"]}, "no tally showed"),
        ("means", {"columns": ["age", "AGE"], "kinds": ["number"] * 2}, "twice"),
        ("means", {"columns": ["age"]}, "malformed"),
        ("categories", {"columns": ["tier"], "width": 8}, "already settles"),
        ("rows", {"columns": 7}, "malformed"),
        ("everything", {}, "not one of this task's"),
    ],
)
def test_a_question_outside_the_schema_is_refused(agreed, name, header, why):
    sums, schema = agreed
    with pytest.raises(covey.StoppedError, match=why):
        ask(sums, name, header | {"proofs": schema["proofs"]})


@pytest.mark.parametrize(
    ("feature", "why"),
    [
        ({"name": "own", "kind": "number"}, "no tally showed"),
        ({"name": "ward", "kind": "category", "categories": ["attic"]}, "no tally showed"),
        ({"name": "tier", "kind": "category", "categories": ["c"]}, "job declares"),
        ({"name": "ward", "kind": "category", "categories": ["west", "West"]}, "twice"),
    ],
)
def test_a_schema_with_a_guess_in_it_is_refused(agreed, feature, why):
    sums, schema = agreed
    schema["table"]["features"] = [feature]
    with pytest.raises(covey.StoppedError, match=why):
        ask(sums, "gram", {"agreed": schema}, point=np.zeros((1, 2)))


def test_a_guessed_class_is_refused(tmp_path):
    job = table_job(tmp_path, tables := hospitals())
    nodes = TableTask(job, Heard()).follower(list(tables), dict(enumerate(covey.check(job).sites)))
    with summing(nodes, 4, full_protocol=True) as sums:
        sums.share_key()
        with pytest.raises(covey.StoppedError, match="no tally showed"):
            ask(sums, "rows", {"classes": ["kuru"]})


def test_a_site_keeps_to_one_schema(agreed):
    sums, schema = agreed
    parts = {"loss": Part("statistic"), "gradient": Part("statistic", (1, 8))}
    sums.total(Query("gradient", 1, {"agreed": schema}, {"point": np.zeros((1, 8))}), parts)
    other = copy.deepcopy(schema)
    other["table"]["features"].reverse()
    with pytest.raises(covey.StoppedError, match="schema has changed"):
        ask(sums, "gradient", {"agreed": other}, 2, point=np.zeros((1, 8)))


@pytest.mark.parametrize("name", ["patient_id", "pat ientid", "ward"])
def test_an_id_or_a_column_of_another_kind_counts_as_missing(agreed, name):
    sums, schema = agreed
    schema["table"]["features"] = [{"name": name, "kind": "number"}]
    parts = {"loss": Part("statistic"), "gradient": Part("statistic", (1, 2))}
    query = Query("gradient", 1, {"agreed": schema}, {"point": np.zeros((1, 2))})
    slope, intercept = sums.total(query, parts).parts["gradient"][0]
    assert slope == 0 != intercept


def test_weights_of_another_shape_are_refused_before_any_row_is_read(agreed):
    sums, schema = agreed
    with pytest.raises(covey.StoppedError, match="not this model's"):
        ask(sums, "evaluate", {"agreed": schema}, weight=np.zeros((1, 7)), bias=np.zeros((24, 1)))


def test_a_site_keeps_to_one_list_of_classes(agreed):
    sums, schema = agreed
    with pytest.raises(covey.StoppedError, match="schema has changed"):
        ask(sums, "rows", {"classes": [], "proofs": schema["proofs"]})
