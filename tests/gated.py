"""A party of test_deployed_topologies.py. Its client pauses while the file `gate` says so."""

import json
import os
import time
from pathlib import Path

import numpy as np
from chaos import settle_in

import covey
from covey.runtime.gossip import peer


class Client:
    def __init__(self, name):
        self.name = name

    def get_parameters(self, config):
        return [np.zeros(3)]

    def fit(self, parameters, config):
        while config["round"] >= json.loads(Path("gate").read_text()).get(self.name, 1e9):
            Path(f"{self.name}.at-gate").touch()
            time.sleep(0.05)
        return [(parameters[0] + int(self.name[1:])) / 2], 1, {}


def take_part(folder, verb, name, options, alone):
    """A peer that is `alone` does not wait for the others to dial it."""
    os.chdir(folder)
    os.dup2(os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    settle_in(patient=True)
    if alone:
        peer.MUSTER_SECONDS = 0
    if verb == "serve":
        covey.serve("root", covey.Job(**options), out="run", start=[np.zeros(3)])
    else:
        data = None if "lead" in options else Client(name)
        covey.join(f"{name}.invite", home=name, data=data, yes=True, **options)
