"""Deployed rounds between real processes on loopback, with masks, TLS and checkpoints on."""

import multiprocessing
import queue
import random
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from statistics import median

import numpy as np

import covey
from benchmarks import bare_grpc
from benchmarks.common import memory_mb, report
from covey.crypto.certificates import Authority, TlsKey
from tests.federating import federate, free_port

PROCESSES = multiprocessing.get_context("spawn")
DAY = timedelta(days=1)


@contextmanager
def federation(sites):
    with tempfile.TemporaryDirectory() as scratch:
        federate(Path(scratch), map(str, range(sites)))
        yield Path(scratch)


def together(lead, *others):
    """Runs each (function, *arguments) in a process. The first reports to a queue."""
    results = PROCESSES.Queue()
    processes = [PROCESSES.Process(target=f, args=a) for f, *a in [(*lead, results), *others]]
    for process in processes:
        process.start()
    try:
        while processes[0].is_alive() or not results.empty():
            with suppress(queue.Empty):
                return results.get(timeout=1)
        raise RuntimeError("The coordinator failed.")
    finally:
        for process in processes:
            process.join(30)
            process.kill()


def module(size):
    import torch

    return torch.nn.Linear(size // 100, 100, bias=False)


def coordinator(folder, size, training, results):
    class Meter(covey.Watcher):
        def round(self, line, most):
            line["ended"] = time.perf_counter()  # after the checkpoint, which "seconds" leaves out
            resident.append(memory_mb("VmRSS"))

    job, resident = covey.Job(model=module(size), training=training | {"lr": 0.01}), []
    run = covey.serve(folder / "fed", job, out=folder / "run", watcher=Meter())
    results.put((run.history, memory_mb("VmHWM"), resident))


def join(folder, name, size):
    data = np.random.default_rng(name).standard_normal((8, size // 100)), np.arange(8)
    home, invitation = folder / str(name), folder / f"{name}.invite"
    covey.join(
        invitation, home=home, data=data, model=module(size), yes=True, watcher=covey.Watcher()
    )


def idle_site(folder, name, size):
    """Sends a fixed random update in place of training."""
    from covey.learn.trainer import Trainer

    update = np.random.default_rng(name).standard_normal((1, 100, size // 100), dtype="f4")
    Trainer.train = lambda *_: ({"weight": update}, np.ones((1, 2)))
    join(folder, name, size)


def round_seconds(history):
    return median(np.diff([line["ended"] for line in history]))


def deployed(sites, size, rounds):
    with federation(sites) as folder:
        lead = (coordinator, folder, size, {"rounds": rounds})
        history, peak, _ = together(lead, *((idle_site, folder, n, size) for n in range(sites)))
    return round_seconds(history), peak


def bare(sites, size, rounds):
    authority, port = Authority.create(), free_port()
    keys = {"authority": authority.certificate.encode()}
    for role, hosts in ("server", ["127.0.0.1"]), ("client", []):
        key = TlsKey.generate()
        keys[role] = key.pem, authority.issue(key.request(), DAY, hosts).encode()
    lead = (bare_grpc.coordinator, port, keys, sites, 4 * size, rounds)
    return median(together(lead, *[(bare_grpc.site, port, keys, 4 * size, rounds)] * sites)[1:])


def run():
    turns = [(bare(3, 25_000_000, 8), *deployed(3, 25_000_000, 8)) for _ in range(3)]
    floor, ours, peak = map(median, zip(*turns, strict=True))
    figures = f"{ours:.2f} s a round; bare gRPC {floor:.2f} s; {ours / floor:.2f}x"
    report("3 sites, 25M parameters", figures, "at most 2.5x", ours <= 2.5 * floor)
    report("  the coordinator's peak", f"{peak} MB", "under 900", peak < 900)
    _, more = deployed(12, 25_000_000, 3)
    report("  with 12 sites", f"{more} MB", "no higher", more <= peak)
    floor, (ours, _) = bare(3, 1000, 100), deployed(3, 1000, 100)
    figures = f"{ours * 1000:.1f} ms a round; a bare gRPC round trip {floor * 1000:.2f} ms"
    report("3 sites, 1k parameters", figures, "100 ms", ours <= 0.1)


def many_sites(folder, names, size):
    """A thread a site. In a tenth of its rounds, each forgets its secrets as its upload is due."""
    from covey.runtime.deployment.coordinator import allow_many_files
    from covey.runtime.host import Host

    def forgetful(host, request):
        if b'["mask"' in bytes(request[:16]) and random.random() < 0.1:
            host.rest()
        return handle(host, request)

    handle, Host.handle = Host.handle, forgetful
    allow_many_files()
    threads = [threading.Thread(target=join, args=(folder, name, size)) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def fleet(nodes=1000, rounds=200, processes=4):
    with federation(nodes) as folder:
        lead = (coordinator, folder, 1000, {"rounds": rounds, "cohort": 100})
        hosts = [(many_sites, folder, range(n, nodes, processes), 1000) for n in range(processes)]
        history, _, resident = together(lead, *hosts)
    early, late = resident[len(resident) // 10], resident[-1]
    figures = (
        f"{len(history)} rounds of {round_seconds(history):.2f} s, counting "
        f"{np.mean([line['nodes'] for line in history]):.0f}; the coordinator holds {early} MB "
        f"after a tenth of them and {late} MB at the end"
    )
    report(f"{nodes:,} connected, 100 a round, 10% dropping", figures, "flat", late < 1.05 * early)
