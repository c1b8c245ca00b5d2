"""A job: frozen, validated, hashed data. A TOML file and Python build the same value."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from covey.core.energy import ENERGY_TASKS, EnergySection
from covey.core.energy.anomalies import Anomalies
from covey.core.energy.baseline import Baseline
from covey.core.energy.dispatch import Dispatch
from covey.core.energy.forecast import Forecast
from covey.core.environment import Environment
from covey.core.errors import UserError
from covey.core.misfits import misfits
from covey.core.sections import (
    BATCH,
    LARGEST_GROUP,
    Compression,
    Data,
    Model,
    Personal,
    Privacy,
    Simulation,
    Training,
    Trust,
    algorithm_name,
)
from covey.core.values import NAME, Section, Unit

TrainingTask = Literal["horizontal", "vertical", "transfer"]
# Each is a module of that name: see `api.tasks`.
ModuleTask = Literal["describe", "reinforce", "forecast", "baseline", "anomalies", "dispatch"]
Task = Literal[TrainingTask, ModuleTask]
ROUNDS = 50  # where the job states none and nothing else would stop it
MOST_ROUNDS = 1000  # where convergence or patience is expected to stop it first
PATIENCE = 15
PRIVATE_STEPS = 100  # rounds of one gradient each; every round spends privacy
TREES, PRIVATE_TREES = 100, 300  # a private tree's splits are drawn blind, so each gains less


class Job(Section):
    task: Task = "horizontal"
    data: Data | None = None
    parties: dict[str, str] = Field(default_factory=dict)  # each one's file
    model: Any = Model()  # a Model, or any torch.nn.Module
    loss: Callable[..., Any] | None = None
    training: Training = Training()
    privacy: Privacy = Privacy()
    compression: Compression = Compression()
    personal: Personal = Personal()
    trust: Trust = Trust()
    environment: Environment | None = None
    forecast: Forecast = Forecast()
    baseline: Baseline = Baseline()
    anomalies: Anomalies = Anomalies()
    dispatch: Dispatch = Dispatch()
    simulation: Simulation = Simulation()

    @model_validator(mode="before")
    @classmethod
    def _described_tables(cls, fields: Any) -> Any:
        """A description needs no setting under `data`, and an empty section does not travel."""
        bare = isinstance(fields, dict) and fields.get("task") in ("describe", *ENERGY_TASKS)
        return fields | {"data": fields.get("data") or Data()} if bare else fields

    @field_validator("model", mode="before")
    @classmethod
    def _model_or_module(cls, model: Any) -> Any:
        if hasattr(model, "state_dict"):  # asking torch would import it
            return model
        return Model.model_validate({"kind": model} if isinstance(model, str) else model)

    @field_validator("parties", mode="before")
    @classmethod
    def _named_files(cls, parties: object) -> object:
        if not isinstance(parties, dict):
            return parties
        for name, file in parties.items():
            if not re.fullmatch(NAME, str(name)):
                raise ValueError(f"{name!r} must be letters, digits, spaces, dots and dashes")
            if not isinstance(file, str | os.PathLike):
                raise ValueError(
                    f'write a party\'s file as {name} = "{name}.csv", and put a setting under its '
                    "own heading"
                )
        return {name: str(file) for name, file in parties.items()}

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        for fault in misfits(self):
            raise ValueError(fault)
        return self

    @property
    def vertical(self) -> bool:
        """Whether parties hold different columns, as they do in a transfer too."""
        return self.task in ("vertical", "transfer")

    @property
    def energy(self) -> EnergySection | None:
        """The section of the job's own task, if that is one on meters."""
        return getattr(self, self.task) if self.task in ENERGY_TASKS else None

    @property
    def aggregation(self) -> str:
        """What hides the parties' terms from each other."""
        if not self.vertical:
            return self.privacy.aggregation
        if self.kind != "linear":
            return "secureboost" if self.kind == "trees" else "split"
        return "paillier" if self.privacy.aggregation == "paillier" else "shared"

    @property
    def table(self) -> Data:
        if self.data is None:
            raise UserError("The job has no `data`. Name its files and its target.")
        return self.data

    @property
    def kind(self) -> str:
        """With neither tables nor a module, nodes are clients that bring their own loop."""
        if not isinstance(self.model, Model):
            return "module"
        unstated = self.model.kind == "linear" and not (self.data or self.vertical)
        return "client" if unstated else self.model.kind

    @property
    def boosts(self) -> bool:
        """Whether it grows trees from sums over sites."""
        return self.kind == "trees" and not self.vertical

    @property
    def private(self) -> bool:
        return self.privacy.epsilon is not None

    @property
    def unit(self) -> Unit:
        usual: Unit = "node" if self.kind == "client" or self.energy else "record"
        return "person" if self.privacy.person else self.privacy.unit or usual

    @property
    def algorithm(self) -> str:
        if self.task == "describe" or self.energy:
            return "statistics"
        if self.boosts:
            return "boosting"
        if self.training.algorithm:
            return str(algorithm_name(self.training.algorithm))
        if self.training.optimizer != "sgd" or self.training.schedule != "constant":
            return "fedavg"
        if self.private:  # a local rate, or several passes, asks for local steps
            local = (
                self.trust.contributions
                or self.training.lr
                or self.training.epochs > 1
                or self.training.batch != BATCH
            )
            return "fedavg" if local or self.unit == "node" else "fedsgd"
        training = self.training
        apart = training.topology in ("buffered", "gossip") or training.edge_rounds > 1
        guarded = self.trust != Trust() or self.simulation.attackers
        averages = self.kind != "linear" or self.loss or self.personal.method or apart or guarded
        return "fedavg" if averages else "exact"

    @property
    def exact(self) -> bool:
        return self.algorithm == "exact"

    @property
    def steps_locally(self) -> bool:
        return self.algorithm not in ("exact", "fedsgd", "boosting", "statistics")

    @property
    def counts_everyone(self) -> bool:
        """Whether every sum waits for every site."""
        if self.energy:
            return self.energy.counts_everyone
        return self.algorithm in ("exact", "boosting", "statistics")

    @property
    def noises_each_step(self) -> bool:
        """Local steps follow one another, so no other node's noise can stand in for their own."""
        return self.private and self.unit != "node" and self.steps_locally

    @property
    def noise(self) -> str:
        """Who adds it to a sum, under differential privacy."""
        usual = "aggregators" if self.privacy.aggregation == "shared" else "distributed"
        return self.privacy.noise or ("local" if self.noises_each_step or self.mixes else usual)

    @property
    def proves(self) -> bool:
        """Whether each node must prove that its update is within the bound."""
        return self.aggregation == "shared" and bool(self.trust.robust or self.trust.contributions)

    @property
    def rule(self) -> str | None:
        """That combines the totals of small groups, where their sum cannot be trusted."""
        robust = self.trust.robust
        return None if self.proves or not robust else "nearest" if robust is True else robust

    @property
    def bounded(self) -> bool:
        """Whether nodes clip their updates to a public bound. Noise has a bound of its own."""
        return (
            bool(self.proves or self.trust.contributions or self.trust.bound) and not self.private
        )

    @property
    def mixes(self) -> bool:
        """Whether peers show their own models to their neighbours."""
        return self.training.graph != "leader"

    @property
    def tolerates_absence(self) -> bool:
        """Whether a round goes unscored, and does not wait, while a site is away."""
        return bool(self.cohort) or self.training.topology != "star"

    @property
    def group(self) -> int:
        """Every group adds the whole noise, so a private job has as few as it can."""
        stated = self.privacy.group != Privacy().group
        return LARGEST_GROUP if self.private and not stated else self.privacy.group

    @property
    def settles(self) -> bool:
        """Whether each site reveals one total by name, to be paid for it."""
        return self.baseline.settle or self.forecast.settle

    @property
    def preset(self) -> str | None:
        """Where money follows the sums, homes and operator have a reason to collude."""
        if not self.energy or self.privacy.aggregation != "masked":
            return None
        paid = self.task == "baseline" or self.settles
        return self.privacy.preset or ("heavy" if paid else "light")

    @property
    def rounds(self) -> int:
        if self.task == "describe":
            return 1
        if self.energy:
            return self.energy.most_rounds(self)
        if self.boosts and not self.patience:
            return self.training.rounds or (PRIVATE_TREES if self.private else TREES)
        if self.private:
            return self.training.rounds or (PRIVATE_STEPS if self.algorithm == "fedsgd" else ROUNDS)
        return self.training.rounds or (MOST_ROUNDS if self.exact or self.patience else ROUNDS)

    @property
    def cohort(self) -> int | None:
        """Nodes a round, or None for all. The exact solver needs every row."""
        return None if self.exact else self.training.cohort

    @property
    def patience(self) -> int | None:
        """Rounds without a better loss before stopping. A stated number of rounds is all run."""
        holds_out = self.data and self.data.holdout  # the training loss would never warn
        return self.training.patience or (
            PATIENCE
            if holds_out and not self.training.rounds and not (self.private or self.mixes)
            else None
        )

    def bits_for(self, training: bool) -> int | None:
        """Only updates are compressed."""
        return self.compression.bits if training else None

    def settings(self) -> dict[str, Any]:
        """Every setting that shapes the result, as JSON. Files count by content, elsewhere."""
        settings = self.model_dump(
            mode="json",
            exclude_defaults=True,  # so that a new setting leaves earlier runs resumable
            exclude={
                "model": True,
                "loss": True,
                "parties": True,
                "data": {"files", "meters"},
                "training": {"start_from", "deadline", "device"},
                "simulation": {"workers"},
                "trust": {"validation"},
            },
        )
        if isinstance(self.model, Model):
            settings["model"] = self.model.model_dump(mode="json", exclude_defaults=True)
        else:
            settings["model"] = _name(self.model)
        if self.trust.validation:  # a site must know that there is such a file, but not its path
            settings["trust"]["validation"] = "the coordinator's"
        settings["parties"] = dict.fromkeys(self.parties, "")
        settings["loss"] = self.loss and _name(self.loss)
        return {key: value for key, value in settings.items() if value}

    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.settings(), sort_keys=True).encode()).digest()


def _name(code: object) -> str:
    """What a module or function is called, less addresses that change between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(code))
