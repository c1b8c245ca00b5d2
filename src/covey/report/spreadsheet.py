"""Writes tables that are safe to open in a spreadsheet."""

import re
from pathlib import Path

import polars as pl

from covey.core.errors import UserError
from covey.core.files import write_atomically

FORMULA = r"(?s)^\s*[=+\-@]."
NUMBER = r"^\s*[+-]\d+([.,]\d+)?$"
# Other programs go by the ending, and would call a CSV file under one of these damaged.
NOT_CSV = (".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq", ".json", ".tsv", ".gz", ".zip")


def to_csv(table: pl.DataFrame) -> str:
    """A text or name that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = pl.col(pl.String)
    risky = text.str.contains(FORMULA) & ~text.str.contains(NUMBER)
    coded = table.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
    safe = coded.with_columns(pl.when(risky).then("'" + text).otherwise(text).name.keep())
    return safe.rename({name: _inert(name) for name in table.columns}).write_csv()


def _inert(name: str) -> str:
    return "'" + name if re.match(FORMULA, name) and not re.match(NUMBER, name) else name


def require_csv(path: Path) -> None:
    if path.suffix.lower() in NOT_CSV:
        raise UserError(
            f"The table is written as CSV, so it cannot be named {path}. Name it "
            f"{path.with_suffix('.csv')}, which a spreadsheet opens too."
        )


def write_csv(table: pl.DataFrame, path: Path) -> None:
    require_csv(path)
    write_text(to_csv(table), path)


def write_text(text: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            path.write_text(text, encoding="utf-8")
        else:
            write_atomically(path.resolve(), text.encode())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
