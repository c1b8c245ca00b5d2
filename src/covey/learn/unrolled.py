"""Fused layers in plain tensor operations, which `torch.vmap` can batch.

The signatures and formulas are those of the fused operations in PyTorch's documentation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# From the input's and the hidden state's share of the gates, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], Sequence[Tensor]]


def gru_cell(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    widths = [2 * state[0].shape[-1], state[0].shape[-1]]
    (gates, new) = from_input.split(widths, -1)
    (more_gates, more_new) = from_hidden.split(widths, -1)
    reset, keep = (gates + more_gates).sigmoid().chunk(2, -1)
    candidate = (new + reset * more_new).tanh()
    return [candidate + keep * (state[0] - candidate)]


def lstm_cell(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    gates = from_input + from_hidden
    # Whole, since a function of a narrow slice is not vectorised.
    (enter, keep, _, leave), candidate = gates.sigmoid().chunk(4, -1), gates.chunk(4, -1)[2]
    memory = keep * state[1] + enter * candidate.contiguous().tanh()
    return [leave * memory.tanh(), memory]


def recurrent(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    _dropout: float,  # see `layered`
    _training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    initial = [initial] if isinstance(initial, Tensor) else initial
    time, directions, each = int(batch_first), 1 + bidirectional, 2 + 2 * has_biases
    finals = []
    for layer in range(layers):
        passes = []
        for backwards in range(directions):
            index = layer * directions + backwards
            own = parameters[index * each : (index + 1) * each]
            state, outputs = [tensor[index] for tensor in initial], []
            for step in functional.linear(x, *own[::2]).unbind(time)[:: 1 - 2 * backwards]:
                state = list(cell(step, functional.linear(state[0], *own[1::2]), state))
                outputs.append(state[0])
            passes.append(torch.stack(outputs[:: 1 - 2 * backwards], time))
            finals.append(state)
        x = torch.cat(passes, -1)
    return x, *(torch.stack(tensors) for tensors in zip(*finals, strict=True))


def layered(
    run: Callable[..., tuple[Tensor, ...]],
    drop: Callable[[Tensor, float, bool], Tensor],
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Has `run` take one layer at a time, so that the dropout between them is `drop`'s."""
    each, directions, finals = len(parameters) // layers, 1 + bidirectional, []
    for layer in range(layers):
        if layer:  # `drop` expects rows first
            rows = int(not batch_first)
            x = drop(x.transpose(0, rows), dropout, training).transpose(0, rows)
        own = slice(layer * directions, (layer + 1) * directions)
        state = initial[own] if isinstance(initial, Tensor) else [t[own] for t in initial]
        weights = parameters[layer * each : (layer + 1) * each]
        x, *final = run(x, state, weights, has_biases, 1, 0.0, training, bidirectional, batch_first)
        finals.append(final)
    return x, *(torch.cat(tensors) for tensors in zip(*finals, strict=True))


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """Under vmap, PyTorch's own `padding_idx` shields the first node's row alone."""
    vectors = functional.embedding(ids, weight, **options)
    if padding_idx is None:
        return vectors
    return vectors.where((ids != padding_idx % len(weight)).unsqueeze(-1), vectors.detach())


def attention(
    drop: Callable[[Tensor, float, bool], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        return drop(scores.softmax(-1), dropout_p, True) @ value
    allowed = attn_mask.dtype == torch.bool
    scores = scores.where(attn_mask, -torch.inf) if allowed else scores + attn_mask
    blind = scores.isneginf().all(-1, keepdim=True)  # a row that may attend to nothing gives zeros
    return drop(scores.masked_fill(blind, 0).softmax(-1) * ~blind, dropout_p, True) @ value
