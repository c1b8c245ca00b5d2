"""Picks the fastest engine that gives the loop's answer on a trial step.

The choice rests on sizes and results, never on timing, so that a seed repeats a run.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from covey.learn import deferred
from covey.learn.dense import dense_step
from covey.learn.local import Engine, Loss, Node, Trained, Work
from covey.learn.looped import Looped, Traits
from covey.learn.modules import travelling
from covey.learn.stacked import Stacked
from covey.learn.vmapped import vmapped_step

# Values that one node's step touches (weights and activations). Above this, a step is real work
# and not overhead, and stacking only spills the cache.
VMAP_VALUES = 300_000
TRIAL = Work(epochs=1, batch=5, lr=1.0)


@dataclass(frozen=True)
class Choice:
    name: str
    make: Callable[[], Engine]
    make_alone: Callable[[], Engine]  # for a block of one, where vmap is all overhead
    step_values: int
    serial: bool = False


@torch.enable_grad()
def choose_engine(
    module: nn.Module, loss: Loss, data: Sequence[tuple[Tensor, Tensor]], batch: int
) -> Choice:
    """Errors from the user's model or loss surface here, from the plain loop."""
    start = {name: tensor.detach() for name, tensor in travelling(module).items()}
    x, y = data[0]

    def trial(engine: Engine) -> Trained:
        sizes = (min(TRIAL.batch, batch), min(TRIAL.batch - 2, batch))  # so that one is padded
        picks = [torch.arange(size) * (n + 1) % len(y) for n, size in enumerate(sizes)]
        nodes = [Node(x[rows], y[rows], np.random.default_rng(len(rows))) for rows in picks]
        return engine.train(start, nodes, TRIAL)

    def agrees(make: Callable[[], Engine]) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop
                return _close(trial(make()), expected)
        except Exception:  # whatever the module cannot do in this engine, the loop can
            return False

    with torch.random.fork_rng(devices=[]):
        before, loop = torch.get_rng_state(), Looped(module, loss, Traits())
        activations: list[int] = []
        for layer in loop.module.modules():
            if not any(layer.children()) and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(partial(_count_outputs, activations))
        expected = trial(loop)
        traits = Traits(loop.used_stand_ins, random=not torch.equal(before, torch.get_rng_state()))

    per_row = sum(activations) / (min(TRIAL.batch, batch) + min(TRIAL.batch - 2, batch))
    rows = min(batch, max(len(y) for _, y in data))
    values = sum(map(torch.numel, start.values())) + int(rows * (per_row + x[0].numel()))
    trainable = {name for name, p in module.named_parameters() if p.requires_grad}
    if not traits.random and _stackable(module, data):
        if (step := dense_step(module, loss)) and agrees(
            dense := partial(Stacked, step, trainable)
        ):
            return Choice("dense", dense, dense, values)

        def vmapped() -> Engine:
            return Stacked(vmapped_step(module, loss, traits.stand_ins), trainable)

        if values <= VMAP_VALUES and agrees(vmapped):
            return Choice("vmap", vmapped, partial(Looped, module, loss, traits), values)
    shortcuts = {
        "channels_last": any(isinstance(layer, nn.Conv2d) for layer in module.modules()),
        "defers": any(map(deferred.is_large, module.parameters())),
    }
    for shortcut, applies in shortcuts.items():
        faster = replace(traits, **{shortcut: True})
        if applies and not traits.random and agrees(partial(Looped, module, loss, faster)):
            traits = faster
    looped = partial(Looped, module, loss, traits)
    return Choice("loop", looped, looped, values, traits.random)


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
