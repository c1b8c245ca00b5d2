"""The model and rows that canaries ride on.

A guarantee must hold for any model and data, so the audit brings the worst: one weight for each
canary, which that canary alone pulls on, far harder than the clipping bound.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.job import Job
from covey.core.task import Block, Contribution, Follower, Query, chunks
from covey.core.wire import Array
from covey.horizontal.private.lead import FIRST_CLIP
from covey.learn.learner import first_lr
from covey.trust.audit import views
from covey.trust.audit.subject import Rows

PULL = 100.0  # clipping bounds, so that a fault in the clipping shows too
ROWS_A_PERSON = 4  # so that clipping rows in place of people shows
SITES_A_BLOCK = 64


def model(canaries: int, dense: bool) -> nn.Module:
    """Plain layers and users' own modules are clipped by different code, and `dense` picks one."""
    with torch.random.fork_rng(devices=[]):
        probe = (nn.Linear if dense else _AnyModule)(canaries, 1)
    for parameter in probe.parameters():
        nn.init.zeros_(parameter)
    return probe


def follower(job: Job, probe: nn.Module, included: Array, sites: int) -> Follower:
    """A canary is one of the job's units. Canary c is at site c mod `sites`, if it is included."""
    job, unit = job.model_copy(update={"loss": _loss}), job.unit if job.private else "record"
    pull = PULL * (job.privacy.clip or FIRST_CLIP)
    if unit == "node":  # it is the update that is clipped, and not the gradient
        pull /= first_lr(job)
    inputs = pull * torch.eye(len(included))

    def rows(canaries: Array) -> Rows:
        own = canaries[included[canaries]].repeat(ROWS_A_PERSON if unit == "person" else 1)
        return Rows(inputs[own], torch.ones(len(own), 1), own if unit == "person" else None)

    places = [np.arange(site, len(included), sites) for site in range(sites)]
    if unit != "node":
        return views.follower(job, probe, list(map(rows, places)))
    alone = [rows(np.array([canary])) for canary in range(len(included))]
    return _Carriers(views.follower(job, probe, alone), sites, len(included))


@dataclass(frozen=True)
class _Carriers:
    """Where each canary is a node, there are more than the job has.

    Each is trained and clipped as a node, and a site carries several into the sum, which so keeps
    the job's groups and noise.
    """

    canaries: Follower
    sites: int
    count: int

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        return chunks(block.nodes, SITES_A_BLOCK)

    def contribute(self, query: Query, block: Block) -> Contribution:
        # A site beyond the last canary carries the first, at no weight.
        carried = [c for site in block.nodes for c in range(site, self.count, self.sites)] or [0]
        totals: dict[str, Array] = {}
        for nodes in self.canaries.blocks(query, Block(carried)):
            sent = self.canaries.contribute(query, Block(nodes))
            shares = np.equal.outer(block.nodes, np.array(nodes) % self.sites) * sent.weights
            for name, part in sent.parts.items():
                totals[name] = totals.get(name, 0) + np.tensordot(shares, part, 1)
        return Contribution(totals, np.ones(len(block.nodes)))


class _AnyModule(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return input @ self.weight.T + self.bias


def _loss(outputs: Tensor, y: Tensor) -> Tensor:
    """Linear, so that a canary pulls as hard at every step."""
    return -(outputs * y).mean()
