"""Every fault in docs/faults.md has its test. Those that belong to no one area are here."""

import gc
import math
import random
import re
import subprocess
import sys
import tomllib
import tracemalloc
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from federating import PATIENCE, Bench, Consortium, Hooked
from packaging.requirements import Requirement
from support import assert_same_weights, hospitals, table_job, tensor_nodes

import covey
from covey.core.wire import Message
from covey.runtime.simulator import FullProtocol

TESTS = Path(__file__).parent
RAISING = """
import sys, numpy, covey

class Client:
    def get_parameters(self, config):
        return [numpy.zeros(3)]

    def fit(self, parameters, config):
        return parameters, 1, {}

    def evaluate(self, parameters, config):
        return 0.0, 1, {}

def fail(*_):
    raise KeyError("its own mistake")

setattr(faulty := Client(), sys.argv[1], fail)
covey.simulate(covey.Job(), [faulty, Client(), Client(), Client(), Client(), Client()])
"""


def test_every_fault_names_tests_that_exist():
    page = (TESTS.parent / "docs" / "faults.md").read_text("utf-8")
    rows = [line for line in page.splitlines() if re.match(r"\| (?!Fault \|)", line)]
    assert len(rows) > 50
    for row in rows:
        named = re.findall(r"`([\w/]+\.py)::(\w+)`", row)
        assert named, row
        for file, name in named:
            assert f"\ndef {name}(" in (TESTS / file).read_text("utf-8"), f"{file}::{name}"


def test_the_order_in_which_a_site_meets_its_categories_changes_nothing(tmp_path):
    tables, data = hospitals(), {"holdout": 0}
    expected = covey.simulate(table_job(tmp_path / "as they come", tables, data=data))
    for number, name in enumerate(tables):
        tables[name] = tables[name].sort("ward", "sick", descending=bool(number % 2))
    found = covey.simulate(table_job(tmp_path / "sorted", tables, data=data))
    assert found.schema.inputs == expected.schema.inputs
    assert_same_weights(found.model, expected.model, 1e-6)


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
@pytest.mark.parametrize(
    ("section", "key"),
    [(covey.Privacy, "clip"), (covey.Trust, "bound"), (covey.Compression, "bits")],
)
def test_a_range_that_holds_nothing_is_refused_at_construction(section, key, value):
    assert getattr(section(**{key: 8}), key) == 8
    with pytest.raises(ValueError, match=key):
        section(**{key: value})


def test_the_order_in_which_replies_arrive_changes_nothing(monkeypatch):
    exchange, order = FullProtocol.exchange, random.Random(0)

    def shuffled(*arguments):
        replies = list(exchange(*arguments))
        yield from order.sample(replies, len(replies))

    job = covey.Job(model=torch.nn.Linear(6, 3), training={"rounds": 3, "cohort": 6, "lr": 0.1})
    nodes = tensor_nodes(range(20, 30))
    expected = covey.simulate(job, nodes, full_protocol=True).model
    monkeypatch.setattr(FullProtocol, "exchange", shuffled)
    assert_same_weights(covey.simulate(job, nodes, full_protocol=True).model, expected)


@contextmanager
def tracing():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


class Adder:
    def get_parameters(self, config):
        return [np.zeros(100_000, np.float32)]

    def fit(self, parameters, config):
        return [parameters[0] + 1], 1, {}

    def evaluate(self, parameters, config):
        return 0.0, 1, {}


def test_memory_is_flat_over_networked_rounds(tmp_path):
    def weigh():
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])

    held, start = [], Adder().get_parameters({})
    consortium = Consortium(tmp_path, {name: Adder() for name in "abc"})
    job = covey.Job(training={"rounds": 18})
    watcher = Hooked({2: tracemalloc.start, 4: weigh, 17: weigh})
    try:
        served = consortium.serve(job, start=start, test=lambda _: {}, watcher=watcher)
        for party in [*map(consortium.join, "abc"), served]:
            party.result(PATIENCE)
    finally:
        tracemalloc.stop()
    assert held[0] > start[0].nbytes  # so models are seen
    assert held[1] - held[0] < 6 * start[0].nbytes  # one kept in each round would be 13


def test_a_large_upload_is_never_whole_in_the_coordinators_memory(tmp_path):
    upload = Message("update", arrays={"x": np.arange(4 << 20)})  # 32 MB
    with Bench(tmp_path) as bench:
        bench.listen()
        member = bench.connect(bench.enrolled("a"))
        with tracing():
            asked = bench.ask(a=Message("ping"))
            bench.answer(member, lambda _: upload)
            reply = asked.result(PATIENCE)["a"]
            peak = tracemalloc.get_traced_memory()[1]
    np.testing.assert_array_equal(reply.arrays["x"], upload.arrays["x"])
    assert peak < upload.arrays["x"].nbytes / 4


@pytest.mark.parametrize("step", ["get_parameters", "fit"])
def test_a_clients_error_ends_the_process_with_its_traceback(step):
    command = [sys.executable, "-c", RAISING, step]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert re.search(r"Traceback.*in fail\n.*its own mistake", done.stderr, re.DOTALL)


def test_no_dependency_is_pinned_capped_or_tied_to_a_platform():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    for needed in map(Requirement, project["dependencies"] + extras):
        assert {bound.operator for bound in needed.specifier} <= {">=", "!="}, needed
        assert (needed.url, needed.marker) == (None, None), needed
    for needed in map(Requirement, project["dependencies"]):
        assert needed.specifier.contains(version(needed.name), prereleases=True), needed
