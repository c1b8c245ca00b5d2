"""Sums of per-record gradients, each clipped, for a block of nodes at once.

A record's gradient never depends on another record, and one that is not finite counts as zero. The
fastest way that agrees with a plain loop is used. Norms and sums are in float64: in float32 a norm
can underflow, and the rounding of a long sum outgrows the room that the noise leaves for it.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from covey.core.errors import UserError
from covey.learn.dense import RELU_BACKWARD, linear_layers
from covey.learn.local import Loss
from covey.learn.losses import stacked_loss
from covey.learn.modules import Tensors, clone
from covey.learn.stand_ins import StandIns
from covey.learn.vmapped import for_vmap, on_trial

GRADIENT_VALUES = 1 << 23  # of per-record gradients that are held at a time
DENSE_VALUES = 1 << 22  # of activations, likewise
IGNORED = -100  # the label that PyTorch's cross-entropy passes over
LANES = 16  # of float32 in the widest vector
TINY = torch.finfo(torch.float64).tiny


class Records(NamedTuple):
    x: Tensor  # [k, batch, ...]
    y: Tensor
    real: Tensor  # [k, batch] of bool; the rest is padding

    def to(self, device: torch.device) -> "Records":
        return self if device == self.x.device else Records(*(t.to(device) for t in self))


class Clipped(NamedTuple):
    sums: Tensors  # each [k, ...]
    within: Tensor  # [k]: records within the bound, less those beyond it


# From the nodes' trainable weights [k, ...], the buffers that they share, records and a bound.
Clipper = Callable[[Tensors, Tensors, Records, float], Clipped]


class Way(NamedTuple):
    name: str
    make: Callable[[nn.Module], Clipper]  # for a thread's own copy of the module
    records: int  # that it takes at a time


def ways(module: nn.Module, loss: Loss) -> list[Way]:
    """The fastest first. The last suits any module."""
    shapes = [p.shape for p in module.parameters() if p.requires_grad]
    records = max(GRADIENT_VALUES // sum(shape.numel() for shape in shapes), 1)
    widths = sum(sum(shape) for shape in shapes if len(shape) == 2)
    return [
        Way("dense", partial(_dense, loss=loss), max(DENSE_VALUES // (widths + 1), 1)),
        Way("vmap", partial(_vmapped, loss=loss, stand_ins=False), records),
        Way("stand-ins", partial(_vmapped, loss=loss, stand_ins=True), records),
        Way("loop", partial(_looped, loss=loss), records),
    ]


def choose_way(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Way:
    return next(suitable_ways(module, loss, x, y))


def suitable_ways(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Iterator[Way]:
    """By a trial on made-up rows like these, so that no record has a say in it."""
    weights, trial, (*faster, loop) = own_weights(module), made_up(x, y), ways(module, loss)
    try:
        expected = loop.make(clone(module).eval())(weights, {}, trial, 1e-3).sums
    except Exception:  # it may yet take real rows
        expected = {}
    for way in faster if any(total.any() for total in expected.values()) else ():
        try:
            with on_trial():
                found = way.make(clone(module).eval())(weights, {}, trial, 1e-3).sums
                way.make(clone(module).train())(weights, {}, trial, 1e-3)
            same = all(torch.allclose(found[n], expected[n], rtol=1e-3, atol=1e-8) for n in weights)
        except Exception:  # whatever the module cannot do in this way, the loop can
            continue
        if same:
            yield way
    yield loop


def own_weights(module: nn.Module) -> Tensors:
    """As those of a block of one."""
    return {n: p.detach()[None] for n, p in module.named_parameters() if p.requires_grad}


def made_up(x: Tensor, y: Tensor) -> Records:
    return Records(_made_up(x, 1), _made_up(y, 0), torch.ones(1, 3, dtype=torch.bool))


def draws_at_random(module: nn.Module, x: Tensor) -> bool:
    """Whether training takes from PyTorch's generator, as dropout does. True, if in doubt."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        before = torch.get_rng_state()
        try:
            clone(module).train()(_made_up(x, 1)[0, :1])
        except Exception:
            return True
        return not torch.equal(before, torch.get_rng_state())


def _made_up(like: Tensor, whole: int) -> Tensor:
    """[1, 3, ...]: three rows of fractions or, for an integer type, of `whole`."""
    shape = (1, 3, *like.shape[1:])
    if not like.is_floating_point():
        return like.new_full(shape, whole)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(like.dtype)


def _factors(squares: Tensor, real: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    """What each record's gradient is multiplied by, and each node's count of those within."""
    norms = squares.sqrt().nan_to_num(torch.inf, torch.inf)
    within = torch.where(norms <= bound, 1, -1) * real
    return (bound / norms).clamp(max=1) * real, within.sum(1)


def _dense(module: nn.Module, loss: Loss) -> Clipper:
    """One record's gradient in a Linear layer is an outer product, so its norm is a product."""
    layers = linear_layers(module) or []

    def clipper(weights: Tensors, _: Tensors, records: Records, bound: float) -> Clipped:
        if loss is functional.cross_entropy and records.y.dim() == 2:
            # One such label would send every record down another path, to be rounded otherwise.
            counts = records.y != IGNORED
            records = Records(records.x, records.y * counts, records.real & counts)
        (k, batch), values = records.real.shape, [records.x.flatten(2)]
        for prefix, relu in layers:
            output = _product(values[-1], weights[prefix + "weight"].mT)
            output += weights[prefix + "bias"][:, None]
            values.append(output.relu_() if relu else output)
        outputs, y = (t.flatten(0, 1).unsqueeze(1) for t in (values[-1], records.y))
        gradient = stacked_loss(loss, outputs, y, None)[1].view(k, batch, -1)
        squares, pairs = gradient.new_zeros(k, batch, dtype=torch.float64), []
        for depth, (prefix, relu) in reversed(list(enumerate(layers))):
            if relu:
                gradient = RELU_BACKWARD(gradient, values[depth + 1], 0)
            squares += _squares(gradient) * (_squares(values[depth]) + 1)
            pairs.append((prefix, gradient, values[depth]))
            gradient = _product(gradient, weights[prefix + "weight"]) if depth else gradient
        factors, within = _factors(squares, records.real, bound)
        sums, wild = {}, not squares.isfinite().all()
        for prefix, gradient, inputs in pairs:
            if wild:
                gradient, inputs = (t.nan_to_num(0, 0, 0) for t in (gradient, inputs))
            gradient = gradient * factors[..., None]
            sums[prefix + "weight"] = torch.bmm(gradient.mT, inputs.double())
            sums[prefix + "bias"] = gradient.sum(1)
        return Clipped(sums, within)

    return clipper


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Padded so that every row starts on a boundary in memory, where kernels round all alike."""
    inner, outer = (-size % LANES for size in matrix.shape[1:])
    if not inner and not outer:
        return torch.bmm(rows, matrix)
    padded = functional.pad(rows, (0, inner)), functional.pad(matrix, (0, outer, 0, inner))
    return torch.bmm(*padded)[..., : matrix.shape[2]].contiguous()


class _RecordStandIns(StandIns):
    """Each record has a dropout mask of its own. One for all would tie them to each other."""

    def _dropout(self, axes: int | None, x: Tensor, p: float, training: bool, **_: Any) -> Tensor:
        if not training or p in (0, 1):
            return x * 0 if training and p else x
        shape = [*x.shape[:axes], *[1] * (x.dim() - len(x.shape[:axes]))]
        return x * (torch.rand(shape, device=x.device) >= p) / (1 - p)


def _vmapped(module: nn.Module, loss: Loss, stand_ins: bool) -> Clipper:
    module = for_vmap(module)

    def one(weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> Tensor:
        with _RecordStandIns([], torch.tensor(0)) if stand_ins else nullcontext():
            outputs = torch.func.functional_call(module, weights | buffers, (x[None],))
        return _as_loss(loss(outputs, y[None]))

    each = torch.vmap(torch.func.grad(one), (None, None, 0, 0), randomness="different")
    every = torch.vmap(each, (0, None, 0, 0), randomness="different")
    return lambda weights, buffers, records, bound: _clip(
        every(weights, buffers, records.x, records.y), records, bound
    )


def _looped(module: nn.Module, loss: Loss) -> Clipper:
    def clipper(weights: Tensors, buffers: Tensors, records: Records, bound: float) -> Clipped:
        gradients = {n: w.new_zeros(*records.real.shape, *w.shape[1:]) for n, w in weights.items()}
        for node, row in records.real.nonzero().tolist():
            own = {name: w[node].detach().requires_grad_() for name, w in weights.items()}
            # Buffers are copied, so that nothing passes from one record to the next.
            fresh = {n: b.clone() for n, b in (dict(module.named_buffers()) | buffers).items()}
            # So is the row, since kernels round by where in memory it lies.
            x, y = (t[node, row][None].clone() for t in (records.x, records.y))
            with torch.enable_grad():
                value = _as_loss(loss(torch.func.functional_call(module, own | fresh, (x,)), y))
            found = torch.autograd.grad(value, list(own.values()), materialize_grads=True)
            for name, gradient in zip(own, found, strict=True):
                gradients[name][node, row] = gradient
        return _clip(gradients, records, bound)

    return clipper


def _clip(gradients: Tensors, records: Records, bound: float) -> Clipped:
    """`gradients` are each [k, batch, ...]."""
    flat = {name: g.reshape(*records.real.shape, -1).double() for name, g in gradients.items()}
    squares = torch.stack([_squares(g) for g in flat.values()]).sum(0)
    factors, within = _factors(squares, records.real, bound)
    if not squares.isfinite().all():
        flat = {name: g.nan_to_num(0, 0, 0) for name, g in flat.items()}
    sums = {name: torch.bmm(factors[:, None], g) for name, g in flat.items()}
    return Clipped({n: s.view(len(s), *gradients[n].shape[2:]) for n, s in sums.items()}, within)


def _squares(values: Tensor) -> Tensor:
    """Never too small, even where it underflows."""
    squares: Tensor = torch.linalg.vector_norm(values, dim=2, dtype=torch.float64).square()
    return squares + TINY


def _as_loss(value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise UserError("The loss must return a tensor of one number, such as a mean.")
    return value.sum()
