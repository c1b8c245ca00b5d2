import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey import partition

X, Y = torch.arange(600), torch.arange(600) % 10


@given(st.sampled_from([partition.iid, partition.dirichlet, partition.shards]), st.integers(1, 100))
def test_every_row_goes_to_one_node_with_its_label(split, nodes):
    parts = split(X, Y, nodes, seed=nodes)
    assert len(parts) == nodes
    assert sorted(torch.cat([x for x, _ in parts]).tolist()) == X.tolist()
    assert all(len(x) and torch.equal(x % 10, y) for x, y in parts)


def test_a_skewed_split_of_little_data_leaves_no_node_short():
    assert min(len(y) for _, y in partition.dirichlet(X, Y, 100, 0.1, min_rows=4)) == 4


def test_a_smaller_alpha_is_more_skewed():
    def purity(alpha):
        return np.mean(
            [y.bincount().max() / len(y) for _, y in partition.dirichlet(X, Y, 10, alpha)]
        )

    assert purity(0.05) > 0.5 > 0.25 > purity(100)


def test_shards_give_a_node_at_most_two_labels():
    assert max(len(y.unique()) for _, y in partition.shards(X, Y, 10)) == 2


def test_a_column_makes_a_node_of_each_value():
    parts = partition.by_column(np.arange(4), np.arange(4), ["b", "a", "b", "c"])
    assert [x.tolist() for x, _ in parts] == [[1], [0, 2], [3]]


def test_more_nodes_than_rows_is_refused():
    with pytest.raises(covey.UserError, match="600 rows"):
        partition.iid(X, Y, 601)
