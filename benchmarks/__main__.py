"""Usage: python -m benchmarks [NAME ...], or python -m benchmarks width [--help].

A missed target is printed, and is not an error.
"""

import sys

from benchmarks import (
    aggregators,
    algorithm_speed,
    algorithms,
    baselines,
    command,
    contributions,
    dispatch,
    evasion,
    faults,
    forecast,
    forest,
    ledger,
    masking,
    memory,
    meter_files,
    mnist,
    network,
    personal,
    poisoning,
    private,
    proofs,
    reinforce,
    scale,
    simulation,
    small_models,
    topologies,
    vertical,
    vertical_accuracy,
)
from benchmarks.width import sweep

BENCHMARKS = {
    "width": sweep.run,
    "meters": simulation.meters,
    "images": simulation.images,
    "small": small_models.run,
    "masking": masking.run,
    "aggregators": aggregators.shared,
    "encrypted": aggregators.paillier,
    "private": private.speed,
    "private-scores": private.scores,
    "command": command.run,
    "memory": memory.run,
    "mnist": mnist.run,
    "network": network.run,
    "fleet": network.fleet,
    "faults": faults.run,
    "algorithms": algorithms.table,
    "bytes": algorithms.bytes,
    "algorithm-speed": algorithm_speed.speed,
    "personal": personal.personal,
    "forest": forest.run,
    "reinforce": reinforce.run,
    "topologies": topologies.run,
    "scale": scale.fleet,
    "ranks": scale.ranks,
    "poisoning": poisoning.table,
    "proofs": proofs.cost,
    "honest-proofs": proofs.honest,
    "contributions": contributions.scores,
    "contribution-speed": contributions.speed,
    "evasion": evasion.run,
    "ledger": ledger.run,
    "meter-files": meter_files.run,
    "forecast": forecast.run,
    "baselines": baselines.run,
    "dispatch": dispatch.run,
    "align": vertical.alignment,
    "align-memory": vertical.alignment_memory,
    "shared": vertical.shared_epoch,
    "paillier": vertical.paillier,
    "tree": vertical.tree,
    "vertical": vertical_accuracy.run,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["width"] and "".join(sys.argv[2:3]).startswith("-"):
        sweep.run(sys.argv[2:])
        sys.exit()
    for name in sys.argv[1:] or BENCHMARKS:
        if name not in BENCHMARKS:
            sys.exit(f"There is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}.")
        print(f"== {name}", flush=True)
        BENCHMARKS[name]()
