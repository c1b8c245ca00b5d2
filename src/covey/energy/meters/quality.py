"""How much each channel holds, and what is wrong with it."""

from dataclasses import dataclass

import numpy as np

from covey.energy.meters.channel import MINUTE, Channel, spelled


@dataclass(frozen=True)
class Quality:
    file: str
    meter: str
    channel: str
    readings: int
    total_kwh: float | None  # None unless the channel is active energy
    unit: str  # the file's
    flow: str
    minutes: float | None  # the usual interval
    first: str | None  # when the first and last readings start: in UTC if they end in Z
    last: str | None
    missing: int  # intervals between those
    zeros: int
    negative: int
    faults: dict[str, int]


def assess(channel: Channel) -> Quality:
    values, lengths, step = channel.values, channel.lengths, channel.step
    known = ~np.isnan(values)
    values, missing, first, last = values if known.all() else values[known], 0, None, None
    if len(values):
        ends = int(channel.starts[known.argmax()]), int(channel.starts[::-1][known[::-1].argmax()])
        first, last = (spelled(end) + "Z" * bool(channel.zone) for end in ends)
        even = isinstance(lengths, int)
        covered = step * (len(values) - 1) if even else np.asarray(lengths)[known][:-1].sum()
        missing = max(round((ends[1] - ends[0] - covered) / step), 0) if step else 0
    return Quality(
        channel.file,
        channel.meter,
        channel.name,
        len(values) + channel.faults["null"],
        round(float(values.sum()), 9) if channel.energy else None,
        channel.unit,
        channel.flow,
        step / MINUTE or None,
        first,
        last,
        missing,
        int(np.count_nonzero(values == 0)),
        int(np.count_nonzero(values < 0)),
        dict(channel.faults),
    )
