"""What `covey check` prints."""

from pathlib import Path

from covey import api
from covey.core.errors import listing
from covey.data.schema import Feature
from covey.report.disclosure import in_words
from covey.report.terminal import Terminal


def show_check(path: Path) -> None:
    terminal = Terminal()
    checked = api.check(path, watcher=terminal)
    manifest, target, rows = checked.plan.manifest, checked.schema.target, checked.rows
    job = manifest.job
    terminal.say("The job is valid.", "bold")
    terminal.say(f"Sites: {listing(manifest.names)}")
    terminal.say(f"Rows: {rows.training:,} to train on, {rows.held_out:,} held out")
    classes = f", classes {listing(target.classes, 20)}" if target.classes else ""
    terminal.say(f"Target: {target.name!r}, {target.problem}{classes}")
    method = "solved exactly" if job.exact else f"by FedAvg, up to {job.rounds} rounds"
    terminal.say(f"Model: {job.kind}, {method}")
    terminal.say(f"Aggregation: {job.privacy.aggregation}\n")
    terminal.table(("Column", "Read as", ""), map(_describe, checked.schema.features))
    for line in in_words(checked.plan):
        terminal.say(line)


def _describe(feature: Feature) -> tuple[str, str, str]:
    details = {
        "number": f"mean {feature.mean:.6g}, deviation {feature.std:.6g}",
        "date": f"deviation {feature.std:.4g} days",
        "category": listing(feature.categories, 5),
    }
    gaps = "; not at every site" if feature.optional else "; has gaps" * feature.flags_missing
    return feature.name, feature.kind, details[feature.kind] + gaps
