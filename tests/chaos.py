"""A federation of real processes on loopback, faults to strike it with, and checks of the outcome.

Each party runs the `covey` command in a child of a fork server. Hooks in the child report what it
says, contributes, accepts and commits, and hold it at a chosen step while the parent strikes.
"""

import contextlib
import gc
import io
import json
import multiprocessing.connection
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
from federating import Proxy, federate
from support import patients

import covey
from covey import cli
from covey.aggregate.member import Turn
from covey.aggregate.sum import Sum
from covey.aggregate.ways import WAYS, OverLink
from covey.api import attendance
from covey.core.wire import decode
from covey.learn.table_model import MODEL_FILE
from covey.learn.trainer import Trainer
from covey.runtime.deployment import coordinator, enlistment
from covey.runtime.deployment.attendant import Attendant
from covey.runtime.network import dialer, switchboard
from covey.runtime.run_folder import CHECKPOINT, HISTORY, RunFolder

HUB = "coordinator"
AIDE = "notary"  # the collaborator, where the job needs one
SITES = tuple(f"h{n}" for n in range(6))  # the first deals the shared key
SETUP = ("offer", "roster", "start", "deal key", "take key")
SUM = ("masked", "share", "mask", "confirm", "unmask")
COMMIT = ("history", "checkpoint")
STEPS = (*SETUP, *SUM, *COMMIT, "model", "end")
ROUNDS = 3
GRACE = 0.5  # seconds; shortened, like the other waits in `settle_in`
PATIENCE = 120  # seconds, after which a condition that has not come about is a failure

_reaping = threading.Lock()  # starting a process polls the others, and a code can be read only once
forks = multiprocessing.get_context("forkserver")
_modules = [m.name for m in pkgutil.walk_packages(covey.__path__, "covey.") if "__" not in m.name]
forks.set_forkserver_preload([*_modules, *{"pytest"} & sys.modules.keys()])


class Point(NamedTuple):
    """A site is "after" a step once it has done the work, and before its reply leaves."""

    step: str  # one of STEPS, "training", or a step of another way to hide
    when: str = "before"
    round: int | None = None  # 0 is the schema's agreement; None is any
    query: str | None = None


@dataclass(frozen=True)
class Fault:
    kind: str  # "kill", "cut" or "fill"
    victim: str
    point: Point
    long: bool = False  # whether the victim is away for longer than the grace


class Party:
    """One process, and all that it has reported."""

    def __init__(self, command, changed, point=None, patient=False):
        self.said, self.events = "", []
        self.held, self.code, self._changed = False, None, changed
        self._pipe, theirs = forks.Pipe()
        arguments = (command, point, patient, theirs)
        self._process = forks.Process(target=_live, args=arguments, daemon=True)
        with _reaping:
            self._process.start()
        theirs.close()
        self.pid = self._process.pid
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def release(self, point=None, deadline=None):
        """It goes on to `point`. A short `deadline` from the start would trip on a busy machine."""
        self.held = False
        self._pipe.send((point, deadline))

    def signal(self, number):
        if self.code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._listener.join()

    def says(self, words):
        return words in " ".join(self.said.split())

    def reported(self, kind):
        return [values for name, *values in self.events if name == kind]

    def _listen(self):
        with self._pipe, contextlib.suppress(EOFError, OSError):
            while True:
                event = self._pipe.recv()
                if event[0] == "said":
                    self.said += event[1]
                elif event[0] == "held":
                    self.held = True
                else:
                    self.events.append(event)
                self._changed.set()
        multiprocessing.connection.wait([self._process.sentinel])
        with _reaping:
            self._process.join()
        self.held, self.code = False, self._process.exitcode
        self._changed.set()


class Consortium:
    """A context. Its parties are known by name, and `self[name]` is the latest process of each."""

    def __init__(self, folder, model="linear", sites=SITES, aided=None, **training):
        """`model` is "linear" or "mlp" for a job on tables, or "module" for one on tensors.

        `aided` is "shared" or "paillier", for a job on tables with a collaborator.
        """
        self.aided, self.aides = aided, [AIDE] * bool(aided)
        self.folder, self.model, self.sites = folder, model, sites
        self.job, self.out = folder / "job.toml", folder / HUB / "run"
        self.parties, self.addresses = [], {}
        self._latest, self._changed = {}, threading.Event()
        (folder / HUB).mkdir(parents=True, exist_ok=True)
        self.port = federate(folder / HUB, sites, collaborators=self.aides)
        for number, name in enumerate(sites):
            patients(60 + 10 * number, number, 3 * number).write_csv(self.table(name))
        self.write_job(**training)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        for _, party in self.parties:
            party.kill()
        if error:
            error.add_note(
                "".join(f"\n--- {n}: {p.code}\n{p.said[-600:]}" for n, p in self.parties)
            )

    def __getitem__(self, name):
        return self._latest[name]

    def write_job(self, **training):
        self.training = {"rounds": ROUNDS} | training
        settings = "".join(f"{key} = {value!r}\n" for key, value in self.training.items())
        hidden = "hidden = [12, 12]" * (self.model == "mlp")
        self.job.write_text(
            f"[data]\ntarget = 'sick'\n[model]\nkind = {self.model!r}\n{hidden}\n"
            f"[training]\n{settings}[privacy]\naggregation = {self.aided or 'masked'!r}\n"
        )

    def table(self, name):
        return self.folder / f"{name}.csv"

    def home(self, name):
        return self.folder / HUB / "fed" if name == HUB else self.folder / name

    def start(self, name, *options, hold=None, patient=False):
        """Runs `covey serve` or `covey join`. It stops at the point `hold` until released.

        A `patient` coordinator waits as long as it takes for sites that are on their way back.
        """
        home, invitation = self.home(name), self.folder / HUB / f"{name}.invite"
        if self.model == "module" and name == HUB:
            command = [_serve_module, home, self.out, self.training, *options]
        elif self.model == "module":
            command = [_join_module, invitation, home, self.sites.index(name)]
        elif name == HUB:
            command = [_covey, "serve", home, self.job, "--out", self.out, *options]
        else:
            command = [_covey, "join", invitation, "--home", home]
            command += ["--data", self.table(name)] * (name != AIDE)
            command += ["--yes", "--wait", PATIENCE, *options]
            command += ["--address", self.addresses[name]] if name in self.addresses else []
        self._latest[name] = party = Party(command, self._changed, hold, patient)
        self.parties.append((name, party))
        return party

    def connect(self, name, hold=None):
        """Starts a site, and waits until the running coordinator has let it in."""

        def arrivals():
            lines = (self.home(HUB) / "log.jsonl").read_text().splitlines()
            return sum('"connected"' in line and f'"{name}"' in line for line in lines)

        before, site = arrivals(), self.start(name, hold=hold)
        self.until(lambda: arrivals() > before)
        return site

    def start_all(self, **holds):
        for name in (HUB, *self.sites, *self.aides):
            self.start(name, hold=holds.get(name))

    def until(self, condition):
        ends = time.monotonic() + PATIENCE
        while not (found := condition()):
            assert time.monotonic() < ends, "it never came about"
            self._changed.wait(0.05)  # a condition on files sends no event
            self._changed.clear()
        return found

    def held(self, name):
        party = self[name]
        self.until(lambda: party.held or party.code is not None)
        assert party.held, f"{name} ended before its point"
        return party

    def codes(self, *names):
        """Waits for these parties, or for all, and returns their exit codes."""
        parties = [self[name] for name in names or self._latest]
        self.until(lambda: all(party.code is not None for party in parties))
        return {party.code for party in parties}

    def status(self, name):
        party = Party([_covey, "status", self.home(name), "--json"], self._changed)
        self.parties.append(("status", party))
        self.until(lambda: party.code is not None)
        return json.loads(party.said)

    def history(self):
        return [json.loads(line) for line in (self.out / HISTORY).read_text().splitlines()]

    def models(self, name):
        files = self.out.glob(MODEL_FILE) if name == HUB else self.home(name).rglob(MODEL_FILE)
        return [file.read_bytes() for file in files]

    def verify(self, unbroken=None):
        """Checks a finished run. Returns whether every round counted every site."""
        history, (model,) = self.history(), self.models(HUB)
        assert [line["round"] for line in history] == list(range(1, self.training["rounds"] + 1))
        assert [line for (line,) in self._reported("committed")] == history, "a round was redone"
        self.verify_sums()
        for name in self.sites:
            assert self.models(name) == [model], f"{name} lacks the model"
        whole = all(line["nodes"] == len(self.sites) for line in history)
        assert not (whole and unbroken) or model == unbroken, "the model is not the unbroken run's"
        return whole

    def verify_sums(self):
        """Each total that was accepted is the plain sum of what the counted sites put in."""
        given = {(context, name): parts for context, name, parts in self._reported("gave")}
        accepted = self._reported("accepted")
        assert accepted
        for context, counted, totals in accepted:
            for part, total in totals.items():
                values = np.array([given[context, name][part] for name in counted])
                expected = values.sum(0)
                error = 2e-5 * abs(expected).max(initial=0) + 1e-12 * abs(values).max(initial=0)
                allowed = error if values.dtype.kind == "f" else 0
                assert np.all(abs(total - expected) <= allowed), f"the sum of {part!r} is wrong"

    def _reported(self, kind):
        return [values for _, party in self.parties for values in party.reported(kind)]


def unbroken_model(folder, model, **training):
    with Consortium(folder, model, **training) as consortium:
        consortium.start_all()
        assert consortium.codes() == {0}
        assert consortium.verify()
        return consortium.models(HUB)[0]


def suffer(folder, model, fault, unbroken, mounts=False, **job):
    """Runs a job through one fault, checks it, and counts what happened.

    `mounts` says that this process has a mount namespace of its own, so a disk can really fill.
    """
    with contextlib.ExitStack() as stack:
        disk = folder / fault.victim if mounts and fault.kind == "fill" else None
        if disk:
            disk.mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
            stack.callback(subprocess.run, ["umount", disk], check=True)
        consortium = stack.enter_context(Consortium(folder, model, **job))
        if fault.kind == "cut":
            proxy = stack.enter_context(contextlib.closing(Proxy(consortium.port)))
            behind = SITES if fault.victim == HUB else [fault.victim]
            consortium.addresses = dict.fromkeys(behind, f"127.0.0.1:{proxy.port}")

        trigger = HUB if fault.point.step in COMMIT else fault.victim
        consortium.start_all(**{trigger: fault.point})
        held, victim = consortium.held(trigger), consortium[fault.victim]
        if fault.kind == "kill":
            victim.kill()
        elif fault.kind == "cut":
            proxy.down = fault.long
            proxy.cut()
        else:
            fill(victim, disk)
        if held.code is None:
            held.release()
        if fault.long:
            time.sleep(3 * GRACE)  # the length of the outage
        if fault.kind == "cut":
            proxy.down = False

        outcome = _operate(consortium, disk)
        return outcome + Counter(["same model" if consortium.verify(unbroken) else "site left out"])


def fill(victim, disk=None):
    if disk:
        with contextlib.suppress(OSError), (disk / "ballast").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
    else:
        resource.prlimit(victim.pid, resource.RLIMIT_FSIZE, (0, 0))


def _operate(consortium, disk):
    """Does as operators would: frees the disk, and runs again whatever did not finish."""
    names, outcome = (HUB, *consortium.sites, *consortium.aides), Counter()

    def to_rerun():
        codes = {name: consortium[name].code for name in names}
        if failed := [name for name in names if codes[name]]:
            return failed
        served = (any(consortium.home(name).rglob("summary.json")) for name in consortium.sites)
        return [HUB] if codes[HUB] == 0 and not all(served) else []

    def finished():
        return all(consortium[name].code == 0 for name in names)

    while consortium.until(lambda: to_rerun() or finished()) is not True:
        for name in to_rerun():
            party = consortium[name]
            assert not party.says("Traceback"), f"{name} crashed"
            assert party.code == -signal.SIGKILL or party.says("Error: " if party.code else "again")
            if party.code > 0:
                outcome["stopped with a reason"] = 1
            if disk and party.code:
                (disk / "ballast").unlink(missing_ok=True)
            assert len(consortium.parties) < 4 * len(names), "running it again does not help"
            consortium.start(name)
    assert not any(party.says("Traceback") for _, party in consortium.parties)
    return outcome


# What follows runs in the children.


def _covey(*words):
    sys.argv = ["covey", *map(str, words)]
    cli.main()


class _Printer(covey.Watcher):
    notice = inform = staticmethod(print)


def _module(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(4, 2)


def _serve_module(federation, out, training, seed=0):
    job = covey.Job(model=_module(seed), training=covey.Training(**training))
    covey.serve(federation, job, out=out, watcher=_Printer())


def _join_module(invitation, home, number):
    x = torch.randn(20 + number, 4, generator=torch.Generator().manual_seed(number))
    data = x, (x[:, 0] > 0).long()
    covey.join(invitation, home=home, data=data, model=_module(), yes=True, wait=PATIENCE)


def _live(command, point, patient, pipe):
    settle_in(patient)
    hooks = _Hooks(point, pipe)
    sys.stdout = sys.stderr = hooks  # a pipe, since a full disk must not silence it
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    hooks.install()
    try:
        command[0](*command[1:])
    except covey.CoveyError as error:
        sys.exit(f"Error: {error}")
    except Exception:
        sys.exit(traceback.format_exc())


def _die_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def settle_in(patient):
    """What every child of the fork server does first."""
    gc.freeze()  # a collection would touch, and so copy, every page that it inherited
    threading.Thread(target=_die_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    switchboard.GRACE, dialer.LONGEST_PAUSE = GRACE, GRACE / 2
    attendance.RECEIPT_SECONDS = enlistment.RECHECK_SECONDS = GRACE
    coordinator.DELIVERY_SECONDS = coordinator.RETURN_SECONDS = PATIENCE if patient else 2 * GRACE


class _Hooks(io.TextIOBase):
    def __init__(self, point, pipe):
        self._point, self._pipe, self._lock = point, pipe, threading.RLock()
        self._round = self._query = self._hider = self._context = self._line = None

    def write(self, text):
        self._report("said", "" + text)  # bytes are refused, as by any text stream
        return len(text)

    def install(self):
        for owner, name, hook in [
            (switchboard.Switchboard, "exchange", self._exchange),
            (Attendant, "handle", self._handle),
            (Trainer, "train", self._train),
            (Turn, "__init__", self._take_turn),
            (OverLink, "add", self._add),
            (Sum, "_sum_group", self._sum_group),
            (RunFolder, "commit", self._commit),
            (safetensors.numpy, "save_file", self._save),
            (Path, "replace", self._replace),
        ]:
            setattr(owner, name, _around(getattr(owner, name), hook))

    def _report(self, *event):
        with self._lock:
            self._pipe.send(event)

    def _reach(self, step, when):
        here = Point(step, when, self._round, self._query)
        if self._point and all(p in (None, h) for p, h in zip(self._point, here, strict=True)):
            self._report("held")
            self._point, deadline = self._pipe.recv()
            if deadline:
                vars(self._hider.link)["deadline"] = deadline
                vars(self._hider.manifest.job.training)["deadline"] = deadline

    def _begin(self, request):
        if request.kind == "release":
            self._query, self._round = request.header["name"], request.header["round"]
        elif request.kind in WAYS:
            self._query = request.header["name"]
            agreed = self._query == "train" or "agreed" in request.header["query"]
            self._round = request.header["round"] * agreed
        self._report("began", request.kind, self._round)
        self._reach(request.kind, "before")
        return request.kind

    def _exchange(self, exchange, board, requests, *rest):
        step = self._begin(next(iter(requests.values()))) if requests else None
        yield from exchange(board, requests, *rest)
        self._reach(step, "after")

    def _handle(self, handle, attendant, run, data, *rest):
        step = self._begin(decode(data))
        reply = handle(attendant, run, data, *rest)
        self._reach(step, "after")
        return reply

    def _train(self, train, *arguments):
        self._reach("training", "before")
        return train(*arguments)

    def _take_turn(self, take, turn, member, request):
        take(turn, member, request)
        given = turn._contribution
        parts = {
            name: part[0].astype(float) * given.weights[0] if part.dtype.kind == "f" else part[0]
            for name, part in given.parts.items()
        }
        self._report("gave", turn.context, member.plan.manifest.names[member.node], parts)

    def _add(self, add, hider, attempt):
        self._hider, self._context = hider, attempt.context(hider.manifest)
        return add(hider, attempt)

    def _sum_group(self, sum_group, sums, *rest):
        total = sum_group(sums, *rest)
        counted = [sums.plan.manifest.names[node] for node in total.counted]
        self._report("accepted", self._context, counted, total.parts)
        return total

    def _commit(self, commit, folder, line):
        self._line, self._round = line, line["round"]
        self._reach("history", "before")
        commit(folder, line)

    def _save(self, save, *arguments):
        self._reach("history", "after")
        save(*arguments)

    def _replace(self, replace, draft, path):
        step = {CHECKPOINT: "checkpoint", MODEL_FILE: "model"}.get(Path(path).name)
        self._reach(step, "before")
        replaced = replace(draft, path)
        if step == "checkpoint" and self._line:  # the note of the ledger's seal commits no round
            self._report("committed", self._line)
            self._line = None
        self._reach(step, "after")
        return replaced


def _around(function, hook):
    return lambda *arguments: hook(function, *arguments)
