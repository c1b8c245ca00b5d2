"""A trained model's scores beside those of its rivals, and what it relies on."""

import math
from collections import Counter
from collections.abc import Iterator

from covey.report.course import Course, Scores
from covey.report.plots import bars
from covey.report.results import counted_unit
from covey.report.story import Section, Table, Tile
from covey.report.terminal import LABELS
from covey.report.units import figure

FEDERATED = "Federated"
# The first of these that a run has is its headline. With each, what it means.
MEANINGS = {
    "accuracy": "Accuracy is the share of right answers.",
    "rmse": "RMSE is the typical error, in the target's units; lower is better.",
    "return": "Return is the mean reward of an episode.",
    "auc": "AUC is 0.5 for a random ranking and 1 for a perfect one.",
    "r2": "R² is the share of the variance that is explained.",
}
MOST_INPUTS = 12


def tiles(course: Course) -> list[Tile]:
    found = course.metrics
    names = [name for name in MEANINGS if name in found] or list(found)
    return [Tile(spelled(name, found[name]), LABELS.get(name, name)) for name in names[:2]]


def spelled(score: str, value: float) -> str:
    return f"{value:.1%}" if score == "accuracy" and 0 <= value <= 1 else figure(value)


def result(course: Course) -> Iterator[Section]:
    if not (found := course.metrics):
        yield Section("How good it is", ["The model was not scored."])
    elif rivals := dict(_rivals(course)):
        scored = {FEDERATED: found} | rivals
        main = next((name for name in MEANINGS if name in found), next(iter(found)))
        label, values = LABELS.get(main, main), {w: s[main] for w, s in scored.items() if main in s}
        chart = bars(label[:1].upper() + label[1:], values, lambda v: spelled(main, v), rivals)
        names = [name for name in found if name != "loss"] or ["loss"]
        rows = [
            [who, *(spelled(name, own[name]) if name in own else "" for name in names)]
            for who, own in scored.items()
            if own.keys() - {main} or not course.rivals
        ]
        table = Table("All scores", ["", *(LABELS.get(name, name) for name in names)], rows)
        yield Section("How good it is", _explained(course), [chart, table])
    else:
        rows = [[LABELS.get(name, name), spelled(name, value)] for name, value in found.items()]
        yield Section("How good it is", _explained(course), [Table("", ["", FEDERATED], rows)])


def reliance(course: Course) -> Iterator[Section]:
    """The coordinator holds these weights, and each site is sent them."""
    schema, weights = course.schema, course.weights
    if schema and course.job.boosts and not course.job.private:  # private splits are drawn by lot
        features = weights["splits"][..., 0]
        used = Counter(schema.features[int(place)].name for place in features[features >= 0])
        if used:
            chart = bars("Splits on each column", dict(used.most_common(MOST_INPUTS)))
            words = f"The columns that the {len(features):,} trees ask about most often."
            yield Section("What the model relies on", [words], [chart])
    elif schema and course.job.kind == "linear" and len(weights.get("weight", ())) in (1, 2):
        *first, last = weights["weight"]  # two classes have one logit, or one each
        named = zip(schema.inputs, (last - sum(first)).tolist(), strict=True)
        pulls = sorted(named, key=lambda pull: -abs(pull[1]))
        target = schema.target
        raised = repr(target.name)
        if target.classes:
            raised = f"the odds that {raised} is {target.classes[-1]!r}"
        words = (
            f"A weight above zero raises {raised}. Numbers are scaled to one standard deviation, "
            "so their weights can be compared. A weight shows an association, and not a cause."
        )
        if any(feature.hashed for feature in schema.features):
            words += (
                " Under privacy noise, a category is known by a number after #, unless the job "
                "lists it under [data.categories]."
            )
        chart = bars("The largest weights", dict(pulls[:MOST_INPUTS]))
        yield Section("What the model relies on", [words], [chart])


def _rivals(course: Course) -> Iterator[tuple[str, Scores]]:
    """Only those that follow from what the coordinator was told anyway."""
    summary, found = course.summary, course.metrics
    yield from course.rivals.items()
    if own := summary.get("personal", {}).get("metrics"):
        yield "Each site's own model", own
    if alone := summary.get("alone"):
        yield f"{summary['label_holder']} alone", alone
    if course.commonest and "accuracy" in found:
        yield "The commonest class", {"accuracy": course.commonest, "auc": 0.5}
    if course.job.kind != "client" and found.get("r2", 1) < 1:  # R² = 1 − error² ÷ variance
        yield "The mean", {"rmse": found["rmse"] / math.sqrt(1 - found["r2"]), "r2": 0.0}
    played = (line for line in course.history if "return" in line)
    if course.job.task == "reinforce" and (first := next(played, None)):
        yield "The first policy", {"return": first["return"]}


def _explained(course: Course) -> list[str]:
    summary, words = course.summary, []
    if rows := summary.get("rows"):
        unit = counted_unit(summary["privacy"]["unit"])
        words.append(
            f"Scored on {'about ' * course.job.private}{rows['held_out']:,} {unit} held out of "
            "training."
            if rows["held_out"]
            else f"Scored on the {unit} that it was trained on, which flatters it."
        )
    if course.job.task == "transfer":
        words.append("The federated model uses only the columns of the party with no labels.")
    words += [meaning for name, meaning in MEANINGS.items() if name in course.metrics]
    if "score_noise" in summary:
        words.append(
            f"Privacy noise moves every score: accuracy or R² by about ±{summary['score_noise']:g}."
        )
    return [" ".join(words)]
