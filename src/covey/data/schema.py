"""The schema that sites agree, and how it turns any table into the same matrix."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike
from pydantic import Field

from covey.core.errors import UserError
from covey.core.sections import Reading
from covey.core.values import Kind, Problem, Section
from covey.core.wire import Array
from covey.data.buckets import bucket_name, bucket_of
from covey.data.column import Column
from covey.data.table import Table
from covey.data.text import ANSWERS, TRUTHS, category_key, column_key

MISSING, UNKNOWN = -1, -2
MAX_VALUES = 1 << 30  # in one site's or party's matrix


class Feature(Section):
    name: str
    kind: Kind
    mean: float = 0.0
    std: float = 1.0
    categories: tuple[str, ...] = ()
    flags_missing: bool = False  # an extra input is 1 where the value is missing
    optional: bool = False  # some site lacks the column
    # Its categories are buckets, as under differential privacy.
    hashed: bool = Field(default=False, exclude_if=lambda hashed: not hashed)

    def codes(self, column: Column, match_case: bool) -> Array:
        return look_up(column, self.categories, match_case, self.hashed)

    @property
    def width(self) -> int:
        return (len(self.categories) if self.kind == "category" else 1) + self.flags_missing

    @property
    def inputs(self) -> list[str]:
        levels = [f"{self.name}={category}" for category in self.categories]
        own = levels if self.kind == "category" else [self.name]
        return own + [f"{self.name} is missing"] * self.flags_missing


class Target(Section):
    name: str
    problem: Problem
    classes: tuple[str, ...] = ()
    mean: float = 0.0
    std: float = 1.0


class Inputs(Section):
    """The columns that a model reads. A party with no labels has only these."""

    features: tuple[Feature, ...]
    reading: Reading

    @property
    def inputs(self) -> list[str]:
        return [name for feature in self.features for name in feature.inputs]

    def raw(self, table: Table) -> Array:
        """[features, rows], for trees: values or category numbers, and NaN where missing."""
        values = np.empty((len(self.features), len(table)))
        for row, feature in zip(values, self.features, strict=True):
            column = table.columns[column_key(feature.name)]
            if feature.kind == "category":
                codes = feature.codes(column, self.reading.match_case)
                row[:] = np.where(codes == MISSING, np.nan, codes)
            else:
                row[:] = column.values(feature.kind)
        return values

    def encode(self, table: Table, dtype: DTypeLike) -> Array:
        """[rows, inputs]. A missing number is the mean; a rare or new category is all zeros."""
        width = sum(feature.width for feature in self.features)
        matrix, start = np.zeros((len(table), width), dtype), 0
        for feature in self.features:
            column = table.columns.get(column_key(feature.name))
            if column is None:
                missing = np.ones(len(table), bool)
            elif feature.kind == "category":
                codes = feature.codes(column, self.reading.match_case)
                missing, known = codes == MISSING, np.flatnonzero(codes >= 0)
                matrix[known, start + codes[known]] = 1
            else:
                values = column.values(feature.kind)
                missing = np.isnan(values)
                matrix[:, start] = np.where(missing, 0, (values - feature.mean) / feature.std)
            start += feature.width
            if feature.flags_missing:
                matrix[:, start - 1] = missing
        return matrix


class Schema(Section):
    features: tuple[Feature, ...]
    target: Target
    reading: Reading

    @property
    def columns(self) -> Inputs:
        return Inputs.model_construct(features=self.features, reading=self.reading)

    @property
    def inputs(self) -> list[str]:
        return self.columns.inputs

    def encode(self, table: Table, dtype: DTypeLike) -> Array:
        return self.columns.encode(table, dtype)

    def labels(self, table: Table, dtype: DTypeLike) -> Array:
        """Class numbers, or the standardised target as [rows, 1]."""
        column, target = table.columns[column_key(self.target.name)], self.target
        if target.classes:
            return look_up(column, target.classes, self.reading.match_case)
        return ((column.values("number") - target.mean) / target.std).astype(dtype)[:, None]


def check_matrix(table: Table, inputs: int) -> None:
    if len(table) * inputs > MAX_VALUES:
        raise UserError(
            f"{table.source} gives {len(table):,} rows of {inputs:,} inputs, over the limit of "
            f"{MAX_VALUES:,} values. Put wide columns in data.ignore."
        )


def look_up(
    column: Column, categories: Sequence[str], match_case: bool, hashed: bool = False
) -> Array:
    """Each cell's index in `categories`, or MISSING or UNKNOWN."""
    index, (spellings, codes) = _places(tuple(categories), match_case, hashed), column.texts
    keys = [category_key(text, match_case) for text in spellings]
    places = [index.get(bucket_name(bucket_of(key)) if hashed else key, UNKNOWN) for key in keys]
    return np.array([*places, MISSING], np.int64)[codes]


@lru_cache(maxsize=1 << 10)  # every site asks
def _places(categories: tuple[str, ...], match_case: bool, hashed: bool) -> dict[str, int]:
    """By key. A yes and a no stand for their other spellings too."""
    index = {category_key(text, match_case): place for place, text in enumerate(categories)}
    for pair in () if match_case or hashed else ANSWERS:
        if set(pair) == set(index):
            return {word: index[pair[truth]] for word, truth in TRUTHS.items()}
    return index
