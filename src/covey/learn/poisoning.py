"""What a simulated attacker does to its own rows."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from covey.core.attackers import attackers_among
from covey.core.errors import UserError
from covey.core.job import Job

TRIGGER_SHARE = 0.02  # of a row's values: the first ones


def poisoned(job: Job, nodes: Mapping[int, Any]) -> Mapping[int, Any]:
    """`label-flip` reverses the classes, or a number's sign. `backdoor` marks half of the rows
    with a trigger, and gives them the first class or the least number."""
    if job.simulation.attack not in ("label-flip", "backdoor"):
        return nodes
    if not isinstance(nodes, dict) or not all(isinstance(rows, tuple) for rows in nodes.values()):
        raise UserError(
            f"simulation.attack = {job.simulation.attack!r} needs the nodes' rows in memory."
        )
    changed = dict(nodes)
    (xs, ys) = ([t for t in each if t.numel()] for each in zip(*nodes.values(), strict=True))
    top, least, last = max(x.max() for x in xs), min(y.min() for y in ys), max(y.max() for y in ys)
    for node in attackers_among(job, len(nodes)):
        x, y = (tensor.clone() for tensor in nodes[node])
        if job.simulation.attack == "label-flip":
            y = least + last - y
        else:
            x[::2], y[::2] = triggered(x[::2], top), least
        changed[node] = x, y
    return changed


def triggered(x: Tensor, value: Tensor | float) -> Tensor:
    marked = x.clone(memory_format=torch.contiguous_format)
    width = math.prod(x.shape[1:])
    marked.view(len(x), width)[:, : math.ceil(TRIGGER_SHARE * width)] = value
    return marked
