"""What every way of training a block shares: the settings, the batches and the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from covey.core.wire import Array
from covey.learn.modules import Tensors

Loss = Callable[..., Any]


class Node(NamedTuple):
    x: Tensor
    y: Tensor
    rng: np.random.Generator  # by round and node; it shuffles, and draws dropout masks


@dataclass(frozen=True)
class Work:
    """Plain SGD on shuffled batches. The last batch of an epoch may be short."""

    epochs: int
    batch: int
    lr: float
    avoid_singles: bool = False  # BatchNorm cannot train on one row
    check: Callable[[], None] = lambda: None  # before each step; it raises to abandon the work

    def shuffle(self, node: Node) -> Array:
        order = node.rng.permutation(len(node.y))
        if self.avoid_singles and len(order) % self.batch == 1:
            return order[:-1] if len(order) > 1 else order.repeat(2)
        return order


class Trained(NamedTuple):
    updates: Tensors  # each [k, ...]: trained − start
    losses: Tensor  # [k, 2]: on the first batch, and the mean over batches


class Engine(Protocol):
    """Belongs to one thread."""

    def train(self, start: Tensors, nodes: Sequence[Node], work: Work) -> Trained:
        """`nodes` come in falling order of rows, and `start` has the module's own types."""
