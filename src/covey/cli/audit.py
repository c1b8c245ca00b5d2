"""What `covey audit` prints."""

from pathlib import Path

import typer

from covey.api.audit import PAGE, audit
from covey.report.audit_page import HEADER, LEGEND, SIMULATION, evasion_in_words, headline, lines
from covey.report.terminal import READING, Terminal


def show_audit(job: Path, out: Path, radius: float | None) -> None:
    with Terminal(READING) as terminal:
        found = audit(job, out=out, radius=radius, watcher=terminal)
    terminal.table(HEADER, lines(found))
    for note in ("", LEGEND, *found.notes, SIMULATION):
        terminal.say(note)
    if found.evasion:
        terminal.say(evasion_in_words(found.evasion))
    terminal.say(headline(found), "bold red" if found.refuted else "bold")
    terminal.say(f"Pictures are in {out / PAGE}. It holds real rows: guard it as the data.")
    if found.refuted:
        raise typer.Exit(1)
