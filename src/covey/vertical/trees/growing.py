"""The label holder's side of growing one tree, a level at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from covey.core.errors import require
from covey.core.wire import Array
from covey.crypto.okamoto import SecretKey
from covey.learn.trees import LEAST_GAIN, ROOT, Bins, gains, goes_left
from covey.vertical.rows import Rows
from covey.vertical.seat import Seat
from covey.vertical.trees.layout import CHUNK, PRECISION, Layout

TREES_AHEAD = 20  # that a table of noise is sized for
ENCRYPTING, DECRYPTING = 3e-5, 5e-4  # seconds, roughly


class Split(NamedTuple):
    node: int
    owner: int  # its place in the cast
    rule: Array | None  # where the label holder owns it


@dataclass
class _Tree:
    hosts: tuple[str, ...]  # that take part in it
    words: Array  # [training rows, statistics] of integers
    units: Array  # [statistics]
    places: Array  # every row's node, held-out rows included
    splits: list[Split]


class Grower:
    def __init__(self, seat: Seat, rows: Rows, outputs: int, penalty: float) -> None:
        self._seat, self._training, self._penalty = seat, rows.training, penalty
        self._raw, bits = rows.inputs.raw(rows.table), seat.job.privacy.key_bits
        self._bins = Bins.fit(
            rows.inputs.features, self._raw[:, : rows.training], seat.job.model.bins
        )
        self._codes = self._bins.code(self._raw[:, : rows.training])
        self._layout = Layout(statistics=2 * outputs, rows=rows.training, key_bits=bits)

    async def open(self) -> None:
        if hosts := self._seat.cast.hosts:
            self._key = SecretKey.generate(self._layout.key_bits)
            await self._seat.post.send(
                hosts, "key", self._layout.model_dump(), key=self._key.public.rows()
            )

    async def grow(self, statistics: Array, alone: bool) -> tuple[list[Split], Array]:
        """The splits, each party's in the order that it keeps them; and every row's leaf."""
        seat, fewest = self._seat, 2 * self._seat.job.privacy.min_leaf
        await seat.post.send(seat.cast.hosts, "own tree" if alone else "tree")
        largest = np.abs(statistics).reshape(len(statistics), 2, -1).max((0, 2))
        units = np.maximum(largest, 1e-30).repeat(statistics.shape[1] // 2) / 2**PRECISION
        words = np.rint(statistics / units).astype(np.int64)
        places = np.full(self._raw.shape[1], ROOT)
        tree = _Tree(() if alone else seat.cast.hosts, words, units, places, [])
        for start in range(0, len(words) if tree.hosts else 0, CHUNK):
            await seat.post.send(
                tree.hosts, "statistics", rows=await self._encrypt(words[start : start + CHUNK])
            )
        for level in range(seat.job.model.depth):
            counts = np.bincount(places[: self._training])
            if nodes := [node for node in range(1 << level, len(counts)) if counts[node] >= fewest]:
                await self._split_level(tree, nodes)
        await seat.post.send(tree.hosts, "grown")
        return tree.splits, places

    async def _split_level(self, tree: _Tree, nodes: list[int]) -> None:
        post, places = self._seat.post, tree.places
        await post.send(tree.hosts, "level", places=(places * np.isin(places, nodes)).astype("<u4"))
        members = [np.flatnonzero(places[: self._training] == node) for node in nodes]
        own = [
            self._bins.candidates(self._codes[:, rows], self._seat.job.privacy.min_leaf)
            for rows in members
        ]
        own_lefts = [
            self._bins.left_sums(self._codes[:, rows], tree.words[rows], candidates)
            for rows, candidates in zip(members, own, strict=True)
        ]
        lefts = [own_lefts, *[await self._offers(host, len(nodes)) for host in tree.hosts]]
        choices: list[list[tuple[int, int]]] = [[] for _ in lefts]  # by party: node and candidate
        for place, (node, rows) in enumerate(zip(nodes, members, strict=True)):
            total = tree.words[rows].sum(0) * tree.units
            found = [gains(party[place] * tree.units, total, self._penalty) for party in lefts]
            best = [gain.max(initial=0) for gain in found]
            if best[owner := int(np.argmax(best))] > LEAST_GAIN:
                choices[owner].append((node, int(found[owner].argmax())))
        for host, chosen in zip(tree.hosts, choices[1:], strict=True):
            await post.send(host, "chosen", choices=np.array(chosen, np.int64).reshape(-1, 2))
        for node, index in choices[0]:
            rule = self._bins.split(own[nodes.index(node)], index)
            rows = np.flatnonzero(places == node)
            places[rows] = 2 * node + 1 - goes_left(rule, self._raw, rows)
            tree.splits.append(Split(node, 0, rule))
        for owner, host in enumerate(tree.hosts, 1):
            bits = (await post.receive(host, "left")).array("bits", "|u1", -(-len(places) // 8))
            moved = np.isin(places, [node for node, _ in choices[owner]])
            places[moved] = 2 * places[moved] + 1 - np.unpackbits(bits, count=len(places))[moved]
            tree.splits += [Split(node, owner, None) for node, _ in choices[owner]]

    async def _encrypt(self, words: Array) -> Array:
        seat, plaintexts = self._seat, self._layout.pack(words)
        uses = TREES_AHEAD * self._training * self._layout.lanes // seat.crew.size
        tasks = [(plaintexts[span], uses) for span in seat.crew.spans(len(plaintexts), 1 << 14)]
        pieces = await seat.work(
            "encrypting", self._key.encrypt, tasks, len(plaintexts) * ENCRYPTING
        )
        return np.vstack(pieces).reshape(len(words), self._layout.lanes, -1)

    async def _offers(self, host: str, nodes: int) -> list[Array]:
        """For each node, the [candidates, statistics] sums to the left."""
        seat, layout = self._seat, self._layout
        letter = await seat.post.receive(host, "candidates")
        counts = letter.array("counts", "<i8", nodes).tolist()
        require(min(counts) >= 0, "a count is negative")
        bundles = -(-sum(counts) * layout.lanes // layout.together)
        ciphertexts = letter.array("sums", "|u1", bundles, self._key.public.width)
        tasks = [(ciphertexts[span],) for span in seat.crew.spans(bundles, 256)]
        pieces = await seat.work("decrypting", self._key.decrypt, tasks, bundles * DECRYPTING)
        sums = layout.unpack([number for piece in pieces for number in piece], sum(counts))
        return np.split(sums, np.cumsum(counts)[:-1])
