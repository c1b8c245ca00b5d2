"""Past a limit, a file is refused by a process that has little memory and time."""

import gzip
import os
import subprocess
import sys
import zipfile

import pytest
import xlsxwriter

from covey.core.errors import UserError
from covey.core.sections import Reading
from covey.data.table import read_table

CAPPED = """
import resource, sys
from pathlib import Path
from covey.core.errors import UserError
from covey.core.sections import Reading
from covey.core.toml import read_toml
from covey.data.table import read_table

resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in map(Path, sys.argv[1:]):
    try:
        read_toml(path) if path.suffix == ".toml" else read_table(path, {"y"}, Reading(), str)
        print("it was read")
    except UserError as error:
        print(error)
"""


def workbook(path, *cells, stated=None):
    """`stated` replaces the size that the sheet claims to have."""
    with xlsxwriter.Workbook(honest := path.with_suffix(".zip")) as book:
        sheet = book.add_worksheet()
        for cell in cells:
            sheet.write(cell, "y")
    with zipfile.ZipFile(honest) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            text, size = source.read(name).decode(), f'ref="{cells[0]}:{cells[-1]}"'
            copy.writestr(name, text.replace(size, f'ref="{stated}"') if stated else text)
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_each_limit_refuses_under_a_cap(tmp_path):
    def file(name, content):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    with (huge := file("huge.csv", b"y\n")).open("r+b") as sparse:
        sparse.truncate(3 << 30)
    names = ",".join(f"c{n}" for n in range(9_999)).encode()
    refusals = {
        huge: "holds over 2 GB",
        file("bomb.csv.gz", gzip.compress(bytes(1 << 24)) * 130): "holds over 2 GB",
        file("tall.csv.gz", gzip.compress(b"\n" * (1 << 20) + b"y") * 100): "100,000,000 rows",
        file("wide.csv", b"y" + b",a" * 1_000_000 + b"\n"): "1,000,001 columns",
        file("ragged.csv", b"y\n" * 60 + b"," * (1 << 24) + b"\n"): "16,777,217 columns",
        file("cells.csv", names + b",y\n" + b"1\n" * 30_000): "30,000 rows and 10,000 columns",
        file("line.csv", b"a," * (1 << 23)): "a line of over 4 MB",
        workbook(tmp_path / "far.xlsx", "A1", "XFD1048576", stated="A1"): "16,384 columns",
        workbook(tmp_path / "thin.xlsx", "A1", "GA1048576"): "nearly all empty",
        file("large.toml", b"#" * (5 << 20)): "over 4 MB",
        file("brackets.toml", b"a = " + b"[" * 1_000_000): "over 32 levels",
        file("dots.toml", b"a." * 1_000_000 + b"a = 1"): "over 32 levels",
        file("quotes.toml", b'a = "' + b'\\"' * 500_000): "not valid TOML",
    }
    threads = dict.fromkeys(("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    command = [sys.executable, "-c", CAPPED, *refusals]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | threads)
    assert done.returncode == 0, done.stderr
    for words, line in zip(refusals.values(), done.stdout.splitlines(), strict=True):
        assert words in line


def test_a_sheet_that_overstates_its_size_is_read(tmp_path):
    path = workbook(tmp_path / "styled.xlsx", "A1", "A2", "A3", stated="A1:XFD1048576")
    assert "y" in read_table(path, {"y"}, Reading(), print).columns


def test_an_archive_is_named_as_one(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "site.zip", "w") as archive:
        archive.writestr("site.csv", "y\n1\n")
    with pytest.raises(UserError, match="is a zip archive"):
        read_table(path, {"y"}, Reading(), print)
