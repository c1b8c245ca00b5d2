"""The verbs that try a job, or its data, on this machine."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.verbs.options import (
    DAY,
    Bind,
    Board,
    Column,
    DayFirst,
    Decimal,
    Encoding,
    JobFile,
    Live,
    OutCsv,
    Served,
    Wait,
)

app = typer.Typer()


@app.command()
def demo(
    name: Annotated[str, typer.Argument(help="Which example.")] = "digits",
    out: Annotated[Path | None, typer.Option(help="Folder for its files.")] = None,
    listed: Annotated[bool, typer.Option("--list", help="Only name the examples.")] = False,
) -> None:
    """Run a complete example on bundled data."""
    from covey.cli.demos import DEMOS, run_demo

    if listed:
        print("\n".join(f"{known:<10} {shows}" for known, (_, shows) in DEMOS.items()))
    else:
        run_demo(name, out)


@app.command()
def check(job: JobFile) -> None:
    """Validate a job and its files, and say who learns what."""
    from covey.cli.check import show_check

    show_check(job)


@app.command()
def simulate(
    job: JobFile,
    out: Annotated[Path, typer.Option(help="The run's folder.")] = Path("run"),
    full_protocol: Annotated[
        bool, typer.Option("--full-protocol", help="Run every key agreement and mask.")
    ] = False,
    tensorboard: Board = None,
    live: Live = None,
) -> None:
    """Run every party on this machine. Run again, it resumes."""
    from covey import api
    from covey.cli.results import show
    from covey.cli.watching import watching

    with watching(out, tensorboard, live) as watcher:
        run = api.simulate(job, out=out, full_protocol=full_protocol, watcher=watcher)
    show(run.summary, out)


@app.command()
def tradeoff(
    job: JobFile,
    out: Annotated[Path, typer.Option(help="Folder for the plots and figures.")] = Path("tradeoff"),
    epsilon: Annotated[
        list[float] | None, typer.Option(help="An ε to try. Repeat for more.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each point that has noise.")] = 3,
    choose: Annotated[int | None, typer.Option(help="Only print this point's job lines.")] = None,
) -> None:
    """Simulate what each protection costs in score, traffic and time."""
    from covey.cli.tradeoff import run_tradeoff, show_choice

    if choose is None:
        run_tradeoff(job, out, epsilon, repeats)
    else:
        show_choice(job, epsilon, choose)


@app.command()
def audit(
    job: JobFile,
    out: Annotated[Path, typer.Option(help="Folder for the page and figures.")] = Path("audit"),
    radius: Annotated[float | None, typer.Option(help="How far evasion moves an input.")] = None,
) -> None:
    """Attack a job in simulation, and show what leaks."""
    from covey.cli.audit import show_audit

    show_audit(job, out, radius)


@app.command()
def align(
    job: JobFile, out: OutCsv = None, federation: Served = None, bind: Bind = None, wait: Wait = DAY
) -> None:
    """Find the ids that all parties have, by private set intersection."""
    from covey.cli import tables

    tables.align(job, out, federation=federation, bind=bind, wait=wait)


@app.command()
def describe(
    job: JobFile, out: OutCsv = None, federation: Served = None, bind: Bind = None, wait: Wait = DAY
) -> None:
    """Summarise the sites' columns, from hidden sums."""
    from covey.cli.describe import show_description

    show_description(job, out, federation=federation, bind=bind, wait=wait)


@app.command()
def meters(
    files: Annotated[list[Path], typer.Argument(help="Tables, NEM12, NEM13, Green Button, zips.")],
    out: Annotated[Path | None, typer.Option(help="The Parquet file to write, for jobs.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    unit: Annotated[
        str | None, typer.Option(help="Wh, kWh, MWh, W, kW or MW, if unstated.")
    ] = None,
    timezone: Annotated[str | None, typer.Option(help="The homes' zone: Europe/Berlin.")] = None,
    clock: Annotated[str | None, typer.Option(help="The files' zone, if it is another.")] = None,
    stamps: Annotated[
        str | None, typer.Option(help="A time is an interval's start or end.")
    ] = None,
    cumulative: Annotated[
        bool | None, typer.Option("--cumulative/--intervals", help="Whether values are registers.")
    ] = None,
    time_column: Column = None,
    meter_column: Column = None,
    value_column: Column = None,
    ignore: Annotated[list[str] | None, typer.Option(help="A column to leave out.")] = None,
    missing: Annotated[list[str] | None, typer.Option(help="A text that marks a gap.")] = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = None,
) -> None:
    """Import meter exports, and report their quality."""
    options = dict(locals())
    from covey.cli.meters import show_meters

    show_meters(**options)
