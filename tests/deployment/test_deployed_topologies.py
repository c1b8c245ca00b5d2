"""Each topology as real processes on loopback, with one of them killed and restarted."""

import json

import pytest
import safetensors.numpy
from chaos import forks
from federating import PATIENCE, federate, free_port, until
from gated import take_part

import covey


class Processes:
    def __init__(self, folder):
        self.folder, self.running, self._commands = folder, {}, {}
        self.gate(10**6)

    def gate(self, round, names=None):
        (self.folder / "draft").write_text(json.dumps(dict.fromkeys(names or sites(9), round)))
        (self.folder / "draft").replace(self.folder / "gate")

    def federate(self, name, sites=(), edges=()):
        federate(self.folder, sites, edges=edges, fed=name)

    def start(self, name, verb="join", alone=False, **options):
        command = self._commands.setdefault(name, (self.folder, verb, name, options))
        self.running[name] = forks.Process(target=take_part, args=(*command, alone), daemon=True)
        self.running[name].start()

    def kill(self, name):
        self.running[name].kill()
        self.code(name)

    def code(self, name):
        self.running[name].join(PATIENCE)
        assert self.running[name].exitcode is not None, f"{name} is still running"
        return self.running.pop(name).exitcode

    def at_gate(self, *names):
        until(lambda: all((self.folder / f"{name}.at-gate").exists() for name in names))
        for name in names:
            (self.folder / f"{name}.at-gate").unlink()

    def finish(self):
        self.gate(10**6)
        for name in list(self.running):
            assert self.code(name) == 0, (self.folder / f"{name}.log").read_text()
        assert not any("not cosign" in log.read_text() for log in self.folder.glob("*.log"))
        ledgers, receipts = (list(self.folder.rglob(n)) for n in ("ledger.jsonl", "receipt.json"))
        assert ledgers
        for ledger in ledgers:
            assert len(covey.verify(ledger, receipts).cosigners) == len(receipts)

    def history(self, folder="run"):
        (path,) = (self.folder / folder).rglob("metrics.jsonl")
        return [json.loads(line) for line in path.read_text().splitlines()]

    def model(self, folder):
        (path,) = (self.folder / folder).rglob("model.safetensors")
        return safetensors.numpy.load_file(path)["0"][0]


@pytest.fixture
def processes(tmp_path):
    yield (started := Processes(tmp_path))
    for name in list(started.running):
        started.kill(name)


def sites(count, first=0):
    return [f"s{number}" for number in range(first, first + count)]


def test_buffered_rounds_go_on_while_a_site_is_gone(processes):
    processes.federate("root", names := sites(8))
    processes.gate(1)
    processes.start(
        "coordinator", "serve", training={"topology": "buffered", "buffer": 4, "rounds": 30}
    )
    for name in names:
        processes.start(name)
    processes.at_gate("s3")
    processes.kill("s3")
    processes.gate(15)
    until(lambda: (processes.folder / "run" / "checkpoint.safetensors").exists())
    until(lambda: len(processes.history()) >= 13)
    processes.start("s3")
    until(
        lambda: (
            (processes.folder / "root" / "log.jsonl").read_text().count('"connected", "site": "s3"')
            > 1
        )
    )
    processes.finish()
    assert {entry["nodes"] for entry in processes.history()} <= {0, 4}
    assert sum(entry["nodes"] for entry in processes.history()) >= 100
    assert processes.model("s3") == processes.model("run") == pytest.approx(3.5, abs=2.5)


def test_a_lost_edge_costs_only_its_subtree_and_rejoins(processes):
    processes.federate("root", sites(3), ["north"])
    processes.federate("north-fed", sites(3, 3), ["hills"])
    processes.federate("hills-fed", sites(3, 6))
    processes.gate(3)
    processes.start("coordinator", "serve", training={"topology": "tree", "rounds": 20})
    for edge in ("north", "hills"):
        processes.start(edge, lead=f"{edge}-fed")
    for name in sites(9):
        processes.start(name)
    processes.at_gate("s7")
    processes.kill("hills")
    processes.gate(6)
    until(lambda: len(processes.history()) == 5)
    processes.start("hills")
    until(
        lambda: (processes.folder / "hills-fed" / "log.jsonl").read_text().count('"connected"') >= 6
    )
    until(
        lambda: (
            (processes.folder / "north-fed" / "log.jsonl")
            .read_text()
            .count('"connected", "site": "hills"')
            > 1
        )
    )
    processes.finish()
    counted = [entry["nodes"] for entry in processes.history()]
    assert counted[:5] == [9, 9, 6, 6, 6]
    assert counted[6:] == [9] * 14
    assert processes.model("s8") == processes.model("run") == pytest.approx(4, abs=1e-3)


def gossiping(processes, names, **job):
    processes.federate("root", names)
    processes.start("coordinator", "serve", **job)
    for name in names:
        processes.start(name, listen=f"127.0.0.1:{free_port()}")
    assert processes.code("coordinator") == 0


def test_gossip_survives_the_loss_of_its_leader_with_no_coordinator(processes):
    processes.gate(3)
    gossiping(processes, names := sites(6), training={"topology": "gossip", "rounds": 24})
    processes.at_gate(*names)
    processes.kill("s2")  # it leads round 3
    processes.gate(10)
    until(lambda: processes.history("s0")[-1]["round"] == 9)
    processes.start("s2")
    until(
        lambda: (
            (processes.folder / "s2" / "log.jsonl").read_text().count('"connected", "site"') >= 12
        )
    )
    processes.finish()
    rounds = {entry["round"]: entry["nodes"] for entry in processes.history("s0")}
    assert [rounds.get(round) for round in (2, 3, 4, 9, 24)] == [6, None, 4, 4, 6]
    assert len({processes.model(name) for name in names}) == 1
    assert processes.model("s2") == pytest.approx(2.5, abs=1e-3)


def ring_of_four(processes, rounds):
    for name in (names := sites(4)):
        (processes.folder / name).mkdir()
        (processes.folder / name / "policy.toml").write_text('aggregations = ["plain"]')
    training = {"topology": "gossip", "graph": "ring", "rounds": rounds}
    gossiping(processes, names, training=training, privacy={"aggregation": "plain"})
    return names


def test_peers_that_mix_end_alike(processes):
    processes.gate(4)
    names = ring_of_four(processes, rounds=25)
    processes.at_gate(*names)
    processes.kill("s1")
    processes.start("s1")
    processes.at_gate("s1")
    processes.finish()
    assert len({processes.model(name) for name in names}) == 1
    assert processes.model("s1") == pytest.approx(1.5, abs=1e-3)


def test_a_peer_that_mixes_waits_only_for_its_neighbours(processes):
    processes.gate(2, ["s0"])
    ring_of_four(processes, rounds=4)
    processes.at_gate("s0")
    logs = processes.folder.glob
    until(lambda: any('"round": 2' in log.read_text() for log in logs("s*/runs/*/metrics.jsonl")))
    processes.finish()


def test_peers_keep_the_deadline_of_the_job_and_can_give_a_run_up(processes):
    processes.gate(2)
    gossiping(processes, names := sites(3), training={"topology": "gossip", "deadline": 2})
    processes.at_gate(*names)
    for name in names:
        processes.kill(name)
    processes.start("s0", alone=True)
    assert processes.code("s0") != 0  # long before the default of 600 s
    (checkpoint,) = (processes.folder / "s0").glob("runs/*/checkpoint.safetensors")
    checkpoint.unlink()
    processes.start("s0")
    until(lambda: '"unreachable"' in (processes.folder / "s0" / "log.jsonl").read_text())
