"""The two ends of a prediction: reading a new file for a model, and spelling out its outputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from covey.core.errors import UserError
from covey.core.wire import Array
from covey.data.rules import overridden
from covey.data.schema import UNKNOWN, Inputs, Target
from covey.data.table import Table, read_table
from covey.data.text import Notice, column_key
from covey.learn.metrics import log_probabilities


def read_inputs(
    inputs: Inputs,
    path: Path,
    notice: Notice,
    overrides: Mapping[str, Any],
    ids: Sequence[str] = (),
) -> Table:
    """The model's columns and the `ids`. `overrides` replace the settings of the same names."""
    features = {column_key(feature.name): feature for feature in inputs.features}
    reading = overridden(inputs.reading, overrides)
    as_text = {key for key, feature in features.items() if feature.kind == "category"}
    as_text |= set(map(column_key, ids))
    wanted = {*features, *as_text}
    table = read_table(path, wanted, reading, notice, wanted.__contains__, as_text)
    for key, feature in features.items():
        if not feature.optional or not table.columns:
            table.require(feature.name, "the model needs it")
        elif key not in table.columns:
            notice(f"{path} has no column {feature.name!r}; it counts as missing.")
        if feature.categories and (column := table.columns.get(key)):
            new = feature.codes(column, reading.match_case) == UNKNOWN
            if new.any():
                notice(
                    f"{path}: in {new.sum():,} rows, {column.name!r} is rare or new, "
                    f"such as {column.cells[int(new.argmax())]!r}. It counts as none."
                )
    if not len(table):
        raise UserError(f"{path} has a header and no rows. Export it again.")
    return table


def spell_out(outputs: Array, target: Target) -> pl.DataFrame:
    if not target.classes:
        return pl.DataFrame({"prediction": outputs[:, 0] * target.std + target.mean})
    probabilities = np.exp(log_probabilities(outputs))
    columns = {"prediction": pl.Series(target.classes)[probabilities.argmax(1)]}
    for label, column in zip(target.classes, probabilities.T, strict=True):
        columns[f"probability_{label}"] = pl.Series(column)
    return pl.DataFrame(columns)
