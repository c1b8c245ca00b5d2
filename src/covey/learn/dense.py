"""A stacked SGD step for a plain stack of Linear and ReLU layers, without autograd.

One batched product both forms a weight's gradient and applies it, so none is ever stored.
"""

import torch
from torch import Tensor, nn

from covey.learn.local import Loss
from covey.learn.losses import stacked_loss
from covey.learn.modules import Tensors
from covey.learn.stacked import Batch, Step


def dense_step(module: nn.Module, loss: Loss) -> Step | None:
    """None if the module is anything else."""
    layers = list(module.named_modules(remove_duplicate=False))
    known = (nn.Sequential, nn.Linear, nn.ReLU, nn.Flatten)
    if any(type(m) not in known or m._forward_hooks or m._backward_hooks for _, m in layers):
        return None
    linears: list[tuple[str, bool]] = []  # the prefix of its names, and whether a ReLU follows
    for name, layer in layers:
        if isinstance(layer, nn.Linear):
            linears.append((f"{name}." if name else "", False))
        elif isinstance(layer, nn.ReLU) and linears:
            linears[-1] = (linears[-1][0], True)
        elif isinstance(layer, nn.ReLU):
            return None

    def step(weights: Tensors, batch: Batch, lr: float) -> Tensor:
        values = [batch.x.flatten(2)]  # each [k, batch, width]
        for prefix, relu in linears:
            bias, weight = weights[prefix + "bias"], weights[prefix + "weight"]
            output = torch.baddbmm(bias.unsqueeze(1), values[-1], weight.mT)
            values.append(output.relu_() if relu else output)
        losses, gradient = stacked_loss(loss, values[-1], batch.y, batch.lengths)
        for index, (prefix, relu) in reversed(list(enumerate(linears))):
            if relu:
                gradient = gradient.mul_(values[index + 1].sign_())
            weight, onward = weights[prefix + "weight"], gradient
            if index:
                onward = torch.bmm(gradient, weight)
            weight.baddbmm_(gradient.mT, values[index], alpha=-lr)
            weights[prefix + "bias"].add_(gradient.sum(1), alpha=-lr)
            gradient = onward
        return losses

    return step
