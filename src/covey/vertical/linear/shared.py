"""Gradients on additive shares modulo 2^64, with masks that the collaborator deals.

Party p masks its matrix once, and publishes E = Z − A. In each epoch every other party q masks its
share r of the rows' slopes, and sends p f = r − b and E·b + c. With the collaborator's A·b − c,
that adds up to Z·r. Each letter alone is uniform, and p learns only the sum over all q.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from covey.core.wire import Array, parsed
from covey.crypto.keys import KEY_BYTES
from covey.vertical.linear.dealer import Masks, Reach, Sizes, product
from covey.vertical.linear.goal import Form, Goal
from covey.vertical.linear.sigmoid import CUTS, SLOPE_UNIT, STEP, Series, choose_cut
from covey.vertical.linear.sizes import exchange_widths
from covey.vertical.seat import Seat
from covey.vertical.totals import add_up


@dataclass
class Shared:
    seat: Seat
    goal: Goal | None
    masks: Masks
    unit: float  # of `words`
    z: Array  # [inputs, rows], rounded as `words` are
    words: Array
    masked: dict[str, Array]  # the other parties' matrices
    epoch: int = 0

    @classmethod
    async def open(cls, seat: Seat, z: Array, form: Form, goal: Goal | None) -> Self:
        post, rows = seat.post, z.shape[1]
        sizes = Sizes(rows=rows, widths=await exchange_widths(seat, len(z)), form=form)
        if seat.leads:
            await post.send(seat.collaborator, "sizes", sizes.model_dump())
        seed = (await post.receive(seat.collaborator, "seed")).array("seed", "|u1", KEY_BYTES)
        masks = Masks(seed.tobytes(), sizes)
        # Whitened columns and slopes have a mean product near 1; this leaves room for 32.
        unit = 2.0**58 / SLOPE_UNIT / 2 ** rows.bit_length()
        words = _words(z * unit)
        for column in words - masks.matrix(seat.name):
            await post.send(seat.others, "column", words=column)
        masked = {party: np.empty((sizes.widths[party], rows), "<u8") for party in seat.others}
        for party, matrix in masked.items():
            for column in matrix:
                column[:] = (await post.receive(party, "column")).array("words", "<u8", rows)
        return cls(seat, goal, masks, unit, words.view(np.int64) / unit, words, masked)

    async def gradient(self, point: Array) -> tuple[Array, Array]:
        form, logits = self.masks.sizes.form, point.T @ self.z
        if form.quadratic:
            if self.seat.leads:
                await self.seat.post.send(self.seat.collaborator, "epoch")
            logits *= form.curvature * SLOPE_UNIT
            slopes, bend = _words(logits), np.zeros(form.outputs)
        else:
            slopes, bend = await self._sigmoid(logits)
        if self.goal and form.curve != "shifted":
            slopes -= _words(self.goal.labels * SLOPE_UNIT)
        total = await self._multiply(slopes)
        self.epoch += 1
        return total.view(np.int64) / (self.unit * SLOPE_UNIT * self.z.shape[1]), bend

    async def total(self, values: Array) -> Array:
        return await add_up(self.seat, values)

    async def _multiply(self, slopes: Array) -> Array:
        """This party's matrix times the sum of all parties' `slopes`."""
        post, mask = self.seat.post, self.masks.slopes(self.epoch)
        hidden, shape = slopes - mask, (len(self.words), len(slopes))
        for party, matrix in self.masked.items():
            term = product(matrix, mask) + self.masks.term(self.epoch, party)
            await post.send(party, "slopes", slopes=hidden, term=term)
        total = np.zeros(shape, "<u8")
        for party in self.masked:
            letter = await post.receive(party, "slopes")
            slopes += letter.array("slopes", "<u8", *slopes.shape)
            total += letter.array("term", "<u8", *shape)
        correction = await post.receive(self.seat.collaborator, "correction")
        total += correction.array("words", "<u8", *shape)
        return total + product(self.words, slopes)

    async def _sigmoid(self, logits: Array) -> tuple[Array, Array]:
        sizes, shifted = self.masks.sizes, self.masks.sizes.form.curve == "shifted"
        shifts = self.goal.labels if self.goal and shifted else 0
        agreed = await self._agree(np.minimum(np.abs(logits).max(), CUTS) + np.abs(shifts).max())
        series, terms = Series(agreed.reach), np.clip(logits, -agreed.cut, agreed.cut)
        # Beyond the cut the bend is a straight line, which cancels if shifted.
        beyond = np.abs(logits - terms).mean(1) / 2 * (not shifted)
        if shifted:
            terms = np.vstack([terms, terms + shifts])
        slopes, bends = await self._evaluate(series, await self._open_angles(series.angles(terms)))
        if shifted:
            slopes, bends = (np.subtract(*np.split(shares, 2)) for shares in (slopes, bends))
        if not self.seat.leads:
            await self.seat.post.send(self.seat.cast.holder, "bend", words=bends)
            return slopes, beyond
        for host in self.seat.cast.hosts:
            bends += (await self.seat.post.receive(host, "bend")).array("words", "<u8", len(bends))
        return slopes, beyond + series.bend(bends, sizes.rows, shifted)

    async def _agree(self, furthest: Array) -> Reach:
        """`furthest` is how far this party's terms would reach under each of `CUTS`."""
        seat = self.seat
        reaches = await add_up(seat, np.ceil(furthest / STEP) * STEP)
        if not seat.leads:
            return parsed(Reach, (await seat.post.receive(seat.cast.holder, "epoch")).header)
        cut, reach = choose_cut(reaches)
        agreed = Reach(reach=reach, cut=cut)
        await seat.post.send(seat.cast.members, "epoch", agreed.model_dump())
        return agreed

    async def _open_angles(self, angles: Array) -> Array:
        for block in self.masks.sizes.blocks:
            angles[:, block] += self.masks.angles(self.epoch, block)
        await self.seat.post.send(self.seat.others, "angles", angles=angles.view(np.uint8))
        for party in self.seat.others:
            letter = await self.seat.post.receive(party, "angles")
            angles += letter.array("angles", "|u1", len(angles), 2 * angles.shape[1]).view("<u2")
        await self.seat.post.flush()
        return angles

    async def _evaluate(self, series: Series, opened: Array) -> tuple[Array, Array]:
        post, blocks = self.seat.post, self.masks.sizes.blocks
        slopes, bends = np.empty(opened.shape, "<u8"), np.zeros(len(opened), "<u8")
        for index, block in enumerate(blocks):
            if self.seat.leads:
                shape = len(series.harmonics), 2, *opened[:, block].shape
                dealt = await post.receive(self.seat.collaborator, "waves")
                waves = dealt.array("words", "<u8", *shape)
                if index + 2 < len(blocks):
                    await post.send(self.seat.collaborator, "more")
            else:
                waves = self.masks.waves(self.epoch, block, series)
            slopes[:, block], bend = series.shares(opened[:, block], waves)
            bends += bend
            await post.breathe()
        return slopes, bends


def _words(values: Array) -> Array:
    return np.asarray(np.rint(values).astype(np.int64, order="C").view("<u8"))
