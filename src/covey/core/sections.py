"""The sections of a job, with each setting's type and default."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    StrictBool,
    field_validator,
    model_validator,
)

from covey.core.energy.meters import MeterReading
from covey.core.values import FACTORY, Count, Kind, Positive, Problem, Range, Section, Share, Unit

BUILT_IN_MODELS = ("linear", "mlp")
ALGORITHMS = (
    *("exact", "fedsgd", "fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad"),
    *("fedprox", "scaffold", "fednova"),
)
STEERING = ("scaffold", "fednova")  # they sum more than the update, and count local steps
Aggregation = Literal["masked", "plain", "shared", "paillier"]  # see `aggregate.ways`
AIDED = ("shared", "paillier")  # the ways of hiding that need a collaborator
PRIVATE_LAYERS = ("fedper", "fedbn")  # the personal methods that leave the global model incomplete
BATCH = 32
LARGEST_GROUP = 1024

PathText = Annotated[str | None, BeforeValidator(lambda path: None if path is None else str(path))]


class Reading(Section):
    """How to read a file where the file itself leaves doubt."""

    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    encoding: str | None = None
    missing: tuple[str, ...] = ("?", "NA", "N/A", "#N/A", "NaN", "NULL")
    match_case: bool = False

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding; try 'utf-8' or 'cp1252'") from None
        return name


class Data(Reading, MeterReading):
    files: tuple[str, ...] = ()  # for a simulation; a deployed site names its own
    target: str = ""  # an alignment and a description do without
    id: tuple[str, ...] | dict[str, tuple[str, ...]] = ()  # its columns, for all or by party
    site_column: str | None = None
    ignore: tuple[str, ...] = ()
    holdout: Share = 0.2
    problem: Problem | None = None
    classes: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    columns: dict[str, Kind] = Field(default_factory=dict)
    categories: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    ranges: dict[str, Range] = Field(default_factory=dict)

    @field_validator("files", "meters", "ignore", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)

    @field_validator("id", mode="before")
    @classmethod
    def _for_all_or_by_party(cls, value: object) -> object:
        if isinstance(value, dict):
            return {party: cls._one_or_many(names) for party, names in value.items()}
        return cls._one_or_many(value)

    @field_validator("columns", "categories", mode="before")
    @classmethod
    def _dotted_names(cls, value: object) -> object:
        """TOML reads an unquoted `party.column` as a table within a table."""
        return dict(_flattened(value)) if isinstance(value, dict) else value

    def id_columns(self, party: str) -> tuple[str, ...]:
        return self.id[party] if isinstance(self.id, dict) else self.id

    @model_validator(mode="after")
    def _classes_need_classification(self) -> Self:
        if self.classes and self.problem == "regression":
            raise ValueError("a regression has no classes; remove one of classes and problem")
        return self


def network_name(network: Any) -> Any:
    """A Python object never travels: its party brings its own."""
    return "module" if hasattr(network, "state_dict") else network


def _factory_or_module(network: Any) -> Any:
    if not re.fullmatch(f"mlp|module|{FACTORY}", str(network_name(network))):
        raise ValueError(f"{network!r} must be 'mlp' or 'package.module:factory'")
    return network


Network = Annotated[Any, AfterValidator(_factory_or_module), PlainSerializer(network_name)]


class Model(Section):
    kind: str = "linear"
    hidden: tuple[Annotated[Count, Field(le=16384)], ...] = Field(default=(64, 64), max_length=64)
    penalty: Annotated[float, Field(ge=0)] | None = None
    sigmoid: Literal["exact", "taylor"] | None = None
    depth: Annotated[Count, Field(le=10)] = 4
    bins: Annotated[int, Field(ge=2, le=255)] = 32
    embedding: Annotated[Count, Field(le=4096)] = 16
    encoders: dict[str, Network] = Field(default_factory=dict)  # by party
    head: Network | None = None

    @field_validator("kind")
    @classmethod
    def _known_kind(cls, kind: str) -> str:
        if kind not in (*BUILT_IN_MODELS, "trees") and not re.fullmatch(FACTORY, kind):
            raise ValueError(
                f"{kind!r} must be 'linear', 'mlp', 'trees' or 'package.module:factory'"
            )
        return kind


def algorithm_name(algorithm: Any) -> Any:
    """A class travels by the name that a site can import it under."""
    named = isinstance(algorithm, type)
    return f"{algorithm.__module__}:{algorithm.__name__}" if named else algorithm


def _known_algorithm(algorithm: Any) -> Any:
    if not isinstance(algorithm, str | type):
        raise ValueError("give a name, or a subclass of covey.Algorithm and not an instance")
    if not re.fullmatch("|".join([*ALGORITHMS, FACTORY]), algorithm_name(algorithm)):
        raise ValueError(
            f"{algorithm!r} must be one of {', '.join(ALGORITHMS)}, or 'package.module:Class'"
        )
    return algorithm


AlgorithmName = Annotated[Any, AfterValidator(_known_algorithm), PlainSerializer(algorithm_name)]


class Training(Section):
    rounds: Count | None = None
    cohort: Count | None = None
    algorithm: AlgorithmName | None = None
    topology: Literal["star", "buffered", "tree", "gossip"] = "star"
    buffer: Count | None = None
    staleness: Annotated[int, Field(ge=0, strict=True)] | None = None  # rounds
    fanout: Annotated[Count, Field(ge=2)] | None = None
    edge_rounds: Annotated[Count, Field(le=1000)] = 1
    graph: Literal["leader", "ring", "random", "complete"] = "leader"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    epochs: Count = 1
    batch: Count = BATCH
    lr: Positive | None = None
    optimizer: Literal["sgd", "momentum", "adamw"] = "sgd"
    momentum: Share = 0.9
    weight_decay: Annotated[float, Field(ge=0, strict=True)] = 0.0
    schedule: Literal["constant", "linear", "cosine", "exponential"] = "constant"
    warmup: Annotated[int, Field(ge=0, strict=True)] = 0  # rounds
    server_lr: Positive | None = None
    beta1: Share | None = None
    beta2: Share = 0.99
    tau: Positive = 1e-3
    mu: Annotated[float, Field(ge=0, strict=True)] = 0.01
    config: dict[str, bool | int | float | str] = Field(default_factory=dict)  # for clients
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    weights: Literal["rows", "uniform"] | dict[str, Positive] = "rows"
    patience: Count | None = None
    start_from: PathText = None
    deadline: Positive = 600.0  # seconds


class Privacy(Section):
    aggregation: Aggregation = "masked"
    preset: Literal["light", "heavy"] | None = None  # of energy jobs; each task has its own default
    group: Annotated[int, Field(ge=2, le=LARGEST_GROUP)] = 128
    min_nodes: Annotated[int, Field(ge=2)] = 3
    colluders: Count | None = None
    pairs: bool = True
    epsilon: Annotated[Positive, Field(ge=0.01, le=100)] | None = None
    delta: Annotated[float, Field(ge=1e-12, le=0.01, strict=True)] = 1e-6
    unit: Unit | None = None
    person: str | None = None  # the column that says whose a row is
    noise: Literal["distributed", "local", "central"] | None = None
    clip: Annotated[Positive, Field(ge=1e-8, le=1e8)] | None = None
    survivors: Annotated[float, Field(gt=0, le=1, strict=True)] = 0.9
    label_epsilon: Annotated[Positive, Field(ge=0.01, le=20)] | Literal["off"] | None = None
    label_range: Range | None = None
    min_leaf: Count = 50
    leaf_rows: Annotated[int, Field(ge=5, strict=True)] = 20  # of horizontal trees
    key_bits: Literal[2048, 3072, 4096] = 2048

    @property
    def budget(self) -> tuple[float, float]:
        """ε and δ."""
        assert self.epsilon
        return self.epsilon, self.delta


class Compression(Section):
    bits: Annotated[int, Field(ge=4, le=16, strict=True)] | None = None
    keep: Annotated[float, Field(gt=0, lt=1, strict=True)] | None = None
    support: Literal["shared", "top"] = "shared"
    broadcast: Annotated[int, Field(ge=4, le=16, strict=True)] | None = None  # bits


class Personal(Section):
    method: Literal["finetune", "fedper", "fedbn", "ditto"] | None = None
    layers: tuple[str, ...] = ()
    epochs: Count = 3
    lr: Positive | None = None
    pull: Positive = 0.1


Rule = Literal["nearest", "median", "trimmed", "krum", "geometric"]
Attack = Literal[
    "sign-flip",
    "clipped-flip",
    "scale",
    "random",
    "label-flip",
    "little",
    "backdoor",
    "zeros",
    "noise",
    "replay",
    "inflate",
]


class Trust(Section):
    robust: StrictBool | Rule = False
    contributions: StrictBool | Literal["exact"] = False
    validation: PathText = None  # a file of the coordinator's
    bound: Annotated[Positive, Field(ge=1e-8, le=1e8)] | None = None  # on an update's norm
    adversarial: Annotated[Positive, Field(le=1e8)] | None = None  # how far each input may move


class Simulation(Section):
    attackers: Share = 0.0
    attack: Attack = "sign-flip"
    dropout: Share = 0.0
    availability: Annotated[float, Field(gt=0, le=1, strict=True)] = 1.0
    seconds: Positive | None = None  # of the median node's local training
    spread: Annotated[float, Field(ge=0, le=5, strict=True)] = 0.0  # of the logarithm of that
    bandwidth: Positive | None = None  # Mbit/s
    server_bandwidth: Positive | None = None
    latency: Annotated[float, Field(ge=0, strict=True)] = 0.0  # seconds, one way
    workers: Annotated[Count, Field(le=1024)] | None = None

    @property
    def timed(self) -> bool:
        return any((self.seconds, self.spread, self.bandwidth, self.server_bandwidth, self.latency))


def _flattened(table: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{rest}", inner) for rest, inner in _flattened(value))
        else:
            yield name, value
