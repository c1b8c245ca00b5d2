"""Gradients under Paillier, after Yang et al. 2019. The collaborator holds the key.

The loss is quadratic, so party p's gradient needs from party q only ZₚZ_qᵀ times q's weights. Each
party sends its rows once, packed and encrypted, and the others build that product under encryption.
An epoch then costs the same for any number of rows. All that the collaborator decrypts, gradients
and loss alike, is under a mask that is uniform modulo n.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from covey.core.wire import Array
from covey.crypto import integers
from covey.crypto.integers import Big
from covey.crypto.paillier import PublicKey, SecretKey
from covey.vertical.linear.goal import Form, Goal
from covey.vertical.linear.sizes import exchange_widths
from covey.vertical.seat import Seat

SLOT = 88  # bits; 16 of two inputs, 30 of a weight, 24 of rows, and 18 to spare
INPUT_UNIT, WEIGHT_UNIT, TOTAL_UNIT = 2.0**8, 2.0**30, 2.0**64
LARGEST_TOTAL = 2.0**18
CHUNK = 1 << 15  # rows in a letter
FEW = 500  # encryptions that an epoch's table of noise is sized for
ENCRYPTING, MULTIPLYING, WEIGHING, DECRYPTING = 1e-3, 5e-6, 1e-4, 4e-3  # seconds, roughly


@dataclass
class Encrypted:
    seat: Seat
    key: PublicKey
    curvature: float
    inputs: int
    columns: Array  # [inputs, rows] of integers and then, at the label holder, the labels
    own: Array  # [inputs, columns]: the products that need no one else
    # By party: [its lanes, own columns] of ciphertexts, each a lane's products with a column.
    products: dict[str, Array] = field(default_factory=dict)

    @classmethod
    async def open(cls, seat: Seat, z: Array, form: Form, goal: Goal | None) -> Self:
        widths = await exchange_widths(seat, len(z))
        if seat.leads:
            await seat.post.send(seat.collaborator, "key")
        letter = await seat.post.receive(seat.collaborator, "key")
        key = PublicKey.read(letter, seat.job.privacy.key_bits)
        stacked = np.vstack([z, goal.labels] if goal else [z])
        columns = np.rint(stacked * INPUT_UNIT).astype(np.int64)
        floats = columns.astype(np.float64)
        way = cls(seat, key, form.curvature, len(z), columns, floats[: len(z)] @ floats.T)
        for start in range(0, z.shape[1], CHUNK):
            await way._add_rows(columns[:, start : start + CHUNK], widths)
        return way

    async def gradient(self, point: Array) -> tuple[Array, Array]:
        post, key, outputs = self.seat.post, self.key, point.shape[1]
        labels = -np.eye(outputs)[:, : len(self.columns) - self.inputs]
        stacked = np.hstack([self.curvature * point.T, labels])
        weights = np.rint(stacked * WEIGHT_UNIT).astype(np.int64)
        for party, lanes in self.products.items():
            tasks = [(lane, weights) for lane in lanes]
            seconds = len(lanes) * weights.size * WEIGHING
            weighed = await self.seat.work("weighing", key.combine, tasks, seconds)
            terms = np.stack(weighed, 1).reshape(-1, key.width)
            await post.send(
                party, "term", terms=key.add(terms, await self._encrypt([0] * len(terms)))
            )
        count = outputs * self._lanes(self.inputs)
        terms_in = [
            await self._receive(party, "term", count) for party in self.seat.others if count
        ]
        theirs = (await self._decrypt("gradient", terms_in)).reshape(outputs, -1)[:, : self.inputs]
        total = theirs.T + self.own @ weights.T
        return total / (INPUT_UNIT**2 * WEIGHT_UNIT * self.columns.shape[1]), np.zeros(outputs)

    async def total(self, values: Array) -> Array:
        seat = self.seat
        if not seat.leads:
            scaled = np.clip(values, -LARGEST_TOTAL, LARGEST_TOTAL).ravel() * TOTAL_UNIT
            whole = [
                round(value) for value in np.pad(scaled, (0, -len(scaled) % self._slots)).tolist()
            ]
            packed = integers.pack(np.array(whole, object).reshape(-1, self._slots), SLOT)
            await seat.post.send(seat.cast.holder, "total", terms=await self._encrypt(packed))
            return values
        terms = [
            await self._receive(host, "total", self._lanes(values.size)) for host in seat.cast.hosts
        ]
        theirs = (await self._decrypt("total", terms)).ravel()[: values.size]
        return np.asarray(values + theirs.reshape(values.shape) / TOTAL_UNIT)

    async def _add_rows(self, columns: Array, widths: dict[str, int]) -> None:
        seat, rows = self.seat, columns.shape[1]
        slots = self._slots
        for start in range(0, self.inputs, slots):
            packed = integers.pack(columns[start : min(start + slots, self.inputs)].T, SLOT)
            uses = self.columns.shape[1] * self._lanes(self.inputs) // seat.crew.size
            await seat.post.send(seat.others, "rows", terms=await self._encrypt(packed, uses))
        await seat.post.flush()
        for party in (party for party in seat.others if widths[party]):
            lanes = []
            for _ in range(self._lanes(widths[party])):
                theirs = await self._receive(party, "rows", rows)
                tasks = [(theirs, columns[span]) for span in seat.crew.spans(len(columns), 8)]
                title, seconds = f"multiplying by {party}'s rows", columns.size * MULTIPLYING
                lanes.append(np.vstack(await seat.work(title, self.key.combine, tasks, seconds)))
            earlier = [self.products[party]] if party in self.products else []
            self.products[party] = self.key.add(np.stack(lanes), *earlier)

    async def _decrypt(self, kind: str, terms: list[Array]) -> Array:
        """[ciphertexts, slots] of the terms' sum. With no terms, it only takes its turn."""
        key, post, count = self.key, self.seat.post, len(terms[0]) if terms else 0
        masks = integers.random_below(key.n, count)
        await post.send(
            self.seat.collaborator, kind, terms=key.add(await self._encrypt(masks), *terms)
        )
        letter = await post.receive(self.seat.collaborator, "plain")
        reply = letter.array("numbers", "|u1", count, key.width // 2)
        sums = [
            integers.centred(n - mask, key.n)
            for n, mask in zip(integers.from_rows(reply), masks, strict=True)
        ]
        return integers.unpack(sums, SLOT, self._slots).astype(np.float64)

    async def _encrypt(self, numbers: list[Big], uses: int = FEW) -> Array:
        tasks = [(numbers[span], uses) for span in self.seat.crew.spans(len(numbers), 4096)]
        pieces = await self.seat.work(
            "encrypting", self.key.encrypt, tasks, len(numbers) * ENCRYPTING
        )
        return np.vstack([np.zeros((0, self.key.width), np.uint8), *pieces])

    async def _receive(self, party: str, kind: str, count: int) -> Array:
        letter = await self.seat.post.receive(party, kind)
        return letter.array("terms", "|u1", count, self.key.width)

    @property
    def _slots(self) -> int:
        return (int(self.key.n.bit_length()) - 2) // SLOT

    def _lanes(self, values: int) -> int:
        """Ciphertexts that so many values take."""
        return -(-values // self._slots)


async def keep_key(seat: Seat) -> None:
    """The collaborator's side."""
    post, cast, key = seat.post, seat.cast, SecretKey.generate(seat.job.privacy.key_bits)
    kinds = "key", "gradient", "total", "done"
    while (request := await post.receive(cast.holder, *kinds)).kind != "done":
        if request.kind == "key":
            await post.send(cast.parties, "key", key=key.public.rows())
            continue
        for party in cast.parties if request.kind == "gradient" else [cast.holder]:
            letter = request if party == cast.holder else await post.receive(party, "gradient")
            terms = letter.array("terms", "|u1", -1, key.public.width)
            tasks = [(terms[span],) for span in seat.crew.spans(len(terms), 64)]
            pieces = await seat.work("decrypting", key.decrypt, tasks, len(terms) * DECRYPTING)
            numbers = integers.to_rows(
                (n for piece in pieces for n in piece), key.public.width // 2
            )
            await post.send(party, "plain", numbers=numbers)
