"""A trained model with its preprocessing, in one safetensors file that predicts anywhere."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from covey.core.errors import UserError
from covey.core.job import BUILT_IN_MODELS, Reading
from covey.core.wire import Array, Arrays
from covey.data.schema import Schema
from covey.data.table import Table, read_table
from covey.data.text import column_key
from covey.learn.metrics import log_probabilities

FORMAT = 1
MODEL_FILE = "model.safetensors"
CHUNK = 1 << 22  # values of the input matrix that are built at a time

Forward = Callable[[Arrays, Array], Array]  # weights, x → outputs


def dense_forward(weights: Arrays, x: Array) -> Array:
    """The built-in models, without the second or more that importing PyTorch takes."""
    layers = [name.removesuffix("weight") for name in weights if name.endswith("weight")]
    for depth, layer in enumerate(sorted(layers, key=lambda layer: (len(layer), layer))):
        x = (np.maximum(x, 0) if depth else x) @ weights[layer + "weight"].T + weights[
            layer + "bias"
        ]
    return x


def model_metadata(kind: str, schema: Schema | None) -> dict[str, str]:
    described = {
        "format": FORMAT,
        "kind": kind,
        "schema": schema and schema.model_dump(mode="json"),
    }
    return {"covey": json.dumps(described)}


def read_metadata(path: Path) -> tuple[Path, dict[str, Any]]:
    """`path` is a run folder or its model file."""
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"There is no model at {path}. Name the folder of a finished run.")
    try:
        with safe_open(file, "numpy") as opened:
            described = json.loads((opened.metadata() or {})["covey"])
    except (SafetensorError, KeyError, ValueError, OSError):
        raise UserError(f"{file} is damaged, or not a Covey model. Copy it again.") from None
    if described["format"] > FORMAT:
        raise UserError(f"{file} was written by a newer Covey. Upgrade to open it.")
    return file, described


@dataclass(frozen=True)
class TableModel:
    kind: str
    schema: Schema
    saved: bytes  # the safetensors file

    @classmethod
    def load(cls, path: Path) -> Self:
        file, described = read_metadata(path)
        if not described["schema"]:
            raise UserError(f"{file} was trained on tensors, so it cannot read a table.")
        return cls(described["kind"], Schema.model_validate(described["schema"]), file.read_bytes())

    def linear_coefficients(self, outputs: int | None = None) -> Array:
        """[outputs, inputs + 1], the intercept last. Two classes have one output or two."""
        weights = safetensors.numpy.load(self.saved)
        found = np.hstack([weights["weight"], weights["bias"][:, None]], dtype=np.float64)
        if outputs is None or outputs == len(found):
            return found
        return found[1:] - found[:1] if outputs == 1 else np.vstack([-found, found]) / 2

    def predict(
        self, path: Path, notice: Callable[[str], None], module: Any = None, **reading: Any
    ) -> pl.DataFrame:
        """A row for each row of the file. `reading` overrides the settings of the same names."""
        table, target = self._read(path, notice, reading), self.schema.target
        outputs = self._outputs(table, module)
        if not target.classes:
            return pl.DataFrame({"prediction": outputs[:, 0] * target.std + target.mean})
        probabilities = np.exp(log_probabilities(outputs))
        columns = {"prediction": pl.Series(target.classes)[probabilities.argmax(1)]}
        for label, column in zip(target.classes, probabilities.T, strict=True):
            columns[f"probability_{label}"] = pl.Series(column)
        return pl.DataFrame(columns)

    def _read(self, path: Path, notice: Callable[[str], None], overrides: dict[str, Any]) -> Table:
        features = {column_key(feature.name): feature for feature in self.schema.features}
        settings = self.schema.reading.model_dump()
        reading = Reading(**settings | {k: v for k, v in overrides.items() if v is not None})
        as_text = [key for key, feature in features.items() if feature.kind == "category"]
        table = read_table(path, features, reading, notice, features.__contains__, as_text)
        for key, feature in features.items():
            if not feature.optional or not table.columns:
                table.require(feature.name, "the model needs it")
            elif key not in table.columns:
                notice(f"{path} has no column {feature.name!r}; it counts as missing.")
        if not len(table):
            raise UserError(f"{path} has a header and no rows. Export it again.")
        if empty := int(table.rows[-1] - table.rows[0]) + 1 - len(table):
            notice(f"{path}: {empty:,} empty rows get no prediction.")
        return table

    def _outputs(self, table: Table, module: Any) -> Array:
        forward: Forward
        if self.kind in BUILT_IN_MODELS:
            weights, forward = safetensors.numpy.load(self.saved), dense_forward
        else:
            from covey.learn import networks  # only the user's own models need PyTorch

            weights, forward = {}, networks.forward(networks.rebuild(self, module))
        step = max(1, CHUNK // len(self.schema.inputs))
        pieces = np.split(np.arange(len(table)), range(step, len(table), step))
        outputs = [forward(weights, self.schema.encode(table.take(p), np.float64)) for p in pieces]
        return np.concatenate(outputs, dtype=np.float64)
