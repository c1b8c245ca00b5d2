"""Settings that are each allowed, but not together. None is ever quietly ignored."""

from collections.abc import Callable, Iterator
from typing import Any

from covey.core.composition import clashes
from covey.core.energy import ENERGY_TASKS
from covey.core.energy.meters import MeterReading

MAX_PARTIES = 16

NEED_EPSILON = (
    *("privacy.delta", "privacy.unit", "privacy.person", "privacy.noise", "privacy.clip"),
    *("privacy.survivors", "data.ranges"),
)
HORIZONTAL_ONLY = (
    *("data.files", "data.site_column", "simulation.dropout", "compression.bits"),
    *(f"simulation.{key}" for key in ("availability", "seconds", "spread", "latency")),
    *("simulation.bandwidth", "simulation.server_bandwidth"),
    *("training.cohort", "training.algorithm", "training.weights", "training.start_from"),
    *("privacy.group", "privacy.colluders", "privacy.pairs", "privacy.min_nodes"),
    "privacy.leaf_rows",
    *NEED_EPSILON,
)
ADAPTIVE = ("fedadam", "fedyogi", "fedadagrad")
LOCAL_STEPS = tuple(
    f"training.{key}" for key in ("optimizer", "momentum", "weight_decay", "schedule", "warmup")
)
# Of averaging: each setting, whether a job has a use for it, and what it would need.
AVERAGING: dict[str, tuple[Callable[[Any], object], str]] = {
    **dict.fromkeys(LOCAL_STEPS, (lambda job: _averages(job), "local steps, as in 'fedavg'")),
    "training.momentum": (
        lambda job: job.training.optimizer == "momentum",
        "optimizer = 'momentum'",
    ),
    "training.server_lr": (lambda job: _averages(job), "an algorithm that averages local steps"),
    "training.beta1": (lambda job: _uses(job, "fedavgm", *ADAPTIVE), "a server with momentum"),
    "training.beta2": (lambda job: _uses(job, "fedadam", "fedyogi"), "'fedadam' or 'fedyogi'"),
    "training.tau": (lambda job: _uses(job, *ADAPTIVE), "an adaptive algorithm, such as 'fedadam'"),
    "training.mu": (lambda job: _uses(job, "fedprox"), "algorithm = 'fedprox'"),
    "training.config": (lambda job: job.kind == "client" or _uses(job), "nodes that are clients"),
    "compression.keep": (lambda job: _averages(job), "an algorithm that averages local steps"),
    "compression.broadcast": (lambda job: _averages(job), "an algorithm that averages local steps"),
    "compression.support": (lambda job: job.compression.keep, "compression.keep"),
    "training.topology": (
        lambda job: job.task == "horizontal" or job.task == "reinforce",
        "a job that trains",
    ),
    "training.buffer": (lambda job: job.training.topology == "buffered", "topology = 'buffered'"),
    "training.staleness": (
        lambda job: job.training.topology == "buffered",
        "topology = 'buffered'",
    ),
    "training.fanout": (lambda job: job.training.topology == "tree", "topology = 'tree'"),
    "training.edge_rounds": (lambda job: job.training.topology == "tree", "topology = 'tree'"),
    "training.graph": (lambda job: job.training.topology == "gossip", "topology = 'gossip'"),
    **dict.fromkeys(
        ("trust.robust", "trust.contributions", "trust.bound", "simulation.attackers"),
        (lambda job: not job.counts_everyone, "a model trained by gradient steps"),
    ),
    "trust.validation": (
        lambda job: job.trust.contributions and job.data,
        "trust.contributions, on tables",
    ),
    "trust.adversarial": (
        lambda job: job.task == "horizontal" and job.kind != "client" and not job.counts_everyone,
        "a model that Covey trains by gradient steps",
    ),
    "simulation.attack": (lambda job: job.simulation.attackers, "simulation.attackers"),
    "personal.method": (lambda job: not job.counts_everyone, "a model trained by gradient steps"),
    "personal.layers": (lambda job: job.personal.method == "fedper", "personal.method = 'fedper'"),
    "personal.pull": (lambda job: job.personal.method == "ditto", "personal.method = 'ditto'"),
    "personal.epochs": (lambda job: job.personal.method, "personal.method"),
    "personal.lr": (lambda job: job.personal.method, "personal.method"),
}
VERTICAL_ONLY = (
    *("data.id", "model.sigmoid"),
    *("model.embedding", "model.encoders", "model.head"),
    *("privacy.label_epsilon", "privacy.label_range", "privacy.min_leaf"),
)
TREES_ONLY = ("model.depth", "model.bins", "privacy.leaf_rows")
NOT_FOR_TREES = ("model.hidden", "training.algorithm", "training.epochs", "training.batch")
# What a description has no use for, beside the model and the sections on training.
NOT_DESCRIBED = (
    *("data.target", "data.holdout", "data.classes", "data.problem"),
    *("privacy.clip", "privacy.leaf_rows"),
)
# What any energy job may state, outside its own section and [privacy].
FOR_METERS = (
    *(f"data.{key}" for key in (*MeterReading.model_fields, "decimal", "day_first", "encoding")),
    *("data.missing", "training.seed", "training.deadline", "simulation.workers"),
)
# In a vertical job, the models that each setting means something for.
FOR_MODELS = {
    "model.sigmoid": ("linear",),
    "model.penalty": ("linear", "trees"),
    **dict.fromkeys(("model.depth", "model.bins", "privacy.min_leaf"), ("trees",)),
    **dict.fromkeys(("model.hidden", "model.embedding", "model.encoders", "model.head"), ("mlp",)),
}
# The same for settings that only tune. Under another model they get a notice.
TUNING = {
    **dict.fromkeys(("training.lr", "training.patience"), ("trees", "mlp")),
    **dict.fromkeys(("training.epochs", "training.batch"), ("mlp",)),
}


def idle_settings(job: Any) -> Iterator[str]:
    """Those that a vertical job states, and that have no effect on it."""
    for key, kinds in TUNING.items():
        if _family(job) not in kinds and _changed(job, key):
            yield key
    if job.aggregation in ("shared", "split") and _changed(job, "privacy.key_bits"):
        yield "privacy.key_bits"


def misfits(job: Any) -> Iterator[str]:
    """Each fault of a `Job`, with its remedy."""
    if (job.task == "reinforce") != bool(job.environment) or (job.environment and job.data):
        yield 'task = "reinforce" and an [environment] go together, in place of [data]'
    for task in ENERGY_TASKS:
        if job.task == task:
            yield from getattr(job, task).misfits(job)
        elif getattr(job, task) != type(getattr(job, task))():
            yield f'[{task}] belongs to task = "{task}"; set that, or remove it'
    for key in () if job.task in ENERGY_TASKS else MeterReading.model_fields:
        if _changed(job, f"data.{key}"):
            yield f'data.{key} belongs to energy jobs; set a task such as "forecast", or remove it'
    if job.privacy.preset and not job.preset:
        yield "privacy.preset belongs to energy jobs with masked sums; remove it"
    if job.energy:
        yield from _energy(job)
    if job.energy and job.privacy.min_nodes > 3:
        yield (
            "an energy job releases a total wherever three homes have readings, so it cannot keep "
            f"to privacy.min_nodes = {job.privacy.min_nodes}; remove it"
        )
    yield from _vertical(job) if job.vertical else _horizontal(job)


def _horizontal(job: Any) -> Iterator[str]:
    remedy = 'belongs to jobs on different columns; set task = "vertical", or remove it'
    if job.parties:
        yield f"[parties] {remedy}"
    yield from (f"{key} {remedy}" for key in VERTICAL_ONLY if _changed(job, key))
    yield from _description(job) if job.task == "describe" else _trees(job)
    if job.privacy.aggregation != "paillier" and _changed(job, "privacy.key_bits"):
        yield "privacy.key_bits needs privacy.aggregation = 'paillier'; set that, or remove it"
    if job.data and not job.data.target and job.task == "horizontal":
        yield 'data.target is missing. Add a line target = "..." under [data]'
    for key in (key for key in NEED_EPSILON if _changed(job, key) and not job.private):
        yield f"{key} belongs to differential privacy; set privacy.epsilon, or remove it"
    yield from clashes(job)
    for key, (used, needs) in AVERAGING.items():
        if _changed(job, key) and not used(job):
            yield f"{key} needs {needs}; set that, or remove it"
    if job.training.schedule != "constant" and not job.training.rounds:
        yield "training.schedule needs to know where it ends; set training.rounds"
    if job.training.warmup >= job.rounds:
        yield "training.warmup must be fewer than the rounds"
    if job.kind == "client" and job.task != "reinforce" and job.model != type(job.model)():
        yield "a built-in model needs `data`; for tensors, give a torch.nn.Module"
    if job.exact and (job.kind != "linear" or job.loss):
        yield "training.algorithm = 'exact' fits only the built-in linear model"
    if not job.exact and job.kind not in ("module", "trees") and job.model.penalty is not None:
        yield "model.penalty belongs to the exact linear solver and to trees; remove it"


def _trees(job: Any) -> Iterator[str]:
    if not job.boosts:
        for key in (key for key in TREES_ONLY if _changed(job, key)):
            yield f"{key} needs model.kind = 'trees'; set that, or remove it"
        return
    if not job.data:
        yield "model.kind = 'trees' needs the sites' tables; name them under [data]"
    for key in (key for key in NOT_FOR_TREES if _changed(job, key)):
        yield f"{key} means nothing to trees; remove it"
    if job.loss:
        yield "trees take their loss from data.problem; remove the loss"
    if (job.training.lr or 0) > 1:
        yield "training.lr is the share of each tree's step that is taken, so at most 1"


def _description(job: Any) -> Iterator[str]:
    sections = ("model", "training", "compression", "personal", "simulation")
    stated = {name: job.settings().get(name) for name in (*sections, "loss")}
    if set(stated["training"] or ()) == {"seed"}:  # it draws a simulation's groups
        del stated["training"]
    idle = [name for name in stated if stated[name]]
    for key in (*idle, *(key for key in NOT_DESCRIBED if _changed(job, key))):
        yield f'{key} means nothing to task = "describe"; remove it'


def _energy(job: Any) -> Iterator[str]:
    sections = ("data", "model", "training", "compression", "personal", "simulation")
    if job.kind == "module" or job.loss:
        yield f'task = "{job.task}" has a model of its own; remove the module and the loss'
        return
    keys = [f"{name}.{key}" for name in sections for key in type(getattr(job, name)).model_fields]
    for key in (*keys, "privacy.person", *["privacy.pairs"] * job.counts_everyone):
        if _changed(job, key) and key not in (*FOR_METERS, *job.energy.uses):
            hint = "; meter files go in data.meters" if key == "data.files" else "; remove it"
            yield f'{key} means nothing to task = "{job.task}"{hint}'


def _averages(job: Any) -> bool:
    return bool(job.steps_locally)


def _uses(job: Any, *algorithms: str) -> bool:
    """An algorithm of the user's own may read any setting."""
    return job.algorithm in algorithms or ":" in job.algorithm


def _vertical(job: Any) -> Iterator[str]:
    if job.kind == "module" or job.loss:
        yield (
            "a vertical job takes modules as Model(kind='mlp', encoders={party: module}), and no "
            "loss"
        )
    if job.task == "transfer" and (len(job.parties) != 2 or job.kind != "linear"):
        yield "a transfer fits a linear model between two [parties]; run one job for each pair"
    if not 2 <= len(job.parties) <= MAX_PARTIES:
        yield f'[parties] must list 2 to {MAX_PARTIES} parties, each as name = "file.csv"'
    if len({name.casefold() for name in job.parties}) < len(job.parties):
        yield "two parties' names differ only in letter case; rename one"
    yield from _ids(job)
    if _changed(job, "privacy.epsilon"):
        yield (
            "privacy.epsilon belongs to horizontal jobs. Here only the labels have differential "
            "privacy: set privacy.label_epsilon in its place"
        )
    yield from (
        f"{key} belongs to horizontal jobs; remove it"
        for key in (*HORIZONTAL_ONLY, *AVERAGING)
        if _changed(job, key)
    )
    for key, kinds in FOR_MODELS.items():
        if _family(job) not in kinds and _changed(job, key):
            yield f"{key} needs model.kind = {kinds[0]!r}; set that, or remove it"
    if strangers := set(job.model.encoders) - set(job.parties):
        yield f"model.encoders names {min(strangers)!r}, which is not in [parties]"
    yield from _protection(job)


def _ids(job: Any) -> Iterator[str]:
    if not job.data or not job.data.id:
        yield (
            'data.id is missing. Add a line id = "..." under [data], with the column that '
            "matches rows"
        )
    if isinstance(job.data.id, dict):
        if set(job.data.id) != set(job.parties):
            yield "data.id must name the id columns of each of the [parties], and of no other"
        if len({len(names) for names in job.data.id.values()} | {0}) != 2 or not all(
            job.data.id.values()
        ):
            yield "data.id must give every party the same number of id columns"


def _protection(job: Any) -> Iterator[str]:
    way = job.privacy.aggregation
    if way == "plain":
        yield "privacy.aggregation = 'plain' belongs to horizontal jobs; remove it"
    if way != "masked" and job.kind != "linear":
        yield f"privacy.aggregation = {way!r} protects only the linear model; remove it"
    if way == "paillier" and job.model.sigmoid == "exact":
        yield "Paillier can only add, so it needs model.sigmoid = 'taylor'; remove the setting"
    if job.privacy.label_range and job.privacy.label_epsilon == "off":
        yield "privacy.label_range belongs to label protection, which is off; remove one"


def _family(job: Any) -> str:
    return str(job.kind) if job.kind in ("linear", "trees") else "mlp"


def _changed(job: Any, key: str) -> bool:
    name, setting = key.split(".")
    section = getattr(job, name)
    if section is None or (name == "model" and job.kind == "module"):
        return False
    default = type(section).model_fields[setting].get_default(call_default_factory=True)
    return bool(getattr(section, setting) != default)
