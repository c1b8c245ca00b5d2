"""The two simulation workloads, beside pfl-research."""

from statistics import median

import covey
from benchmarks.common import peer, report
from benchmarks.peers import workloads

TURNS = 3


def meters():
    compare("meters", target=5)


def images():
    compare("images", target=1)


def simulate(name, nodes):
    settings = {k: v for k, v in workloads.SETTINGS[name].items() if k not in ("nodes", "rows")}
    model, loss = workloads.model(name), workloads.LOSS[name]
    run = covey.simulate(
        covey.Job(model=model, loss=loss, training=covey.Training(**settings)), nodes
    )
    seconds = [line["seconds"] for line in run.history]
    # pfl-research's script leaves out its first round too.
    return {
        "seconds": median(seconds[1:]),
        "first": seconds[0],
        "loss": workloads.test_loss(name, run.model),
    }


def compare(name, target):
    nodes = [workloads.data(name, node) for node in range(workloads.SETTINGS[name]["nodes"])]
    turns = [(peer("pfl_simulation", name), simulate(name, nodes)) for _ in range(TURNS)]
    theirs, ours = (
        {k: median(t[k] for t in side) for k in side[0] if k != "per"}
        for side in zip(*turns, strict=True)
    )
    ratio = theirs["seconds"] / ours["seconds"]
    figures = (
        f"{ours['seconds']:.4f} s a round (first {ours['first']:.4f}), loss {ours['loss']:.3f}; "
        f"pfl-research {theirs['seconds']:.4f} s, loss {theirs['loss']:.3f}; {ratio:.2f}x"
    )
    report(name, figures, f"{target}x", ratio >= target)
