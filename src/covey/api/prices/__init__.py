"""The price of each protection, found by simulating the user's own job again and again."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from covey.api.prices.points import Point, points_for
from covey.api.run import Run
from covey.api.tables import TableJob
from covey.core.checkpoint import Line
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.task import Watcher
from covey.data.sites import Site, find_files, load_sites
from covey.data.units import by_units
from covey.horizontal.table_nodes import prepare
from covey.learn import metrics
from covey.report.prices import Price

TIMED_SECONDS, TIMED_ROUNDS = 1.0, 3  # of the full protocol, after which the rest is estimated
MOST_TIMED_SITES = 200  # beyond this, even a few rounds of it take minutes
SCORES = ("auc", "accuracy", "r2", "loss")  # the first that a job has is the one compared

Trial = Callable[[Job, bool, Watcher], tuple[Run, dict[str, float]]]  # under the full protocol?


def sweep(
    job: Job, trial: Trial, epsilons: Sequence[float] | None, repeats: int, watcher: Watcher
) -> list[Price]:
    if repeats < 1:
        raise UserError("repeats must be at least 1.")
    points, prices = points_for(job, epsilons), list[Price]()
    for number, point in enumerate(points, 1):
        watcher.progress("trying settings", number - 1, len(points))
        price = Price(number, point.sweep, point.changes, point.lines)
        metric = prices[0].metric if prices else None
        try:
            prices.append(_measure(price, point, job, trial, repeats, metric))
        except UserError as error:
            if not prices:  # the job itself is at fault
                raise
            prices.append(replace(price, refused=str(error)))
    watcher.progress("trying settings", len(points), len(points))
    return prices


def _measure(
    price: Price, point: Point, base: Job, trial: Trial, repeats: int, metric: str | None
) -> Price:
    job = point.apply(base)
    noisy = job.privacy.label_epsilon != "off" if job.vertical else job.private
    runs = [trial(job, False, Watcher()) for _ in range(repeats if noisy else 1)]
    summary, found = runs[-1][0].summary, runs[-1][1]
    metric = metric or next((name for name in SCORES if name in found), None)
    if not metric or metric not in found:
        raise UserError("There is no score to compare. Hold rows out, or pass a test set.")
    scores = [scores[metric] for _, scores in runs]
    seconds, timing = summary["seconds"], "measured" if job.vertical else "hiding skipped"
    if not job.vertical and summary["sites"] <= MOST_TIMED_SITES:
        seconds, timing = _time_in_full(job, trial, summary["rounds"])
    return replace(
        price,
        metric=metric,
        score=statistics.mean(scores),
        spread=(max(scores) - min(scores)) / 2,
        epsilon=summary["privacy"]["label_epsilon"] if job.vertical else job.privacy.epsilon,
        aggregation=job.aggregation,
        bits=job.compression.bits,
        bytes=summary["bytes_up"] + summary["bytes_down"],
        seconds=seconds,
        timing=timing,
    )


class _EnoughError(Exception):
    pass


class _Stopwatch(Watcher):
    def __init__(self) -> None:
        self.started, self.rounds = time.perf_counter(), list[float]()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def round(self, line: Line, most: int) -> None:
        self.rounds.append(line["seconds"])
        if len(self.rounds) >= TIMED_ROUNDS and self.seconds > TIMED_SECONDS:
            raise _EnoughError


def _time_in_full(job: Job, trial: Trial, rounds: int) -> tuple[float, str]:
    watch = _Stopwatch()
    try:
        trial(job, True, watch)
    except _EnoughError:
        left = max(rounds - len(watch.rounds), 0)
        return watch.seconds + left * statistics.median(watch.rounds), "estimated"
    return watch.seconds, "measured"


@dataclass
class TableTrials:
    """Every point trains on the same rows, and is scored on the rest without noise."""

    job: Job
    folder: Path
    watcher: Watcher

    def __post_init__(self) -> None:
        job, data = self.job, self.job.table
        points_for(job, None)  # it refuses a job that trains nothing
        privacy = job.privacy.model_copy(update={"epsilon": 1.0})
        private, files = job.model_copy(update={"privacy": privacy}), find_files(data, self.folder)
        sites = load_sites(data, files, job.training.seed, self.watcher.notice)
        self._units = [by_units(site, private) for site in sites]
        # Without noise, a cell that cannot be read is an error again.
        self._plain = list(map(_split_like, sites, self._units))

    def __call__(
        self, job: Job, full_protocol: bool, watcher: Watcher
    ) -> tuple[Run, dict[str, float]]:
        sites = self._units if job.private else self._plain
        run, model = TableJob(job, self.folder, watcher, sites).train(None, full_protocol)
        rows = [
            prepare(site, job.table, model.schema, np.float64, job.kind) for site in self._plain
        ]
        scored: list[Any] = [own.held_out if job.table.holdout else own.training for own in rows]
        x, y = (np.concatenate(arrays) for arrays in zip(*scored, strict=True))
        outputs = model.forward(job.model if job.kind == "module" else None)(x)
        if not len(y):
            return run, {}
        return run, metrics.scores(metrics.count_scores(outputs, y), model.schema.target.std)


def _split_like(site: Site, units: Site) -> Site:
    columns = {
        key: column for key, column in site.table.columns.items() if key in units.table.columns
    }
    return replace(site, table=replace(site.table, columns=columns), held_out=units.held_out)
