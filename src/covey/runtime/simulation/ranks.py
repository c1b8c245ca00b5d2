"""A simulation over the processes that `torchrun` starts.

The first runs the job. For each sum, all take a share of the same blocks and add their integer
totals, so the result is that of one process. Nodes' state stays with the first, and travels with
the work.
"""

import atexit
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from covey.aggregate.encoding import Encoding, Part, Ring, Scale
from covey.aggregate.noising import Noise
from covey.core.states import NodeStates, Version
from covey.core.task import Query
from covey.core.wire import Arrays, Message, decode
from covey.runtime.simulation import world
from covey.runtime.simulation.adding import Adder, Order

FOREVER = timedelta(days=7)  # the first process may score or save for long, while others wait


@contextmanager
def joined() -> Iterator[None]:
    """Sums are small beside the work, so Gloo carries them whatever device trains."""
    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=FOREVER)
        atexit.register(_leave)
    token = world.sharing.set(True)
    try:
        yield
    finally:
        world.sharing.reset(token)
    if not distributed.get_rank():
        _broadcast(Message("done"))


def _leave() -> None:
    """Gloo's threads abort the process if they outlive the interpreter."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


class Spread:
    """The first process's `Adder`."""

    def __init__(self, own: Adder, states: NodeStates) -> None:
        self._own, self._states, self._sent = own, states, b""

    def add(self, order: Order) -> tuple[Ring, list[int]]:
        query, encoding = order.query, order.encoding
        if query.digest != self._sent:
            self._sent = query.digest
            _broadcast(
                Message(
                    "query",
                    {"name": query.name, "round": query.round, "header": query.header},
                    query.arrays,
                )
            )
        header = {
            "members": order.members,
            "counted": sorted(order.counted),
            "key": order.shared_key and order.shared_key.hex(),
            "noise": order.noise and asdict(order.noise),
            "encoding": [
                encoding.parts,
                encoding.scales,
                encoding.nodes,
                encoding.has_signals,
                encoding.round,
                encoding.wraps,
            ],
        }
        _broadcast(
            Message("add", header, self._packed_states(order) if "since" in query.header else {})
        )
        ring, declined = self._own.add(order)
        _reduce(ring)
        for rank in range(1, distributed.get_world_size()):
            reply = _receive(rank)
            declined += reply.header["declined"]
            states = _by_node(reply.arrays)
            if stored := reply.header["stored"]:
                self._states.store(
                    query.round, {n: (base, states.get((n, base), {})) for n, base in stored}
                )
        return ring, declined

    def _packed_states(self, order: Order) -> Arrays:
        packed = Arrays()
        for node in order.members:
            before = order.query.round if order.query.sampled else 2**62
            for _ in range(2):  # a node keeps two versions
                before, arrays = self._states.recall(node, range(1, before))
                packed |= {f"{node} {before} {name}": array for name, array in arrays.items()}
        return packed


class Lent:
    """The states of one sum's nodes, at a process that helps with it."""

    def __init__(self) -> None:
        self.versions: dict[tuple[int, int], Arrays] = {}
        self.stored: dict[int, tuple[int, Arrays]] = {}

    def recall(self, node: int, rounds: range) -> Version:
        latest = max((r for n, r in self.versions if n == node and r in rounds), default=0)
        return Version(latest, self.versions.get((node, latest), {}))

    def store(self, round: int, states: Mapping[int, tuple[int, Arrays]]) -> None:
        self.stored.update(states)


def assist(adder: Adder, states: Lent) -> None:
    """Any other process's whole part."""
    query = Query("")
    while (request := _broadcast(None)).kind != "done":
        told = request.header
        if request.kind == "query":
            query = Query(told["name"], told["round"], told["header"], request.arrays)
            continue
        parts, scales, *rest = told["encoding"]
        parts = {
            name: Part(kind, tuple(shape), length) for name, (kind, shape, length) in parts.items()
        }
        encoding = Encoding(parts, {name: Scale(*scale) for name, scale in scales.items()}, *rest)
        noise = told["noise"] and Noise(**told["noise"] | {"scale": Scale(*told["noise"]["scale"])})
        key = told["key"] and bytes.fromhex(told["key"])
        states.versions, states.stored = _by_node(request.arrays), {}
        ring, declined = adder.add(
            Order(query, tuple(told["members"]), frozenset(told["counted"]), encoding, noise, key)
        )
        _reduce(ring)
        arrays = {
            f"{n} {base} {name}": a
            for n, (base, own) in states.stored.items()
            for name, a in own.items()
        }
        stored = [[node, base] for node, (base, _) in states.stored.items()]
        _send(Message("added", {"declined": declined, "stored": stored}, arrays))


def _by_node(arrays: Arrays) -> dict[tuple[int, int], Arrays]:
    found: dict[tuple[int, int], Arrays] = {}
    for key, array in arrays.items():
        node, round, name = key.split(" ", 2)
        found.setdefault((int(node), int(round)), {})[name] = array
    return found


def _reduce(ring: Ring) -> None:
    """Signed words wrap as unsigned ones do, and Gloo adds only those, of 32 bits or more."""
    for vector in (vector for vector in ring.vectors if len(vector)):
        words = (
            vector.astype(np.int32) if vector.itemsize == 2 else vector.view(f"i{vector.itemsize}")
        )
        distributed.reduce(torch.from_numpy(words), 0)
        if vector.itemsize == 2:
            vector[:] = words.astype(np.uint16)


def _broadcast(message: Message | None) -> Message:
    return _passed(message, lambda tensor: distributed.broadcast(tensor, 0))


def _send(message: Message) -> None:
    _passed(message, lambda tensor: distributed.send(tensor, 0))


def _receive(rank: int) -> Message:
    return _passed(None, lambda tensor: distributed.recv(tensor, rank))


def _passed(message: Message | None, move: Any) -> Message:
    """Its size and then its bytes, since PyTorch's own way for objects would pickle."""
    data = bytearray().join(message.pieces()) if message else bytearray()
    move(size := torch.tensor([len(data)]))
    data = data or bytearray(int(size))
    move(torch.frombuffer(data, dtype=torch.uint8))
    return message or decode(memoryview(data))
