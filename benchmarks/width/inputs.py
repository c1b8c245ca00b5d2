"""Seeded files that look like real ones: mixed types, blanks, and sites of uneven size."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

SIZES = ("small", "usual", "large")
DAYS = 112  # of readings, each half hour
HOSTS_COLUMNS = ("visits", "spend", "plan", "joined", "lab_4", "lab_5", "lab_6", "lab_7")
MODULE = """from torch import nn


def make(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, outputs))
"""


class Inputs(NamedTuple):
    write: Callable[[Path, int, int], dict]  # (folder, amount, sites) -> the job's lines for them
    unit: str
    amounts: tuple[int, int]  # small and usual. Large is ten times the usual.

    def amount(self, size):
        small, usual = self.amounts
        return dict(zip(SIZES, (small, usual, 10 * usual), strict=True))[size]


def people(rows):
    rng = np.random.default_rng(rows)
    age, income = rng.integers(18, 90, rows), rng.lognormal(10.5, 0.6, rows).round(2)
    visits, spend = rng.poisson(3, rows), rng.gamma(2, 150, rows).round(2)
    region, plan = rng.zipf(1.6, rows) % 12, rng.choice(3, rows, p=[0.6, 0.3, 0.1])
    smoker, labs = rng.random(rows) < 0.25, rng.standard_normal((8, rows)).round(3)
    risk = (age - 55) / 18 - np.log(income / 36_000) + (visits - 3) / 2 + smoker + plan / 2
    risk += labs[0] * labs[1] / 2 + labs[2] / 2 + labs[4] + np.sin(region) / 2
    table = pl.DataFrame(
        {
            "age": age,
            "income": income,
            "visits": visits,
            "spend": spend,
            "region": np.array([f"Region {letter}" for letter in "ABCDEFGHIJKL"])[region],
            "plan": np.array(["basic", "plus", "premium"])[plan],
            "smoker": np.where(smoker, "yes", "no"),
            "joined": np.datetime64("2015-01-01") + rng.integers(3000, size=rows),
            **{f"lab_{number}": values for number, values in enumerate(labs)},
            "outcome": np.where(risk + rng.logistic(size=rows) > 1.2, "ill", "well"),
        }
    )
    blanks = {"income": 0.12, "spend": 0.03, "region": 0.02, "lab_2": 0.3, "lab_5": 0.08}
    return table.with_columns(
        pl.when(pl.Series(rng.random(rows) > share)).then(name) for name, share in blanks.items()
    )


def _uneven(count, sites):
    """Slices, of which the largest is about four times the smallest."""
    shares = np.geomspace(1, 4, sites)
    ends = np.round(count * shares.cumsum() / shares.sum()).astype(int).tolist()
    return map(slice, [0, *ends], ends)


def _site_file(folder, number, suffix="csv"):
    (folder / "sites").mkdir(exist_ok=True)
    return folder / "sites" / f"site-{number:03}.{suffix}"


def _tables(folder, rows, sites):
    table = people(rows)
    for number, part in enumerate(_uneven(rows, sites)):
        table[part].write_csv(_site_file(folder, number))
    table.drop("outcome").write_csv(folder / "new.csv")
    (folder / "own_net.py").write_text(MODULE)
    return {"data.files": "sites/*.csv", "data.target": "outcome"}


def _many_sites(folder, sites, _):
    return _tables(folder, 100 * sites, sites)


def _wide_network(folder, width, sites):
    return _tables(folder, 1000, sites) | {"model.hidden": [width, width]}


def _parties(folder, rows, _):
    """Each has `rows` customers in its own order, and four fifths of them are the other's too."""
    rng, everyone = np.random.default_rng(0), rows * 6 // 5
    ids = pl.Series("customer", [f"C-{n:08}" for n in rng.choice(10**8, everyone, replace=False)])
    table = people(everyone).with_columns(ids)
    table.drop(HOSTS_COLUMNS)[rng.permutation(rows)].write_csv(folder / "bank.csv")
    hosts = table.select("customer", *HOSTS_COLUMNS)[everyone - 1 - rng.permutation(rows)]
    hosts.write_csv(_site_file(folder, 0))
    return {
        "task": "vertical",
        "data.id": "customer",
        "data.target": "outcome",
        "parties.bank": "bank.csv",
        "parties.site-000": "sites/site-000.csv",
    }


def _meters(folder, homes, sites):
    """An export for each aggregator, with a row a reading, lost rows and a few dead meters."""
    rng, first = np.random.default_rng(homes), datetime(2024, 1, 8, tzinfo=UTC)
    times = pl.datetime_range(first, first + timedelta(DAYS), "30m", closed="left", eager=True)
    day, hour = np.divmod(np.arange(len(times)) / 2, 24)
    size, waking, dining = rng.normal([0, 6, 18], [0.4, 0.8, 1], (homes, 3)).T[..., None]
    shape = 0.2 + 0.6 * np.exp(-((hour - waking - (day % 7 > 4)) ** 2))
    shape += 1.2 * np.exp(-(((hour - dining) / 2) ** 2))
    weather = np.convolve(rng.normal(0, 0.05, DAYS + 4), np.ones(5), "valid")[day.astype(int)]
    kwh = shape * np.exp(size + weather + rng.normal(0, 0.4, shape.shape)) / 2
    kwh[::7, -48 * 9 : -48 * 7] = 0
    stamps = times.dt.to_string("%Y-%m-%dT%H:%M:%SZ")
    for number, part in enumerate(_uneven(homes, sites)):
        exports = (
            pl.DataFrame({"meter": f"M{home:05}", "timestamp": stamps, "kwh": kwh[home].round(3)})
            for home in range(homes)[part]
        )
        export = pl.concat(exports)
        export.filter(rng.random(len(export)) > 0.002).write_csv(_site_file(folder, number))
    return {
        "data.meters": "sites/*.csv",
        "data.timezone": "Europe/Berlin",
        "data.test_from": "2024-04-01",
    }


def _agents(folder, rounds, sites):
    gravities = np.linspace(9, 11, sites).round(2).tolist()
    for number, gravity in enumerate(gravities):
        _site_file(folder, number, "toml").write_text(f"gravity = {gravity}\n")
    return {
        "task": "reinforce",
        "environment.name": "CartPole-v1",
        "environment.each": [{"gravity": gravity} for gravity in gravities],
        "training.rounds": rounds,
    }


TABLES = Inputs(_tables, "rows of 17 columns, over all sites", (1000, 10_000))
MANY_SITES = Inputs(_many_sites, "sites of about 100 rows", (6, 20))
NETWORK = Inputs(_wide_network, "units in each of two hidden layers", (16, 64))
PARTIES = Inputs(_parties, "rows at each of two parties", (500, 5000))
METERS = Inputs(_meters, f"homes with {DAYS} days of half hours", (10, 30))
AGENTS = Inputs(_agents, "rounds of 512 steps an agent", (2, 3))
