"""Peak memory as the cohort and the rounds grow, each in a fresh process."""

import subprocess
import sys

from benchmarks.common import memory_mb, report


def peak_mb(cohort, rounds):
    command = [sys.executable, "-m", __name__, str(cohort), str(rounds)]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def run():
    for cohort, rounds in (10, 3), (100, 3), (1000, 3), (10, 300):
        report(f"1M parameters, cohort {cohort}, {rounds} rounds", f"{peak_mb(cohort, rounds)} MB")


if __name__ == "__main__":
    import torch

    import covey

    model = torch.nn.Linear(1000, 1000)
    nodes = [(torch.randn(4, 1000), torch.randint(1000, (4,))) for _ in range(1000)]
    training = covey.Training(cohort=int(sys.argv[1]), rounds=int(sys.argv[2]), lr=0.01)
    covey.simulate(covey.Job(model=model, training=training), nodes)
    print(memory_mb("VmHWM"))
