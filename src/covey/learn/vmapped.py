"""A stacked step for any module that `torch.vmap` can run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from covey.learn.descent import Descent
from covey.learn.local import Loss
from covey.learn.losses import stacked_loss
from covey.learn.modules import Tensors, twin
from covey.learn.stacked import Batch, Bind
from covey.learn.stand_ins import StandIns


@contextmanager
def on_trial() -> Iterator[None]:
    """Warnings go unheard, except that it is an error for vmap to fall back on a loop."""
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "There is a performance drop")
        yield


def for_vmap(module: nn.Module) -> nn.Module:
    """On CUDA a recurrent layer asks where its weights lie, and under vmap they lie nowhere."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            vars(layer)["flatten_parameters"] = lambda: None
    return module


def vmapped_step(module: nn.Module, loss: Loss, stand_ins: bool) -> Bind:
    module = for_vmap(twin(module).train())  # functional_call swaps its tensors, so it is private
    trainable = [name for name, p in module.named_parameters() if p.requires_grad]
    call = partial(torch.func.functional_call, module, tie_weights=_has_ties(module))

    def step(weights: Tensors, descent: Descent, batch: Batch) -> Tensor:
        def forward(x: Tensor, place: Tensor, *own: Tensor) -> Any:
            with StandIns(batch.rngs, place, batch.lengths, len(x)) if stand_ins else nullcontext():
                return call(dict(zip(weights, own, strict=True)), (x,))

        leaves = {name: weights[name].detach().requires_grad_() for name in trainable}
        places = torch.arange(len(batch.x), device=batch.x.device)
        outputs = torch.vmap(forward)(batch.x, places, *(weights | leaves).values())
        losses, upstream = stacked_loss(loss, outputs.detach().contiguous(), batch.y, batch.lengths)
        # The product has the loss's gradient. Passing `upstream` to autograd would import SymPy.
        gradients = torch.autograd.grad(
            (outputs * upstream).sum(), list(leaves.values()), allow_unused=True
        )
        for name, gradient in zip(trainable, gradients, strict=True):
            descent.add(name, gradient)
        descent.finish()
        return losses

    return lambda weights, descent: partial(step, weights, descent)


def _has_ties(module: nn.Module) -> bool:
    """Asked once, or `functional_call` would search for them at every step."""
    named = (module.named_parameters, module.named_buffers)
    tensors = [tensor for each in named for _, tensor in each(remove_duplicate=False)]
    return len(set(map(id, tensors))) < len(tensors)
