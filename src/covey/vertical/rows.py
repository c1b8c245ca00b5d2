"""The common rows as one party holds them: in the order that all share, those that train first."""

from dataclasses import dataclass

import numpy as np

from covey.core.errors import UserError
from covey.core.sections import Data
from covey.core.wire import Array
from covey.data.schema import Inputs, check_matrix
from covey.data.sites import hold_out
from covey.data.survey import survey_inputs
from covey.data.table import Table
from covey.vertical.alignment import Aligned, align, overlap_warning
from covey.vertical.holding import Holding
from covey.vertical.seat import Seat

FEWEST_COMMON = 10


class OverlapError(UserError):
    def __init__(self, text: str, found: int) -> None:
        super().__init__(text, "too few ids are common to all parties")
        self.found = found


@dataclass(frozen=True)
class Rows:
    inputs: Inputs
    table: Table
    training: int

    @property
    def held_out(self) -> int:
        return len(self.table) - self.training

    @property
    def scored(self) -> Array:
        """The held-out rows or, with none, all."""
        return np.arange(self.training if self.held_out else 0, len(self.table))

    def encode(self, dtype: type = np.float64) -> Array:
        check_matrix(self.table, len(self.inputs.inputs))
        return self.inputs.encode(self.table, dtype)


async def common_rows(
    seat: Seat, holding: Holding, fewest: int, among: Array | None = None
) -> Aligned:
    """The rows that every party has, of those `among` this party's; in the order of their ids."""
    keys = holding.keys if among is None else holding.keys[among]
    rows, sizes = aligned = await align(seat, keys)
    warning = overlap_warning(aligned, keys, seat.name)
    if len(rows) < fewest:
        few = f"Only {len(rows)} ids are common to all parties, and training needs {fewest}."
        raise OverlapError(warning or few, len(rows))
    if warning:
        seat.watcher.notice(warning)
    rows = rows[keys[rows].arg_sort().to_numpy()]
    return Aligned(rows if among is None else among[rows], sizes)


async def set_aside(seat: Seat, rows: Array) -> tuple[Array, int]:
    """The rows with the held-out ones last, and how many train."""
    if seat.leads:
        held_out = hold_out("", len(rows), seat.job.table.holdout, seat.job.training.seed)
        await seat.post.send(seat.cast.hosts, "held out", flags=held_out.view(np.uint8))
    else:
        letter = await seat.post.receive(seat.cast.holder, "held out")
        held_out = letter.array("flags", "|u1", len(rows)) > 0
    return rows[np.argsort(held_out, kind="stable")], int((~held_out).sum())


def survey(seat: Seat, holding: Holding, data: Data, rows: Array, needed: bool) -> Inputs:
    inputs = survey_inputs(holding.table, rows, data, seat.watcher.notice)
    if needed and not inputs.features:
        raise UserError(
            f"{holding.table.source} has no column to learn from. See the notices for those left "
            "out.",
            "it has no column to learn from",
        )
    return inputs
