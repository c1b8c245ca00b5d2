"""What `covey check` prints."""

from pathlib import Path
from typing import TYPE_CHECKING

from covey import api
from covey.core.errors import listing
from covey.data.schema import Feature, Target
from covey.report.disclosure import in_words
from covey.report.results import counted_unit
from covey.report.terminal import READING, Terminal

if TYPE_CHECKING:
    from covey.api.vertical.simulation import CheckedParties


def show_check(path: Path) -> None:
    with Terminal(READING) as terminal:
        checked = api.check(path, watcher=terminal)
    terminal.say("The job is valid.", "bold")
    if isinstance(checked, list):
        terminal.say("\n".join(checked))
    elif isinstance(checked, api.Checked):
        _show_sites(terminal, checked)
    else:
        _show_parties(terminal, checked)


def _show_sites(terminal: Terminal, checked: api.Checked) -> None:
    manifest, rows = checked.plan.manifest, checked.rows
    job = manifest.job
    terminal.say(f"Sites: {listing(manifest.names)}")
    if job.private:
        terminal.say(
            f"{counted_unit(job.unit).capitalize()}: about {rows.training:,} to train on. All "
            "figures are noisy, and a run draws its own noise, so it may keep other columns."
        )
    else:
        terminal.say(f"Rows: {rows.training:,} to train on, {rows.held_out:,} held out")
    terminal.say(_describe_target(checked.schema.target))
    method = "solved exactly" if job.exact else f"by {job.algorithm}, up to {job.rounds} rounds"
    if job.boosts:
        method = f"up to {job.rounds} of depth {job.model.depth}, on {job.model.bins} bins a number"
    terminal.say(f"Model: {job.kind}, {method}")
    terminal.say(f"Aggregation: {job.privacy.aggregation}\n")
    terminal.table(("Column", "Read as", ""), map(_describe, checked.schema.features))
    for line in in_words(checked.plan):
        terminal.say(line)


def _show_parties(terminal: Terminal, checked: "CheckedParties") -> None:
    from covey.report.parties import describe_parties

    job, cast, rows = checked.job, checked.cast, checked.rows[checked.cast.holder]
    terminal.say(f"Parties: {listing(cast.parties, 20)}")
    terminal.say(f"Common rows: {rows.training:,} to train on, {rows.held_out:,} held out")
    terminal.say(_describe_target(checked.labels.target))
    helper = "with a collaborator" if cast.collaborator else "with no collaborator"
    terminal.say(f"Model: {job.kind} ({job.task}, {job.aggregation}), {helper}\n")
    columns = [(p, *_describe(f)) for p, own in checked.rows.items() for f in own.inputs.features]
    terminal.table(("Party", "Column", "Read as", ""), columns)
    for line in describe_parties(job, cast, "train", checked.protection):
        terminal.say(line)


def _describe_target(target: Target) -> str:
    classes = f", classes {listing(target.classes, 20)}" if target.classes else ""
    return f"Target: {target.name!r}, {target.problem}{classes}"


def _describe(feature: Feature) -> tuple[str, str, str]:
    details = {
        "number": f"mean {feature.mean:.6g}, deviation {feature.std:.6g}",
        "date": f"deviation {feature.std:.4g} days",
        "category": f"{len(feature.categories)}, known by hash"
        if feature.hashed
        else listing(feature.categories, 5),
    }
    gaps = "; not at every site" if feature.optional else "; has gaps" * feature.flags_missing
    return feature.name, feature.kind, details[feature.kind] + gaps
