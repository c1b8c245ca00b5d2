"""The `covey` command. Each verb imports what it needs, so that `--help` answers at once."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.core.errors import CoveyError, UserError

app = typer.Typer(
    help="Train one model across sites whose data stays where it is.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
JobFile = Annotated[Path, typer.Argument(help="The job's TOML file.")]


@app.command()
def demo(
    name: Annotated[str, typer.Argument(help="Which example.")] = "digits",
    out: Annotated[Path, typer.Option(help="Folder for its files.")] = Path("covey-demo"),
) -> None:
    """Run a complete example on bundled data."""
    from covey.cli.demo import run_demo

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
) -> None:
    """Run every party on this machine. Run again, it resumes."""
    from covey import api
    from covey.learn.table_model import MODEL_FILE
    from covey.report.terminal import Terminal

    with Terminal() as terminal:
        run = api.simulate(job, out=out, full_protocol=full_protocol, watcher=terminal)
    terminal.result(run.summary, out / MODEL_FILE)


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(help="A run's folder, or its model file.")],
    file: Annotated[Path, typer.Argument(help="The table to predict.")],
    out: Annotated[Path | None, typer.Option(help="The CSV to write; else it is printed.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The file's decimal mark: . or ,")] = None,
    day_first: Annotated[
        bool | None, typer.Option("--day-first/--month-first", help="How to read 01/02/2024.")
    ] = None,
) -> None:
    """Predict each row of a table with a trained model."""
    from covey import api
    from covey.report.spreadsheet import to_csv, write_csv
    from covey.report.terminal import Terminal

    if decimal not in (None, ".", ","):
        raise UserError("--decimal must be . or ,")
    if out and out.exists() and file.exists() and out.samefile(file):
        raise UserError(f"--out would overwrite {file}. Choose another name.")
    terminal, reading = Terminal(), dict[str, Any](decimal=decimal, day_first=day_first)
    predictions = api.predict(run, file, watcher=terminal, **reading)
    if out:
        write_csv(predictions, out)
        terminal.say(f"Wrote {len(predictions):,} predictions to {out}")
    else:
        sys.stdout.write(to_csv(predictions))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # names may be in any script
    try:
        app()
    except (CoveyError, OSError) as error:
        from covey.report.terminal import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
