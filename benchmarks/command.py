"""Whole commands, from a cold start."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl

from benchmarks.common import DATA, have, report

COVEY = [sys.executable, "-m", "covey"]
POOLED = """
import sys, polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
table = pl.read_csv(sys.argv[1])
x = table.drop("site", "y").to_dummies("region").to_numpy().astype(float)
LogisticRegression(max_iter=1000).fit(scale(x), table["y"])
"""


def seconds(*command, folder=None, times=5):
    def once():
        with tempfile.TemporaryDirectory() as scratch:
            started = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True, cwd=folder or scratch)
            return time.perf_counter() - started

    return median(once() for _ in range(times))


def run():
    report("covey --help", f"{seconds(*COVEY, '--help'):.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        if have(heart := DATA / "heart" / "fed_heart_disease.csv"):
            time_heart(Path(scratch), heart.resolve())
        for rows, sites in (100_000, 10), (1_000_000, 10), (100_000, 1000):
            time_table(Path(scratch), rows, sites)


def time_heart(folder, table):
    job = folder / "heart.toml"
    job.write_text(
        f"[data]\nfiles = '{table}'\nsite_column = 'center'\ntarget = 'disease'\n"
        "ignore = ['line', 'split']\n"
    )
    limit = 2 * seconds(sys.executable, "-c", "import torch") + 1
    for flags in [], ["--full-protocol"]:
        ours = seconds(*COVEY, "simulate", job, *flags)
        report(" ".join(["heart", *flags]), f"{ours:.2f} s", f"under {limit:.2f} s", ours < limit)


def time_table(folder, rows, sites):
    rng, file, job = np.random.default_rng(0), folder / "table.csv", folder / "table.toml"
    x = rng.standard_normal((rows, 20)).round(4)
    pl.DataFrame(x, orient="row").with_columns(
        site=rng.integers(sites, size=rows),
        region=rng.choice(list("abcdefghij"), rows),
        y=(x.sum(1) + 3 * rng.standard_normal(rows) > 0).astype(int),
    ).write_csv(file)
    job.write_text("[data]\nfiles = 'table.csv'\nsite_column = 'site'\ntarget = 'y'\n")
    ours = seconds(*COVEY, "simulate", job, times=3)
    seconds(*COVEY, "simulate", job, "--out", run := folder / f"{rows}-{sites}", times=1)
    predict = seconds(*COVEY, "predict", run, file, "--out", "out.csv", times=3)
    pooled = seconds(sys.executable, "-c", POOLED, file, times=3)
    figures = f"simulate {ours:.2f} s, predict {predict:.2f} s; pooled scikit-learn {pooled:.2f} s"
    report(f"{rows:,} rows, 21 columns, {sites:,} sites", figures)
