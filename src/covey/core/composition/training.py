"""What algorithms, clients and trees cannot go with."""

from covey.core.composition.clash import Clash
from covey.core.sections import STEERING, Compression, Privacy

ALGORITHMS = (
    Clash(
        lambda job: job.private and job.algorithm in STEERING,
        "privacy.epsilon with 'scaffold' or 'fednova'",
        "the noise covers one update a site, and these sum more",
        "choose another algorithm",
    ),
    Clash(
        lambda job: job.algorithm in STEERING and job.training.optimizer == "adamw",
        "'scaffold' or 'fednova' with training.optimizer = 'adamw'",
        "they take an update for a sum of gradients, and Adam's is not",
        "use 'sgd' or 'momentum'",
    ),
    Clash(
        lambda job: (
            job.private
            and job.unit != "node"
            and (
                job.algorithm == "fedprox"
                or ":" in job.algorithm
                or job.training.optimizer != "sgd"
                or job.training.weight_decay
                or job.compression.keep
                or job.personal.method not in (None, "finetune")
            )
        ),
        "privacy for each record with another local optimiser, or with state at the sites",
        "its local steps are plain DP-SGD, and nothing but the noisy model may pass between them",
        "keep to a server optimiser and 'finetune', or set privacy.unit = 'node'",
    ),
    Clash(
        lambda job: job.kind == "client" and job.private and job.unit != "node",
        "privacy for each record with clients that bring their own loop",
        "Covey never sees their records",
        "remove privacy.unit",
    ),
    Clash(
        lambda job: (
            job.kind == "client"
            and (
                job.algorithm in STEERING
                or job.personal.method
                or job.loss
                or job.training.optimizer != "sgd"
                or job.training.weight_decay
                or (
                    not job.training.lr
                    and (job.training.warmup or job.training.schedule != "constant")
                )
            )
        ),
        "steering local steps in a job with no model",
        "its nodes are clients, which take those steps by themselves",
        "give a torch.nn.Module as the model, or do that within each client",
    ),
)

TREES = (
    Clash(
        lambda job: (
            job.boosts and (job.training.cohort or job.simulation.dropout or not job.privacy.pairs)
        ),
        "trees with training.cohort, simulation.dropout or privacy.pairs",
        "two histograms over different sites would differ by exactly those sites, so every sum "
        "waits for them all",
        "remove the setting",
    ),
    Clash(
        lambda job: job.boosts and job.compression != Compression(),
        "trees with [compression]",
        "their sums must be exact",
        "remove the section; fewer model.bins send less",
    ),
    Clash(
        lambda job: job.boosts and job.training.start_from,
        "trees with training.start_from",
        "an earlier run's splits lie between other bins",
        "remove it, and train afresh",
    ),
    Clash(
        lambda job: (
            job.boosts
            and job.private
            and (job.privacy.clip or job.privacy.leaf_rows != Privacy().leaf_rows)
        ),
        "private trees with privacy.clip or privacy.leaf_rows",
        "a row's gradient has a bound of its own, and the noise covers a leaf of any size",
        "remove the setting",
    ),
)
