"""Guesses at the rows behind an update. The attacker knows the model, the labels and the ranges."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from covey.core.wire import Arrays
from covey.learn import modules
from covey.learn.local import Loss

MOST_GUESSES = 256
STEPS, RATE = 300, 1.0  # the rate is in deviations of the data
SMOOTHING = 0.03  # of images; it fades to nothing by the last step


def analytic(module: nn.Module, update: Arrays, like: Tensor) -> Tensor | None:
    """None unless a Linear layer reads the rows as they are.

    Each of its units has a gradient of its bias's gradient times the input (Phong et al. 2017).
    """
    module, row = modules.clone(module).eval(), like[:1]
    names = {layer: f"{name}.".lstrip(".") for name, layer in module.named_modules()}
    readers = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].shape[-1] == row.numel() and inputs[0].ravel().equal(row.ravel()):
            readers.append(names[layer])

    for layer, name in names.items():
        if isinstance(layer, nn.Linear) and {name + "weight", name + "bias"} <= update.keys():
            layer.register_forward_pre_hook(note)
    with torch.no_grad():
        module(row.clone())
    if not readers:
        return None
    weight, bias = (torch.tensor(update[readers[0] + part]) for part in ("weight", "bias"))
    units = bias.abs().argsort(descending=True)[:MOST_GUESSES]
    return (weight[units] / bias[units, None]).view(-1, *row.shape[1:])


@torch.enable_grad()
def optimised(
    module: nn.Module, loss: Loss, update: Arrays, y: Tensor, like: Tensor, image: bool, seed: int
) -> Tensor | None:
    """Rows whose gradient points as the update does (Geiping et al. 2020), one for each label.

    Only the angle counts, so neither the rate nor clipping matters.
    None where the model has no second derivative.
    """
    module = modules.clone(module).eval()
    for layer in module.modules():  # dropout's masks are secret, but BatchNorm acts as it did
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train()
    parameters = [module.get_parameter(name) for name in update]
    target = torch.cat([torch.tensor(values).double().ravel() for values in update.values()])
    target = functional.normalize(target, dim=0, eps=1e-300).to(like.dtype)
    mean, spread, low, high = like.mean(0), like.std(0), like.amin(0), like.amax(0)
    start = torch.randn(len(y), *mean.shape, generator=torch.Generator().manual_seed(seed))
    z = (0.1 * start).to(like.dtype).requires_grad_()
    optimiser = torch.optim.Adam([z], RATE, betas=(0.9, 0.99), eps=1e-12)
    for step in range(STEPS):
        left, x = 1 - step / STEPS, mean + spread * z
        try:
            value = loss(module(x.clone()), y)
            parts = torch.autograd.grad(
                value, parameters, create_graph=True, materialize_grads=True
            )
            gradient = torch.cat([part.ravel() for part in parts])
            # Either way along the line will do: a regression's error may have the other sign.
            cost = 1 - (gradient @ target).abs() / gradient.norm().clamp(min=1e-20)
            if image:
                cost = cost + SMOOTHING * left * _variation(x) / spread.mean()
            z.grad = torch.autograd.grad(cost, z)[0].sign()  # the gradient jumps at each ReLU
        except (RuntimeError, ValueError):
            return None
        optimiser.param_groups[0]["lr"] = RATE * left
        optimiser.step()
        with torch.no_grad():
            z.copy_(((mean + spread * z).clamp(low, high) - mean) / spread.clamp(min=1e-20))
    return (mean + spread * z).detach()


def _variation(x: Tensor) -> Tensor:
    """Along the two longest axes, wherever the channels are."""
    axes = sorted(range(1, x.dim()), key=x.size)[-2:]
    return torch.stack([x.diff(dim=axis).abs().mean() for axis in axes]).sum()
