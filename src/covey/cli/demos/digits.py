"""Handwritten digits, split unevenly over sites, beside pooled and lone training."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from covey import api
from covey.api.page import PAGE
from covey.cli.demos.stage import play, write_jobs
from covey.data import partition
from covey.horizontal.table_nodes import Rows, prepare
from covey.report.run_page import run_page
from covey.report.terminal import Terminal

SITES = ("amber", "birch", "cedar", "dune", "elm", "fern")
CAVEAT = "The demo also trained each site alone and all rows pooled, which no coordinator could."
JOB = """\
[data]
files = "sites/*.csv"
target = "digit"
"""


def digits(folder: Path) -> None:
    job = _write_job(folder)
    terminal = Terminal()
    terminal.say(f"{len(SITES)} sites hold handwritten digits, each mostly of a few kinds.")
    course = play(folder)

    checked = api.check(job)
    assert isinstance(checked, api.Checked)
    data = checked.plan.manifest.job.table
    sites = {site.name: prepare(site, data, checked.schema, np.float64) for site in checked.sites}
    pooled, held_out = (_pool(list(rows)) for rows in zip(*sites.values(), strict=True))
    scores = [(f"{name} alone", *_fit(site.training, held_out)) for name, site in sites.items()]
    scores.append(("pooled in one place", *_fit(pooled, held_out)))
    federated = ("federated, masked", len(pooled.y), course.metrics["accuracy"])
    terminal.table(
        ("Trained by", "Rows", "Accuracy on all sites' held-out rows"),
        [(who, f"{rows:,}", f"{accuracy:.3f}") for who, rows, accuracy in (*scores, federated)],
    )
    rivals = {
        who.capitalize(): {"accuracy": own} for who, _, own in sorted(scores, key=lambda s: -s[2])
    }
    page = run_page(replace(course, rivals=rivals), CAVEAT)
    (folder / PAGE).write_text(page, encoding="utf-8")
    terminal.say(f"\nThe report with these scores is in {folder / PAGE}", "bold")


def _write_job(folder: Path) -> Path:
    write_jobs(folder, {"job": JOB})
    (folder / "sites").mkdir(exist_ok=True)
    data = load_digits()
    parts = partition.dirichlet(data.data.astype(int), data.target, len(SITES), alpha=0.3)
    for site, (x, y) in zip(SITES, parts, strict=True):
        table = pl.DataFrame(x, schema=data.feature_names, orient="row").with_columns(digit=y)
        table.write_csv(folder / "sites" / f"{site}.csv")
    return folder / "job.toml"


def _pool(parts: list[Rows]) -> Rows:
    return Rows(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _fit(training: Rows, held_out: Rows) -> tuple[int, float]:
    """scikit-learn's logistic regression, with the same inputs and penalty."""
    model = LogisticRegression(max_iter=1000, tol=1e-8).fit(*training)
    return len(training.y), float(model.score(*held_out))
