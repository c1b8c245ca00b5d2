"""Each node's own model: fine-tuned, with private layers (FedPer, FedBN), or Ditto's."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor, nn

from covey.core.errors import DivergedError, UserError, listing
from covey.core.job import Job
from covey.core.states import NodeStates
from covey.core.task import Block
from covey.core.values import Positive
from covey.core.wire import Arrays, parsed
from covey.horizontal.averaging.nodes import DITTO, PRIVATE
from covey.horizontal.averaging.terms import Terms
from covey.learn import networks
from covey.learn.learner import Learner, Lesson
from covey.learn.modules import read_weights, travelling

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
LATEST = 2**62


class _Ending(BaseModel):
    since: int  # see `Standing`
    lr: Positive


def terms_of(job: Job, module: nn.Module) -> Terms:
    weights, private = read_weights(module), set(_private_names(job, module))
    trainable = (name for name, p in module.named_parameters() if p.requires_grad)
    if not (parameters := tuple(name for name in trainable if name not in private)):
        raise UserError(
            "Every layer would be private, which leaves nothing to share. Name fewer in "
            "personal.layers, or set personal.method = 'finetune'."
        )
    shared, own = ({n: a for n, a in weights.items() if (n in private) == p} for p in (False, True))
    return Terms(job, shared, parameters, own)


class OwnModels:
    def __init__(
        self, job: Job, module: nn.Module, rows: Mapping[int, Any], movable: Tensor | None = None
    ) -> None:
        self.terms, self._module, self._rows = terms_of(job, module), module, rows
        self._movable = movable

    @cached_property
    def learner(self) -> Learner:
        return networks.trainer(self._module, self.terms.job, self._rows, self._movable)

    def private(self, node: int, states: NodeStates, since: int) -> Arrays:
        """The node's private layers as they stand."""
        return self.terms.private | self._recall(PRIVATE, node, states, since)

    def final(
        self, node: int, states: NodeStates, ending: Any, weights: Arrays | None = None
    ) -> Arrays:
        """Given the global `weights`, or else the module's own, and `ending_of` the run.

        A node that has trained nothing of its own fine-tunes the global model.
        """
        terms, ended = self.terms, parsed(_Ending, ending)
        start, personal = (weights or terms.start) | terms.private, terms.job.personal
        if own := self._recall(PRIVATE if terms.private else DITTO, node, states, ended.since):
            return start | own
        lesson = Lesson(0, personal.lr or ended.lr, personal.epochs)
        updates = self.learner.train(start, Block([node]), lesson).updates
        if not all(np.isfinite(update).all() for update in updates.values()):
            raise DivergedError("Fine-tuning diverged. Lower personal.lr.", "fine-tuning diverged")
        return {name: np.asarray(start[name] + updates[name][0]) for name in start}

    def _recall(self, kind: str, node: int, states: NodeStates, since: int) -> Arrays:
        if not self.terms.stateful:
            return {}
        arrays, prefix = states.recall(node, range(since, LATEST)).arrays, f"{kind} "
        return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}


def _private_names(job: Job, module: nn.Module) -> list[str]:
    method, names = job.personal.method, list(travelling(module))
    if method == "fedbn":  # Li et al. 2021
        layers = [name for name, layer in module.named_modules() if isinstance(layer, NORMS)]
    elif method == "fedper":  # Arivazhagan et al. 2019
        last = [name for name, p in module.named_parameters() if p.requires_grad][-1]
        layers = list(job.personal.layers) or [last.rpartition(".")[0] or "*"]
    else:
        return []
    found = {
        layer: [n for n in names if fnmatchcase(n, layer) or fnmatchcase(n, f"{layer}.*")]
        for layer in layers
    }
    if unknown := [layer for layer in job.personal.layers if not found[layer]]:
        raise UserError(
            f"personal.layers names {listing(unknown)}, and the model's tensors are "
            f"{listing(names, 12)}."
        )
    if not any(found.values()):
        raise UserError("The model has no normalisation layer for 'fedbn' to keep. Use 'fedper'.")
    return [name for matches in found.values() for name in matches]
