"""The algorithms that average local training, by their names in `training.algorithm`."""

from covey.core.errors import UserError
from covey.core.imports import imported
from covey.core.job import Job
from covey.horizontal.algorithms.adaptive import FedAdagrad, FedAdam, FedAvgM, FedYogi
from covey.horizontal.algorithms.base import Algorithm
from covey.horizontal.algorithms.drift import FedNova, FedProx, Scaffold

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": Algorithm,
    "fedsgd": Algorithm,  # its one step is taken in `private`
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedadagrad": FedAdagrad,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fednova": FedNova,
}


def algorithm_of(job: Job) -> Algorithm:
    given = job.training.algorithm
    found = given if isinstance(given, type) else ALGORITHMS.get(job.algorithm)
    found = found or imported(job.algorithm, "training.algorithm")
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise UserError(f"training.algorithm = {job.algorithm!r} must subclass covey.Algorithm.")
    if job.private and (found.vectors or found.numbers):
        raise UserError(
            f"privacy.epsilon with training.algorithm = {job.algorithm!r} cannot work: the noise "
            "covers one update a node, and this sums more. Choose another algorithm."
        )
    if found.keeps and job.training.topology == "buffered":
        raise UserError(
            f"topology = 'buffered' with training.algorithm = {job.algorithm!r} cannot work: "
            "the state that it keeps at the sites belongs to one global model a round. "
            "Choose another topology."
        )
    return found(job.training)
