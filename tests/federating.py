"""Federations on loopback, and a proxy to put in front of them."""

import contextlib
import itertools
import os
import socket
import threading
import time
from concurrent.futures import Future
from datetime import timedelta
from unittest import mock

import grpc
import numpy as np
import polars as pl

import covey
from covey.core.link import Traffic
from covey.core.wire import decode
from covey.runtime.deployment.attendant import Attendant
from covey.runtime.deployment.federation import Federation
from covey.runtime.deployment.home import Home
from covey.runtime.network import frames
from covey.runtime.network.dialer import Dialer
from covey.runtime.network.switchboard import Switchboard

PATIENCE = 60  # seconds; only a failing test waits so long
RUN = b"r" * frames.RUN_BYTES


# Below those that the system gives to outgoing connections, and apart for each of pytest's workers.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = itertools.cycle(range(first := 12_000 + 1000 * (WORKER % 16), first + 1000))


def free_port():
    while True:
        port = next(PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def federate(folder, sites, hosts=("127.0.0.1",), port=None, collaborators=(), edges=(), fed="fed"):
    """Makes `folder/fed`, and `folder/NAME.invite` for each member. Returns the port."""
    port = port or free_port()
    with contextlib.closing(Federation.create(folder / fed, hosts, port, None)) as federation:
        for name in (*sites, *collaborators, *edges):
            role = "site" if name in sites else "edge" if name in edges else "collaborator"
            invitation = federation.invite(name, role, timedelta(days=1), None)
            (folder / f"{name}.invite").write_text(invitation.model_dump_json())
    return port


def businesses(rows=150):
    """Three parties' columns on partly the same customers, each in its own order."""
    rng = np.random.default_rng(0)
    income, spend = rng.normal(50, 10, rows).round(1), rng.gamma(2, 30, rows).round(2)
    tier, calls = rng.choice(["gold", "silver"], rows), rng.poisson(4, rows)
    risk = (income - 50) / 10 + (spend - 60) / 20 + (tier == "gold") + (calls - 5) / 2
    late = np.where(risk + rng.logistic(size=rows) > 0, "yes", "no")
    columns = {
        "bank": {"income": income, "late": late},
        "shop": {"spend": spend, "tier": tier},
        "telco": {"calls": calls},
    }
    ids = {"customer": [f"c{number}" for number in range(rows)]}
    return {p: pl.DataFrame(ids | own)[rng.permutation(rows)[10:]] for p, own in columns.items()}


class Proxy:
    """Relays TCP to a loopback port. It drops a connection that is silent for `idle` seconds."""

    def __init__(self, target, idle=None):
        self.target, self.idle = target, idle
        self.down = False  # while set, new connections are closed
        self.greetings = []  # the first bytes of each connection
        self.uploaded = 0  # bytes, TLS included
        self._open = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for end in list(self._open):
            _shut(end)

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        with client, contextlib.suppress(OSError):
            if self.down:
                return
            self.greetings.append(client.recv(4096, socket.MSG_PEEK))
            with socket.create_connection(("127.0.0.1", self.target)) as server:
                self._open |= {client, server}
                back = threading.Thread(target=self._pump, args=[server, client], daemon=True)
                back.start()
                self._pump(client, server, upward=True)
                back.join()
                self._open -= {client, server}

    def _pump(self, source, sink, upward=False):
        with contextlib.suppress(OSError):
            source.settimeout(self.idle)
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.uploaded += len(data) if upward else 0
                sink.sendall(data)
        _shut(source)
        _shut(sink)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def until(condition):
    ends = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < ends, "the condition never came true"
        time.sleep(0.01)
    return value


def in_background(function, *arguments, **options):
    """A future. Its thread is a daemon, so a failing test cannot hang the suite."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Hooked(covey.Watcher):
    """Keeps all that it is told. The run waits for `after[n]()` once round n is done."""

    def __init__(self, after=()):
        self.told, self.after = [], dict(after)

    def notice(self, text):
        self.told.append(text)

    inform = notice

    def round(self, line, most):
        self.after.get(line["round"], lambda: None)()

    def __contains__(self, words):
        return any(words in text for text in self.told)


class Consortium:
    """`covey.serve` and a `covey.join` for each site, on threads of this process."""

    def __init__(self, folder, data, policy=None, collaborators=(), edge=None):
        """`data` is each site's table, `(x, y)` or client, by name. `policy` is every site's.

        With the name of an `edge`, the sites are all under that, in `folder/EDGE-fed`.
        """
        self.folder, self.data, self.fed = folder, dict(data), folder / "fed"
        if edge:
            federate(folder, data, fed=f"{edge}-fed")
            self.port = federate(folder, (), edges=[edge])
        else:
            self.port = federate(folder, data, collaborators=collaborators)
        self.collaborators = collaborators
        for name, held in data.items():
            if hasattr(held, "write_csv"):
                self.data[name] = folder / f"{name}.csv"
                held.write_csv(self.data[name])
            if policy:
                self.set_policy(name, policy)

    def home(self, name):
        return self.folder / "homes" / name

    def set_policy(self, name, text):
        self.home(name).mkdir(parents=True, exist_ok=True)
        draft = self.home(name) / "draft.toml"
        draft.write_text(text)
        draft.replace(self.home(name) / "policy.toml")

    def serve(self, job, **options):
        options = {"out": self.folder / "run", "wait": PATIENCE} | options
        return in_background(covey.serve, self.fed, job, **options)

    def join(self, name, **options):
        usual = {"home": self.home(name), "data": self.data.get(name), "wait": PATIENCE}
        invitation = self.folder / f"{name}.invite"
        return in_background(covey.join, invitation, **usual | {"yes": True} | options)

    def run(self, job, watcher=None, **options):
        """The coordinator's result and each site's. `options` are for `covey.join`."""
        served = self.serve(job, watcher=watcher)
        joins = {name: self.join(name, **options) for name in self.data}
        aides = [self.join(name) for name in self.collaborators]
        results = served.result(PATIENCE), {name: f.result(PATIENCE) for name, f in joins.items()}
        assert not any(aide.result(PATIENCE).folder for aide in aides), "a collaborator has results"
        return results


@contextlib.contextmanager
def sites_taking_turns():
    """Sites in one process share PyTorch's global generator and its number of threads."""
    handle, lock = Attendant.handle, threading.Lock()

    def in_turn(*arguments, **options):
        with lock:
            return handle(*arguments, **options)

    with mock.patch.object(Attendant, "handle", in_turn):
        yield


class Bench(contextlib.ExitStack):
    """A federation and its switchboard, with no job: the test plays the coordinator and members."""

    def __init__(self, folder, hosts=("127.0.0.1",), port=None, bind=None):
        super().__init__()
        self.folder, self.port, self.log, self._homes = folder, port or free_port(), [], 0
        self.federation = Federation.create(folder / "fed", hosts, self.port, bind)
        self.callback(self.federation.close)

    def listen(self, door=None):
        def log(event, **fields):
            self.log.append({"event": event} | fields)

        door = door or self.federation.door(None)
        self.board = Switchboard(door, RUN, self.folder, Traffic(), log)
        self.callback(self.board.close)

    def invite(self, name, life=timedelta(days=1)):
        return self.federation.invite(name, "site", life, None)

    def home(self, invitation, address=None, folder=None):
        self._homes += 1
        folder = folder or self.folder / f"home{self._homes}"
        folder.mkdir(exist_ok=True)
        home = Home(folder, invitation, address)
        self.callback(home.notes.close)
        return home

    def enrolled(self, name, address=None):
        return enrol(self.federation, self.home(self.invite(name), address))

    def dial(self, home, patience=PATIENCE, most=1 << 30):
        dialer = Dialer(home, patience, most, lambda trouble: None)
        self.callback(dialer.close)
        return dialer

    def connect(self, home, **options):
        dialer = self.dial(home, **options)
        assert self.board.wait_for([home.name], PATIENCE)
        return dialer

    def failure(self, home, patience=PATIENCE):
        """Why the member gives up."""
        return in_background(self.dial(home, patience).next).exception(PATIENCE)

    def ask(self, most=1 << 30, **requests):
        """A future of the replies, by name."""
        return in_background(lambda: dict(self.board.exchange(requests, PATIENCE, most)))

    def answer(self, dialer, reply=lambda request: request):
        request = in_background(dialer.next).result(PATIENCE)
        request.answer(reply(decode(request.data)))


def enrol(federation, home):
    """Without the network."""
    home.granted(federation.certify(home.credentials().certificate, home.petition()))
    return home


@contextlib.contextmanager
def bare_call(port, own, frames_out, method="Connect"):
    """A member that sends whatever frames it is given. Yields the call, which iterates frames."""
    certificate = own.certificate and own.certificate.encode()
    tls = grpc.ssl_channel_credentials(own.authority.encode(), own.key, certificate)
    alone = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{port}", tls, alone) as channel:
        stream = channel.stream_stream(f"/{frames.SERVICE}/{method}")
        version = [(frames.VERSION_KEY, frames.PROTOCOL)]
        yield stream(iter(frames_out), metadata=version, timeout=PATIENCE)
