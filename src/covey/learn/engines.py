"""Picks the fastest engine that gives the loop's answer on a trial step.

The choice rests on sizes and results, never on timing, so that a seed repeats a run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from covey.learn import deferred
from covey.learn.dense import dense_step, linear_layers
from covey.learn.evasion import Threat
from covey.learn.local import Engine, Loss, Node, Trained, Work
from covey.learn.looped import Looped, Traits
from covey.learn.modules import travelling
from covey.learn.stacked import Stacked
from covey.learn.streams import Pair
from covey.learn.vmapped import on_trial, vmapped_step

# Values that one node's step touches (weights and activations). Above this, a step is real work
# and not overhead, and stacking only spills the cache.
VMAP_VALUES = 300_000
VMAP_OVERHEAD = 2.5  # a step under vmap costs at least so many of the loop's
TRIAL_ROWS = (5, 3)  # of two nodes, so that one is padded

Make = Callable[[nn.Module, Loss], Engine]  # on the module's device


@dataclass(frozen=True)
class Choice:
    name: str
    make: Make
    make_for_few: Make  # for a block whose steps are too few at a time for vmap to pay
    step_values: int
    trial_rows: Sequence[Pair]
    serial: bool = False

    @torch.enable_grad()
    def rehearse(self, module: nn.Module, loss: Loss) -> None:
        """Raises, if the engines cannot run where this copy of the module is."""
        for make in dict.fromkeys([self.make, self.make_for_few]):
            _step(make(module, loss), module, self.trial_rows)


@torch.enable_grad()
def choose_engine(
    module: nn.Module,
    loss: Loss,
    data: Sequence[tuple[Tensor, Tensor]],
    batch: int,
    streams: bool = False,
    threat: Threat | None = None,
) -> Choice:
    """Errors from the user's model or loss surface here, from the plain loop.

    Only the loop trains against a `threat`.
    """
    x, y = max(data, key=lambda node: len(node[1]))
    rows, stackable = min(batch, len(y)), not (streams or threat) and _stackable(module, data)
    try:
        trial = _Trial(module, loss, x, y, TRIAL_ROWS)
    except Exception:  # it may take batches of the job's size alone, which cannot be padded
        trial, stackable = _Trial(module, loss, x, y, (rows,)), False
    traits, values = trial.traits, trial.weights + int(rows * trial.row_values)

    def vmapped(module: nn.Module, loss: Loss) -> Engine:
        return Stacked(vmapped_step(module, loss, traits.stand_ins), module)

    if stackable and not traits.random:
        if linear_layers(module) and trial.agrees(_dense):
            return Choice("dense", _dense, _dense, values, trial.rows)
        if values <= VMAP_VALUES and trial.agrees(vmapped):
            return Choice("vmap", vmapped, partial(Looped, traits=traits), values, trial.rows)
    shortcuts = {
        "channels_last": any(isinstance(layer, nn.Conv2d) for layer in module.modules()),
        "defers": any(map(deferred.is_large, module.parameters())),
    }
    for shortcut, applies in shortcuts.items():
        faster = replace(traits, **{shortcut: True})
        if applies and not traits.random and trial.agrees(partial(Looped, traits=faster)):
            traits = faster
    looped = partial(Looped, traits=traits, threat=threat)
    return Choice("loop", looped, looped, values, trial.rows, traits.random)


def _dense(module: nn.Module, loss: Loss) -> Engine:
    step = dense_step(module, loss)
    assert step
    return Stacked(step, module)


class _Trial:
    """One step of the plain loop on a few real rows, and what it showed of the module."""

    def __init__(
        self, module: nn.Module, loss: Loss, x: Tensor, y: Tensor, sizes: Sequence[int]
    ) -> None:
        self._module, self._loss = module, loss
        picks = [torch.arange(size) * (n + 1) % len(y) for n, size in enumerate(sizes)]
        self.rows = [(x[rows], y[rows]) for rows in picks]
        loop, activations = Looped(module, loss, Traits()), list[int]()
        for layer in loop.module.modules():
            if not any(layer.children()) and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(partial(_count_outputs, activations))
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            self._expected = _step(loop, module, self.rows)
            random = not torch.equal(before, torch.get_rng_state())
        self.traits = Traits(loop.used_stand_ins, random)
        self.weights = sum(map(torch.numel, travelling(module).values()))
        self.row_values = sum(activations) / sum(sizes) + x[0].numel()

    def agrees(self, make: Make) -> bool:
        try:
            with on_trial():
                engine = make(self._module, self._loss)
                return _close(_step(engine, self._module, self.rows), self._expected)
        except Exception:  # whatever the module cannot do in this engine, the loop can
            return False


def _step(engine: Engine, module: nn.Module, rows: Sequence[Pair]) -> Trained:
    start = {name: tensor.detach() for name, tensor in travelling(module).items()}
    nodes = [Node(x, y, np.random.default_rng(len(y))) for x, y in rows]
    return engine.train(start, nodes, Work(epochs=1, batch=len(nodes[0].y), lr=1.0))


def _count_outputs(counts: list[int], layer: nn.Module, _inputs: object, output: object) -> None:
    if isinstance(output, Tensor):
        counts.append(output.numel())
    elif isinstance(layer, nn.RNNBase) and isinstance(output, tuple) and torch.is_tensor(output[0]):
        counts.append(8 * output[0].numel() * layer.num_layers)  # its gates, before and after


def _stackable(module: nn.Module, data: Sequence[tuple[Tensor, Tensor]]) -> bool:
    shapes = {(x.shape[1:], x.dtype, y.shape[1:], y.dtype) for x, y in data}
    wide = all(p.dtype in (torch.float32, torch.float64) for p in module.parameters())
    return wide and len(shapes) == 1


def _close(found: Trained, expected: Trained) -> bool:
    pairs = [(found.updates[name], update) for name, update in expected.updates.items()]
    pairs = [(one, other) for one, other in pairs if other.numel()]
    floor = 1e-5 * max(float(other.abs().max()) for _, other in pairs)
    return all(
        float((one - other).abs().max()) <= 1e-3 * float(other.abs().max()) + floor
        for one, other in [*pairs, (found.losses, expected.losses)]
    )
