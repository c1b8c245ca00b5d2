"""Opens a text, Excel or Parquet file, and words the ways in which that can fail."""

import gzip
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import fastexcel
import polars as pl

from covey.core.errors import UserError
from covey.data.delimited import open_delimited
from covey.data.lines import decoded
from covey.data.sheet import MAX_BYTES, Sheet, check_shape, check_size
from covey.data.text import Notice
from covey.data.workbook import is_workbook, open_workbook

DAMAGE = (
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    fastexcel.FastExcelError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    RuntimeError,  # a zip with a password, or packed in an unknown way
)


def open_sheet(
    path: Path,
    expected: Collection[str],
    encoding: str | None,
    notice: Notice,
    by_row: bool = False,
) -> Sheet:
    """`expected` holds the keys of columns to look for; they tell the header from a title."""
    try:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a CSV, TSV, xlsx or Parquet file in it.")
        if path.is_file() or not path.exists():  # a pipe has no size
            check_size(path, path.stat().st_size)
        if path.suffix.lower() in (".parquet", ".pq"):
            return _open_parquet(path)
        if is_workbook(path):
            return open_workbook(path, expected, notice)
        text = decoded(path, _unpacked(path), encoding, notice, by_row)
        return open_delimited(path, text, expected, notice)
    except DAMAGE as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(
            f"{path} is damaged, locked or not what its ending says ({cause}). Export it again."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None


def _unpacked(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:  # counted first, so that a bomb takes no memory
        check_size(path, file.seek(MAX_BYTES + 1))
        file.seek(0)
        return file.read()


def _open_parquet(path: Path) -> Sheet:
    scan = pl.scan_parquet(path.resolve(), glob=False)
    check_shape(path, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
    frame = scan.collect()
    return Sheet(frame.columns, frame.get_columns(), first_row=1)
