"""What buffering, edges and gossip cannot go with."""

from typing import TYPE_CHECKING

from covey.core.composition.clash import Clash
from covey.core.sections import AIDED

if TYPE_CHECKING:
    from covey.core.job import Job

TOPOLOGIES = (
    Clash(
        lambda job: job.training.topology != "star" and job.aggregation in AIDED,
        "a collaborator with a topology other than 'star'",
        "it serves one coordinator, on cohorts that it can work out for itself",
        "use masked aggregation",
    ),
    Clash(
        lambda job: _unsynchronised(job) and job.counts_everyone,
        "the exact solver or trees with buffering, gossip or edge rounds",
        "each of their sums needs every site at the same point",
        "use topology = 'star' or 'tree', or a model that averages",
    ),
    Clash(
        lambda job: (
            _apart(job)
            and (
                job.algorithm == "scaffold"
                or job.compression.keep
                or job.personal.method not in (None, "finetune")
            )
        ),
        "state at the sites with buffering, mixing or edge rounds",
        "that state belongs to one global model a round, and here there are several",
        "remove 'scaffold', compression.keep or personal.method",
    ),
    Clash(
        lambda job: job.private and job.training.topology == "buffered",
        "privacy.epsilon with topology = 'buffered'",
        "fast sites would take more turns than their noise was sized for",
        "use another topology",
    ),
    Clash(
        lambda job: (
            job.training.edge_rounds > 1
            and (
                job.private
                or job.compression.broadcast
                or job.algorithm in ("fedsgd", "fednova")
                or ":" in job.algorithm
            )
        ),
        "training.edge_rounds with noise, a compressed broadcast or an algorithm that sums more",
        "an edge only averages updates",
        "remove the edge rounds",
    ),
    Clash(
        lambda job: job.training.topology == "gossip" and job.privacy.noise == "central",
        "gossip with central noise",
        "there is no coordinator to trust with it",
        "remove privacy.noise",
    ),
    Clash(
        lambda job: (
            job.mixes and not (job.noise == "local" if job.private else job.aggregation == "plain")
        ),
        "mixing with neighbours, unless each adds its own noise",
        "a peer shows its own model to them",
        "remove training.graph, set privacy.epsilon, or set privacy.aggregation = 'plain'",
    ),
    Clash(
        lambda job: (
            job.mixes
            and (
                job.training.cohort
                or job.training.patience
                or job.training.weights not in ("rows", "uniform")
            )
        ),
        "mixing with a cohort, patience or weights",
        "every peer trains in every round, and counts alike",
        "remove them",
    ),
)


def _unsynchronised(job: "Job") -> bool:
    return job.training.topology == "gossip" or _apart(job)


def _apart(job: "Job") -> bool:
    """Whether sites start a round from different models."""
    return bool(job.training.topology == "buffered" or job.mixes or job.training.edge_rounds > 1)
