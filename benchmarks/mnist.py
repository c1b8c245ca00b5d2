"""The 2NN of McMahan et al. 2017: rounds to 97% test accuracy, under masks."""

import numpy as np
import torch
from torch import nn

import covey
from benchmarks.common import DATA, have, report


class ReachedError(Exception):
    pass


class Until97(covey.Watcher):
    def __init__(self):
        self.seconds = 0

    def round(self, line, most):
        self.seconds += line["seconds"]
        if line["accuracy"] >= 0.97:
            raise ReachedError(line["round"])


def run():
    if not have(file := DATA / "images" / "mnist.npz"):
        return
    data = np.load(file)
    train, test = (
        (data[f"x_{part}"].reshape(-1, 784).astype("f4") / 255, data[f"y_{part}"])
        for part in ("train", "test")
    )
    splits = {"IID": (covey.partition.iid, 87), "non-IID": (covey.partition.shards, 664)}
    for name, (split, paper) in splits.items():
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
        )
        training = covey.Training(rounds=paper, cohort=10, batch=10, lr=0.1)
        job, watcher, rounds = covey.Job(model=model, training=training), Until97(), None
        try:
            covey.simulate(job, split(*train, 100), test=test, watcher=watcher)
        except ReachedError as reached:
            (rounds,) = reached.args
        report(name, f"97% in round {rounds}, {watcher.seconds:.1f} s", f"{paper} rounds", rounds)
