"""A host's side of growing trees.

It offers no split that leaves fewer than `min_leaf` rows on a side.
"""

from typing import NamedTuple

import numpy as np

from covey.core.errors import require
from covey.core.wire import Array, Arrays, Message, parsed
from covey.crypto.masks import random_words
from covey.crypto.okamoto import PublicKey
from covey.learn.trees import ROOT, SPLIT_FIELDS, Bins, Candidates, goes_left
from covey.vertical.rows import Rows
from covey.vertical.seat import Seat
from covey.vertical.trees import sums
from covey.vertical.trees.layout import CHUNK, Layout

ADDING, BUNDLING = 1e-6, 1e-4  # seconds, roughly


class _Node(NamedTuple):
    rows: Array  # that train
    lanes: list[sums.Histograms]


class Hosting:
    def __init__(self, seat: Seat, rows: Rows) -> None:
        self._seat, self._training, self._raw = seat, rows.training, rows.inputs.raw(rows.table)
        self._bins = Bins.fit(
            rows.inputs.features, self._raw[:, : rows.training], seat.job.model.bins
        )
        self._codes = self._bins.code(self._raw[:, : rows.training])
        fresh = {"splits": np.zeros((0, SPLIT_FIELDS))}
        self._state = seat.store.checkpoint.arrays.setdefault("trees", fresh)

    async def serve(self) -> Arrays:
        seat, holder = self._seat, self._seat.cast.holder
        letter = await seat.post.receive(holder, "key")
        self._key = PublicKey.read(letter, seat.job.privacy.key_bits)
        self._layout = layout = parsed(Layout, letter.header)
        require(
            (layout.rows, layout.key_bits) == (self._training, seat.job.privacy.key_bits),
            "the sizes are not this job's",
        )
        kinds = "tree", "own tree", "fitted"
        while (letter := await seat.post.receive(holder, *kinds)).kind != "fitted":
            require(
                seat.store.checkpoint.round < seat.job.rounds, "the round is not one of the job's"
            )
            if letter.kind == "tree":
                await self._grow()
            await seat.commit()
        return dict(self._state)

    async def _grow(self) -> None:
        post, holder, lanes = self._seat.post, self._seat.cast.holder, self._layout.lanes
        ciphertexts = np.empty((self._training, lanes, self._key.width), np.uint8)
        for start in range(0, self._training, CHUNK):
            part = ciphertexts[start : start + CHUNK]
            part[:] = (await post.receive(holder, "statistics")).array("rows", "|u1", *part.shape)
        nodes: dict[int, _Node] = {}
        while (letter := await post.receive(holder, "level", "grown")).kind == "level":
            places = letter.array("places", "<u4", self._raw.shape[1])
            require(
                places.max() < 1 << self._seat.job.model.depth, "the tree is deeper than the job's"
            )
            nodes = await self._add_up(ciphertexts, places[: self._training], nodes)
            offered = await self._offer(nodes)
            await self._split(await post.receive(holder, "chosen"), offered, places)

    async def _add_up(
        self, ciphertexts: Array, places: Array, parents: dict[int, _Node]
    ) -> dict[int, _Node]:
        """Of two siblings only the smaller is added up, and the other is the parent's rest."""
        members = {
            int(node): np.flatnonzero(places == node) for node in np.unique(places[places > 0])
        }
        require(
            all(node == ROOT or node // 2 in parents for node in members), "a node has no parent"
        )
        direct = {}
        for node, rows in members.items():
            if node == ROOT or 2 * len(rows) + node % 2 <= len(parents[node // 2].rows):
                direct[node] = rows
            else:
                direct[node ^ 1] = np.setdiff1d(parents[node // 2].rows, rows, assume_unique=True)
        found = dict(
            zip(direct, await self._histograms(ciphertexts, list(direct.values())), strict=True)
        )
        for node in members.keys() - found.keys():
            pairs = zip(parents[node // 2].lanes, found[node ^ 1], strict=True)
            found[node] = [sums.difference(self._key.n, *pair) for pair in pairs]
            await self._seat.post.breathe()
        return {node: _Node(rows, found[node]) for node, rows in members.items()}

    async def _histograms(
        self, ciphertexts: Array, sets: list[Array]
    ) -> list[list[sums.Histograms]]:
        lanes, sizes, seat = self._layout.lanes, self._bins.sizes, self._seat
        pieces = min(len(sizes), -(-seat.crew.size // (len(sets) * lanes)))
        groups = np.array_split(np.arange(len(sizes)), pieces)
        tasks = [
            (self._key.n, terms, self._codes[group][:, rows], [sizes[f] for f in group])
            for rows in sets
            for terms in (ciphertexts[rows, lane] for lane in range(lanes))
            for group in groups
        ]
        seconds = sum(map(len, sets)) * lanes * len(sizes) * ADDING
        done = iter(await seat.work("adding up", sums.histograms, tasks, seconds))
        return [[[bins for _ in groups for bins in next(done)] for _ in range(lanes)] for _ in sets]

    async def _offer(self, nodes: dict[int, _Node]) -> dict[int, Candidates]:
        seat, layout, key = self._seat, self._layout, self._key
        offered, lefts = {}, []
        for number, node in nodes.items():
            found = self._bins.candidates(self._codes[:, node.rows], seat.job.privacy.min_leaf)
            offered[number] = found.take(random_words(len(found.feature), np.uint64).argsort())
            by_lane = [sums.left_sums(key.n, lane, offered[number]) for lane in node.lanes]
            lefts += [left for candidate in zip(*by_lane, strict=True) for left in candidate]
        together, bits = layout.together, layout.slots * layout.width
        spans = seat.crew.spans(-(-len(lefts) // together), 256)
        tasks = [
            (lefts[span.start * together : span.stop * together], bits, together) for span in spans
        ]
        bundles = await seat.work("packing", key.bundle, tasks, len(lefts) * BUNDLING)
        await seat.post.send(
            seat.cast.holder,
            "candidates",
            counts=np.array([len(found.feature) for found in offered.values()], np.int64),
            sums=np.vstack([np.zeros((0, key.width), np.uint8), *bundles]),
        )
        return offered

    async def _split(self, letter: Message, offered: dict[int, Candidates], places: Array) -> None:
        chosen, left = letter.array("choices", "<i8", -1, 2).tolist(), np.zeros(len(places), bool)
        require(len(dict(chosen)) == len(chosen), "a node is split twice")
        for node, index in chosen:
            require(
                node in offered and 0 <= index < len(offered[node].feature),
                "no such split was offered",
            )
            split, rows = self._bins.split(offered[node], index), np.flatnonzero(places == node)
            left[rows] = goes_left(split, self._raw, rows)
            self._state["splits"] = np.vstack([self._state["splits"], split])
        await self._seat.post.send(self._seat.cast.holder, "left", bits=np.packbits(left))
