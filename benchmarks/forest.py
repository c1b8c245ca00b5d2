"""Horizontal trees on adult: their scores, and their time beside scikit-learn's on pooled rows."""

import gzip
import io
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import covey
from benchmarks.common import DATA, have, report
from covey.core.crew import cores

COLUMNS = [
    "age",
    "workclass",
    "fnlwgt",
    "education",
    "education-num",
    "marital-status",
    "occupation",
    "relationship",
    "race",
    "sex",
    "capital-gain",
    "capital-loss",
    "hours-per-week",
    "native-country",
    "income",
]
TREES, TURNS, MOST = 100, 3, 5.0
SHAPES = {
    "9 sites": (1, 9),
    "10× the rows": (10, 9),
    "100 sites": (1, 100),
    "1,000 sites": (1, 1000),
}
JOB = f"""
[data]
files = "rows.csv"
site_column = "site"
target = "income"
holdout = 0.0
[model]
kind = "trees"
[training]
rounds = {TREES}
"""
# The same trees as the job's defaults. Like Covey, it starts from the file.
POOLED = f"""
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits

def pooled(path, threads):
    threadpool_limits(threads, "openmp")
    table = pl.read_csv(path).drop("site")
    x = table.drop("income").with_columns(pl.col(pl.String).cast(pl.Categorical).to_physical())
    texts = [dtype == pl.String for dtype in table.drop("income").dtypes]
    HistGradientBoostingClassifier(
        max_iter={TREES}, max_depth=4, max_leaf_nodes=None, learning_rate=0.15, l2_regularization=1,
        early_stopping=False, categorical_features=texts,
    ).fit(x.to_numpy(), table["income"].to_numpy())
"""


def adult(shared=DATA):
    """The training and test tables."""
    for part in ("data", "test"):
        text = gzip.decompress((shared / "adult" / f"adult.{part}.gz").read_bytes()).decode()
        rows = [row.rstrip(".").replace(", ", ",") for row in text.splitlines() if "," in row]
        yield pl.read_csv(io.StringIO("\n".join(rows)), has_header=False, new_columns=COLUMNS)


def adult_auc(shared=DATA, **job):
    """On the test file, with a site for each class of work. That column stays an input."""
    train, test = adult(shared)
    with tempfile.TemporaryDirectory() as folder:
        train.with_columns(site="workclass").write_csv(rows := Path(folder, "rows.csv"))
        test.write_csv(new := Path(folder, "new.csv"))
        data = covey.Data(files=rows, site_column="site", target="income")
        run = covey.simulate(covey.Job(data=data, model="trees", **job), watcher=covey.Watcher())
        return roc_auc_score(test["income"] == ">50K", run.model.predict(new)["probability_>50K"])


def scores():
    train, test = adult()
    x = pl.concat([train, test]).drop("income").to_dummies(pl.selectors.string()).to_numpy()
    model = HistGradientBoostingClassifier(random_state=0).fit(x[: len(train)], train["income"])
    pooled = roc_auc_score(test["income"], model.predict_proba(x[len(train) :])[:, 1])
    auc = adult_auc()
    report("adult, AUC", f"{auc:.4f}; pooled {pooled:.4f}", 0.924, auc >= 0.924)
    for epsilon in (1, 4):
        found = sorted(adult_auc(privacy={"epsilon": epsilon}) for _ in range(TURNS))
        report(f"adult, ε = {epsilon}, AUC", f"{found[0]:.4f} to {found[-1]:.4f}")


def timed(work):
    """The least seconds on the clock, and of CPU, over a few turns."""

    def now():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), time.process_time() + sum(children[:2])])

    turns = []
    for _ in range(TURNS):
        started = now()
        work()
        turns.append(now() - started)
    return np.min(turns, 0)


def speed(shape, copies, sites):
    table, names = pl.concat([next(adult())] * copies), {}
    exec(POOLED, names)
    with tempfile.TemporaryDirectory() as folder:
        rows, job = Path(folder, "rows.csv"), Path(folder, "job.toml")
        table.with_columns(site=np.arange(len(table)) % sites).write_csv(rows)
        job.write_text(JOB)

        def python(*arguments):
            subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

        ways = {
            "Python": (
                lambda: covey.simulate(job, watcher=covey.Watcher()),
                lambda threads: names["pooled"](rows, threads),
            ),
            "command": (
                lambda: python(
                    "-m", "covey", "simulate", job, "--out", tempfile.mkdtemp(dir=folder)
                ),
                lambda threads: python("-c", f"{POOLED}\npooled({str(rows)!r}, {threads})"),
            ),
        }
        for way, (federated, pooled) in ways.items():
            # On a busy machine its threads wait for each other, so the faster setting counts.
            theirs = np.min([timed(partial(pooled, threads)) for threads in {1, cores()}], 0)
            ours = timed(federated)
            clock, cpu = ours / theirs
            figures = (
                f"{ours[0]:.2f} s against {theirs[0]:.2f} s, {clock:.1f}×; by CPU time {cpu:.1f}×"
            )
            report(
                f"{TREES} trees, {shape}, {way}, masks skipped",
                figures,
                f"{MOST:g}×",
                clock <= MOST,
            )


def run():
    if have(DATA / "adult"):
        scores()
        for shape, (copies, sites) in SHAPES.items():
            speed(shape, copies, sites)
