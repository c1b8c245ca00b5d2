"""Dispatch against the central optimum and a loop of OSQP, and a learned battery against a rule.

Loads are measured ones, except for the timing. All devices are simulated.
"""

import itertools
import tempfile
import time
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
from scipy.optimize import linprog

import covey
from benchmarks import dispatch_cases as cases
from benchmarks.common import DATA, have, report
from benchmarks.dispatch_reference import least_peak, one_home
from covey.energy.battery import HomeBattery
from covey.energy.dispatch import batch

NSW, CALIFORNIA = DATA / "meters" / "nsw-homes", DATA / "meters" / "california-pv-homes"
CLOCK = {"timezone": "Australia/Sydney", "clock": "Etc/GMT-10", "test_from": date(2013, 6, 12)}
ROUNDS, STEPS = 30, (15, 30, 60)
ONE_CORE = covey.Simulation(workers=1)


def run():
    with tempfile.TemporaryDirectory() as folder:
        if have(NSW):
            optimality(Path(folder))
        fleets(Path(folder))
        speed(Path(folder))
        if have(CALIFORNIA):
            learning(Path(folder))


def optimality(folder):
    loads = pl.read_parquet(NSW / "load_kwh.parquet")
    loads = loads.filter(
        pl.col("timestamp").dt.date().is_between(date(2013, 6, 1), date(2013, 7, 1))
    )
    whole = [name for name in loads.columns if name != "timestamp" and not loads[name].null_count()]
    # The central solvers take minutes on more mixed devices.
    for mixed, meters in ((False, whole), (True, whole[:30])):
        loads.select("timestamp", *meters).write_parquet(path := folder / "nsw.parquet")
        devices = cases.write_devices(folder / "devices.toml", cases.drawn_devices(meters, mixed))
        common = {"devices": devices, "start": "12:00", **cases.WEATHER}
        found = {}
        for step in STEPS:
            bare = cases.job_for(path, common | {"step": step}, CLOCK)
            for name, goal in _goals(bare, folder, cases.TARIFF.tolist()):
                settings = common | goal | {"step": step}
                job = cases.job_for(path, settings, CLOCK, training={"rounds": ROUNDS})
                found.setdefault(name, []).append(cases.gaps(job, folder, covey.simulate(job)))
        for name, gaps in found.items():
            needed = [str((g > 0.01).sum() + 1) if g[-1] <= 0.01 else f">{ROUNDS}" for g in gaps]
            worst = max(gap[-1] for gap in gaps)
            report(
                f"{len(meters)} homes, {'mixed devices' if mixed else 'batteries'}, {name}",
                f"{'/'.join(needed)} rounds at 15/30/60 minutes; at worst {worst:.2%} short",
                f"within 1% in {ROUNDS}",
                worst <= 0.01,
            )


def fleets(folder, seeds=range(5000, 5040)):
    """Small fleets of synthetic homes, each with its own devices, step and tariff."""
    found, over = {}, 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        table = cases.synthetic_homes(int(rng.integers(8, 30)), 15, seed=seed)
        table.write_parquet(path := folder / "fleet.parquet")
        drawn = cases.drawn_devices(table.columns[1:], rng.random() < 0.6, seed)
        common = {"devices": cases.write_devices(folder / "d.toml", drawn), **cases.WEATHER}
        common |= {"start": "12:00", "step": int(rng.choice(STEPS))}
        for name, goal in _goals(cases.job_for(path, common), folder, cases.drawn_tariff(rng)):
            if "target" not in name:  # OSQP takes too long on so many
                job = cases.job_for(path, common | goal, training={"rounds": ROUNDS})
                run = covey.simulate(job)
                found.setdefault(name, []).append(cases.gaps(job, folder, run)[-1])
                over = max(over, run.metrics.get("shortfall_kw", 0) / goal.get("limit", 1))
    for name, gaps in found.items():
        missed = sum(gap > 0.01 for gap in gaps)
        figures = f"{missed} miss; median {np.median(gaps):.2%} short, at worst {max(gaps):.1%}"
        report(f"{len(gaps)} fleets, {name}", figures, f"within 1% in {ROUNDS}", not missed)
    report("The largest overload of those plans", f"{over:.2%} of the limit")


def _goals(job, folder, price):
    """A limit lies between the lowest possible peak and the peak without dispatch."""
    fleet, stores = cases.fleet_of(job, folder)
    load = fleet.load.sum(0)
    before, lowest = load + stores.usual.sum(1), least_peak(stores, load, 1e3) / 1e3
    yield "peak", {}
    yield "flat target", {"target": before.mean()}
    yield "unreachable target", {"change": -5.0 * len(fleet.load), "window": ("17:00", "21:00")}
    yield "cost", {"price": price}
    for name, share in {"today's peak": 1, "halfway": 0.5, "near the lowest peak": 0.1}.items():
        limit = float(lowest + share * (before.max() - lowest))
        yield f"cost, limit at {name}", {"price": price, "limit": limit}


def speed(folder):
    """Processor time on one core. Rounds include sums and pricing; OSQP has only its solves."""
    seconds, whole = {}, 0.0
    for homes in (100, 1000, 10_000):
        table = cases.synthetic_homes(homes, 15)
        table.write_parquet(path := folder / "homes.parquet")
        devices = cases.write_devices(
            folder / "d.toml", cases.drawn_devices(table.columns[1:], False)
        )
        job = cases.job_for(
            path, {"devices": devices}, training={"rounds": ROUNDS}, simulation=ONE_CORE
        )
        if homes == 100:
            looped = _osqp_seconds(job) * 100
            continue
        started, clock = time.process_time(), _Clock()
        covey.simulate(job, watcher=clock)
        whole = time.process_time() - started
        seconds[homes] = np.diff(clock.ends).mean() * ROUNDS
    ratio, growth = seconds[10_000] / looped, seconds[10_000] / seconds[1000]
    figures = f"{seconds[10_000]:.1f} s against {looped:.0f} s for OSQP, ratio {ratio:.2f}"
    report(f"10,000 batteries, 96 steps, {ROUNDS} rounds", figures, "at most 0.2", ratio <= 0.2)
    report("The same, with reading and setting up", f"{whole:.1f} s, ratio {whole / looped:.2f}")
    report("Ten times the homes", f"{growth:.1f} times as long", "at most 12", growth <= 12)


class _Clock(covey.Watcher):
    def __init__(self):
        self.ends = []

    def round(self, line, most):
        self.ends.append(time.process_time())


def _osqp_seconds(job):
    """Warm-started, at its default tolerance, on the very problems that the homes solved."""
    asked, nearest = [], batch.nearest
    batch.nearest = lambda *problem: asked.append(problem) or nearest(*problem)
    try:
        covey.simulate(job)
    finally:
        batch.nearest = nearest
    solvers = [one_home(asked[0][0].take([home])) for home in range(len(asked[0][2]))]
    started = time.process_time()
    for (_, wanted, wear), (home, solve) in itertools.product(asked, enumerate(solvers)):
        solve(wanted[:, home], wear[home])
    return time.process_time() - started


def learning(folder):
    """Eight homes with PV learn on their first nine months, and are scored on the rest."""
    load, pv = (pl.read_parquet(CALIFORNIA / f"{name}_kwh.parquet") for name in ("load", "pv"))
    meters = [name for name in load.columns if name != "timestamp"][:8]
    net = load.select("timestamp", *((pl.col(m) - pv[m]).alias(f"{m}") for m in meters))
    net = net.rename({meter: f"{meter} kWh" for meter in meters})
    net.head(6570).write_parquet(folder / "train.parquet")
    net.tail(-6570).write_parquet(folder / "test.parquet")
    each = [
        {"meters": str(folder / "train.parquet"), "meter": m, "timezone": "UTC"} for m in meters
    ]
    job = covey.Job(task="reinforce", environment={"name": "HomeBattery-v0", "each": each})
    actor = covey.simulate(job).model
    ways = {"learned": lambda env, seen: actor.act(seen), "rule": _self_consumption}
    saved = {name: [] for name in (*ways, "optimum")}
    for own in each:
        env = HomeBattery(**own | {"meters": str(folder / "test.parquet")})
        for seed in range(40):
            for name, way in ways.items():
                saved[name].append(_day(env, way, seed))
            saved["optimum"].append(best_day(env))
    learned, rule, best = (np.mean(days) for days in saved.values())
    report(
        "HomeBattery-v0, saving a day",
        f"learned {learned:.2f}, self-consumption rule {rule:.2f}, "
        f"optimum with hindsight {best:.2f}",
    )


def _self_consumption(env, seen):
    """Stores any surplus, and covers any load."""
    return 0


def _day(env, way, seed):
    seen, saved, over = env.reset(seed=seed)[0], 0.0, False
    while not over:
        seen, reward, over, _, _ = env.step(way(env, seen))
        saved += reward
    return saved


def best_day(env):
    """The most that the day in hand could save. Variables: charge, discharge, import, export."""
    battery, eye, sums = env.battery, np.eye(24), np.tri(24)
    one_way = battery.efficiency**0.5
    stored = np.hstack([sums * one_way, -sums / one_way, 0 * eye, 0 * eye])
    found = linprog(
        np.concatenate(
            [np.zeros(24), np.full(24, battery.wear), env.price, np.full(24, -env.feed_in)]
        ),
        np.vstack([stored, -stored]),
        np.repeat([battery.kwh, 0], 24),
        np.hstack([-eye, eye, eye, -eye]),
        env.load,
        [(0, battery.kw)] * 48 + [(0, None)] * 48,
    )
    return env.load @ np.where(env.load > 0, env.price, env.feed_in) - found.fun
