"""The loop that every algorithm shares: step, commit, report, and resume where it stopped."""

import time
from collections.abc import Callable, Mapping

from covey.aggregate.sum import Sum
from covey.core.checkpoint import Checkpoint, Line, Store
from covey.core.task import Watcher
from covey.core.wire import Arrays

Evaluate = Callable[[Arrays, int], Mapping[str, float]]  # of weights, in a round
LINE = (
    "round",
    "seconds",
    "nodes",
    "clip",
    "clock",
    "bytes",
    "root_bytes",
)  # what a line of history holds beside scores


def run_rounds(
    step: Callable[[Checkpoint], Line], sums: Sum, store: Store, watcher: Watcher
) -> None:
    state, job = store.checkpoint, sums.plan.manifest.job
    sums.seen = state.notes.setdefault("scales", sums.seen)  # rounding must resume alike, too
    sums.trail = getattr(store, "trail", None)  # only a store with a ledger has one
    sums.logbook.switch("training")
    while not state.done:
        started = time.perf_counter()
        state.round += 1
        state.done = state.round >= job.rounds
        line = {"round": state.round} | sums.conduct(step, state)
        if job.data and (share := commonest_share(sums.scored)):
            state.notes["commonest"] = share  # not in the summary, which every site is sent
        if sums.clock:
            for name, cost in sums.clock().items():
                line[name] = state.notes[name] = state.notes.get(name, 0) + cost
        line["seconds"] = time.perf_counter() - started
        store.commit(line)
        watcher.round(line, job.rounds)


def commonest_share(counts: Arrays) -> float | None:
    """Of the scored rows, from the totals of `learn.metrics` or of `private.scores`."""
    if "classes" in counts:
        rows = counts["classes"][0]
    elif "right" in counts:  # [class, whether it was guessed]
        rows = counts["right"].reshape(-1, 2).sum(1)
    elif "ranks" in counts:  # [class, bin]
        rows = counts["ranks"].reshape(2, -1).sum(1)
    else:
        return None
    rows = rows.clip(0)  # noise can take a count below it
    return float(rows.max() / rows.sum()) if rows.any() else None
