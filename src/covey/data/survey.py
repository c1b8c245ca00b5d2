"""One party's own schema, from its own table alone."""

from collections import Counter

import numpy as np

from covey.core.sections import Data
from covey.core.wire import Array
from covey.data import rules
from covey.data.column import FEWEST_ROWS, Column
from covey.data.schema import Feature, Inputs
from covey.data.table import Table
from covey.data.text import Notice, category_key


def survey_inputs(table: Table, rows: Array, data: Data, notice: Notice) -> Inputs:
    """The whole table tells what each column holds, and `rows` give its statistics."""
    features = []
    for _, column in sorted(table.columns.items()):
        found = _feature(column, rows, data)
        if isinstance(found, str):
            notice(f"{table.source}: {found}")
        else:
            features.append(found)
    return Inputs(features=tuple(features), reading=rules.reading_of(data))


def survey_classes(target: Column, data: Data, fewest: int) -> tuple[str, ...]:
    """The labels that `fewest` rows hold, in order; or none for a regression."""
    if data.classes:
        return rules.declared_classes(data)
    kind = rules.kind_of(data, target) or "category"
    if rules.is_measured(data, kind, rules.is_continuous(data, target)):
        return ()
    counts = _count(target, np.arange(len(target.rows)), data)
    if not rules.are_classes(data, kind, list(counts.values())):
        return ()
    common = {text: count for text, count in counts.items() if count >= fewest}
    return rules.ordered_classes(data, rules.without_synonyms(data, common))


def _feature(column: Column, rows: Array, data: Data) -> Feature | str:
    """Or why the column is left out."""
    name, kind = column.name, rules.kind_of(data, column)
    if not rules.declared_kind(data, name) and column.looks_like_an_id():
        return rules.left_out(name, rules.AN_ID)
    if kind == "category":
        counts = _count(column, rows, data)
        texts, filled = rules.declared_categories(data, name), counts.total()
        if not texts:
            if not (fewest := rules.category_floor(data, name, list(counts.values()), filled)):
                return rules.left_out(name, rules.FREE_TEXT)
            common = {text: count for text, count in counts.items() if count >= fewest}
            texts = tuple(rules.without_synonyms(data, common))
        ordered = sorted(texts, key=lambda text: category_key(text, data.match_case))
        gaps = len(rows) - filled >= FEWEST_ROWS
        return Feature(name=name, kind=kind, categories=tuple(ordered), flags_missing=gaps)
    values = column.values(kind)[rows] if kind else np.zeros(0)
    if not kind or not len(values := values[~np.isnan(values)]):
        return f"Column {name!r} is left out: it is empty in the rows that train."
    mean, std, gaps = values.mean(), values.std(), len(rows) - len(values) >= FEWEST_ROWS
    std = std if rules.varies(mean, std) else 1.0
    return Feature(name=name, kind=kind, mean=mean, std=std, flags_missing=gaps)


def _count(column: Column, rows: Array, data: Data) -> Counter[str]:
    """Rows by category, under each one's commonest spelling."""
    counts, spellings = Counter[str](), dict[str, str]()
    for text, count in sorted(column.count_texts(rows).items(), key=lambda p: (-p[1], p[0])):
        counts[spellings.setdefault(category_key(text, data.match_case), text)] += count
    return counts
