"""AEMO's Meter Data File Format: NEM12 for intervals and NEM13 for registers.

nemreader is not used, since it cuts a day that has too many values short without a word.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

import numpy as np

from covey.core.wire import Array
from covey.energy.meters.channel import DAY, HOUR, SECOND, Channel, Flow, Source
from covey.energy.meters.series import Cleaner, Series
from covey.energy.meters.words import unit_in

MARKET_ZONE, MARKET_OFFSET = "Etc/GMT-10", 10 * HOUR
OPENING = re.compile(
    r'^\s*"?(?:100"?([,;\t|]) *"?NEM1[23]|2[05]0"?([,;\t|])"?\w{10,11}"?\2"?[A-Z]\w|'
    r"250([,;\t|])\w{10,11}\3(?:[^\n]*?\3){20})",
    re.IGNORECASE | re.MULTILINE,
)
QUALITY = re.compile(r"[AEFNSV](\d\d)?", re.IGNORECASE)
# By a suffix's first letter. The other letters are check meters, or are not active energy.
FLOWS: dict[str, Flow] = {"E": "import", "B": "export", "N": "net"}
# NEM13 takes the grid's side: it exports what a home imports.
DIRECTIONS: dict[str, Flow] = {"E": "import", "I": "export"}

Key = tuple[str, str, Flow, str]  # meter, channel, flow and unit


@dataclass
class Record:
    updated: str
    start: int
    length: int  # of each value
    values: Array
    flags: Array  # each value's quality, as a letter
    rolled_over: bool = False


def read_nem(path: Path, encoding: str, separator: str, source: Source) -> list[Channel]:
    streams: dict[Key, list[Record]] = {}
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        # A spreadsheet that saves semicolons writes decimal commas. The format groups no digits.
        lines = (line.replace(",", ".") for line in file) if separator == ";" else file
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            for key, record in _records(reader, source):
                streams.setdefault(key, []).append(record)
        except (ValueError, csv.Error) as error:
            raise source.fault(
                f"{error}. The file breaks AEMO's format; ask its sender for a new one.",
                f"line {reader.line_num}",
            ) from None
    cleaner = Cleaner(source)
    return [cleaner.channel(_series(key, records)) for key, records in streams.items()]


def _records(rows: Iterator[list[str]], source: Source) -> Iterator[tuple[Key, Record]]:
    key, day, minutes, kind = None, None, 0, ""
    for row in rows:
        if not "".join(row).strip("\x1a \t"):
            continue
        first = row[0].strip("\ufeff ").removesuffix(".0")
        # Some retailers add a title or a footnote.
        if kind in ("", "100", "900") and not first.isdecimal():
            continue
        kind = first
        if kind == "300":
            if not key:
                raise ValueError("a 300 record comes before any 200 record")
            yield key, (day := _day(row, minutes))
            continue
        cells = [cell.strip().removesuffix(".0") for cell in row] + [""] * 22
        if kind == "200":
            (key, minutes), day = _stream(cells), None
        elif kind == "400":
            _flag(day, cells)
        elif kind == "250":
            yield _register(cells)
        elif kind in ("100", "900"):
            key, day = key if kind == "900" else None, None
        elif kind not in ("500", "550"):
            raise ValueError(f"{kind[:20]!r} is not a kind of record")
    if kind != "900":
        source.notice(f"{source.name} does not end in a 900 record, so it may be cut short.")


def _stream(cells: list[str]) -> tuple[Key, int]:
    meter, suffix, unit, minutes = cells[1], cells[4], cells[7], cells[8]
    if not (minutes.isdecimal() and int(minutes) and 1440 % int(minutes) == 0):
        raise ValueError(f"an interval of {minutes!r} minutes does not divide a day")
    flow = FLOWS.get(suffix[:1].upper(), "other")
    if not meter or not suffix:
        raise ValueError("a 200 record lacks its NMI or its suffix")
    if flow != "other" and not re.fullmatch("(?i)[km]?wh?", unit):
        raise ValueError(f"channel {suffix} is energy, but its unit is {unit!r}")
    return (meter, suffix, flow, unit_in(unit) or unit), int(minutes)


def _day(row: list[str], minutes: int) -> Record:
    count = 1440 // minutes
    flag, _, _, updated = (cell.strip() for cell in [*row[2 + count :], *[""] * 4][:4])
    if not QUALITY.fullmatch(flag):
        flags = (place for place, cell in enumerate(row[2:]) if QUALITY.fullmatch(cell.strip()))
        if (found := next(flags, None)) is None:
            raise ValueError(f"a day has no quality flag after its {count} intervals")
        raise ValueError(
            f"a day holds {found} values, but intervals of {minutes} minutes make {count}"
        )
    values = _numbers(row[2 : 2 + count])
    start = _moment(row[1].strip().removesuffix(".0"), 8)
    return Record(updated, start, DAY // count, values, np.full(count, flag[0].upper()))


def _flag(day: Record | None, cells: list[str]) -> None:
    first, last, flag = cells[1:4]
    if not day:
        raise ValueError("a 400 record follows no 300 record")
    if not (first.isdecimal() and last.isdecimal() and 0 < int(first) <= int(last)):
        raise ValueError(f"a 400 record has {first!r} to {last!r} for its intervals")
    if int(last) > len(day.flags):
        raise ValueError(f"a 400 record flags interval {last} of {len(day.flags)}")
    day.flags[int(first) - 1 : int(last)] = flag[:1].upper()


def _register(cells: list[str]) -> tuple[Key, Record]:
    """The stated quantity counts, as only it includes the meter's multiplier."""
    direction, unit = cells[7].upper(), cells[19]
    if direction not in DIRECTIONS or not cells[18] or not unit_in(unit):
        raise ValueError("a 250 record lacks its direction, its quantity or its unit")
    previous, current, quantity = _numbers([cells[8], cells[13], cells[18]])
    start, end = _moment(cells[9], 14), _moment(cells[14], 14)
    if end < start:
        raise ValueError("the current reading is dated before the previous one")
    values, flags = np.array([quantity]), np.array([cells[15][:1].upper()])
    key = cells[1], cells[4], DIRECTIONS[direction], unit_in(unit) or unit
    return key, Record(
        cells[21], start, end - start, values, flags, bool(current < previous and quantity > 0)
    )


def _numbers(cells: list[str]) -> Array:
    try:
        values = np.array([cell or "nan" for cell in cells] if "" in cells else cells, np.float64)
    except ValueError as error:
        raise ValueError(f"{str(error).partition(': ')[2][:40]} is not a number") from None
    if np.isinf(values).any():
        raise ValueError("a value is infinite")
    return values


@lru_cache(maxsize=1 << 12)
def _moment(text: str, digits: int) -> int:
    try:
        if len(text) not in (8, 12, 14) or len(text) > digits:
            raise ValueError
        wall = datetime.strptime(text.ljust(14, "0"), "%Y%m%d%H%M%S").replace(tzinfo=UTC)
    except ValueError:
        raise ValueError(f"{text[:20]!r} is not a date as {'CCYYMMDDhhmmss'[:digits]}") from None
    return int(wall.timestamp()) * SECOND - MARKET_OFFSET


def _series(key: Key, records: list[Record]) -> Series:
    """Of two versions of a day, the one updated later is kept, whatever its interval."""
    faults, latest = Counter[str](), dict[int, Record]()
    for record in sorted(records, key=lambda record: record.updated):
        if old := latest.get(record.start):
            same = np.array_equal(old.values, record.values, equal_nan=True)
            faults["repeats" if same else "revised"] += len(old.values)
        latest[record.start] = record
    kept = [latest[start] for start in sorted(latest)]
    counts = [len(record.values) for record in kept]
    stamps = [record.start + record.length * np.arange(len(record.values)) for record in kept]
    values = np.concatenate([record.values for record in kept])
    flags = np.concatenate([record.flags for record in kept])
    void = (flags == "N") & (values == 0)  # the format writes 0 where it has no data
    values[void] = np.nan
    faults["null"] = int(void.sum())
    faults["estimated"] = int(np.isin(flags, ["E", "F", "S"]).sum())
    faults["rollovers"] = sum(record.rolled_over for record in kept)
    lengths = np.repeat([record.length for record in kept], counts)
    return Series(*key, np.concatenate(stamps), values, MARKET_ZONE, False, lengths, False, faults)
