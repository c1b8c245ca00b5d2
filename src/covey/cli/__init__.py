"""The `covey` command."""

import atexit
import gc
import io
import signal
import sqlite3
import sys

import typer

from covey.cli.verbs import federations, jobs, runs
from covey.core.errors import CoveyError, UserError

YOUNG_OBJECTS = 50_000  # that are made between two collections
DISK_REMEDY = ". Check the disk's free space and permissions, then run this again."

app = typer.Typer(
    help="Train one model across sites whose data stays where it is.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for verbs in (jobs, runs, federations):
    app.add_typer(verbs.app)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # names may be in any script
    # Collecting what the imports made, time and again and then at exit, slows a small job.
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, so that all hear of it
    try:
        app()
    except (CoveyError, OSError, sqlite3.OperationalError) as error:
        from covey.report.terminal import printable

        remedy = "" if isinstance(error, CoveyError) else DISK_REMEDY
        print(f"Error: {printable(str(error))}{remedy}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
