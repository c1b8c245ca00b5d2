"""The verbs that write a table: `predict` and `align`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import polars as pl

from covey import api
from covey.api.vertical.parts import party_files
from covey.core.errors import UserError
from covey.core.job_file import load_job
from covey.learn.table_model import MODEL_FILE
from covey.report.spreadsheet import require_csv, to_csv, write_csv
from covey.report.terminal import Terminal


def align(job: Path, out: Path | None, **options: Any) -> None:
    _check_out(out, [job, *party_files(load_job(job), job.parent).values()])
    with Terminal() as terminal:
        common = api.align(job, watcher=terminal, **options)
    _write(terminal, common, out, "common ids")


def predict(run: Path, arguments: list[str], out: Path | None, **options: Any) -> None:
    files = _by_party(arguments)
    _check_order(run, files)
    _check_out(out, [run, run / MODEL_FILE, *files.values()])
    with Terminal() as terminal:
        predictions = api.predict(run, files, watcher=terminal, **options)
    _write(terminal, predictions, out, "predictions")


def _by_party(arguments: list[str]) -> dict[str, Path]:
    if len(arguments) == 1 and ("=" not in arguments[0] or Path(arguments[0]).exists()):
        return {"": Path(arguments[0])}
    pairs = [argument.partition("=") for argument in arguments]
    files = {party: Path(file).expanduser() for party, _, file in pairs if file}
    if len(files) < len(pairs):
        raise UserError("Name one table or, for a vertical model, each party's once as PARTY=FILE.")
    return files


def _check_order(run: Path, files: dict[str, Path]) -> None:
    for path in files.values():
        if run.is_file() and (path / MODEL_FILE).is_file():
            raise UserError(f"The run comes first, and then the table: covey predict {path} {run}")


def _check_out(out: Path | None, inputs: Iterable[Path]) -> None:
    """Before the work, for which other parties may have had to join."""
    if not out:
        return
    for path in inputs:
        if out.exists() and path.is_file() and out.samefile(path):
            raise UserError(f"--out would overwrite {path}. Choose another name.")
    require_csv(out)


def _write(terminal: Terminal, table: pl.DataFrame, out: Path | None, what: str) -> None:
    if out:
        write_csv(table, out)
        terminal.say(f"Wrote {len(table):,} {what} to {out}")
    else:
        sys.stdout.write(to_csv(table))
