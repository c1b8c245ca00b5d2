"""The coordinator's side of agreeing a schema. It decides from totals alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.aggregate.tally.lead import Entry, Tally
from covey.aggregate.trust import robust
from covey.core.errors import UserError, listing
from covey.core.sections import Data
from covey.core.task import Query
from covey.core.values import Kind, Problem
from covey.core.wire import Array, Arrays
from covey.data import rules
from covey.data.column import FEWEST_ROWS
from covey.data.rules import declared_categories, declared_kind, reading_of
from covey.data.schema import Feature, Schema, Target
from covey.data.text import category_key, column_key
from covey.horizontal.schema.follow import FEWEST_SITES, HOLDS, KINDS, conflict_remedy


class Rows(NamedTuple):
    training: int
    held_out: int
    unlabelled: int
    other_label: int  # with a label that is not one of the classes


class Draft(NamedTuple):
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
            drafts.append(Draft(self.data.target, "number"))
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
            return rules.declared_classes(data)
        *votes, continuous = self._count("target", {}, len(KINDS) + 1)
        kind = "category" if declared_kind(data, name) == "category" else self._kind(name, votes)
        if rules.is_measured(data, kind, continuous):
            return ()
        tally = self._tally("classes")
        entries = tally.count()
        if not rules.are_classes(data, kind, [entry.count for entry in entries]):
            return ()
        common = [entry for entry in entries if entry.count >= FEWEST_ROWS]
        counts = dict(zip(tally.reveal(common), (entry.count for entry in common), strict=True))
        return rules.ordered_classes(data, rules.without_synonyms(data, counts))

    def _drafts(self) -> list[Draft]:
        sites = len(self.sums.plan.manifest.names)
        tally = self._tally("columns")
        entries = [entry for entry in tally.count() if entry.count >= min(FEWEST_SITES, sites)]
        holders = dict(zip(tally.reveal(entries), (e.count for e in entries), strict=True))
        names = sorted(holders, key=column_key)
        votes = self._count("kinds", {"columns": names}, len(names), len(KINDS) + 2)
        drafts = []
        for name, (*kinds, looks_like_id, named_id) in zip(names, votes, strict=True):
            if named_id or 2 * looks_like_id > holders[name]:
                self.notice(rules.left_out(name, rules.AN_ID))
            else:
                drafts.append(Draft(name, self._kind(name, kinds), holders[name] < sites))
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
        self, drafts: Sequence[Draft], classes: Sequence[str]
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

        def by_group(name: str, centres: list[float]) -> list[Arrays]:
            header = self._header(columns=columns, kinds=kinds, classes=classes, centres=centres)
            return [total.parts for total in self.sums.by_group(Query(name, header=header), parts)]

        if self.sums.plan.manifest.job.rule:
            first = by_group("means", [])
            centres = [
                robust.centre_of(first, p) if p in numeric else 0.0 for p in range(len(drafts))
            ]
            second, filled = by_group("spreads", centres), np.sum([t["filled"] for t in first], 0)
            found = {
                place: robust.moments(first, second, place, centres[place]) for place in numeric
            }
            means, variances = ({p: pair[k] for p, pair in found.items()} for k in (0, 1))
        else:
            filled, means = averages("means", [])
            _, variances = averages("spreads", [means.get(p, 0.0) for p in range(len(drafts))])
        stds = {place: variance**0.5 for place, variance in variances.items()}
        return filled, means, {p: std for p, std in stds.items() if rules.varies(means[p], std)}

    def _categories(
        self, drafts: Sequence[Draft], filled: Array, classes: Sequence[str]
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
            fewest = rules.category_floor(
                self.data, name, [e.count for e in entries], filled[place]
            )
            if fewest:
                kept += [entry for entry in entries if entry.count >= fewest]
            else:
                self.notice(rules.left_out(name, rules.FREE_TEXT))
        counts: dict[int, dict[str, int]] = {place: {} for place in asked}
        for entry, text in zip(kept, tally.reveal(kept), strict=True):
            counts[asked[entry.list]][text] = entry.count
        found |= {place: rules.without_synonyms(self.data, own) for place, own in counts.items()}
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
