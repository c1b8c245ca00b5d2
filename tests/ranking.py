"""One of two processes, as `torchrun` starts them, on loopback."""

import os
from unittest import mock

from chaos import settle_in

import covey


def variables(rank, port):
    return {
        "TORCHELASTIC_RUN_ID": "test",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "RANK": str(rank),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }


def simulate_as_rank(rank, port, runs):
    """Blocks are of one node, or the first process would do all of so small a job."""
    settle_in(patient=False)
    os.environ.update(variables(rank, port))
    for size in (
        "energy.homes.BLOCK_VALUES",
        "horizontal.boosting.nodes.SITES",
        "learn.agents.learner.BLOCK",
    ):
        mock.patch(f"covey.{size}", 1).start()
    for job, nodes, out in runs:
        covey.simulate(job, nodes, out=out)
