"""What becomes a class, a category or an input, whether sites agree it or one party decides."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from covey.core.errors import UserError, listing
from covey.core.sections import Data, Reading
from covey.core.values import Kind
from covey.data.column import CODES, FEWEST_ROWS, Column
from covey.data.text import ANSWERS, TRUTHS, category_key, column_key, natural_order

MAX_TEXTS = 1000  # that a site counts for one column, the commonest first
MAX_CATEGORIES = 250  # of a column; rarer ones count as none
AN_ID, FREE_TEXT = "it looks like an id or free text", "few of its texts repeat"

Settings = TypeVar("Settings", bound=Reading)


def declared_kind(data: Data, name: str) -> Kind | None:
    if not (data.ranges or data.columns or data.categories):
        return None
    declared = tuple(data.ranges), tuple(data.columns.items()), tuple(data.categories)
    return _declared_kinds(*declared).get(column_key(name))


@lru_cache(maxsize=16)  # every site asks, for every column
def _declared_kinds(
    ranges: tuple[str, ...], columns: tuple[tuple[str, Kind], ...], categories: tuple[str, ...]
) -> dict[str, Kind]:
    kinds: dict[str, Kind] = {column_key(column): "number" for column in ranges}
    kinds |= {column_key(column): kind for column, kind in columns}
    return kinds | {column_key(column): "category" for column in categories}


def declared_categories(data: Data, name: str) -> tuple[str, ...]:
    return next((c for n, c in data.categories.items() if column_key(n) == column_key(name)), ())


def declared_range(data: Data, name: str) -> tuple[float, float] | None:
    return next((r for n, r in data.ranges.items() if column_key(n) == column_key(name)), None)


def reading_of(data: Data) -> Reading:
    return Reading(**data.model_dump(include=set(Reading.model_fields)))


def overridden(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """With what a file's holder says of how it is saved. None says nothing."""
    stated = {name: value for name, value in overrides.items() if value is not None}
    try:
        checked = Reading(**stated)
    except ValidationError as error:
        raise UserError(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
    return settings.model_copy(update={name: getattr(checked, name) for name in stated})


def kind_of(data: Data, column: Column) -> Kind | None:
    """None where the column holds nothing that tells."""
    if column.kind and (declared := declared_kind(data, column.name)):
        return declared
    return None if column.only_placeholders else column.kind


def left_out(name: str, why: str) -> str:
    return f"Column {name!r} is left out: {why}. To keep it, declare it under [data.columns]."


def varies(mean: float, std: float) -> bool:
    """A constant column's spread is rounding error, which must not be blown up to 1."""
    return std > 1e-14 * abs(mean)


def category_floor(data: Data, name: str, counts: Sequence[int], filled: int) -> int | None:
    """The fewest rows that make a text a category, or None if the column is free text.

    The cut is by count and not by rank, since the order of ties may depend on a secret key.
    """
    ranked = sorted(counts, reverse=True)
    fewest = max(ranked[MAX_CATEGORIES] + 1 if len(ranked) > MAX_CATEGORIES else 0, FEWEST_ROWS)
    covered = sum(count for count in counts if count >= fewest)
    return fewest if covered and (2 * covered >= filled or declared_kind(data, name)) else None


def without_synonyms(data: Data, counts: Mapping[str, int]) -> list[str]:
    """Where some sites write no and yes, and the rest N and Y, the commonest pair.

    A small site may have too few Y to show. But a lone letter or digit could be any code, so it
    must be the initial of a word in a whole pair.
    """
    texts = {category_key(text, False): text for text in counts}
    pairs = [pair for pair in ANSWERS if set(pair) <= set(texts)]
    known = {form for pair in pairs for word in pair for form in (word, word[0])}
    known |= {word for word in TRUTHS if len(word) > 1 or not word.isascii()}
    if data.match_case or not pairs or not set(texts) <= known & set(TRUTHS):
        return list(counts)
    spelled = ([texts[word] for word in pair] for pair in pairs)
    return max(spelled, key=lambda pair: sum(counts[text] for text in pair))


def is_continuous(data: Data, target: Column) -> bool:
    if data.problem != "regression" and target.kind != "number":
        return False
    distinct = np.unique(target.values("number"))
    return len(distinct) > (2 if (distinct % 1).any() else CODES)


def is_measured(data: Data, kind: Kind, continuous: bool) -> bool:
    """Whether the job is a regression, as far as can be told without counting labels."""
    if kind == "date":
        raise UserError(
            f"The target {data.target!r} holds dates. Predict a number of days instead."
        )
    return data.problem == "regression" or bool(
        kind == "number" and not data.problem and continuous
    )


def are_classes(data: Data, kind: Kind, counts: Sequence[int]) -> bool:
    """Whether labels with these counts of rows are classes. Otherwise they are numbers."""
    common = [count for count in counts if count >= FEWEST_ROWS]
    # Whole numbers that trail off into rare values are counts rather than classes.
    few = CODES if len(common) == len(counts) else CODES // 2
    codes = len(counts) <= few and sum(common) >= 0.9 * sum(counts)
    if kind == "number" and not data.problem and len(counts) > 2 and not codes:
        return False
    if len(counts) >= MAX_TEXTS or 2 * sum(common) < sum(counts) or len(common) < 2:
        raise UserError(
            f"The target {data.target!r} has {len(counts):,} different values, and {len(common):,} "
            f"of them in {FEWEST_ROWS} rows or more. Classifying needs from 2 to "
            f"{MAX_TEXTS - 1} classes. Check data.target, or list them in data.classes."
        )
    return True


def declared_classes(data: Data) -> tuple[str, ...]:
    classes = data.classes or ()
    if len({category_key(label, data.match_case) for label in classes}) < len(classes):
        raise UserError("data.classes lists a class twice. Remove the repeat.")
    return _checked(data, classes)


def ordered_classes(data: Data, labels: Sequence[str]) -> tuple[str, ...]:
    return _checked(
        data, sorted(labels, key=lambda label: natural_order(category_key(label, data.match_case)))
    )


def _checked(data: Data, classes: Sequence[str]) -> tuple[str, ...]:
    if data.problem == "binary" and len(classes) != 2:
        raise UserError(
            f"data.problem is 'binary', but {data.target!r} has the classes "
            f"{listing(classes)}. Remove data.problem, or list two in data.classes."
        )
    return tuple(classes)
