"""Gives one column of dates to a table that has them in its header, or split in three."""

import re
from dataclasses import replace

import numpy as np
import polars as pl

from covey.core.errors import listing
from covey.data import dates
from covey.data.rows import TOTALS
from covey.data.text import column_key
from covey.energy.meters.cells import Cells
from covey.energy.meters.stamps import DATE, holds_dates, plain_dates
from covey.energy.meters.words import NOT_A_READING, meaning, meter_in, words

HOURS = "hour stunde 时"
PARTS = ("year jahr 年 年份", "month monat 月 月份", "day tag 日", HOURS, "minute 分")
SUMMARY = rf"{TOTALS}|^(?i:(daily )?total|average|avg|mean|max(imum)?|min(imum)?|平均|最[大小])\b"
FEW = 3  # dated columns, that outweigh a column of dates such as the meter's installation


def reshaped(cells: Cells) -> Cells:
    dated = _dated_columns(cells)
    if len(dated) >= FEW:
        return _unpivoted(cells, dated)
    keys = {column_key(name): place for place, name in enumerate(cells.names)}
    parts = [next((keys[name] for name in names.split() if name in keys), None) for names in PARTS]
    whole = [place for place in parts[: 3 if None in parts else None] if place is not None]
    dated = dated or _serial_columns(cells)
    split = None not in parts[:3] and all(map(cells.holds_numbers, whole))
    if not (dated or split) or any(holds_dates(cells, place) for place in range(len(cells.names))):
        return cells
    return _joined(cells, whole) if split else _unpivoted(cells, dated)


def _dated_columns(cells: Cells) -> dict[int, str]:
    """The date that names each column of numbers, less any unit or flow after it."""
    maybe = {
        place: meter_in(name)
        for place, name in enumerate(cells.names)
        if re.search(rf"{DATE}|^(19|20)\d\d[01]\d[0-3]\d$", name)
    }
    if not maybe:
        return {}
    texts = plain_dates(pl.Series(list(maybe.values())))
    valid = dates.parse(texts, True).fill_null(dates.parse(texts, False)).is_not_null()
    if not valid.all() and not any(re.search(DATE, text) for text in maybe.values()):
        return {}  # meters' numbers, of which some happen to spell a date
    pairs = zip(maybe.items(), valid, strict=True)
    dated = {place: text for (place, text), date in pairs if date}
    return dated if dated and cells.holds_numbers(min(dated)) else {}


def _serial_columns(cells: Cells) -> dict[int, str]:
    """A spreadsheet's numbers for days, which only their running on tells from meters' names."""
    found = {p: name for p, name in enumerate(cells.names) if re.fullmatch(r"[3-6]\d{4}", name)}
    steps = np.diff([int(name) for name in found.values()])
    return found if len(found) >= FEW and (np.abs(steps) == 1).all() else {}


def _unpivoted(cells: Cells, dated: dict[int, str]) -> Cells:
    """A row for each filled cell. The other columns say whose it is, and at what time of day."""
    others = [
        place
        for place, name in enumerate(cells.names)
        if place not in dated and not re.match(SUMMARY, name) and not holds_dates(cells, place)
    ]
    if strays := [n for p in others if re.search(r"^\d+[-/.]\d+[-/.]\d", n := cells.names[p])]:
        raise cells.source.fault(f"{listing(strays)} is no date. Correct the header.")
    summaries = np.zeros(len(cells), bool)
    for place in filter(cells.holds_text, others):
        timed = bool(re.match(r"\d", "".join(cells.sample(place))))  # among names, Max is a home
        found = cells.columns[place].cast(pl.String).str.contains(SUMMARY if timed else TOTALS)
        summaries |= found.fill_null(False).to_numpy()
    cells = cells.take(np.flatnonzero(~summaries)) if summaries.any() else cells
    endings = {place: cells.names[place][len(date) :].strip() for place, date in dated.items()}
    values = np.stack([cells.numbers(place) for place in dated])
    columns, rows = np.nonzero(~np.isnan(values))

    def by_column(texts: list[str]) -> pl.Series:
        return pl.Series(texts, dtype=pl.Categorical).gather(columns)

    new = {"date": by_column(list(dated.values()))}
    if len({meaning(ending).flow for ending in endings.values()}) > 1:
        new["direction"] = by_column(list(endings.values()))
    units = [meaning(ending).unit or cells.units.get(place) for place, ending in endings.items()]
    if any(units):
        new["unit"] = by_column([unit or "" for unit in units])
    # The corner's cell often says what the body holds, as in "Time \ kWh".
    corner = meaning(cells.names[0]) if 0 in others else meaning("")
    said = meaning(endings[min(dated)] if "direction" not in new else "")
    new[f"{said.flow or corner.flow or ''} value".strip()] = pl.Series(values[columns, rows])
    # With a unit in its name, a column of periods or meters would pass for readings.
    names = [_label(cells, place) for place in others]
    kept = replace(cells, names=names, columns=[cells.columns[p] for p in others]).take(rows)
    return replace(
        kept,
        names=[*names, *new],
        columns=[*kept.columns, *new.values()],
        units={},
        unit=corner.unit or cells.unit,
    )


def _label(cells: Cells, place: int) -> str:
    """The first column needs no name: it numbers the periods of a day, or names the meters."""
    name = meter_in(cells.names[place])
    said = meaning(name)
    if place or (name and not said.measured and not re.search(r"date|datum|日期", words(name))):
        return name
    return "period" if cells.holds_numbers(place) and not NOT_A_READING.search(name) else "name"


def _joined(cells: Cells, places: list[int]) -> Cells:
    """From year, month and day, and the hour and minute if both are given."""
    parts = [pl.Series(cells.numbers(p), nan_to_null=True).cast(pl.Int64) for p in places]
    form = "{}-{}-{} {}:{}" if len(parts) > 3 else "{}-{}-{}"
    texts = pl.select(pl.format(form, *(part.cast(pl.String).str.zfill(2) for part in parts)))
    kept = [place for place in range(len(cells.names)) if place not in places]
    return replace(
        cells,
        names=[*(cells.names[place] for place in kept), "date"],
        columns=[*(cells.columns[place] for place in kept), texts.to_series()],
        units={new: cells.units.get(old) for new, old in enumerate(kept)},
    )
