"""Who learns what in a vertical or transfer job, in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

from covey.core.errors import listing
from covey.core.job import Job
from covey.vertical.seat import Cast

REQUESTS = {
    "train": "to train a model",
    "align": "only to find the ids that all parties have",
    "predict": "to predict the common rows with a model that they trained",
}


def describe_parties(
    job: Job, cast: Cast, action: str = "train", protection: Mapping[str, Any] | None = None
) -> Iterator[str]:
    """`protection` is the labels' ε and range, which only the label holder knows exactly."""
    holder, hosts = repr(cast.holder), listing(cast.hosts, 20)
    yield f"\n{holder} holds the labels and serves. It asks {hosts} {REQUESTS[action]}."
    for heading, points in what_parties_learn(job, cast, action, protection).items():
        yield from (f"\n{heading}:", *(f"- {point}" for point in points))


def what_parties_learn(
    job: Job, cast: Cast, action: str, protection: Mapping[str, Any] | None
) -> dict[str, list[str]]:
    hosts = f"{listing(cast.hosts, 20)} learn{'s' * (len(cast.hosts) == 1)}"
    topics = {
        f"{cast.holder!r} learns": _holder(job, cast, action),
        hosts: _hosts(job, cast, action),
        "The collaborator learns": _collaborator(job, cast),
        "The labels": _labels(job, protection) if action == "train" else (),
        "Limits": _limits(job, cast, action),
    }
    return {heading: found for heading, points in topics.items() if (found := list(points))}


def _holder(job: Job, cast: Cast, action: str) -> Iterator[str]:
    several = len(cast.hosts) > 1
    yield "Which of its own ids each other party has, and how many ids each has in all."
    if action == "align":
        return
    scored = "each common row" if action == "predict" else "each row that is scored or predicted"
    if job.kind == "linear":
        if action == "train":
            yield (
                "How many inputs each party brings. In each round: the loss, and the inner "
                "products of the whole gradient with the earlier ones."
            )
            if job.task == "vertical":
                yield (
                    "In each round, the gradient of its own weights, and roughly how large the "
                    "others' terms get. Where few rows fill a column of its own, that shows the "
                    "others' terms for those rows."
                )
        whose = "the sum of the other parties' terms" if several else "the other party's term"
        yield (
            f"For {scored}, {whose} of the prediction. From a party with one column, that is the "
            "column, rescaled; columns with few values can often be read from it too."
        )
    elif job.kind == "trees":
        if action == "train":
            yield (
                "For each node, the sums of gradients and Hessians that each of a party's splits "
                f"would give, shuffled and unnamed, each over {job.privacy.min_leaf} rows or "
                "more, though two of them may differ by one row; and which rows the winning split "
                "sends left."
            )
        yield (
            f"For {scored}, its side at each of a party's splits. Over many trees that orders "
            "rows by that party's columns, to within a bin, without their names or values."
        )
    else:
        yield (
            "Each party's embedding of each common row, in the clear. With a few known rows, "
            "much of a party's columns can be rebuilt from them; a smaller model.embedding shows "
            "less."
        )


def _hosts(job: Job, cast: Cast, action: str) -> Iterator[str]:
    labelled = " and have a label" * (action == "train" and job.task == "vertical")
    yield (
        f"The ids that are common to all parties{labelled}, and how many ids the label holder "
        "brings."
    )
    if action == "predict":
        yield "Nothing of the predictions."
    if action != "train":
        return
    yield (
        "The job's settings, which rows are held out, the number of classes and of rounds, and no "
        "score."
    )
    if job.kind == "linear":
        yield (
            "How many inputs each party brings. In each round: the step's size, roughly how large "
            "the model's outputs get, and the gradient of its own weights "
            "over all rows. A column that few rows fill, or as many inputs as rows, gives away "
            "those rows' labels and errors."
        )
    elif job.kind == "trees":
        yield (
            "Which rows share a node, in every tree but a first one on the label holder's own "
            "columns. That clusters rows by label and by the other parties' columns."
        )
    else:
        yield (
            "The gradient of each row's embedding, in the clear, which gives away the row's label "
            "and something of the label holder's columns."
        )
    if job.task == "transfer":
        yield (
            "The names of the classes, or the protected target's mean and spread, and a whole "
            "model. It carries what the label holder's own model makes of the common rows."
        )


def _collaborator(job: Job, cast: Cast) -> Iterator[str]:
    if not cast.collaborator:
        return
    if job.aggregation == "paillier":
        yield (
            "The number of rounds, and roughly of inputs and classes. It holds the key, and "
            "decrypts only values under uniform masks."
        )
    else:
        yield (
            "The numbers of common rows, inputs, classes and rounds, and roughly how large the "
            "model's outputs get. It deals masks, and sees no data."
        )


def _labels(job: Job, protection: Mapping[str, Any] | None) -> Iterator[str]:
    stated = job.privacy.label_epsilon
    if stated == "off":
        yield (
            "Protection is off: the other parties can recover true labels from what they are sent."
        )
        return
    epsilon = protection["label_epsilon"] if protection else stated
    level = f"{epsilon:.3g}" if epsilon else "2, plus ln(K − 1) for K classes"
    yield (
        f"Each is randomised once, at ε = {level}, and all that the other parties see derives "
        "from the randomised labels. Those are the ones that they can recover."
    )
    if ends := protection and protection["label_range"]:
        source = (
            ""
            if job.privacy.label_range
            else (
                " That range comes from the data and is outside the guarantee; state one in "
                "privacy.label_range."
            )
        )
        yield f"Each is first clipped to {ends[0]:g} to {ends[1]:g}.{source}"
    elif not job.table.classes:
        yield (
            "A list of classes or a range that comes from the data is outside the guarantee; state "
            "it in data.classes or privacy.label_range."
        )
    if job.task == "vertical":
        yield (
            "The label holder's own part, scores and predictions use the true labels, and stay "
            "with it."
        )


def _limits(job: Job, cast: Cast, action: str) -> Iterator[str]:
    yield "Parties are trusted to follow the protocol. One that lies can learn much more."
    yield "A party that lists ids which it only guesses learns whether the others have them."
    if cast.collaborator:
        yield (
            f"The collaborator, {cast.collaborator!r}, must collude with no one. With any party, "
            "it could read the others' columns."
        )
    if action != "align":
        yield "Columns have no differential privacy."
