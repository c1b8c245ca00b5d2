"""What noise, the ways of hiding and compression cannot go with."""

from covey.core.composition.clash import Clash
from covey.core.sections import AIDED, BATCH, Privacy

PRIVACY = (
    Clash(
        lambda job: job.private and job.exact,
        "privacy.epsilon with training.algorithm = 'exact'",
        "the exact solver sums unbounded Hessians, and stops when the data says so",
        "remove the algorithm",
    ),
    Clash(
        lambda job: job.algorithm == "fedsgd" and (not job.private or job.unit == "node"),
        "training.algorithm = 'fedsgd' without record-level privacy",
        "it is there to share the noise of each step among sites",
        "remove the algorithm",
    ),
    Clash(
        lambda job: (
            job.algorithm == "fedsgd"
            and (job.training.lr or job.training.epochs > 1 or job.training.batch != BATCH)
        ),
        "training.algorithm = 'fedsgd' with lr, epochs or batch",
        "those belong to local steps, and it takes none",
        "remove them, or the algorithm",
    ),
    Clash(
        lambda job: job.noises_each_step and job.privacy.noise in ("distributed", "central"),
        "local steps with noise that others add",
        "each step needs its whole noise before the next begins",
        "remove privacy.noise, or lr, epochs and batch",
    ),
    Clash(
        lambda job: job.private and job.aggregation == "plain" and job.noise == "distributed",
        "privacy.epsilon with plain aggregation",
        "the coordinator would see each site under its own small share of the noise",
        "set privacy.noise = 'local', or 'central' to trust the coordinator",
    ),
    Clash(
        lambda job: job.aggregation == "shared" and job.privacy.noise == "distributed",
        "shared aggregation with distributed noise",
        "each of the two aggregators adds the whole noise",
        "remove privacy.noise",
    ),
    Clash(
        lambda job: job.aggregation == "shared" and job.privacy.survivors != Privacy().survivors,
        "shared aggregation with privacy.survivors",
        "its noise does not depend on how many sites are counted",
        "remove privacy.survivors",
    ),
    Clash(
        lambda job: job.aggregation in AIDED and job.privacy.group != Privacy().group,
        "privacy.group with a collaborator",
        "the whole cohort is one group, whatever its size",
        "remove privacy.group",
    ),
    Clash(
        lambda job: (
            job.private
            and job.training.weights not in ("rows", "uniform" if job.unit == "node" else "rows")
        ),
        "privacy.epsilon with training.weights",
        "the noise is sized for units that all weigh the same",
        "remove the weights",
    ),
    Clash(
        lambda job: job.private and job.data and job.training.patience,
        "privacy.epsilon with training.patience",
        "scoring every round would spend the budget",
        "set training.rounds in its place",
    ),
    Clash(
        lambda job: job.private and not job.privacy.pairs,
        "privacy.epsilon with privacy.pairs",
        "the noise already covers changing cohorts, so there are no pairs",
        "remove privacy.pairs",
    ),
    Clash(
        lambda job: job.privacy.person and job.privacy.unit == "node",
        "privacy.person with privacy.unit = 'node'",
        "a job protects one kind of unit",
        "remove one",
    ),
    Clash(
        lambda job: job.unit == "person" and not (job.privacy.person and job.data),
        "a person as the unit without a column that names them",
        "rows cannot be told apart otherwise",
        "set privacy.person to a column of the tables",
    ),
)

COMPRESSION = (
    Clash(
        lambda job: job.compression.bits and job.exact,
        "compression.bits with the exact solver",
        "its sums must be exact",
        "remove the bits, or set training.algorithm = 'fedavg'",
    ),
    Clash(
        lambda job: (
            job.compression.bits
            and job.private
            and not job.noises_each_step
            and job.noise in ("central", "aggregators")
        ),
        "compression.bits with noise that the sites do not add",
        "rounding before the noise would let one unit move the sum further than its bound",
        "remove the bits, or use masked aggregation with its usual noise",
    ),
    Clash(
        lambda job: job.compression.support == "top" and job.aggregation != "plain",
        "compression.support = 'top' with hidden sums",
        "the places that a site picks would have to travel in the clear",
        "remove the support, or set privacy.aggregation = 'plain'",
    ),
    Clash(
        lambda job: job.compression.support == "top" and (job.compression.bits or job.private),
        "compression.support = 'top' with compression.bits or privacy.epsilon",
        "a rotation or noise fills every place again",
        "remove the support",
    ),
)
