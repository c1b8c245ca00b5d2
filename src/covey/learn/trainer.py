"""Local training for blocks of nodes. A real site is a block of one."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.errors import UserError, require
from covey.core.job import Training
from covey.core.task import Block, Query
from covey.core.wire import Arrays
from covey.learn.engines import choose_engine
from covey.learn.local import Loss, Node, Work, node_generator
from covey.learn.losses import plain
from covey.learn.modules import Tensors, travelling

BLOCK_VALUES = 1_500_000  # that a block's step touches; more would leave the cache
BLOCK_DATA = 16_000_000  # values of shuffled rows that a block holds
OUTSIZED = 4  # a node with this many times the rows of those that follow trains alone
MIN_BLOCK = 8  # nodes; below this, two blocks cost more in overhead than a second core saves


class Trainer:
    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        data: Mapping[int, tuple[Tensor, Tensor]],
        training: Training,
    ) -> None:
        self._data, self._training = data, training
        self.rows = {node: len(y) for node, (_, y) in data.items()}
        self._tensors = travelling(module)
        self._batch_norm = any(
            isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules()
        )
        if self._batch_norm and training.batch == 1:
            raise UserError("BatchNorm cannot train on single rows. Raise training.batch.")
        # A site may have no row of a known class; the trial then runs on a row of zeros.
        filled = [node for node in data.values() if len(node[1])] or [_zero_row(*data[min(data)])]
        self._row_values = filled[0][0][0].numel() + filled[0][1][0].numel()
        self._cores = torch.get_num_threads()
        self.choice = choose_engine(module, plain(loss), filled, training.batch)
        self._threads = self._cores
        self._local = threading.local()
        # Freeing one large block makes glibc keep freed memory, and not fault it in at each step.
        np.empty(31 << 20, np.uint8)

    def blocks(self, nodes: Sequence[int]) -> list[list[int]]:
        """Nodes of like size together, in an even number of blocks so that cores share them."""
        ranked = sorted(nodes, key=lambda node: -self.rows[node])
        if self.choice.name == "loop":
            size = max(1, min(BLOCK_VALUES // self.choice.step_values, len(nodes) // 16))
        else:
            count = -(-len(nodes) * self.choice.step_values // BLOCK_VALUES)
            count += count % 2 * (len(nodes) >= 2 * MIN_BLOCK)
            size = -(-len(nodes) // count)
        blocks: list[list[int]] = []
        room = 0
        for place, node in enumerate(ranked):
            if blocks and len(blocks[-1]) < room:
                blocks[-1].append(node)
            else:
                blocks.append([node])
                room = min(size, BLOCK_DATA // max(1, self.rows[node] * self._row_values))
                third = ranked[min(place + 2, len(ranked) - 1)]
                if self.rows[node] > OUTSIZED * self.rows[third]:
                    room = 1
        # Cores that no block will use help within each step, where steps are large enough.
        small = self.choice.step_values < BLOCK_VALUES // 5
        at_once = 1 if self.choice.serial else len(blocks)
        self._threads = 1 if small else max(1, self._cores // at_once)
        return blocks

    def train(self, query: Query, block: Block) -> tuple[Arrays, np.ndarray]:
        """Updates by name, each [k, ...], and losses [k, 2]. The block is one of `blocks`."""
        nodes = block.nodes
        engines = vars(self._local).setdefault("engines", {})
        make = self.choice.make if len(nodes) > 1 else self.choice.make_alone
        if make not in engines:
            engines[make] = make()
        training = self._training
        lr = query.header.get("lr")
        require(
            isinstance(lr, float) and 0 < lr == (training.lr or min(lr, 1)), "the rate is wrong"
        )
        work = Work(
            training.epochs, training.batch, query.header["lr"], self._batch_norm, block.check
        )
        filled = [
            Node(*self._data[node], node_generator(training.seed, query.round, node))
            for node in nodes
            if self.rows[node]
        ]
        start = self._start(query.arrays)
        if not filled:
            return {
                n: np.zeros((len(nodes), *a.shape), a.dtype) for n, a in query.arrays.items()
            }, (np.zeros((len(nodes), 2)))
        torch.set_num_threads(self._threads)
        try:
            with torch.enable_grad():
                trained = engines[make].train(start, filled, work)
        finally:
            torch.set_num_threads(self._cores)

        def padded(tensor: Tensor) -> np.ndarray:
            idle = [(0, len(nodes) - len(filled))] + [(0, 0)] * (tensor.dim() - 1)
            return np.pad(tensor.numpy(), idle) if len(filled) < len(nodes) else tensor.numpy()

        return {name: padded(trained.updates[name]) for name in self._tensors}, padded(
            trained.losses
        )

    def _start(self, weights: Arrays) -> Tensors:
        require(list(weights) == list(self._tensors), "the weights are not this model's")
        start = {}
        for name, like in self._tensors.items():
            require(weights[name].shape == like.shape, "the weights are not this model's")
            values = torch.from_numpy(np.require(weights[name], requirements="W"))
            start[name] = (values if like.is_floating_point() else values.round()).to(like.dtype)
        return start


def _zero_row(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_zeros(1, *x.shape[1:]), y.new_zeros(1, *y.shape[1:])
