"""Reads when each row of a table was measured."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from covey.core.wire import Array
from covey.data import dates
from covey.data.table import PADDING
from covey.energy.meters import zones
from covey.energy.meters.cells import Cells
from covey.energy.meters.channel import DAY, HOUR, SECOND, Source, spelled
from covey.energy.meters.words import words

CLOCK = re.compile(
    r"(?<![\d:])(\d\d?)(?:(?::|h(?=\d\d)|时(?=\d\d))(\d\d)(?::(\d\d))?(?:\.\d+)?|(?= ?[ap]\.?m\b))"
    r" ?(?:([ap])\.?m)?",
    re.IGNORECASE,
)
HOURS = re.compile(r"(\d\d?) ?h? ?[-–~] ?(\d\d?) ?(?:h|uhr)?", re.IGNORECASE)
OFFSET = r"(?i):\d\d(?:\.\d+)? ?(?:[ap]m ?)?(?:z|utc|([+-])(\d\d):?(\d\d)?)$"
RANGE_END = r"(\d:\d\d(?: ?[APap][Mm])?)(?: +(?:-|–|to|bis) +|~).*\d:\d\d.*"
DATE = rf"^(?!1899|1900).*(?:{dates.MAYBE})"  # a workbook dates its times of day in those years
COMPACT = r"^((?:19|20)\d\d)(\d\d)(\d\d)"
DIGITS = r"((19|20)\d{6}(\d{4}|\d{6})?|\d{10}(\d{3})?|[3-6]\d{4}(\.\d+)?)(\.0)?$"
ISO = r"\d{4}-(0[1-9]|1[0-2])-[0-3]\d([ T]\d\d:\d\d(:\d\d)?)?$"
POINTS_A_DAY = (24, 48, 96, 144, 288)
# Hours east of UTC. Names that several zones share, such as CST and IST, are not among them.
ZONES = {"GMT": 0, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "AEST": 10, "AEDT": 11}
ZONES |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
EXCEL_EPOCH = 25_569  # its number for 1970-01-01


@dataclass(frozen=True, eq=False)
class Stamps:
    times: Array
    zone: str | None  # with one, `times` are UTC
    ends: bool | None = None  # whether they are the intervals' ends, if that is known


def read_dates(cells: Cells, place: int) -> Stamps:
    column = cells.columns[place]
    zone = "UTC" if re.search(r"\b(utc|gmt)$|^(utc|gmt)\b", words(cells.names[place])) else None
    if column.dtype in (pl.Datetime, pl.Date):
        zone = getattr(column.dtype, "time_zone", None) or zone
        cells.refuse(place, column.is_null(), "is no date. Fill in the cell, or remove the row.")
        exact = getattr(column.dtype, "time_unit", None) == "us"
        return Stamps((column.to_physical() if exact else column.dt.epoch("us")).to_numpy(), zone)
    texts, codes = _distinct(cells, place)
    days = None
    if texts.str.contains(r"^\d{10}(\d{3})?$").all() and not _spelled_out(texts).all():
        seconds = texts.cast(pl.Float64)
        days, zone = seconds.zip_with(seconds < 1e11, seconds / 1000) / 86_400, "UTC"
    elif texts.str.contains(r"^[3-6]\d{4}(\.\d+)?$").all():
        days = texts.cast(pl.Float64) - EXCEL_EPOCH
    elif texts.str.contains(f"^{ISO}").all() and not (typed := _from_iso(texts)).has_nulls():
        days = dates.from_typed(typed)
    else:
        texts = plain_dates(texts)
        days = cells.parser.days(cells.names[place], texts)
        if (zoned := texts.str.contains(OFFSET)).any():
            unzoned = ~zoned & days.is_not_null()
            cells.refuse(
                place, unzoned.gather(codes), "names no offset, unlike other rows. Add it."
            )
            sign, hours, minutes = re.findall(OFFSET, texts.filter(zoned)[0])[0]
            east = int(hours or 0) * 3600 + int(minutes or 0) * 60
            zone = zones.fixed_zone(-east if sign == "-" else east)
    if days.has_nulls():
        cells.refuse(place, days.is_null().gather(codes), "is no date. Write 2024-01-31 13:30.")
    times = (days * 86_400).round().cast(pl.Int64).to_numpy() * SECOND
    return Stamps(times[codes], zone, texts.str.contains("[ T]24:00").any() or None)


def read_clock(cells: Cells, place: int) -> Array:
    """A column of times of day, as time since midnight."""
    texts, codes = _distinct(cells, place)
    times = pl.Series([since_midnight(text or "") for text in texts], dtype=pl.Int64)
    if times.has_nulls():
        cells.refuse(place, times.is_null().gather(codes), "is no time of day. Write 13:30.")
    return np.asarray(times.to_numpy()[codes])


def since_midnight(text: str) -> int | None:
    """Of the first time in a text, so that `00:00-00:30` and `0-1` give their start."""
    if (hours := HOURS.fullmatch(text)) and (int(hours[2]) - int(hours[1])) % 24 == 1:
        return int(hours[1]) * HOUR
    if not (found := CLOCK.search(text)):
        return None
    hour, minute, second = (int(part or 0) for part in found.groups()[:3])
    if found[4]:
        hour = hour % 12 + 12 * (found[4].lower() == "p")
    # A workbook holds 24:00 as the midnight after its first day.
    hour += 24 * text.startswith("1900-01-01 00:00")
    return (hour * 3600 + minute * 60 + second) * SECOND if hour <= 24 and minute < 60 else None


def points_a_day(count: int) -> int | None:
    """How many points an ordinary day has, if `count` is within an hour of that."""
    return next((usual for usual in POINTS_A_DAY if abs(count - usual) <= usual // 24), None)


def numbered(midnights: Array, elapsed: Array, source: Source) -> Stamps:
    """Periods that are counted from midnight, so that a long day has more of them."""
    if clock := source.clock:
        days, places = np.unique(midnights, return_inverse=True)
        source.check_span(days[0], days[-1])
        begins, ends = (zones.to_utc(days + shift, clock)[0][places] for shift in (0, DAY))
        if (begins + elapsed < ends).all():
            return Stamps(begins + elapsed, clock, False)
    days = np.unique(midnights[elapsed >= DAY])
    if (np.diff(days) < 300 * DAY).any():
        raise source.fault(
            f"{spelled(days[0])[:10]} and {spelled(days[1])[:10]} both have more than 24 hours of "
            "periods. Leave the extra ones empty, except on the day that clocks go back."
        )
    long = np.isin(midnights, days)
    return Stamps(midnights + elapsed - HOUR * (long & (elapsed >= 3 * HOUR)), None, False)


def holds_dates(cells: Cells, place: int) -> bool:
    if isinstance(cells.columns[place].dtype, pl.Datetime | pl.Date):
        return True
    named = names_a_time(words(cells.names[place]))
    if named and cells.holds_numbers(place) and cells.all_match(place, DIGITS):
        return True
    texts = cells.sample(place)[:8] if cells.holds_text(place) else []
    if any(text.startswith("1899-") for text in texts):
        return False
    if any(re.match(ISO, text) for text in texts):
        return True
    if not any(re.search(dates.MAYBE, t) or (named and re.match(COMPACT, t)) for t in texts):
        return False
    plain = plain_dates(pl.Series(texts), compact=named)
    return any(dates.parse(plain, day_first).count() for day_first in (True, False))


def holds_clock(cells: Cells, place: int) -> bool:
    if not (cells.holds_text(place) or isinstance(cells.columns[place].dtype, pl.Time)):
        return False
    opens = r"(?i)(1899-\S+ |1900-\S+ )?\d\d?(:\d\d|h\d\d| ?[ap]\.?m\b| ?h? ?[-–~] ?\d)"
    # A stray time such as 25:00 is refused later, and must not hide its column.
    timed = (since_midnight(text) is not None for text in cells.sample(place))
    return cells.all_match(place, opens) and 2 * sum(timed) > len(cells.sample(place))


def names_a_time(name: str) -> bool:
    pattern = r"date|time|stamp|datum|zeit|日期|时间|\b(day|ymd|start|end|epoch|utc|ts|dt)\b"
    return bool(re.search(pattern, words(name)))


def _distinct(cells: Cells, place: int) -> tuple[pl.Series, Array]:
    """A column's different texts, and which of them each row has. Dates repeat for each meter."""
    column = cells.columns[place]
    if column.dtype != pl.Categorical:
        column = column.cast(pl.String).cast(pl.Categorical)
    cells.refuse(place, column.is_null(), "is no time. Fill in the cell, or remove the row.")
    distinct = column.unique(maintain_order=len(column) < 1 << 20)
    known = distinct.to_physical().to_numpy()
    places = np.zeros(known.max() + 1, np.int32)
    places[known] = np.arange(len(known))
    texts = distinct.cast(pl.String).str.strip_chars(PADDING).str.replace(r"^(\d+)\.0$", "$1")
    return texts, places[column.to_physical().to_numpy()]


def _from_iso(texts: pl.Series) -> pl.Series:
    """The commonest spelling needs none of the search for others."""
    rest = pl.lit("0000-00-00 00:00:00").str.slice(pl.col("text").str.len_bytes())
    whole = texts.to_frame("text").select(pl.col("text").str.replace("T", " ") + rest).to_series()
    return whole.str.to_datetime("%Y-%m-%d %H:%M:%S", strict=False)


def _spelled_out(texts: pl.Series) -> pl.Series:
    return texts.str.contains(r"^20[0-4]\d(0\d|1[0-2])[0-3]\d[0-2]\d$")


def plain_dates(texts: pl.Series, compact: bool = True) -> pl.Series:
    """Spellings that only meter files have, as those that every table may have."""
    texts = texts.str.replace(RANGE_END, "$1")
    texts = texts.str.replace_many({f" {name}": f"{east:+03}:00" for name, east in ZONES.items()})
    if not compact:
        return texts
    texts = texts.str.replace(rf"{COMPACT}[T ]?(\d\d)(\d\d)(\d\d)(Z?)$", "$1-$2-$3 $4:$5:$6$7")
    texts = texts.str.replace(rf"{COMPACT}[T ]?(\d\d):?(\d\d)$", "$1-$2-$3 $4:$5")
    texts = texts.str.replace(rf"{COMPACT}(\d\d)$", "$1-$2-$3 $4:00")
    return texts.str.replace(rf"{COMPACT}$", "$1-$2-$3")
