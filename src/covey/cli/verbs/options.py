"""The options that several verbs share."""

from pathlib import Path
from typing import Annotated

import typer

DAY = 86_400  # seconds
JobFile = Annotated[Path, typer.Argument(help="The job's TOML file.")]
FederationFolder = Annotated[Path, typer.Argument(help="The federation's folder.")]
Bind = Annotated[str | None, typer.Option(help="Where to listen, as HOST or HOST:PORT.")]
Board = Annotated[Path | None, typer.Option(help="A folder for TensorBoard's events.")]
Live = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help="Show the run's page at this port of 127.0.0.1."),
]
Wait = Annotated[float, typer.Option(min=0, help="Seconds for sites to join.")]
OutCsv = Annotated[Path | None, typer.Option(help="The CSV to write; else it is printed.")]
Served = Annotated[
    Path | None, typer.Option(help="Serve this federation, and let the other parties join.")
]
Address = Annotated[str | None, typer.Option(help="Dial this HOST:PORT and not the usual one.")]
Decimal = Annotated[str | None, typer.Option(help="The file's decimal mark: . or ,")]
DayFirst = Annotated[
    bool | None, typer.Option("--day-first/--month-first", help="How to read 01/02/2024.")
]
Encoding = Annotated[str | None, typer.Option(help="Such as cp1251, if not UTF-8.")]
Column = Annotated[str | None, typer.Option(help="Its name, if it is not found unaided.")]
