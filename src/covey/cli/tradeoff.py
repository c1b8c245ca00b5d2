"""What `covey tradeoff` does and prints."""

import json
from dataclasses import asdict
from pathlib import Path

from covey import api
from covey.api.prices.points import points_for
from covey.core.errors import UserError
from covey.core.files import write_atomically
from covey.core.job_file import load_job
from covey.report import prices
from covey.report.terminal import READING, Terminal

FORMAT = 1


def run_tradeoff(job: Path, out: Path, epsilons: list[float] | None, repeats: int) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Name a folder with --out.")
    with Terminal(READING) as terminal:
        found = api.tradeoff(job, epsilons=epsilons, repeats=repeats, watcher=terminal)
    out.mkdir(parents=True, exist_ok=True)
    points = [asdict(price) | ({"score": None} if price.refused else {}) for price in found]
    write_atomically(
        out / "tradeoff.json", json.dumps({"format": FORMAT, "points": points}, indent=2).encode()
    )
    write_atomically(out / "tradeoff.html", prices.to_page(found).encode())
    terminal.table(prices.header(found), prices.rows(found))
    for line in (
        *prices.footnotes(found),
        "",
        prices.CAVEAT,
        f"The plots are in {out / 'tradeoff.html'}",
        "",
    ):
        terminal.say(line)
    suggested = prices.suggestion(found)
    terminal.say(
        f"For point {suggested.number}, write this in the job (for another, use --choose N):",
        "bold",
    )
    terminal.say(suggested.lines)


def show_choice(job: Path, epsilons: list[float] | None, number: int) -> None:
    points = points_for(load_job(job), epsilons)
    if not 1 <= number <= len(points):
        raise UserError(f"--choose must be from 1 to {len(points)}.")
    points[number - 1].apply(load_job(job))
    print(points[number - 1].lines)
