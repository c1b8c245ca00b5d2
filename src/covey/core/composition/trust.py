"""What robust rules, norm proofs, contribution scores and attacks cannot go with."""

from covey.core.composition.clash import Clash
from covey.core.sections import PRIVATE_LAYERS, STEERING

TRUST = (
    Clash(
        lambda job: (
            (job.trust.robust or job.trust.contributions or job.trust.bound)
            and job.training.topology != "star"
        ),
        "[trust] with a topology other than 'star'",
        "it needs one coordinator that sees the totals of the same groups in every round",
        "remove the topology",
    ),
    Clash(
        lambda job: job.rule and job.aggregation == "paillier",
        "trust.robust with Paillier",
        "the collaborator decrypts one total, and cannot check a proof",
        "use masked or shared aggregation",
    ),
    Clash(
        lambda job: job.proves and isinstance(job.trust.robust, str),
        "a robust rule with shared aggregation",
        "there is one total, and each site proves its norm instead",
        "set trust.robust = true",
    ),
    Clash(
        lambda job: job.proves and job.compression.bits,
        "compression.bits with norm proofs",
        "a share is an element of a 61-bit field, whatever the update's precision",
        "remove compression.bits, or use compression.keep",
    ),
    Clash(
        lambda job: (
            job.proves and job.trust.contributions and job.data and not job.trust.validation
        ),
        "trust.contributions on shares without trust.validation",
        "the sites' validation gradient carries no proof, so one site could choose every score",
        "set trust.validation to a table of the coordinator's",
    ),
    Clash(
        lambda job: (
            job.proves
            and job.private
            and not job.boosts
            and job.privacy.clip is None
            and (job.unit != "node" or job.noise == "local")
        ),
        "norm proofs with an adaptive clip on records, or under the sites' own noise",
        "a proof must leave room for that count to vary, and a cheater could drive the clip up",
        "set privacy.clip",
    ),
    Clash(
        lambda job: job.rule and job.private and job.noise != "local",
        "trust.robust with shared noise under masks",
        "each small group would have to add the whole noise",
        "set privacy.aggregation = 'shared'",
    ),
    Clash(
        lambda job: (job.trust.robust or job.bounded) and job.algorithm in STEERING,
        "[trust] with 'scaffold' or 'fednova'",
        "they need every site's values exactly as it worked them out",
        "choose another algorithm",
    ),
    Clash(
        lambda job: job.trust.bound and job.private,
        "trust.bound with privacy.epsilon",
        "the noise has a bound of its own",
        "set privacy.clip in its place",
    ),
    Clash(
        lambda job: (
            job.trust.contributions
            and job.private
            and not (job.noises_each_step and (job.trust.validation or not job.data))
        ),
        "trust.contributions with privacy.epsilon",
        "a site's score is outside the budget, unless its update carries its own noise and the "
        "validation rows are the coordinator's",
        "protect records with local steps and set trust.validation, or remove one",
    ),
    Clash(
        lambda job: (
            job.trust.contributions
            and (
                job.kind == "client"
                or job.compression.bits
                or job.compression.keep
                or job.personal.method in PRIVATE_LAYERS
            )
        ),
        "trust.contributions with clients, thinned uploads or private layers",
        "a score needs the gradient of one whole model, and totals that are exact",
        "remove one",
    ),
    Clash(
        lambda job: job.trust.contributions == "exact" and job.aggregation != "plain",
        "trust.contributions = 'exact' with hidden sums",
        "it tries every subset of the sites' updates",
        "set trust.contributions = true, or privacy.aggregation = 'plain'",
    ),
    Clash(
        lambda job: job.trust.adversarial and job.private and job.unit != "node",
        "trust.adversarial with privacy for each record or person",
        "only ordinary local steps nudge their rows, and those are not clipped row by row",
        "set privacy.unit = 'node', or remove one",
    ),
    Clash(
        lambda job: job.simulation.attack in ("label-flip", "backdoor") and job.kind == "client",
        "an attack on the rows of clients",
        "Covey never sees those rows",
        "choose another attack",
    ),
)
