"""What nodes contribute to a round of private training."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from covey.aggregate.plan import turns_of
from covey.core.errors import UserError, require
from covey.core.job import Job
from covey.core.task import TRAIN, Block, Contribution, Follower, Query
from covey.core.wire import Array
from covey.crypto.keys import derive
from covey.horizontal.averaging.personal import terms_of
from covey.horizontal.averaging.terms import Terms
from covey.horizontal.private.apart import Apart
from covey.horizontal.private.clipped import ClippedNodes, require_floats
from covey.learn import networks, streams
from covey.learn.devices import choose_device
from covey.learn.learner import Learner, told_lr
from covey.learn.poisoning import poisoned
from covey.learn.record_trainer import RecordTrainer, Step
from covey.privacy.clipping import Clip
from covey.privacy.grid import Grid
from covey.privacy.noise import Stream
from covey.privacy.spending import Spending


def private_nodes(
    module: nn.Module,
    job: Job,
    sites: int,
    nodes: Mapping[int, tuple[Array | Tensor, Array | Tensor] | streams.Stream],
    people: Mapping[int, Array] | None = None,
    movable: Tensor | None = None,
) -> Follower:
    """`people` says whose each row is, where the unit is a person."""
    trainable(module)  # it refuses what could not be private
    # Here, since `_learner` would take a missing GPU for a failure of the rows.
    terms, wanted = terms_of(job, module), choose_device(job, len(nodes))
    if job.unit == "node":
        return ClippedNodes(terms, _learner(module, job, nodes, movable))
    data = {n: networks.as_tensors(module, *r) for n, r in nodes.items() if isinstance(r, tuple)}
    if len(data) < len(nodes):
        raise UserError(
            "Privacy for each record needs tensors, since a Dataset's rows may mix records. Pass "
            "(x, y), or set privacy.unit = 'node'."
        )
    data = dict(poisoned(job, data))
    loss = networks.loss_of(job, data[min(data)][1])
    return RecordNodes(
        terms, turns_of(job, sites, job.rounds), RecordTrainer(module, loss, data, people, wanted)
    )


def _learner(
    module: nn.Module, job: Job, nodes: Mapping[int, Any], movable: Tensor | None
) -> Learner:
    try:
        return networks.trainer(module, job, nodes, movable)
    except Exception:
        repeats = not any(isinstance(rows, streams.Stream) for rows in nodes.values())
        return Apart(
            lambda node: networks.trainer(module, job, {node: nodes[node]}, movable), repeats
        )


def trainable(module: nn.Module) -> list[str]:
    """Only these change: a buffer that learnt from the data would have no noise of its own."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            raise UserError(
                f"Layer {name!r} is BatchNorm, which mixes rows and so has no differential "
                "privacy. Use nn.GroupNorm or nn.LayerNorm in its place."
            )
    return [name for name, parameter in module.named_parameters() if parameter.requires_grad]


@dataclass(frozen=True)
class RecordNodes:
    """Units `record` and `person`: DP-SGD (Abadi et al. 2016), on secret batches."""

    terms: Terms
    turns: int
    trainer: RecordTrainer

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        return self.trainer.blocks(block.nodes) if query.name == TRAIN else [list(block.nodes)]

    def contribute(self, query: Query, block: Block) -> Contribution:
        if query.name == "rows":
            units = np.array([[self.trainer.units(node)] for node in block.nodes], np.float64)
            return Contribution({"counts": units}, np.ones(len(units)))
        require(query.name == TRAIN, "the query is not one of this task's")
        job, weights = self.terms.job, self.terms.unpacked(query.arrays)
        require_floats(weights)
        spending = Spending.read(job, self.turns, query.header)
        multiplier, batches = spending.multiplier(TRAIN), spending.declared.batches or 1
        stream = Stream(
            derive(block.secret, b"covey steps" + query.digest + block.nodes[0].to_bytes(8))
        )
        step = Step(Clip.told(job, query), batches, stream, block.check)
        if not job.noises_each_step:
            parts = self.trainer.gradients(weights, block.nodes, step)
        else:
            grid = Grid(self.trainer.size + 1)
            step = replace(step, exponent=grid.exponent, variance=grid.variance(multiplier))
            rate = told_lr(query, job) / job.training.batch
            parts = self.trainer.descend(
                weights, block.nodes, step, job.training.epochs * batches, rate
            )
        return Contribution(parts, np.ones(len(block.nodes)), self.trainer.repeats)
