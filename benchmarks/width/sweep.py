"""Times the cells that are asked for, and ranks the gaps."""

import argparse
import compileall
import itertools
import tempfile
import time
from contextlib import closing
from pathlib import Path

import covey
from benchmarks.width.features import FEATURES
from benchmarks.width.inputs import SIZES
from benchmarks.width.timing import Stopwatch, Timed

INTERFACES = ("command", "python", "network")
METHOD = """Each cell is one run: seconds for Covey / for its baseline. `command` starts cold.
`python` and its baseline have run once before, at the small size. `network` starts every party
cold on loopback, and includes enrolment; a pooled baseline there is the cold script."""


def run(arguments=()):
    options = _parser().parse_args(arguments)
    names, sizes, interfaces = options.features, options.sizes, options.interfaces
    started, cells = time.perf_counter(), {}
    print(_sizes(names), end="\n\n", flush=True)
    compileall.compile_dir(covey.__path__[0], quiet=2)  # as pip does, and a checkout may not have
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Stopwatch(Path(scratch), options.limit)) as watch,
    ):
        for size, name, interface in itertools.product(sizes, names, interfaces):
            if interface == "network" and not FEATURES[name].verb.network:
                continue
            cell = name, size, interface
            if time.perf_counter() - started > 60 * options.minutes:
                cells[cell] = (Timed(None, "not run, since --minutes were over"),) * 2
                continue
            ours, theirs = cells[cell] = watch.feature(*cell), watch.baseline(*cell)
            notes = ours.note + (f"; baseline: {theirs.note}" if theirs.seconds is None else "")
            clock = time.perf_counter() - started
            print(f"[{clock:3.0f} s] {' '.join(cell)}: {_pair(ours, theirs)} ({notes})", flush=True)
    print("", METHOD, "", _table(cells, names, sizes, interfaces), "", _gaps(cells), sep="\n")
    return cells


def _parser():
    parser = argparse.ArgumentParser("python -m benchmarks width", description=METHOD)
    for flag, known, default in (
        ("--features", FEATURES, FEATURES),
        ("--sizes", SIZES, ("small", "large")),
        ("--interfaces", INTERFACES, INTERFACES),
    ):
        parser.add_argument(flag, nargs="+", choices=list(known), default=list(default))
    parser.add_argument("--limit", type=float, default=60, help="seconds for one cell")
    parser.add_argument("--minutes", type=float, default=13, help="after which no cell begins")
    return parser


def _markdown(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _sizes(names):
    rows = [
        [
            inputs.unit,
            *(f"{inputs.amount(size):,}" for size in SIZES),
            ", ".join(name for name in names if FEATURES[name].inputs == inputs),
        ]
        for inputs in dict.fromkeys(FEATURES[name].inputs for name in names)
    ]
    return _markdown(["Size in", *SIZES, "Features"], rows)


def _pair(*both):
    return " / ".join("none" if t.seconds is None else f"{t.seconds:.3g}" for t in both)


def _baseline(feature):
    if callable(feature.baseline):
        return feature.baseline.__doc__
    if feature.job == feature.baseline and not feature.verb.network:
        return "simulating the job once"
    return "plain sums" if "privacy.aggregation" in feature.baseline else "the job without it"


def _table(cells, names, sizes, interfaces):
    columns = list(itertools.product(sizes, interfaces))
    rows = [
        [
            name,
            *(_pair(*cells[name, *at]) if (name, *at) in cells else "n/a" for at in columns),
            _baseline(FEATURES[name]),
        ]
        for name in names
    ]
    return _markdown(["Feature", *map(", ".join, columns), "Baseline"], rows)


def _gaps(cells):
    """By the seconds lost, since a large ratio of two tiny times is felt by no one."""
    failures = [
        f"- No time for {' '.join(cell)}{whose}: {timed.note}"
        for cell, both in cells.items()
        for whose, timed in zip(("", ", its baseline"), both, strict=True)
        if timed.seconds is None
    ]
    gaps = [
        (ours.seconds - theirs.seconds, ours.seconds / theirs.seconds, " ".join(cell))
        for cell, (ours, theirs) in cells.items()
        if ours.seconds and theirs.seconds and ours.seconds > theirs.seconds
    ]
    ranked = [
        f"{rank}. {cell}: {lost:.2f} s longer, {ratio:.1f} times the baseline"
        for rank, (lost, ratio, cell) in enumerate(sorted(gaps, reverse=True), 1)
    ]
    return "\n".join(["Gaps, worst first:", "", *failures, *ranked])
