"""DP-SGD for blocks of nodes: secret Poisson batches, clipped gradients, and local noise."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.wire import Array, Arrays
from covey.learn.devices import CPU, ON_CPU, Wanted, device_of, placed, seeded, turn_on, workspace
from covey.learn.engines import VMAP_VALUES
from covey.learn.local import Loss, keep_freed_memory, threads
from covey.learn.losses import plain
from covey.learn.modules import Tensors, clone, travelling
from covey.learn.packing import pack
from covey.learn.per_record import (
    Clipper,
    Records,
    Way,
    choose_way,
    draws_at_random,
    made_up,
    own_weights,
    ways,
)
from covey.learn.steady import steady_way, unfailing
from covey.learn.trainer import received
from covey.privacy.clipping import WITHIN, Clip
from covey.privacy.noise import Stream, discrete_gaussian

STEP_ROWS = 32  # a guess at a batch, for packing nodes into blocks
TRIED_ROWS = 8  # of each node, before a simulation concludes that the model fits none
HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Step:
    clip: Clip
    batches: int  # each unit is in a step's batch with probability 1 / batches
    stream: Stream
    check: Callable[[], None]
    exponent: int = 0  # of the grid that a local step is noised on
    variance: int = 0


class _Pool:
    """The rows of a block's nodes, end to end, and the units that they belong to."""

    def __init__(self, data: Sequence[tuple[Tensor, Tensor]], sizes: Sequence[Array]) -> None:
        """`sizes` are each unit's rows, which lie together."""
        self.x, self.y = (
            torch.cat(each) if len(each) > 1 else each[0] for each in zip(*data, strict=True)
        )
        self._nodes, self._sizes = len(data), np.concatenate(sizes)
        self._owners = np.arange(len(data)).repeat([len(own) for own in sizes])
        self._firsts = np.cumsum(self._sizes) - self._sizes

    def sample(self, step: Step) -> tuple[Tensor, Tensor]:
        """[k, batch] of rows, one for each unit drawn, and of whether each is real or padding."""
        units = np.flatnonzero(step.stream.words(len(self._sizes)) % step.batches == 0)
        which = step.stream.words(len(units)) % self._sizes[units].astype(np.uint64)
        counts = np.bincount(self._owners[units], minlength=self._nodes)
        real = np.arange(counts.max()) < counts[:, None]
        rows = np.zeros(real.shape, np.int64)
        rows[real] = self._firsts[units] + which.astype(np.int64)
        return torch.from_numpy(rows), torch.from_numpy(real)

    def records(self, rows: Tensor, real: Tensor) -> Records:
        x, y = (t.index_select(0, rows.ravel()).unflatten(0, rows.shape) for t in (self.x, self.y))
        return Records(x, y, real)


class RecordTrainer:
    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        data: Mapping[int, tuple[Tensor, Tensor]],
        people: Mapping[int, Array] | None,
        wanted: Wanted = ON_CPU,
    ) -> None:
        """A person adds one row to a batch, picked at random, so all persons weigh alike."""
        if any(parameter.dtype in HALVES for parameter in module.parameters()):
            # In half precision, a record's gradient would be rounded differently in each batch.
            module = clone(module).float()
            data = {node: (_widened(x), _widened(y)) for node, (x, y) in data.items()}
        self._data = dict(data)
        self._sizes = {node: np.ones(len(y), np.int64) for node, (_, y) in data.items()}
        for node, owners in (people or {}).items():
            order = torch.from_numpy(np.argsort(owners, kind="stable"))
            self._data[node] = (data[node][0][order], data[node][1][order])
            self._sizes[node] = np.unique(owners, return_counts=True)[1]
        self._shapes = {name: p.shape for name, p in module.named_parameters() if p.requires_grad}
        self.size = sum(shape.numel() for shape in self._shapes.values())
        x, y = max(data.values(), key=lambda node: len(node[1]))
        self._row_values = x.shape[1:].numel()
        self._alike = len({(a.shape[1:], b.shape[1:]) for a, b in data.values()}) == 1
        self._cores, self._blocks_at_once = torch.get_num_threads(), 1
        self._random = draws_at_random(module, x)
        if len(data) > 1:  # a simulation: its user holds every row, and no one lies about weights
            _require_a_fit(module, loss, self._data.values())
            self.way = choose_way(module, plain(loss), x, y)
            module = self._place(module, plain(loss), wanted, made_up(x, y))
        else:
            with self._threads():
                self.way = steady_way(module, plain(loss), x, y)
        self._module, self.device, self._tensors = module, device_of(module), travelling(module)
        self._own, self.repeats = workspace(self.device), self.device == CPU
        keep_freed_memory()

    def _place(self, module: nn.Module, loss: Loss, wanted: Wanted, trial: Records) -> nn.Module:
        """The way moves with the module, since it holds the loss."""

        def way(module: nn.Module, loss: Loss) -> Way:
            return next(way for way in ways(module, loss) if way.name == self.way.name)

        def rehearse(module: nn.Module, loss: Loss) -> None:
            clipper = way(module, loss).make(clone(module).train())
            clipper(own_weights(module), {}, trial.to(wanted.device), 1.0)

        module, loss = placed(module, loss, wanted, rehearse)
        self.way = way(module, loss)
        return module

    def units(self, node: int) -> int:
        return len(self._sizes[node])

    def blocks(self, nodes: Sequence[int]) -> list[list[int]]:
        rows = {node: len(self._data[node][1]) for node in nodes}
        values = 2 * self.size + STEP_ROWS * self._row_values
        blocks = pack(rows, self._row_values, values) if self._alike else [[node] for node in nodes]
        self._blocks_at_once = len(blocks)
        return blocks

    def gradients(self, weights: Arrays, nodes: Sequence[int], step: Step) -> Arrays:
        """Each node's sum over one batch, in units of its sensitivity."""
        with self._working(step):
            start, buffers = self._split(weights)
            stacked = {name: t.expand(len(nodes), *t.shape) for name, t in start.items()}
            total = torch.empty(len(nodes), self.size + 1, dtype=torch.float64, device=self.device)
            self._sum(total, stacked, buffers, self._pool(nodes), step)
            return self._by_name(total)

    def descend(
        self, weights: Arrays, nodes: Sequence[int], step: Step, steps: int, rate: float
    ) -> Arrays:
        """Each node's update. A step with an empty batch adds its noise like any other."""
        grid = 2.0**step.exponent
        factor = -rate * grid / step.clip.scale
        with self._working(step):
            (start, buffers), pool = self._split(weights), self._pool(nodes)
            # In whole steps of the grid, which float64 adds exactly.
            moved = torch.zeros(len(nodes), self.size + 1, dtype=torch.float64, device=self.device)
            total, views = torch.empty_like(moved), self._views(moved)
            stacked = {name: start[name].new_empty(view.shape) for name, view in views.items()}
            for _ in range(steps):
                for name, own in stacked.items():
                    torch.add(start[name], own.copy_(views[name]), alpha=factor, out=own)
                self._sum(total, stacked, buffers, pool, step)
                moved += total.round_()
                noise = discrete_gaussian(step.stream, step.variance, moved.numel())
                moved += total.copy_(torch.from_numpy(noise).view(moved.shape))
            moved[:, :-1] *= factor
            moved[:, -1] *= grid
            return self._by_name(moved.float())

    def _sum(
        self, total: Tensor, weights: Tensors, buffers: Tensors, pool: _Pool, step: Step
    ) -> None:
        """Fills [k, size + 1] in steps of the grid, the count of records within the bound last."""
        rows, real = pool.sample(step)
        width, views = max(self.way.records // len(rows), 1), self._views(total.zero_())
        for start in range(0, rows.shape[1], width):
            step.check()
            batch = slice(start, start + width)
            records = pool.records(rows[:, batch], real[:, batch]).to(self.device)
            sums, within = self._clipper()(weights, buffers, records, step.clip.bound)
            for name, view in views.items():
                view.add_(sums[name], alpha=step.clip.scale / 2.0**step.exponent)
            total[:, -1].add_(within, alpha=step.clip.slot / 2.0**step.exponent)

    def _split(self, weights: Arrays) -> tuple[Tensors, Tensors]:
        tensors = received(weights, self._tensors)
        return {name: tensors.pop(name) for name in self._shapes}, tensors

    def _pool(self, nodes: Sequence[int]) -> _Pool:
        return _Pool([self._data[node] for node in nodes], [self._sizes[node] for node in nodes])

    def _views(self, flat: Tensor) -> Tensors:
        pieces = flat[:, :-1].split([shape.numel() for shape in self._shapes.values()], 1)
        return {
            n: piece.view(len(flat), *s)
            for (n, s), piece in zip(self._shapes.items(), pieces, strict=True)
        }

    def _by_name(self, flat: Tensor) -> Arrays:
        flat = flat.cpu()
        return {name: view.numpy() for name, view in self._views(flat).items()} | {
            WITHIN: flat[:, -1].numpy()
        }

    def _clipper(self) -> Clipper:
        if not hasattr(self._own, "clipper"):  # a module's tensors are swapped while it runs
            self._own.clipper = unfailing(self.way.make(clone(self._module).train()))
        clipper: Clipper = self._own.clipper
        return clipper

    @contextmanager
    def _working(self, step: Step) -> Iterator[None]:
        """Dropout draws on the secret too: a known seed would tie masks to places in a batch."""
        draws = np.random.default_rng(step.stream.bits(64)) if self._random else None
        seeds = seeded(draws, self.device) if draws else nullcontext()
        with turn_on(self.device), self._threads(), seeds:
            yield

    def _threads(self) -> AbstractContextManager[None]:
        spare = max(1, self._cores // self._blocks_at_once) if self.size > VMAP_VALUES else 1
        return threads(spare, self._cores)


def _require_a_fit(module: nn.Module, loss: Loss, data: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Raises the model's own error, if it fails at every node."""
    clipper, failure = ways(module, loss)[-1].make(clone(module).eval()), None
    for x, y in data:
        for row in range(min(len(y), TRIED_ROWS)):
            one = Records(x[row][None, None], y[row][None, None], torch.ones(1, 1) > 0)
            try:
                clipper(own_weights(module), {}, one, 1.0)
            except Exception as error:
                failure = failure or error
            else:
                return
    if failure:
        raise failure


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor
