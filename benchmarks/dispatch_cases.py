"""Dispatch jobs on files, and how far a run's saving is from the central optimum's."""

import json
from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl

from benchmarks import dispatch_reference as central
from covey.api.energy.common import Simulated
from covey.core.job import Job
from covey.core.task import Watcher
from covey.energy.calendar import Grid
from covey.energy.dispatch.fleet import Fleet, devices_of
from covey.energy.dispatch.goals import goal_of
from covey.energy.dispatch.terms import Day

DAY = date(2024, 7, 2)
HOURS = np.arange(24)
TARIFF = np.select([(HOURS >= 14) & (HOURS < 20), (HOURS >= 7) & (HOURS < 22)], [0.5, 0.25], 0.12)
WEATHER = {
    "outdoor": (29 + 6 * np.cos((HOURS - 15) * np.pi / 12)).tolist(),
    "sun": np.maximum(0.8 * np.cos((HOURS - 12) * np.pi / 12), 0).tolist(),
}


def synthetic_homes(homes, step=30, days=3, first=DAY - timedelta(1), seed=0):
    """Wide kWh in UTC, with an evening peak."""
    rng, minutes = np.random.default_rng(seed), np.arange(0, days * 1440, step)
    peak = np.exp(-((minutes[:, None] / 60 % 24 - rng.normal(18.5, 1, homes)) ** 2) / 6)
    kw = (0.4 + 2 * peak) * rng.uniform(0.5, 1.5, homes) * rng.gamma(8, 1 / 8, peak.shape)
    start = datetime(first.year, first.month, first.day, tzinfo=UTC)
    times = pl.Series("timestamp", [start + timedelta(minutes=m) for m in minutes.tolist()])
    table = pl.DataFrame(kw * step / 60, [f"h{home}" for home in range(homes)], orient="row")
    return table.insert_column(0, times)


def drawn_devices(meters, mixed, seed=0):
    """By meter: a battery of its own size or, if `mixed`, some of every kind."""
    rng, homes = np.random.default_rng(seed), {}
    for meter in meters:
        draw = rng.uniform
        kinds = {
            "battery": {
                "kwh": draw(5, 13.5),
                "kw": draw(2.5, 5),
                "charge": draw(0.2, 0.8),
                "reserve": 0.1,
                "wear": draw(0, 0.03),
            },
            "ev": {
                "kwh": draw(4, 25),
                "arrival": f"{rng.integers(16, 22)}:00",
                "departure": f"0{rng.integers(5, 9)}:00",
            },
            "air_conditioner": {"kw": draw(2, 3), "hours": draw(3, 12)},
            "shiftable": {"kwh": draw(2, 6)},
            "pv": {"kw": draw(2, 6), "curtail": bool(draw() < 0.3)},
        }
        chosen = [kind for kind in kinds if draw() < 0.5] if mixed else ["battery"]
        homes[meter] = {kind: kinds[kind] for kind in chosen}
    return homes


def drawn_tariff(rng):
    """Time of use, four blocks at random, or a spot market's hours."""
    spot = 0.2 - 0.1 * np.sin(HOURS * np.pi / 12) + 0.15 * np.exp(-((HOURS - 18) ** 2) / 4)
    tariffs = TARIFF, np.repeat(rng.uniform(0.05, 0.5, 4), 6), spot + rng.normal(0, 0.03, 24)
    return tariffs[rng.integers(3)].tolist()


def write_devices(path, homes):
    lines = []
    for meter, kinds in homes.items():
        lines.append(f'[homes."{meter}"]')
        for kind, settings in kinds.items():
            lines.append(f'[homes."{meter}".{kind}]')
            lines += [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    path.write_text("\n".join(lines))
    return str(path)


def job_for(meters, dispatch, data=(), **sections):
    data = {"meters": str(meters), "timezone": "UTC", "unit": "kWh", "test_from": DAY, **dict(data)}
    return Job(task="dispatch", data=data, dispatch=dispatch, **sections)


def fleet_of(job, folder):
    """Every home's load and devices in one place, as only a simulation has them."""
    homes, settings = Simulated.load(job, folder, Watcher()), job.dispatch
    readings, path = homes.homes.readings, settings.devices and folder / settings.devices
    grid = Grid(first=DAY, days=1, step=readings.step, timezone=readings.timezone)
    day = Day.chosen(grid, job.table.test_from, settings)
    fleet = Fleet(day, settings, readings, devices_of(settings, path, homes.names, lambda _: None))
    return fleet, fleet.stores(np.arange(len(fleet.names)))


def gaps(job, folder, run):
    """After each round, the share of the optimum's saving that the best plan so far lacks.

    Under a feeder limit the saving is that on the bill, and an overload counts against the plan.
    """
    (fleet, stores), settings = fleet_of(job, folder), job.dispatch
    load = fleet.load.sum(0)
    before, reach = load + stores.usual.sum(1), (stores.most > stores.least) @ stores.size
    goal = goal_of(settings, fleet.day.horizon, before, reach)
    alone = goal.cost(before)
    if settings.aim == "peak":
        least = central.least_peak(stores, load, goal.penalty)
    elif settings.aim == "track":
        least = central.least_miss(stores, load, goal.target, goal.weight)
    else:
        least = central.least_cost(stores, load, goal.price, goal.limit)
    saving = (goal.price @ before if settings.aim == "cost" else alone) - least
    costs = alone - np.maximum.accumulate([line["saving"] for line in run.history])
    return (costs - least) / abs(saving)
