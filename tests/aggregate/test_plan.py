import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.aggregate.plan import Manifest, Plan
from covey.core.task import TRAIN, Query
from covey.runtime.policy import Policy


def plan(nodes, cohort=None, randomness=b"r", **privacy):
    job = covey.Job(model="mlp", training={"cohort": cohort, "rounds": 500}, privacy=privacy)
    return Plan(Manifest(job, tuple(map(str, range(nodes))), randomness))


def cohort_of(plan, round):
    return [node for group in plan.groups(Query(TRAIN, round)) for node in group.members]


@given(st.integers(3, 400), st.integers(6, 128))
def test_groups_are_even_and_cover_every_node_once(nodes, most):
    groups = plan(nodes, group=most).everyone
    sizes = [len(group.members) for group in groups]
    assert sorted(node for group in groups for node in group.members) == list(range(nodes))
    assert max(sizes) <= most
    assert max(sizes) - min(sizes) <= 2
    for group, size in zip(groups, sizes, strict=True):
        colluders = max(1, size // 10)
        assert (group.threshold, group.fewest) == ((size + colluders) // 2 + 1, colluders + 2)
    assert sum(len(unit) == 3 for group in groups for unit in group.units) == nodes % 2


@pytest.mark.parametrize(("pairs", "rank"), [(True, 20), (False, 40)])
def test_pairs_keep_changing_cohorts_from_isolating_a_node(pairs, rank):
    sampling, system = plan(40, cohort=10, pairs=pairs), np.zeros((200, 40))
    for round, row in enumerate(system, 1):
        row[cohort_of(sampling, round)] = 1
    assert set(system.sum(1)) == {10}
    assert np.linalg.matrix_rank(system) == rank


def test_every_node_is_sampled_about_as_often():
    sampling = plan(20, cohort=4)
    counts = np.bincount([node for r in range(1, 501) for node in cohort_of(sampling, r)])
    assert abs(counts - 100).max() < 4 * 80**0.5


def test_the_manifests_randomness_decides_the_pairs():
    assert plan(20).units == plan(20).units != plan(20, randomness=b"other").units


def test_only_training_is_sampled():
    assert len(plan(20, cohort=4).groups(Query("evaluate", 1))[0].members) == 20


@pytest.mark.parametrize(
    ("nodes", "settings", "remedy"),
    [
        (1, {}, "site_column"),
        (2, {}, "min_nodes = 2"),
        (10, {"cohort": 2}, "training.cohort"),
        (10, {"group": 4}, "privacy.group"),
        (4, {"colluders": 3}, "privacy.colluders"),
        (4, {"min_nodes": 5}, "privacy.min_nodes"),
    ],
)
def test_too_small_a_crowd_is_refused(nodes, settings, remedy):
    with pytest.raises(covey.UserError, match=remedy):
        plan(nodes, **settings)


@pytest.mark.parametrize("asked", [{"min_nodes": 2}, {"pairs": False}, {"aggregation": "plain"}])
def test_less_protection_needs_the_sites_consent_too(asked):
    job = covey.Job(privacy=asked)
    Policy.consenting_to(job).check("basel", job)
    with pytest.raises(covey.UserError, match=f"'basel'.*{next(iter(asked))}"):
        Policy().check("basel", job)
