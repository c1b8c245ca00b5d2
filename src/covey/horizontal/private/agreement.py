"""The coordinator's side of a schema under noise. It asks only what the job has not declared.

census     what each column holds, and the powers of two that its numbers lie between
spelling   the text of the target's common labels, by a vote on each letter
detail     finer ranges, and the common categories, known only by their buckets
moments    means, spreads and gaps, within those ranges
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.noising import PUBLIC
from covey.aggregate.sum import Sum
from covey.aggregate.tally.lead import Tally
from covey.core.errors import UserError, listing
from covey.core.sections import Data
from covey.core.task import Query
from covey.core.values import Problem
from covey.core.wire import Array
from covey.data import rules
from covey.data.buckets import WHOLE_NUMBERS, bucket_of
from covey.data.column import CODES
from covey.data.schema import Schema, Target
from covey.data.text import Notice, category_key, column_key
from covey.horizontal.private.drafts import COVERED, Draft, as_feature, refined, rough
from covey.horizontal.private.faint import likeliest_rows
from covey.horizontal.private.foresight import foresee
from covey.horizontal.private.histograms import (
    FALSE_TEXTS,
    LETTERS,
    Ask,
    Asked,
    stands_out,
)
from covey.horizontal.private.spelling import readings
from covey.horizontal.schema.follow import FEWEST_SITES
from covey.horizontal.schema.lead import Rows
from covey.privacy.spending import Stage

TARGET_SHARE = 0.2  # of the census, for each of the target's two histograms
MOST_SPELLED = 100
LEAST_LABEL = 2.75  # deviations
DECLARE = "Declare it under [data.ranges] or [data.categories], or raise privacy.epsilon."


@dataclass(frozen=True)
class NoisyAgreement:
    sums: Sum
    data: Data
    notice: Notice

    def agree(self) -> tuple[Schema, float]:
        """The schema, and the noisy number of units that train."""
        data, drafts, (target, classes) = self.data, self._drafts(), self._target()
        seeks_classes = not classes and not target.ends and data.problem != "regression"
        open_ = [d for d in (*drafts, *[target] * (not classes)) if not d.settled]
        wanted: dict[Stage, bool] = {
            "census": bool(open_),
            "spelling": seeks_classes,
            "detail": any(draft != target or not seeks_classes for draft in open_),
        }
        stages: list[Stage] = ["moments", "evaluate", *(stage for stage in wanted if wanted[stage])]
        declare(self.sums, stages)
        found, labels = self._census(open_, target if seeks_classes else None)
        target = found.pop(target.name, target)
        classes = classes or (self._classes(*labels, target) if labels else ())
        if not classes:
            if (
                target.kind != "number"
                or not target.ends
                or target.doubtful
                or data.problem not in (None, "regression")
            ):
                raise UserError(
                    f"Under this much noise, too little shows of the target {target.name!r}. List "
                    "its labels in data.classes or its range under [data.ranges], or raise "
                    "privacy.epsilon."
                )
            if target.name in {draft.name for draft in open_}:
                found[target.name] = target
        found |= self._detail(list(found.values())) if "detail" in stages else {}
        drafts = [found.get(draft.name, draft) for draft in drafts]
        for draft in (draft for draft in drafts if not draft.settled):
            self.notice(
                f"Column {draft.name!r} is left out: too little of it shows through the noise. "
                f"{DECLARE}"
            )
        if cramped := [draft.name for draft in drafts if draft.cramped]:
            self.notice(
                f"The values of {listing(cramped)} lie too close together, for their size, to be "
                "scaled well under noise. If they matter, give tight ends under [data.ranges]."
            )
        return self._describe(
            [d for d in drafts if d.settled], found.get(target.name, target), classes
        )

    def _drafts(self) -> list[Draft]:
        self.sums.share_key()
        sites, tally = len(self.sums.plan.manifest.names), Tally(self.sums, PUBLIC, {}, set())
        entries = [entry for entry in tally.count() if entry.count >= min(FEWEST_SITES, sites)]
        named = sorted(
            zip(tally.reveal(entries), entries, strict=True), key=lambda pair: column_key(pair[0])
        )
        return [
            replace(self._declared(name), optional=entry.count < sites) for name, entry in named
        ]

    def _target(self) -> tuple[Draft, tuple[str, ...]]:
        """What the job says of it, and its classes if those are listed."""
        data, target = self.data, self._declared(self.data.target)
        if data.classes:
            return target, rules.declared_classes(data)
        if data.problem == "regression":
            return replace(target, kind="number", categories=()), ()
        if len(target.categories) > 1:
            return target, rules.ordered_classes(data, target.categories)
        return replace(target, categories=(), ends=None if data.problem else target.ends), ()

    def _declared(self, name: str) -> Draft:
        texts = rules.declared_categories(self.data, name)
        ordered = sorted(texts, key=lambda text: category_key(text, self.data.match_case))
        return Draft(
            name,
            rules.declared_kind(self.data, name),
            rules.declared_range(self.data, name),
            tuple(ordered),
        )

    def _census(
        self, drafts: Sequence[Draft], target: Draft | None
    ) -> tuple[dict[str, Draft], tuple[Array, float, float] | None]:
        """Kinds and rough ranges; and the target's buckets, their deviation and its rows."""
        if not drafts:
            return {}, None
        heavy = max(1.0, TARGET_SHARE * len(drafts))
        asks = [d.ask("census", heavy if d.name == self.data.target else 1.0) for d in drafts]
        answers = self._ask("census", asks + ([target.ask("buckets", 2 * heavy)] if target else []))
        rows = likeliest_rows(answers[: len(drafts)])
        found = {
            d.name: rough(d, *answer, rows) for d, answer in zip(drafts, answers, strict=False)
        }
        if not target:
            return found, None
        census, deviation = answers[-2]
        return found, (*answers[-1], census[stands_out(census, deviation)].sum())

    def _classes(
        self, counts: Array, deviation: float, rows: float, target: Draft
    ) -> tuple[str, ...]:
        common = stands_out(counts, deviation, FALSE_TEXTS)  # a false text will fail to be spelled
        common[:WHOLE_NUMBERS] = stands_out(counts[:WHOLE_NUMBERS], deviation)
        if common.sum() < 2:
            common[_likely_labels(counts / deviation, target.kind != "number")] = True
        buckets = np.flatnonzero(common)
        doubt = 4 * deviation * (3 * len(buckets)) ** 0.5  # of both counts, the census's the larger
        few = 0 < len(buckets) <= CODES and counts[buckets].sum() >= COVERED * rows - doubt
        if target.kind == "number" and not self.data.problem and not few:
            return ()
        texts = [int(bucket) for bucket in buckets if bucket >= WHOLE_NUMBERS]
        labels = [str(bucket) for bucket in buckets if bucket < WHOLE_NUMBERS]
        labels += self._spell(texts, counts) if 0 < len(texts) <= MOST_SPELLED else []
        named = [bucket_of(category_key(label, self.data.match_case)) for label in labels]
        if len(labels) < 2 or counts[named].sum() < COVERED * counts[buckets].sum():
            raise UserError(
                f"Under this much noise, the labels of {target.name!r} cannot be made out. List "
                "them in data.classes, or its range under [data.ranges] if it is a measure."
            )
        self.notice(
            f"The classes that show through the noise are {listing(labels, 20)}. Rows with rarer "
            "labels are left out; to be sure of them, list the labels in data.classes."
        )
        return rules.ordered_classes(self.data, labels)

    def _spell(self, buckets: list[int], counts: Array) -> list[str]:
        """Those whose letters give back their bucket."""
        asked, case = Asked(spell=tuple(buckets)), self.data.match_case
        votes, deviation = ask_for(self.sums, "spelling", asked, len(buckets) * LETTERS * 256)
        labels = []
        for bucket, own in zip(buckets, votes.reshape(-1, LETTERS, 256), strict=True):
            texts = readings(own, deviation, counts[bucket])
            labels += [t for t in texts if bucket_of(category_key(t, case)) == bucket][:1]
        return labels

    def _detail(self, drafts: Sequence[Draft]) -> dict[str, Draft]:
        drafts = [draft for draft in drafts if draft.kind == "category" or draft.ends]
        asks = [draft.ask("buckets" if draft.kind == "category" else "slices") for draft in drafts]
        answers = self._ask("detail", asks) if asks else []
        return {
            draft.name: refined(draft, *answer)
            for draft, answer in zip(drafts, answers, strict=True)
        }

    def _describe(
        self, drafts: list[Draft], target: Draft, classes: tuple[str, ...]
    ) -> tuple[Schema, float]:
        if not drafts:
            raise UserError(
                f"No column is left to predict {target.name!r} from. See the notices for those "
                "left out."
            )
        everyone = Draft(target.name, "category").ask("moments", max(1.0, len(drafts) / 10))
        asks = [draft.ask("moments") for draft in (*drafts, *[target] * (not classes))]
        *answers, ((units,), _) = self._ask("moments", [*asks, everyone])
        units = max(float(units), 1.0)
        features = [
            as_feature(d, *answer, units)
            for d, answer in zip((*drafts, target), answers, strict=False)
        ]
        problem: Problem = "multiclass" if len(classes) > 2 else "binary"
        described = Target(name=self.data.target, problem=problem, classes=classes)
        if not classes:
            own = features.pop()
            described = Target(name=own.name, problem="regression", mean=own.mean, std=own.std)
        reading = rules.reading_of(self.data)
        return Schema(features=tuple(features), target=described, reading=reading), units

    def _ask(self, stage: Stage, asks: Sequence[Ask]) -> list[tuple[Array, float]]:
        """Each histogram in units, with the deviation of its noise."""
        asked, sizes = Asked(asks=tuple(asks)), [ask.size for ask in asks]
        counts, deviation = ask_for(self.sums, stage, asked, sum(sizes))
        pieces = np.split(counts, np.cumsum(sizes)[:-1])
        return [
            (piece / scale, deviation / scale)
            for piece, scale in zip(pieces, asked.scales, strict=True)
        ]


def agree_under_noise(sums: Sum, inherited: Schema | None, notice: Notice) -> tuple[Schema, Rows]:
    """Rows are counted in units, and the held-out ones only when they are scored."""
    job = sums.plan.manifest.job
    if not job.boosts:
        foresee(sums.plan)
    if inherited:
        declare(sums, ["rows", "evaluate"])
        schema, units = inherited, count_units(sums)
    else:
        schema, units = NoisyAgreement(sums, job.table, notice).agree()
    sums.preamble["agreed"] = schema.model_dump(mode="json")
    if job.boosts:
        sums.preamble["batches"] = 1
    return schema, Rows(round(units), 0, 0, 0)


def _likely_labels(deviations: Array, texts: bool) -> Array:
    """Classes are at least two, so where fewer stand out, the best two need less proof.

    Few bins can then be excused: the smallest numbers, and texts, which must still be spelled.
    """
    rank = np.arange(len(deviations))
    chances = np.where(rank < WHOLE_NUMBERS, 1 / (rank + 1) / (rank + 2), 0.01 * texts)
    best = np.argsort(-(np.maximum(deviations, 0) ** 2) / 2 - np.log(chances + 1e-300))[:2]
    return best if (chances[best] > 0).all() and deviations[best].min() > LEAST_LABEL else best[:0]


def declare(sums: Sum, stages: Sequence[Stage]) -> None:
    sums.preamble["stages"] = sorted(stages)


def count_units(sums: Sum) -> float:
    return max(float(ask_for(sums, "rows", Asked(), 1)[0][0]), 1.0)


def ask_for(sums: Sum, stage: Stage, asked: Asked, size: int) -> tuple[Array, float]:
    query = Query(stage, header={"asked": asked.model_dump(mode="json")})
    total = sums.total(query, {"counts": Part("statistic", (size,))})
    return total.parts["counts"].astype(np.float64), total.deviation
