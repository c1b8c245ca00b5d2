"""The coordinator's side of agreeing a schema. It decides from totals alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.aggregate.tally.lead import Entry, Tally
from covey.core.errors import UserError, listing
from covey.core.job import Data, Kind, Problem
from covey.core.task import Query
from covey.core.wire import Array
from covey.data.column import CODES, FEWEST_ROWS
from covey.data.schema import Feature, Schema, Target
from covey.data.text import category_key, column_key, natural_order
from covey.horizontal.schema.follow import FEWEST_SITES, HOLDS, KINDS, MAX_TEXTS, conflict_remedy
from covey.horizontal.schema.vetting import declared_categories, declared_kind, reading_of

MAX_CATEGORIES = 250  # of a column; rarer ones count as none
KEEP_IT = "To keep it, declare it under [data.columns]."


class Rows(NamedTuple):
    training: int
    held_out: int
    unlabelled: int
    other_label: int  # with a label that is not one of the classes


class _Draft(NamedTuple):
    name: str
    kind: Kind
    optional: bool = False


@dataclass(frozen=True)
class Agreement:
    sums: Sum
    data: Data
    notice: Callable[[str], None]
    proofs: set[str] = field(default_factory=set)  # that the texts in the schema are common

    def agree(self) -> tuple[Schema, Rows]:
        self.sums.share_key()
        classes = self._classes()
        rows = self._count_rows(classes)
        drafts = self._drafts()
        if not classes:
            drafts.append(_Draft(self.data.target, "number"))
        filled, means, stds = self._moments(drafts, classes)
        categories = self._categories(drafts, filled, classes)
        features = [
            Feature(
                **draft._asdict(),
                mean=means.get(place, 0.0),
                std=stds.get(place, 1.0),
                categories=categories.get(place, ()),
                flags_missing=bool(rows.training - filled[place] >= FEWEST_ROWS),
            )
            for place, draft in enumerate(drafts)
            if draft.kind != "category" or place in categories
        ]
        problem: Problem = "multiclass" if len(classes) > 2 else "binary"
        target = Target(name=self.data.target, problem=problem, classes=classes)
        if not classes:
            own = features.pop()
            target = Target(name=own.name, problem="regression", mean=own.mean, std=own.std)
        if not features:
            raise UserError(
                f"No column is left to predict {self.data.target!r} from. Give the columns the "
                "same names at every site, and see the notices for those left out."
            )
        return Schema(features=tuple(features), target=target, reading=reading_of(self.data)), rows

    def inherit(self, schema: Schema) -> tuple[Schema, Rows]:
        """Checks that the sites' tables fit the schema of an earlier model."""
        self.sums.share_key()
        rows = self._count_rows(schema.target.classes)
        if rows.other_label >= FEWEST_ROWS and not self.data.classes:
            raise UserError(
                f"{rows.other_label:,} rows have a label that the model in training.start_from "
                f"lacks; it knows {listing(schema.target.classes)}. Train afresh, or set "
                "data.classes to those to leave the rows out."
            )
        names = [feature.name for feature in schema.features]
        fewest = min(FEWEST_SITES, len(self.sums.plan.manifest.names))
        votes = self._count("kinds", {"columns": names}, len(names), len(KINDS) + 2)
        holders = votes[:, : len(KINDS)].sum(1)
        for feature, kinds, count in zip(schema.features, votes, holders, strict=True):
            if kinds[KINDS.index(feature.kind)] < count:
                self._find_the_odd_site(feature.name, feature.kind)
        if lacking := [name for name, count in zip(names, holders, strict=True) if count < fewest]:
            raise UserError(
                f"The model in training.start_from needs {listing(lacking)}, which fewer than "
                f"{fewest} sites hold. Add the columns, or remove start_from."
            )
        return schema, rows

    def _count_rows(self, classes: Sequence[str]) -> Rows:
        rows = Rows(*self._count("rows", {"classes": classes}, 4).tolist())
        if rows.unlabelled:
            self.notice(f"{rows.unlabelled:,} rows with no {self.data.target!r} are left out.")
        if rows.other_label:
            self.notice(
                f"{rows.other_label:,} rows are left out: their label is none of the classes "
                f"{listing(classes)}. A label needs {FEWEST_ROWS} rows, or a place in data.classes."
            )
        if not rows.training:
            raise UserError(f"No row has one of the classes {listing(classes)} as its label.")
        return rows

    def _classes(self) -> tuple[str, ...]:
        """The labels in order, or none for a regression."""
        data, name = self.data, self.data.target
        if data.classes:
            if len({category_key(c, data.match_case) for c in data.classes}) < len(data.classes):
                raise UserError("data.classes lists a class twice. Remove the repeat.")
            return self._checked(data.classes)
        *votes, continuous = self._count("target", {}, len(KINDS) + 1)
        kind = "category" if declared_kind(data, name) == "category" else self._kind(name, votes)
        if kind == "date":
            raise UserError(f"The target {name!r} holds dates. Predict a number of days instead.")
        free = kind == "number" and data.problem is None
        if data.problem == "regression" or (free and continuous):
            return ()
        tally = self._tally("classes")
        entries = tally.count()
        common = [entry for entry in entries if entry.count >= FEWEST_ROWS]
        # Whole numbers that trail off into rare values are counts rather than classes.
        few = CODES if len(common) == len(entries) else CODES // 2
        codes = len(entries) <= few and _rows(common) >= 0.9 * _rows(entries)
        if free and len(entries) > 2 and not codes:
            return ()
        if len(entries) >= MAX_TEXTS or 2 * _rows(common) < _rows(entries) or len(common) < 2:
            raise UserError(
                f"The target {name!r} has {len(entries):,} different values, and {len(common):,} "
                f"of them in {FEWEST_ROWS} rows or more. Classifying needs from 2 to "
                f"{MAX_TEXTS - 1} classes. Check data.target, or list them in data.classes."
            )
        labels = tally.reveal(common)
        keys = {label: category_key(label, data.match_case) for label in labels}
        return self._checked(sorted(labels, key=lambda label: natural_order(keys[label])))

    def _checked(self, classes: Sequence[str]) -> tuple[str, ...]:
        if self.data.problem == "binary" and len(classes) != 2:
            raise UserError(
                f"data.problem is 'binary', but {self.data.target!r} has the classes "
                f"{listing(classes)}. Remove data.problem, or list two in data.classes."
            )
        return tuple(classes)

    def _drafts(self) -> list[_Draft]:
        sites = len(self.sums.plan.manifest.names)
        tally = self._tally("columns")
        entries = [entry for entry in tally.count() if entry.count >= min(FEWEST_SITES, sites)]
        holders = dict(zip(tally.reveal(entries), (e.count for e in entries), strict=True))
        names = sorted(holders, key=column_key)
        votes = self._count("kinds", {"columns": names}, len(names), len(KINDS) + 2)
        drafts = []
        for name, (*kinds, looks_like_id, named_id) in zip(names, votes, strict=True):
            if named_id or 2 * looks_like_id > holders[name]:
                self.notice(
                    f"Column {name!r} is left out: it looks like an id or free text. {KEEP_IT}"
                )
            else:
                drafts.append(_Draft(name, self._kind(name, kinds), holders[name] < sites))
        return drafts

    def _kind(self, name: str, votes: Sequence[int]) -> Kind:
        if np.count_nonzero(votes) > 1:
            self._find_the_odd_site(name, KINDS[np.argmax(votes)])
        return KINDS[np.argmax(votes)] if any(votes) else "category"

    def _find_the_odd_site(self, name: str, usual: Kind) -> NoReturn:
        """Totals cannot say which sites differ, so those sites tell their own operators."""
        self._count("conflict", {"columns": [name], "kinds": [usual]}, 1)
        raise UserError(
            f"Column {name!r} does not hold {HOLDS[usual]} at every site; those that differ have "
            f"been told. {conflict_remedy(name)}"
        )

    def _moments(
        self, drafts: Sequence[_Draft], classes: Sequence[str]
    ) -> tuple[Array, dict[int, float], dict[int, float]]:
        """Each column's filled cells in training rows; then means and deviations, by place."""
        numeric = [place for place, draft in enumerate(drafts) if draft.kind != "category"]
        parts = {str(place): Part("statistic") for place in numeric}
        parts["filled"] = Part("count", (len(drafts),))

        columns, kinds = [draft.name for draft in drafts], [draft.kind for draft in drafts]

        def averages(name: str, centres: list[float]) -> tuple[Array, dict[int, float]]:
            header = self._header(columns=columns, kinds=kinds, classes=classes, centres=centres)
            total = self.sums.total(Query(name, header=header), parts).parts
            filled = total["filled"]
            return filled, {p: float(total[str(p)] / max(filled[p], 1)) for p in numeric}

        filled, means = averages("means", [])
        _, variances = averages("spreads", [means.get(place, 0.0) for place in range(len(drafts))])
        stds = {place: variance**0.5 for place, variance in variances.items()}
        # A constant column's spread is rounding error, which must not be blown up to 1.
        return filled, means, {p: std for p, std in stds.items() if std > 1e-14 * abs(means[p])}

    def _categories(
        self, drafts: Sequence[_Draft], filled: Array, classes: Sequence[str]
    ) -> dict[int, tuple[str, ...]]:
        texts = [place for place, draft in enumerate(drafts) if draft.kind == "category"]
        found = {p: list(declared_categories(self.data, drafts[p].name)) for p in texts}
        asked = [place for place in texts if not found[place]]
        names = [drafts[place].name for place in asked]
        tally = self._tally("categories", columns=names, classes=classes)
        lists: list[list[Entry]] = [[] for _ in asked]
        for entry in tally.count() if asked else ():
            lists[entry.list].append(entry)
        kept = []
        for place, name, entries in zip(asked, names, lists, strict=True):
            common = _commonest(entries)
            if common and (2 * _rows(common) >= filled[place] or declared_kind(self.data, name)):
                kept += common
            else:
                self.notice(f"Column {name!r} is left out: few of its texts repeat. {KEEP_IT}")
        for entry, text in zip(kept, tally.reveal(kept), strict=True):
            found[asked[entry.list]].append(text)
        return {
            place: tuple(sorted(texts, key=lambda text: category_key(text, self.data.match_case)))
            for place, texts in found.items()
            if texts
        }

    def _count(self, name: str, header: dict[str, Any], *shape: int) -> Array:
        query = Query(name, header=self._header(**header))
        return self.sums.total(query, {"counts": Part("count", shape)}).parts["counts"]

    def _tally(self, name: str, **header: Any) -> Tally:
        return Tally(self.sums, name, self._header(**header), self.proofs)

    def _header(self, **fields: Any) -> dict[str, Any]:
        return fields | {"proofs": sorted(self.proofs)}


def _commonest(entries: Sequence[Entry]) -> list[Entry]:
    """Cut by count and not by rank, since the order of ties depends on the secret key."""
    counts = sorted((entry.count for entry in entries), reverse=True)
    fewest = counts[MAX_CATEGORIES] + 1 if len(counts) > MAX_CATEGORIES else 0
    return [entry for entry in entries if entry.count >= max(fewest, FEWEST_ROWS)]


def _rows(entries: Sequence[Entry]) -> int:
    return sum(entry.count for entry in entries)
