"""Local training for blocks of nodes. A real site is a block of one."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.errors import UserError, require
from covey.core.sections import Training
from covey.core.task import Block
from covey.core.wire import Array, Arrays
from covey.learn.descent import Rule
from covey.learn.devices import CPU, ON_CPU, Wanted, device_of, placed, turn_on, workspace
from covey.learn.engines import VMAP_OVERHEAD, VMAP_VALUES, Make, choose_engine
from covey.learn.evasion import Threat, can_move
from covey.learn.learner import Learned, Lesson
from covey.learn.local import Engine, Loss, Node, Work, keep_freed_memory, node_generator, threads
from covey.learn.losses import plain
from covey.learn.modules import Tensors, travelling, widen
from covey.learn.packing import pack
from covey.learn.streams import Rows, Stream, sample_of, size_of


class Trainer:
    """The `Learner` for a PyTorch module."""

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        data: Mapping[int, Rows],
        training: Training,
        wanted: Wanted = ON_CPU,
        threat: Threat | None = None,
    ) -> None:
        self._data, self._training = data, training
        self.rows = {node: size_of(rows) for node, rows in data.items()}
        batch_norm = nn.modules.batchnorm._BatchNorm
        self._batch_norm = any(isinstance(layer, batch_norm) for layer in module.modules())
        if self._batch_norm and training.batch == 1:
            raise UserError("BatchNorm cannot train on single rows. Raise training.batch.")
        streams = any(isinstance(rows, Stream) for rows in data.values())
        tried = [max(data, key=self.rows.__getitem__)] if streams else data
        # A site may have no row of a known class; the trial then runs on a row of zeros.
        filled = [sample_of(data[node]) for node in tried if self.rows[node]]
        filled = filled or [_zero_row(*sample_of(data[min(data)]))]
        self._sample, self._row_values = filled[0], sum(tensor[0].numel() for tensor in filled[0])
        if threat and not can_move(filled[0][0], threat.movable):
            raise UserError(
                "trust.adversarial nudges floating-point inputs, and there are none. Remove it."
            )
        self.choice = choose_engine(module, plain(loss), filled, training.batch, streams, threat)
        self._module, self._loss = placed(module, plain(loss), wanted, self.choice.rehearse)
        self.device, self._tensors = device_of(self._module), travelling(self._module)
        # A data set may augment its rows at random, and a GPU adds in no fixed order.
        self.repeats = not streams and self.device == CPU
        self._cores, self._blocks_at_once = torch.get_num_threads(), 1
        self._engines = workspace(self.device)
        keep_freed_memory()

    def blocks(self, nodes: Sequence[int]) -> list[list[int]]:
        rows, choice = {node: self.rows[node] for node in nodes}, self.choice
        blocks = pack(rows, self._row_values, choice.step_values, choice.name == "loop")
        self._blocks_at_once = 1 if self.choice.serial else len(blocks)
        return blocks

    def sizes(self, nodes: Sequence[int]) -> tuple[Array, Array]:
        rows, batch = np.array([self.rows[node] for node in nodes]), self._training.batch
        skipped = self._batch_norm & (rows % batch == 1) & (rows > 1)  # see `Work.shuffle`
        return rows, -(-rows // batch) - skipped

    def train(self, start: Arrays, block: Block, lesson: Lesson) -> Learned:
        """Nodes with no rows come last."""
        with turn_on(self.device):
            return self._train(start, block, lesson)

    def _train(self, start: Arrays, block: Block, lesson: Lesson) -> Learned:
        training, count = self._training, len(block.nodes)
        nodes = [self._node(node, lesson.round) for node in block.nodes if self.rows[node]]
        rows = np.array([self.rows[node] for node in block.nodes])
        if not nodes:
            zeros = {n: _padded(widen(t)[None][:0], count) for n, t in self._tensors.items()}
            return Learned(zeros, rows, np.zeros((count, 2)))

        def filled(arrays: Arrays) -> Tensors:
            tensors = {
                name: as_tensor(array, self._tensors[name]) for name, array in arrays.items()
            }
            return {
                n: t[: len(nodes)] if t.dim() > self._tensors[n].dim() else t
                for n, t in tensors.items()
            }

        anchor, drift = (
            {n: widen(t) for n, t in filled(a).items()} for a in (lesson.anchor, lesson.drift)
        )
        rule = Rule(
            training.optimizer, training.momentum, training.weight_decay, lesson.pull, anchor, drift
        )
        work = Work(lesson.epochs, training.batch, lesson.lr, self._batch_norm, block.check, rule)
        with threads(self._spare_cores(), self._cores), torch.enable_grad():
            updates, losses = self._engine(nodes).train(filled(start), nodes, work)
        return Learned(
            {n: _padded(t, count) for n, t in updates.items()}, rows, _padded(losses, count)
        )

    def _node(self, node: int, round: int) -> Node:
        rows, rng = self._data[node], node_generator(self._training.seed, round, node)
        return Node(*self._sample, rng, rows) if isinstance(rows, Stream) else Node(*rows, rng)

    def _engine(self, nodes: Sequence[Node]) -> Engine:
        steps = [-(-node.size // self._training.batch) for node in nodes]
        few = sum(steps) < VMAP_OVERHEAD * max(steps)
        make = self.choice.make_for_few if few else self.choice.make
        made: dict[Make, Engine] = vars(self._engines).setdefault("made", {})
        if make not in made:
            made[make] = make(self._module, self._loss)
        return made[make]

    def _spare_cores(self) -> int:
        """Cores that no block will use help within each step, where steps are large enough."""
        large = self.choice.step_values > VMAP_VALUES
        return max(1, self._cores // self._blocks_at_once) if large else 1


def received(weights: Arrays, own: Tensors) -> Tensors:
    """The coordinator's weights, in the types of the module's `own`."""
    shapes = {name: array.shape for name, array in weights.items()}
    require(shapes == {n: t.shape for n, t in own.items()}, "the weights are not this model's")
    return {name: as_tensor(weights[name], like) for name, like in own.items()}


def as_tensor(array: Array, like: Tensor) -> Tensor:
    values = torch.from_numpy(np.require(array, requirements="W"))
    return (values if like.is_floating_point() else values.round()).to(like.device, like.dtype)


def _padded(tensor: Tensor, count: int) -> Array:
    if len(tensor) < count:
        tensor = torch.cat([tensor, tensor.new_zeros(count - len(tensor), *tensor.shape[1:])])
    return tensor.numpy(force=True)


def _zero_row(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_zeros(1, *x.shape[1:]), y.new_zeros(1, *y.shape[1:])
