"""A trained model with its preprocessing, in one safetensors file that predicts anywhere."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import safetensors.numpy
from numpy.typing import DTypeLike

from covey.core.errors import UserError
from covey.core.sections import BUILT_IN_MODELS
from covey.core.wire import Array, Arrays
from covey.data.schema import Schema
from covey.data.table import Table
from covey.learn.forest_model import KIND as TREES
from covey.learn.forest_model import Trees, raw_inputs
from covey.learn.predictions import read_inputs, spell_out

FORMAT = 1
MODEL_FILE = "model.safetensors"
OWN_MODELS, SHARED_FILE = "sites", "shared.safetensors"  # where sites have models of their own
CHUNK = 1 << 19  # values of the input matrix that are built at a time, to stay in cache
LAYER = {(2, True), (1, False)}  # each tensor's axes, and whether it is a weight

Forward = Callable[[Arrays, Array], Array]  # weights, x → outputs


def dense_forward(weights: Arrays, x: Array) -> Array:
    """The built-in models, without the second or more that importing PyTorch takes."""
    layers = [name.removesuffix("weight") for name in weights if name.endswith("weight")]
    for depth, layer in enumerate(sorted(layers, key=lambda layer: (len(layer), layer))):
        x = (np.maximum(x, 0) if depth else x) @ weights[layer + "weight"].T + weights[
            layer + "bias"
        ]
    return x


def inputs_of(kind: str, schema: Schema, table: Table, dtype: DTypeLike) -> Array:
    """[rows, inputs], as a model of that kind reads them."""
    return raw_inputs(schema, table) if kind == TREES else schema.encode(table, dtype)


def no_rows(schema: Schema) -> tuple[Array, Array]:
    """Empty outputs and labels, from which the shapes of the scores' counts follow."""
    classes = len(schema.target.classes)
    return np.zeros((0, classes or 1)), np.zeros(0, np.int64) if classes else np.zeros((0, 1))


def model_metadata(kind: str, schema: Schema | None, partial: bool = False) -> dict[str, str]:
    described: dict[str, Any] = {
        "format": FORMAT,
        "kind": kind,
        "schema": schema and schema.model_dump(mode="json"),
    }
    return {"covey": json.dumps(described | ({"partial": True} if partial else {}))}


def read_saved(path: Path) -> bytes:
    """`path` is a run folder or its model file."""
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(
            f"There is no model at {path}. Name the folder of a finished run, which at a site is "
            "HOME/runs/RUN."
        )
    saved = file.read_bytes()
    describe(saved, str(file))
    return saved


def is_part(path: Path) -> bool:
    """Whether it is one party's part of a vertical model."""
    return "part" in describe(read_saved(path), str(path))


def describe(saved: bytes, source: str) -> dict[str, Any]:
    try:
        safetensors.deserialize(saved)
        # The library gives the metadata only of a file; this is its documented layout.
        header = json.loads(saved[8 : 8 + int.from_bytes(saved[:8], "little")])
        described = dict(json.loads(header["__metadata__"]["covey"]))
        newer = described["format"] > FORMAT
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError):
        raise damaged(source) from None
    if newer:
        raise UserError(f"{source} was written by a newer Covey. Upgrade to open it.")
    return described


def damaged(source: str) -> UserError:
    return UserError(f"{source} is damaged, or not a Covey model. Copy it again.")


@dataclass(frozen=True)
class TableModel:
    kind: str
    schema: Schema
    saved: bytes = field(repr=False)  # the safetensors file
    partial: bool = False  # some layers were each site's own, and are untrained here

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(read_saved(path), str(path))

    @classmethod
    def parse(cls, saved: bytes, source: str = "The coordinator's model") -> Self:
        described = describe(saved, source)
        if "part" in described:
            raise UserError(f"{source} is one party's part of a vertical model, not a whole one.")
        if not described.get("schema"):
            raise UserError(f"{source} was trained on tensors, so it cannot read a table.")
        try:
            schema = Schema.model_validate(described["schema"])
            model = cls(str(described["kind"]), schema, saved, "partial" in described)
            whole = model.kind not in BUILT_IN_MODELS or model._layers_fit()
            whole = whole and (model.kind != TREES or bool(model.trees))
        except (KeyError, ValueError):
            whole = False
        if not whole:
            raise damaged(source)
        return model

    @cached_property
    def trees(self) -> Trees:
        return Trees.read(safetensors.numpy.load(self.saved), self.schema)

    def _layers_fit(self) -> bool:
        """Whether a built-in model's layers lead from the schema's inputs to its target."""
        weights, classes = safetensors.numpy.load(self.saved), len(self.schema.target.classes)
        if {(a.ndim, name.endswith("weight")) for name, a in weights.items()} != LAYER:
            return False
        outputs = dense_forward(weights, np.zeros((0, len(self.schema.inputs)))).shape[1]
        return outputs == classes or (outputs == 1 and classes <= 2)

    def forward(self, module: Any = None) -> Callable[[Array], Array]:
        """From inputs to outputs. `module` stands in for a model that was a Python object."""
        if self.partial:
            raise UserError(
                "This model lacks the layers that each site kept to itself. Name a site's own "
                f"model: in a simulated run, they are in the folder {OWN_MODELS}/."
            )
        if self.kind == TREES:
            return self.trees
        if self.kind in BUILT_IN_MODELS:
            return partial(dense_forward, safetensors.numpy.load(self.saved))
        from covey.learn import networks  # only the user's own models need PyTorch

        return partial(networks.forward(networks.rebuild(self, module)), {})

    def linear_coefficients(self, outputs: int | None = None) -> Array:
        """[outputs, inputs + 1], the intercept last. Two classes have one output or two."""
        weights = safetensors.numpy.load(self.saved)
        found = np.hstack([weights["weight"], weights["bias"][:, None]], dtype=np.float64)
        if outputs is None or outputs == len(found):
            return found
        return found[1:] - found[:1] if outputs == 1 else np.vstack([-found, found]) / 2

    def predict(
        self,
        path: str | Path,
        notice: Callable[[str], None] = lambda text: None,
        module: Any = None,
        **reading: Any,
    ) -> pl.DataFrame:
        """A row for each row of the file. `reading` overrides the settings of the same names."""
        table = read_inputs(self.schema.columns, Path(path), notice, reading)
        if empty := int(table.rows[-1] - table.rows[0]) + 1 - len(table):
            notice(f"{path}: {empty:,} rows hold no data, and get no prediction.")
        return spell_out(self._outputs(table, module), self.schema.target)

    def _outputs(self, table: Table, module: Any) -> Array:
        forward = self.forward(module)
        step = max(CHUNK // len(self.schema.inputs), 256)
        pieces = np.split(np.arange(len(table)), range(step, len(table), step))
        outputs = [
            forward(inputs_of(self.kind, self.schema, table.take(p), np.float64)) for p in pieces
        ]
        return np.concatenate(outputs, dtype=np.float64)
