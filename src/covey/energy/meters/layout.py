"""Tells what each column of a table is for: time, meter, channel, unit, or readings."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from covey.core.errors import listing, suggest
from covey.core.wire import Array
from covey.data.text import column_key
from covey.energy.meters.cells import Cells
from covey.energy.meters.channel import DAY, HOUR, MINUTE, setting
from covey.energy.meters.stamps import (
    CLOCK,
    holds_clock,
    holds_dates,
    names_a_time,
    points_a_day,
    since_midnight,
)
from covey.energy.meters.words import END, NOT_A_READING, START, meaning, words

ID = r"(?:id(?:entifier)?|no|nr|num(?:ber)?|name|code|key|ref|#)?"
METERS = (  # the best first
    rf"(?:nmi|mpan|mprn|esiid|cups|ean|pod|prm|icp|lclid|z(?:ä|ae)hlpunkt|计量点(?:编号)?){ID}",
    rf"(?:smart)?(?:meter(?:ing)?(?:point)?|usagepoint|servicepoint|z(?:ä|ae)hler){ID}|电?表号|"
    r"电能?表(?:编号|id)?|meterserial(?:number|no)?",
    r"(?:customer|consumer|cons|client|household|home|house|site|building|premises?|account|user|"
    rf"device|dwelling|node|area|region|zone|data|entity|unique|item){ID}|"
    r"户号|(?:用户|客户)(?:编号|名称|id)?",
    r"id|name",
)
CHANNEL = (
    r"channel(?:id|name)?|register(?:id|code)?|(?:nmi)?suffix|(?:flow)?direction|flow|obis(?:code)?|"
    r"(?:consumption)?category|(?:read(?:ing)?|data|measurement|energy)?type|con/gen|"
    r"consumption/generation|(?:数据|电量)?类型|方向"
)
UNIT = r"units?|uom|unitofmeasure(?:ment)?|einheit|单位"
PERIOD = (
    r"(?:settlement|trading)?(?:period|interval|slot|hour(?:ending)?|he|hh|halfhour)(?:no)?|"
    r"hora|heure|stunde|时段"
)
FEWEST_POINTS = 20  # numbered columns of a day, of which a few may be absent
FEWEST_TIMES = 4  # columns that are named by the clock
MULTIPLIER = r"(?:meter)?multiplier|(?:综合)?倍率"


@dataclass(frozen=True, eq=False)
class Points:
    """One quantity's columns, in a table that has a day a row."""

    places: list[int]
    offsets: Array  # from midnight
    ends: bool
    numbered: bool  # and not named by the clock
    name: str = ""  # what the columns' names share, such as a flow and a unit


@dataclass(frozen=True)
class Layout:
    date: int
    clock: int | None
    period: int | None
    meter: int | None
    channel: int | None
    unit: int | None
    multiplier: int | None
    points: list[Points]  # one for each quantity
    amounts: list[int]  # the other columns of numbers
    texts: list[int]  # the other columns
    others: list[int]  # those of numbers, whether or not they may be readings


def is_label(name: str) -> bool:
    pattern = "|".join([*METERS, PERIOD, CHANNEL.replace("register(?:id|code)?", "registerid")])
    return names_a_time(name) or bool(re.fullmatch(pattern, column_key(name)))


def find_layout(cells: Cells) -> Layout:
    data, names = cells.source.data, cells.names
    ignored = set(map(column_key, data.ignore))
    keys = [column_key(name) for name in names]
    free = {
        place: None
        for place, key in enumerate(keys)
        if key not in ignored and not cells.columns[place].dtype.is_nested()
    }

    def claim(place: int | None) -> int | None:
        free.pop(-1 if place is None else place, None)
        return place

    def named(pattern: str) -> list[int]:
        matches = re.compile(pattern).fullmatch
        return [place for place in free if matches(keys[place])]

    value = claim(_given(cells, data.value_column, "value_column"))
    meter = claim(_given(cells, data.meter_column, "meter_column"))
    date = claim(_given(cells, data.time_column, "time_column"))
    times = [place for place in free if holds_dates(cells, place)]
    date = _preferred(cells, times) if date is None else date
    if date is None:
        raise cells.source.fault(
            f"none of its columns ({listing(names)}) holds dates. Give it a header row and "
            "times like 2024-01-31 13:30, or name the column with "
            f"{setting('time_column', 'NAME')}."
        )
    if re.match(r"\d+[-/.]\d+[-/.]\d|\d{8}", names[date]):
        raise cells.source.fault("it has no header. Add a row that names each column and its unit.")
    clocks = [place for place in free if place not in times and holds_clock(cells, place)]
    for place in (*times, *clocks):
        claim(place)
    if meter is None:
        meters = (place for pattern in METERS for place in named(pattern))
        meter = claim(next((place for place in meters if _names_meters(cells, place)), None))
    channels = [place for place in named(CHANNEL) if _tells_channels(cells, place)]
    channels = channels or [place for place in free if _says_flow(cells, place)]
    channel = claim(max(channels, key=lambda place: _says_flow(cells, place), default=None))
    unit, period, multiplier = (
        claim(next(iter(named(p)), None)) for p in (UNIT, PERIOD, MULTIPLIER)
    )
    points = [] if clocks or value is not None else _points(cells, list(free), date)
    for place in (*named("|".join(METERS)), *(place for own in points for place in own.places)):
        claim(place)
    amounts = [place for place in free if cells.holds_numbers(place)]
    texts = sorted(free.keys() - set(amounts))
    # A column that says it holds readings must, so that a stray text is refused and not skipped.
    amounts += [place for place in texts if meaning(names[place]).unit]
    others, amounts = amounts, [place for place in amounts if _may_be_read(cells, place)]
    clock = _preferred(cells, clocks)
    others, amounts = (others, amounts) if value is None else ([], [value])
    return Layout(
        date, clock, period, meter, channel, unit, multiplier, points, amounts, texts, others
    )


def names_an_end(name: str) -> bool | None:
    """None if the name does not say."""
    text = words(name)
    return False if re.search(START, text) else True if re.search(END, text) else None


def _given(cells: Cells, name: str | None, key: str) -> int | None:
    keys = [column_key(name) for name in cells.names]
    if name and column_key(name) not in keys:
        hint = suggest(name, cells.names) or f" Its columns are {listing(cells.names, 20)}."
        raise cells.source.fault(f"there is no column {name!r} ({key}).{hint}")
    return keys.index(column_key(name)) if name else None


def _preferred(cells: Cells, places: list[int]) -> int | None:
    """The column that varies most, then one that names starts, then one in UTC."""

    def rank(place: int) -> tuple[bool, bool, int, bool]:
        name = words(cells.names[place])
        clerical = bool(re.search("creat|updat|modif|export|load|install", name))
        end = {False: 0, None: 1, True: 2}[names_an_end(name)]
        steady = cells.columns[place].head(2000).n_unique() == 1
        return clerical, steady, end, "utc" not in name

    return min(places, key=rank, default=None)


def _names_meters(cells: Cells, place: int) -> bool:
    """Not a wide table's meter called `house`, nor a number for each row."""
    texts = cells.sample(place)
    if not texts or any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", text) for text in texts):
        return False
    column = cells.columns[place]
    bare = column_key(cells.names[place]) == "id"
    return not (bare and len(column) > 1 and column.n_unique() == len(column))


def _tells_channels(cells: Cells, place: int) -> bool:
    if column_key(cells.names[place]) == "register" and cells.holds_numbers(place):
        return False
    quality = r"(?i)^(actual|estimated?|substituted?|a|e|s)$"
    directed = "type" not in words(cells.names[place])
    return bool(cells.sample(place)) and (directed or not cells.all_match(place, quality))


def _says_flow(cells: Cells, place: int) -> bool:
    texts = cells.sample(place)[:4] if cells.holds_text(place) else []
    return bool(texts) and all(meaning(text).flow for text in texts)


def _may_be_read(cells: Cells, place: int) -> bool:
    name = cells.names[place]
    if not NOT_A_READING.search(words(name)):
        return bool(name)
    priced = re.search(r"capacity|cost|price|charge|容量|[$€£¥]", words(name))
    return bool(meaning(name).unit) and not priced


def _points(cells: Cells, places: list[int], date: int) -> list[Points]:
    if len(places) < FEWEST_TIMES:
        return []
    if found := _named_by_clock(cells, places):
        return found
    if len(places) < FEWEST_POINTS:
        return []
    if any(re.search(r"[ T]\d?[1-9]\d?:\d\d|:\d?[1-9]", text) for text in cells.sample(date)):
        return []
    families = defaultdict[tuple[str, str], dict[int, int]](dict)
    for place in places:
        if parts := re.fullmatch(r"(\D*)(\d{1,4})(?:\.0)?(\D*)", cells.names[place]):
            families[parts[1], parts[3]][place] = int(parts[2])
    numbered = (
        _named_by_number(family, f"{prefix} {suffix}".strip())
        for (prefix, suffix), family in families.items()
        if len(family) >= FEWEST_POINTS and not re.fullmatch("|".join(METERS), column_key(prefix))
    )
    return _readings_among(cells, list(filter(None, numbered)))


def _named_by_clock(cells: Cells, places: list[int]) -> list[Points]:
    """A mark on the hour that clocks repeat, as in `02:00 B`, makes no new quantity."""
    families = defaultdict[tuple[object, ...], dict[int, int]](dict)
    names: dict[tuple[object, ...], str] = {}
    for place in places:
        name = re.sub(r"(?<![\d.])(\d\d)\.([0-5][05])(?![\d.])", r"\1:\2", cells.names[place])
        if (time := since_midnight(name)) is not None:
            rest = CLOCK.sub("", name).strip(" _-")
            said = meaning(rest)
            key = said.flow, said.unit, bool(NOT_A_READING.search(words(rest)))
            families[key][place] = time
            names.setdefault(key, rest)
    whole = [key for key, timed in families.items() if len(set(timed.values())) >= FEWEST_TIMES]
    return _readings_among(cells, [_by_clock(families[key], names[key]) for key in whole])


def _readings_among(cells: Cells, families: list[Points]) -> list[Points]:
    """Each reading may have a flag or a cost beside it."""
    if len(families) < 2:
        return families
    read = [own for own in families if not NOT_A_READING.search(words(own.name))]
    read = [own for own in read if cells.holds_numbers(own.places[0])]
    return [own for own in read if meaning(own.name).measured] or read[:1]


def _named_by_number(family: dict[int, int], name: str) -> Points | None:
    numbers = np.array(list(family.values()))
    if (numbers % 100 < 60).all() and numbers.min() <= 100 and 2200 <= numbers.max() <= 2400:
        offsets = numbers // 100 * HOUR + numbers % 100 * MINUTE  # as in T0015
        return _by_clock(dict(zip(family, offsets.tolist(), strict=True)), name)
    first = int(numbers.min())
    if first <= 1 and (usual := points_a_day(int(numbers.max()) - first + 1)):
        return Points(list(family), (numbers - first) * (DAY // usual), False, True, name)
    return None


def _by_clock(timed: dict[int, int], name: str) -> Points:
    """Columns that begin after midnight and finish on it are named by their intervals' ends."""
    offsets = np.array(list(timed.values()))
    if offsets[-1] == 0 and offsets[0] < offsets[-2]:
        offsets[-1] = DAY
    ends = bool(offsets.min() > 0 and offsets.max() == DAY)
    return Points(list(timed), offsets, ends, False, name)
