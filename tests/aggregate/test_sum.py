import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Heard, Vectors, summing

from covey.aggregate.encoding import Encoding, Part, Scale
from covey.core.errors import DivergedError
from covey.core.link import Traffic
from covey.core.task import Contribution


def normal(nodes, size=300, seed=0, dtype="f4"):
    return np.random.default_rng(seed).standard_normal((nodes, size)).astype(dtype)


def assert_within_bound(vectors, total):
    expected = vectors.expected(total.counted)
    assert abs(total.parts["v"] - expected).max() <= 1e-5 * abs(expected).max()


@given(st.integers(3, 140), st.lists(st.integers(-8, 8), min_size=1, max_size=4), st.integers(0, 6))
def test_updates_meet_the_error_bound_as_magnitudes_jump(nodes, magnitudes, heaviest):
    weights = 10 ** np.random.default_rng(nodes).uniform(0, heaviest, nodes)
    vectors = Vectors(None, weights, block=50)
    with summing(vectors, nodes, privacy={"group": 140}) as sums:
        for round, magnitude in enumerate(magnitudes, 1):
            vectors.values = normal(nodes, seed=round) * np.float32(10.0**magnitude)
            assert_within_bound(vectors, vectors.total(sums, round))


@pytest.mark.parametrize("full_protocol", [False, True])
def test_nothing_saturates(full_protocol):
    vectors = Vectors(np.array([[0.5], [9], [1e6]], "f4").repeat(100, 1), np.array([10, 1e6, 1]))
    with summing(vectors, 3, full_protocol) as sums:
        assert_within_bound(vectors, vectors.total(sums))


def test_updates_that_nearly_cancel_move_to_the_wide_ring():
    values = normal(4, dtype="f8")
    values[3] = 1e-7 * normal(1, seed=1) - values[:3].sum(0)
    vectors = Vectors(values)
    with summing(vectors, 4, full_protocol=True) as sums:
        assert_within_bound(vectors, vectors.total(sums))


def test_zeros_sum_to_zero_and_what_follows_is_not_lost():
    vectors = Vectors(np.zeros((4, 100), "f4"))
    with summing(vectors, 4) as sums:
        assert not vectors.total(sums).parts["v"].any()
        vectors.values = normal(4, 100)
        assert_within_bound(vectors, vectors.total(sums, 2))


@given(st.integers(3, 128), st.integers(-12, 15))
def test_statistics_equal_float64(nodes, magnitude):
    vectors = Vectors((1 + abs(normal(nodes, 5, dtype="f8"))) * 10.0**magnitude)
    with summing(vectors, nodes) as sums:
        total = vectors.total(sums, name="mean", kind="statistic").parts["v"]
    np.testing.assert_allclose(total, [math.fsum(c) for c in vectors.values.T], rtol=4e-15)


def test_counts_are_exact():
    vectors = Vectors(np.array([[2**60, -5], [1, -7], [2**60, 3]]))
    with summing(vectors, 3, full_protocol=True) as sums:
        assert vectors.total(sums, kind="count").parts["v"].tolist() == [2**61 + 1, -9]


def test_rounding_has_no_bias():
    values = np.random.default_rng(0).uniform(-3, 3, (1, 200_000))
    encoding = Encoding({"v": Part("update", (200_000,))}, {"v": Scale(32, 0)}, 4)
    encoding.add(ring := encoding.zeros(), Contribution({"v": values}, np.ones(1)))
    errors = encoding.decode(ring)["v"].values - values[0]
    assert abs(errors.mean()) < 4 * errors.std() / 200_000**0.5
    assert abs(errors[values[0] > 0].mean()) < 0.01


def test_an_overflowing_node_spoils_the_total_so_that_the_redo_cannot_isolate_it():
    encoding = Encoding({"v": Part("update", (1000,))}, {"v": Scale(32, -40)}, 4)
    encoding.add(ring := encoding.zeros(), Contribution({"v": normal(1, 1000)}, np.ones(1)))
    reading = encoding.decode(ring)["v"]
    assert (reading.overflow, reading.peak) == (True, 16)
    assert np.std(reading.values * 2.0**40) == pytest.approx(2**32 / 12**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("nodes", "job"),
    [
        (3, {}),
        (4, {"simulation": {"dropout": 0.3}}),
        (13, {"simulation": {"dropout": 0.25}}),
        (25, {"simulation": {"dropout": 0.15}, "privacy": {"group": 10}}),
        (20, {"simulation": {"dropout": 0.2}, "model": "mlp", "training": {"cohort": 10}}),
        (9, {"simulation": {"dropout": 0.2}, "privacy": {"pairs": False}}),
        (5, {"simulation": {"dropout": 0.3}, "privacy": {"aggregation": "plain"}}),
        (2, {"privacy": {"min_nodes": 2}}),
    ],
)
def test_skipping_masks_gives_the_full_protocols_totals(nodes, job):
    def totals(full_protocol):
        vectors = Vectors(None, np.arange(1.0, nodes + 1))
        with summing(vectors, nodes, full_protocol, **job) as sums:
            for round, size in enumerate([1, 1, 1e4, 1e-3, 1e-3, 1], 1):
                vectors.values = normal(nodes, seed=round) * np.float32(size)
                total = vectors.total(sums, round)
                assert_within_bound(vectors, total)
                yield total.counted, total.parts["v"].tolist()

    skipped = list(totals(False))
    assert skipped == list(totals(True))
    if nodes > 5:
        assert len({counted for counted, _ in skipped}) > 1


def test_both_count_about_the_same_bytes_and_a_value_costs_four():
    vectors, moved = Vectors(normal(12, 100_000)), []
    for full_protocol in (False, True):
        with summing(vectors, 12, full_protocol, traffic := Traffic()) as sums:
            vectors.total(sums)
        moved.append([traffic.up, traffic.down])
    np.testing.assert_allclose(*moved, rtol=0.03)
    assert 4 < moved[1][0] / vectors.values.size < 4.1


@pytest.mark.parametrize("full_protocol", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_node_with_a_bad_value_declines_and_takes_its_mate_out(full_protocol, bad):
    vectors, heard = Vectors(normal(6)), Heard()
    vectors.values[2, 7] = bad
    with summing(vectors, 6, full_protocol, watcher=heard) as sums:
        total = vectors.total(sums)
        (pair,) = (unit for unit in sums.plan.units if 2 in unit)
    assert total.counted == set(range(6)) - set(pair)
    assert_within_bound(vectors, total)
    assert "'site2': its numbers are not finite" in heard


@pytest.mark.parametrize("full_protocol", [False, True])
def test_a_sum_stops_when_too_few_are_left_after_declines(full_protocol):
    vectors = Vectors(normal(4))
    vectors.values[1, 0] = np.nan
    with summing(vectors, 4, full_protocol) as sums, pytest.raises(DivergedError, match="site1"):
        vectors.total(sums)


def test_totals_depend_on_neither_block_size_nor_workers():
    found = []
    for block, workers in (1, 1), (4, 4), (30, 2):
        vectors = Vectors(normal(30), block=block)
        with summing(vectors, 30, simulation={"workers": workers}) as sums:
            found.append(vectors.total(sums).parts["v"].tolist())
    assert found[0] == found[1] == found[2]


def test_the_first_sum_computes_each_block_once_though_it_probes(monkeypatch):
    monkeypatch.setattr("covey.runtime.workers.KEEP_BYTES", 5000)
    vectors, calls = Vectors(normal(12)), []
    contribute = vectors.contribute
    vectors.contribute = lambda *arguments: calls.append(1) or contribute(*arguments)
    with summing(vectors, 12) as sums:
        assert_within_bound(vectors, vectors.total(sums))
    assert len(calls) == 4
