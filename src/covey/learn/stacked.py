"""Trains k nodes at once, each with its own copy of the weights along a leading axis.

Nodes come largest first, so those with a full batch left are always a prefix of the block. Then
all take their last batch together, padded to one length.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey.core.wire import Array
from covey.learn.local import Node, Trained, Work
from covey.learn.modules import Tensors, difference


class Batch(NamedTuple):
    x: Tensor  # [k, batch, ...]
    y: Tensor
    lengths: list[int] | None  # real rows by node, if any are padded
    rngs: Sequence[np.random.Generator]


# One SGD step, in place on the weights. It returns the losses [k].
Step = Callable[[Tensors, Batch, float], Tensor]


class Stacked:
    def __init__(self, step: Step, trainable: set[str]) -> None:
        self._step, self._trainable = step, trainable

    def train(self, start: Tensors, nodes: Sequence[Node], work: Work) -> Trained:
        state = {name: tensor.expand(len(nodes), *tensor.shape) for name, tensor in start.items()}
        state = {name: t.clone(memory_format=torch.contiguous_format) for name, t in state.items()}
        rngs, epochs = [node.rng for node in nodes], []
        for _ in range(work.epochs):
            work.check()
            orders = [work.shuffle(node) for node in nodes]
            size = min(work.batch, max(map(len, orders)))
            steps = np.array([-(-len(order) // size) for order in orders])
            lengths = [(len(order) - 1) % size + 1 for order in orders]
            x, y = _gather(nodes, orders, size, int(steps.max()))
            losses = torch.zeros(len(x), len(nodes), dtype=torch.float64)  # [step, k]
            active, weights = len(nodes), state
            for step in range(1, len(x)):
                work.check()
                if steps[active - 1] <= step:
                    active = int(np.count_nonzero(steps > step))
                    weights = {name: tensor[:active] for name, tensor in state.items()}
                batch = Batch(x[step, :active], y[step, :active], None, rngs[:active])
                losses[step, :active] = self._step(weights, batch, work.lr)
            last = Batch(x[0], y[0], lengths if min(lengths) < size else None, rngs)
            losses[0] = self._step(state, last, work.lr)
            first = losses.numpy()[np.minimum(steps - 1, 1), np.arange(len(nodes))]
            epochs.append((first, losses.sum(0).numpy() / steps))
        updates = {
            name: tensor.sub_(start[name])
            if name in self._trainable
            else difference(tensor, start[name])
            for name, tensor in state.items()
        }
        mean = np.mean([mean for _, mean in epochs], axis=0)
        return Trained(updates, torch.from_numpy(np.stack([epochs[0][0], mean], axis=1)))


def _gather(
    nodes: Sequence[Node], orders: Sequence[Array], size: int, steps: int
) -> tuple[Tensor, Tensor]:
    """x and y as [step, k, size, ...]. Step 0 is the last batch, padded by repeating its rows."""
    x, y = (t.new_empty(len(nodes), steps * size, *t.shape[1:]) for t in nodes[0][:2])
    for node, order, x_rows, y_rows in zip(nodes, orders, x.numpy(), y.numpy(), strict=True):
        full = (len(order) - 1) // size * size
        last = order[full:]
        rows = np.concatenate([last if len(last) == size else np.resize(last, size), order[:full]])
        # Without "clip", NumPy checks the bounds by way of a second copy.
        node.x.numpy().take(rows, 0, x_rows[: len(rows)], "clip")
        node.y.numpy().take(rows, 0, y_rows[: len(rows)], "clip")
    return x.unflatten(1, (steps, size)).transpose(0, 1), y.unflatten(1, (steps, size)).transpose(
        0, 1
    )
