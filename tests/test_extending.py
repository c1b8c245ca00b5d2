"""A new algorithm, way to hide, link and task, each added as CONTRIBUTING.md says.

A name that is not in `core` fails validation, so these jobs are given theirs afterwards.
"""

import base64
import json
import sys
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from pydantic import BaseModel
from support import Heard, Vectors, assert_same_weights, hospitals, tensor_nodes

import covey
from covey.aggregate.encoding import Part
from covey.aggregate.journal import Journal
from covey.aggregate.member import Member, Turn
from covey.aggregate.plan import Manifest, Plan, needs_collaborator
from covey.aggregate.sum import Sum
from covey.aggregate.way import Way
from covey.aggregate.ways import WAYS, OverLink
from covey.api import tasks
from covey.api.parts import FilePart, file_digest, read_result
from covey.api.sides import Lead, Simulation, commit_only_round
from covey.api.tables import files_of, hash_files
from covey.core import sections
from covey.core.link import SMALL
from covey.core.task import Block, Contribution, Query
from covey.core.wire import decode
from covey.crypto.identity import Identity
from covey.horizontal.algorithms import ALGORITHMS
from covey.runtime.host import Host
from covey.runtime.policy import Policy


def trained(full_protocol=False, **changes):
    torch.manual_seed(0)
    job = covey.Job(model=torch.nn.Linear(6, 3), training={"rounds": 3, "lr": 0.1})
    own = {name: getattr(job, name).model_copy(update=keys) for name, keys in changes.items()}
    nodes = tensor_nodes([20, 31, 12, 25])
    return covey.simulate(job.model_copy(update=own), nodes, full_protocol=full_protocol).model


def test_every_name_is_in_every_list():
    assert set(sections.ALGORITHMS) == {*ALGORITHMS, "exact"}
    assert set(get_args(sections.Aggregation)) == set(WAYS)
    for name, way in WAYS.items():
        job = covey.Job(privacy={"aggregation": name})
        assert (name in sections.AIDED) == needs_collaborator(job) == bool(way.assist())
    assert all(isinstance(tasks.task_named(name), tasks.Task) for name in tasks.NAMES)


def test_only_a_listed_task_is_ever_imported():
    assert tasks.task_named("__init__") is None


class Halving(covey.Algorithm):
    def step(self, server, mean):
        return mean["update"] / 2


def test_a_new_algorithm(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "halving", Halving)
    expected = trained(training={"server_lr": 0.5})
    assert_same_weights(trained(training={"algorithm": "halving"}), expected, 1e-7)


class Remembering(covey.Algorithm):
    keeps = ("last",)


def test_an_algorithm_is_refused_for_what_it_declares():
    with pytest.raises(covey.UserError, match="state that it keeps"):
        trained(training={"algorithm": Remembering, "topology": "buffered", "buffer": 4})


def invert(ring):
    for words in ring.vectors:
        np.invert(words, out=words)
    return ring


def lead_inverted(link, manifest, attempt):
    total, read = attempt.encoding.zeros(), attempt.encoding.received
    requests = dict.fromkeys(attempt.present, attempt.opening("inverted"))
    for ring in attempt.uploads(link, requests, SMALL, lambda node, upload: read(upload)):
        whole = attempt.encoding.zeros()
        whole += ring
        total += invert(whole)
    attempt.counted = attempt.countable()
    return total


def follow_inverted(member, opening):
    yield invert(Turn(member, opening).encode()).message()


@pytest.mark.parametrize("full_protocol", [False, True])
def test_a_new_way_to_hide(monkeypatch, full_protocol):
    way = Way(
        lead=lead_inverted,
        follow=follow_inverted,
        upload="inverted",
        round_trips=1,
        does="inverted",
    )
    monkeypatch.setitem(WAYS, "inverted", way)
    assert_same_weights(trained(full_protocol, privacy={"aggregation": "inverted"}), trained())


class TextLink:
    """Carries messages as text, and to the last node first."""

    def __init__(self, hosts):
        self.hosts = hosts

    def exchange(self, requests, most=SMALL):
        for node in sorted(requests, reverse=True):
            request = base64.b64encode(requests[node].encode())
            reply = base64.b64encode(self.hosts[node].handle(base64.b64decode(request)).encode())
            yield node, decode(base64.b64decode(reply))

    def wait_for(self, nodes, seconds):
        return set(nodes)


def test_a_new_link():
    nodes, job = Vectors(np.random.default_rng(0).normal(size=(4, 50))), covey.Job()
    identities = [Identity() for _ in range(4)]
    manifest = Manifest(job, tuple("abcd"), bytes(32), tuple(own.public for own in identities))
    plan = Plan(manifest)

    def host(node):
        def contribute(query, key):
            return nodes.contribute(query, Block([node]))

        member = Member(node, identities[node], plan, Journal(manifest.digest), contribute)
        return Host(member, Policy())

    hosts = list(map(host, range(4)))
    total = nodes.total(Sum(plan, OverLink(TextLink(hosts), manifest), Heard(), {}))
    for own in hosts:
        own.close()
    np.testing.assert_allclose(total.parts["v"], nodes.expected(range(4)), atol=1e-5)


class Size(BaseModel):
    bytes: int


class Sizes:
    def __init__(self, paths):
        self.paths = paths

    def blocks(self, query, block):
        return [list(block.nodes)]

    def contribute(self, query, block):
        sizes = [float(self.paths[node].stat().st_size) for node in block.nodes]
        return Contribution({"bytes": np.array(sizes)}, np.ones(len(sizes)))


class SizeLead(Lead):
    def lead(self, sums, record, watcher):
        total = sums.total(Query("size"), {"bytes": Part("statistic")})
        commit_only_round(record, bytes=round(float(total.parts["bytes"])))

    def finish(self, record, sites):
        size = Size(bytes=record.checkpoint.notes["bytes"])
        return self.conclude(record, sites, size, dict(size)), size.model_dump_json().encode()


class SizePart(FilePart):
    def load(self):
        return self.path, file_digest(self.path)

    def follower(self, names, node):
        return Sizes({node: self.held})

    def finish(self, model, summary, folder, own):
        read_result(Size, model)
        self.keep(folder, summary)


class SizeSimulation(Simulation):
    def __init__(self, job, folder, watcher):
        self.files = files_of(job, folder, watcher)
        names = [path.stem for path in self.files]
        super().__init__(SizeLead(job, folder, watcher), names, Sizes(self.files))

    def hash_inputs(self):
        return hash_files(self.files, ())


SIZE = tasks.Task(
    SizeLead,
    SizePart,
    SizeSimulation,
    check=lambda job, folder, watcher: [f"Sites: {len(files_of(job, folder, watcher))}"],
    totals=lambda job: ["The size of all sites' files."],
    report=lambda summary, folder: [f"{summary['metrics']['bytes']} bytes"],
)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_a_new_task(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "covey.api.tasks.size", SimpleNamespace(TASK=SIZE))
    monkeypatch.setattr(tasks, "NAMES", (*tasks.NAMES, "size"))
    for name, table in hospitals(3).items():
        table.write_csv(tmp_path / f"{name}.csv")
    job = covey.Job(task="describe", data={"files": tmp_path / "*.csv"})
    job = job.model_copy(update={"task": "size"})
    run = covey.simulate(job, out=tmp_path / "run", full_protocol=True)
    assert run.model.bytes == sum(len(path.read_bytes()) for path in tmp_path.glob("*.csv"))
    assert covey.check(job) == ["Sites: 3"]
    assert covey.verify(tmp_path / "run").rounds == 1

    part = SizePart(job, b"", "h0", tmp_path / "h0.csv", Policy, Heard(), (told := []).append)
    part.finish(run.model.model_dump_json().encode(), run.summary, tmp_path, Block([0]))
    assert told[0].summary == json.loads((tmp_path / "summary.json").read_bytes()) == run.summary
