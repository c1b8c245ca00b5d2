"""Seeded faults against a coordinator and six sites, each a real process. See tests/chaos.py.

Usage: python -m benchmarks.faults [SEED ...] runs those faults alone.
"""

import itertools
import random
import subprocess
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import HERE, report

MODELS = ("linear", "mlp")
AT_ONCE = 2
MOUNTS = "--own-mounts"


def run(seeds=()):
    """In a mount namespace where that is permitted, so that small disks really fill."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    probe = [*unshare, "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir()]
    try:
        subprocess.run(probe, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        _run(seeds, mounts=False)
    else:
        command = [*unshare, sys.executable, "-m", "benchmarks.faults", MOUNTS, *seeds]
        subprocess.run(command, check=True, cwd=HERE.parent)


def _draw(chaos):
    """Every kind of fault at every step; both SIGKILLs on both sides of it, under both jobs."""
    places = list(itertools.product(("coordinator", "site"), chaos.STEPS))
    kills = itertools.product(["kill"], places, ("before", "after"), MODELS)
    others = itertools.product(("cut", "fill"), places, [None], [None])
    for seed, (kind, (role, step), when, model) in enumerate([*kills, *others]):
        rng = random.Random(seed)
        model, when = model or rng.choice(MODELS), when or rng.choice(("before", "after"))
        site = chaos.SITES[0] if step == "deal key" else rng.choice(chaos.SITES)
        round = query = None
        if step in (*chaos.SUM, *chaos.COMMIT):
            round = rng.randint(step in chaos.COMMIT, chaos.ROUNDS)
        if step in chaos.SUM and round and model == "mlp":
            query = rng.choice(("train", "train", "evaluate"))
        victim = chaos.HUB if role == "coordinator" else site
        long = kind != "fill" and rng.random() < 0.5
        yield seed, model, chaos.Fault(kind, victim, chaos.Point(step, when, round, query), long)


def _run(seeds, mounts):
    sys.path.insert(0, str(HERE.parent / "tests"))
    import chaos

    def suffer(seed, model, fault):
        with tempfile.TemporaryDirectory() as folder:
            try:
                return chaos.suffer(Path(folder), model, fault, unbroken[model], mounts)
            except AssertionError:
                print(f"Seed {seed} failed: {model}, {fault}\n{traceback.format_exc()}", flush=True)
                return Counter(["FAILED"])

    with tempfile.TemporaryDirectory() as folder:
        unbroken = {model: chaos.unbroken_model(Path(folder, model), model) for model in MODELS}
    faults = [drawn for drawn in _draw(chaos) if not seeds or str(drawn[0]) in seeds]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        outcomes = list(pool.map(lambda drawn: suffer(*drawn), faults))

    tallies = defaultdict(Counter)
    for (_, _, fault), outcome in zip(faults, outcomes, strict=True):
        role = "the coordinator" if fault.victim == chaos.HUB else "a site"
        what = {
            "kill": f"SIGKILL {role}",
            "cut": f"cut off {role} {'past the grace' if fault.long else 'briefly'}",
            "fill": f"fill the disk of {role} ({'tmpfs' if mounts else 'RLIMIT_FSIZE'})",
        }[fault.kind]
        tallies[what] += Counter(faults=1) + outcome
    for what, tally in sorted(tallies.items()):
        report(what, ", ".join(f"{name} {count}" for name, count in tally.items()))
    failed = sum(outcome["FAILED"] for outcome in outcomes)
    report("in all", f"{len(faults)} faults, {failed} failed", "none fails", not failed)


if __name__ == "__main__":
    if MOUNTS in sys.argv:
        _run(sys.argv[2:], mounts=True)
    else:
        run(sys.argv[1:])
