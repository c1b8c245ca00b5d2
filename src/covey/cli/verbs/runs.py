"""The verbs that use a finished run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli.verbs.options import (
    DAY,
    Bind,
    DayFirst,
    Decimal,
    Encoding,
    OutCsv,
    Served,
    Wait,
)

app = typer.Typer()


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(help="A run's folder, or its model file.")],
    files: Annotated[
        list[str], typer.Argument(help="The table to predict. For a vertical model: PARTY=FILE ...")
    ],
    out: OutCsv = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = None,
    federation: Served = None,
    bind: Bind = None,
    wait: Wait = DAY,
) -> None:
    """Predict each row of a table with a trained model."""
    from covey.cli import tables

    reading = dict[str, Any](decimal=decimal, day_first=day_first, encoding=encoding)
    tables.predict(run, files, out, federation=federation, bind=bind, wait=wait, **reading)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or its model file.")],
    out: Annotated[Path, typer.Option(help="The file to write: .onnx, .pt or .safetensors.")],
    example: Annotated[
        Path | None, typer.Option(help="A table that spells out categories known only by hash.")
    ] = None,
) -> None:
    """Write a model for use without Covey: ONNX with its preprocessing, or a state_dict."""
    from covey.cli.export import write_export

    write_export(run, out, example)


@app.command()
def settle(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    budget: Annotated[str, typer.Option(help="The amount to divide, such as 1000 or 99.50.")],
    out: OutCsv = None,
) -> None:
    """Divide a budget by the nodes' scores, and record it in the ledger."""
    from covey.cli.ledger import show_payouts

    show_payouts(run, budget, out)


@app.command()
def verify(
    run: Annotated[Path, typer.Argument(help="A run's folder, or a receipt.")],
    receipt: Annotated[
        list[Path] | None, typer.Option(help="A site's receipt to check too. Repeat for more.")
    ] = None,
    node: Annotated[str | None, typer.Option(help="Write this node's receipt to --out.")] = None,
    out: Annotated[Path | None, typer.Option(help="The receipt to write.")] = None,
) -> None:
    """Check a run's ledger against its files, offline."""
    from covey.cli.ledger import show_verdict

    show_verdict(run, receipt or [], node, out)
