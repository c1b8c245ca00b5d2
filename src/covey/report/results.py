"""What a finished run prints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.aggregate.ways import WAYS
from covey.learn.table_model import MODEL_FILE, OWN_MODELS
from covey.report.terminal import Terminal, format_scores

COMMON_IDS = "common-ids.csv"


def result(terminal: Terminal, summary: Mapping[str, Any], folder: Path) -> None:
    rows, vertical = summary["rows"], "aligned_rows" in summary
    unit = counted_unit(summary["privacy"]["unit"])
    where = "common to {:,} parties" if vertical else "at {:,} sites"
    terminal.say(
        f"Trained on {rows['training']:,} {unit} {where.format(summary['sites'])} in "
        f"{summary['rounds']} rounds, {summary['seconds']:.1f} s; kept round "
        f"{summary['kept_round']}."
    )
    scored = f"{rows['held_out']:,} held-out" if rows["held_out"] else "the training"
    if vertical:
        _joint_result(terminal, summary, scored, folder)
        return
    terminal.say(hiding(summary["privacy"]))
    if summary["metrics"]:
        terminal.say(f"On {scored} {unit}: {format_scores(summary['metrics'])}", "bold")
    else:
        terminal.say("The model was not scored, which takes every site and one model.")
    if "clock" in summary:
        moved = (summary["bytes_up"] + summary["bytes_down"]) / 1e6
        terminal.say(
            f"On the virtual clock: {summary['clock']:,.1f} s and {moved:,.2f} MB, of which "
            f"{summary['root_bytes'] / 1e6:,.2f} MB at whoever leads."
        )
    if "score_noise" in summary:
        terminal.say(
            f"Counts and scores are noisy: accuracy or R² by about ±{summary['score_noise']:g}."
        )
    if summary["privacy"]["epsilon"] is not None:
        terminal.say(spent(summary["privacy"]))
    if own := summary.get("personal", {}).get("metrics"):
        terminal.say(f"With each site's own model: {format_scores(own)}", "bold")
    terminal.say(f"The model is in {folder / MODEL_FILE}")
    if (folder / OWN_MODELS).is_dir():
        terminal.say(f"Each site's own model is in {folder / OWN_MODELS}")


def hiding(privacy: Mapping[str, Any]) -> str:
    if not (way := WAYS[privacy["aggregation"]]).skips:
        return f"Sums were {way.does}."
    if privacy["full_protocol"]:
        return f"Sums were {way.does}, with the full protocol."
    return f"Sums were {way.does}; {way.skips} skipped (--full-protocol)."


def spent(privacy: Mapping[str, Any], result: str = "the model") -> str:
    against = f"ε = {privacy['epsilon_coordinator'] or 0:.3g} against the coordinator"
    trusted = "nothing is promised against the coordinator, who adds the noise"
    return (
        f"For each {privacy['unit']}, at δ = {privacy['delta']:g}: "
        f"{against if privacy['epsilon_coordinator'] else trusted}, and ε = "
        f"{privacy['epsilon_model']:.3g} against someone who sees only {result}."
    )


def labels_in_words(privacy: Mapping[str, Any]) -> str:
    epsilon = privacy["label_epsilon"]
    protected = f"were randomised at ε = {epsilon:.3g}" if epsilon else "were not protected"
    return f"The protocol was {privacy['aggregation']}, run in full. Labels {protected}."


def counted_unit(unit: str | None) -> str:
    """What a run counts, which under noise is what it protects."""
    return {"person": "people", "node": "sites"}.get(unit or "", "rows")


def own_result(terminal: Terminal, summary: Mapping[str, Any], folder: Path) -> None:
    """At a member."""
    if "own_metrics" in summary:
        rows = "held-out" if summary["own_held_out"] else "training"
        scores = format_scores(summary["own_metrics"])
        terminal.say(f"On this site's {summary['own_rows']:,} {rows} rows: {scores}", "bold")
        terminal.say(f"The model is in {folder / MODEL_FILE}")
    elif summary["action"] == "align":
        terminal.say(f"The {summary['aligned_rows']:,} common ids are in {folder / COMMON_IDS}")
    elif summary["action"] == "train":
        kept = "The model" if summary["task"] == "transfer" else "This party's part of the model"
        terminal.say(
            f"{kept}, from {summary['aligned_rows']:,} common rows, is in {folder / MODEL_FILE}"
        )


def _joint_result(
    terminal: Terminal, summary: Mapping[str, Any], scored: str, folder: Path
) -> None:
    holder, transfer = summary["label_holder"], summary["task"] == "transfer"
    terminal.say(labels_in_words(summary["privacy"]))
    if summary["metrics"]:
        whose = "the party with no labels, alone" if transfer else "all parties together"
        terminal.say(f"On {scored} rows:")
        terminal.say(f"  {format_scores(summary['metrics'])}  ({whose})", "bold")
        terminal.say(f"  {format_scores(summary['alone'])}  ({holder!r} alone)")
    if not (folder / MODEL_FILE).exists():
        terminal.say("The model is with the party that has no labels.")
    else:
        terminal.say(
            f"{'The model' if transfer else f'The part of {holder!r}'} is in {folder / MODEL_FILE}"
        )
