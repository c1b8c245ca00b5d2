"""A weather file, as terms on the grid. For the intervals ahead, it holds the weather forecast."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from covey.core.errors import UserError, listing, suggest
from covey.core.sections import Data
from covey.core.wire import Array
from covey.data.files import DAMAGE
from covey.data.text import Notice, column_key
from covey.energy.forecast.past import Past
from covey.energy.forecast.schedule import Schedule
from covey.energy.meters.cells import Cells
from covey.energy.meters.channel import DAY, HOUR, Source
from covey.energy.meters.opening import open_cells
from covey.energy.meters.reshaping import HOURS, reshaped
from covey.energy.meters.stamps import holds_clock, holds_dates, read_clock, read_dates
from covey.energy.meters.words import words

TIME = "timestamp"
SPELLING = {"missing", "decimal", "day_first", "encoding"}
MOST_COLUMNS = 6
LONGEST_GAP = 25 * 60  # minutes that are bridged; a file may have one row a day
INERTIA = 12  # hours over which a building follows the air
SWING = 10.0  # °C that count as one unit
HOTTEST = 60.0  # °C


@dataclass(frozen=True)
class Weather:
    path: Path
    table: pl.DataFrame

    @classmethod
    def read(cls, path: Path, columns: tuple[str, ...], data: Data | None = None) -> Self:
        """Of the job's `data`, only the settings for spelling apply."""
        spelling = data.model_dump(include=SPELLING) if data else {}
        source = Source(str(path), "", Data(**spelling), lambda text: None)
        try:
            cells = open_cells(path, source)
        except (OSError, *DAMAGE) as error:
            reason = str(error).partition("\n")[0][:200]
            raise UserError(f"forecast.weather: {path} cannot be read: {reason}") from None
        if not len(cells):
            raise source.fault("it holds no weather. Export it again.")
        cells, moments = _timed(reshaped(cells))
        table = {}
        for place in _chosen(cells, columns):
            name, values = cells.names[place], cells.numbers(place)
            fahrenheit = words(f"{name} {cells.units.get(place) or ''}").endswith(" f")
            table[name] = (values - 32) / 1.8 if fahrenheit and _is_temperature(name) else values
        return cls(path, pl.DataFrame({TIME: moments} | table, nan_to_null=True))

    def terms(self, schedule: Schedule, testing: bool, notice: Notice) -> Array:
        """[terms, steps], each about one unit across; NaN where the file says nothing."""
        columns = {name: self._on_grid(name, schedule) for name in self.table.columns[1:]}
        wanted = slice(schedule.start, None)
        if short := [name for name, values in columns.items() if np.isnan(values[wanted]).any()]:
            text = f"{self.path} lacks {listing(short)} for some of the intervals to forecast."
            if not testing:
                raise UserError(f"{text} Add the weather forecast for them.")
            notice(f"{text} Those are forecast without it.")
        return np.concatenate([self._terms(n, values, schedule) for n, values in columns.items()])

    def _terms(self, name: str, values: Array, schedule: Schedule) -> Array:
        past = values[: schedule.trained]
        if not len(past := past[~np.isnan(past)]):
            raise UserError(f"{self.path} has no {name!r} on the days to learn from. Add those.")
        if not _is_temperature(name):
            return np.asarray(values[None] / (3 * past.std() or np.inf))
        if np.nanmax(values) > HOTTEST:
            raise UserError(f"{self.path}: give {name!r} in °C or, for °F, end its name in _f.")
        (slow,) = Past(schedule, values[None]).trailing(schedule.steps_in(INERTIA))
        degrees = [10 - values, 18 - values, values - 18, values - 25, 15 - slow, slow - 20]
        return np.asarray(np.maximum(degrees, 0) / SWING)

    def _on_grid(self, name: str, schedule: Schedule) -> Array:
        moments = self.table[TIME]
        if not getattr(moments.dtype, "time_zone", None):
            moments = moments.dt.replace_time_zone(
                schedule.times.timezone, ambiguous="earliest", non_existent="null"
            )
        rows = pl.DataFrame({"at": moments.dt.epoch("s") // 60, "value": self.table[name]})
        rows = rows.cast(pl.Float64).drop_nulls().filter(pl.col("value").is_finite()).sort("at")
        at, wanted = rows["at"].to_numpy(), schedule.times.times.astype(np.int64)
        if len(at) < 2:
            return np.full(len(wanted), np.nan)
        # The last row holds for as long as the one before it did.
        ends = np.append(at[1:], 2 * at[-1] - at[-2])
        row = np.searchsorted(at, wanted, "right") - 1
        held = (row >= 0) & (wanted < ends[row]) & ((ends - at)[row] <= LONGEST_GAP)
        return np.where(held, np.interp(wanted, at, rows["value"].to_numpy()), np.nan)


def _is_temperature(name: str) -> bool:
    return name.casefold().startswith("temp")


def _timed(cells: Cells) -> tuple[Cells, pl.Series]:
    """The other columns, and each row's time."""
    places = range(len(cells.names))
    dated = [place for place in places if holds_dates(cells, place)]
    if not dated:
        raise cells.source.fault(f"it needs a column {TIME!r} of times like 2024-01-31 13:30.")
    date = min(dated, key=lambda place: column_key(cells.names[place]) != TIME)
    # Totals and footnotes have no digit in the place of a date.
    timed = cells.columns[date].cast(pl.String).str.contains(r"\d").fill_null(False)
    cells = cells.take(timed.arg_true().to_numpy()) if timed.any() else cells
    stamps, used = read_dates(cells, date), set(dated)
    times = stamps.times
    if not (times % DAY).any():
        hours = (p for p in places if column_key(cells.names[p]) in HOURS.split())
        if (clock := next((p for p in places if holds_clock(cells, p)), None)) is not None:
            times = times + read_clock(cells, clock)
        elif (hour := next(hours, None)) is not None:
            times = times + (np.nan_to_num(cells.numbers(hour)) * HOUR).astype(int)
            used = used | {hour}
    names = ["" if place in used else name for place, name in enumerate(cells.names)]
    moments = pl.Series(times).cast(pl.Datetime("us", stamps.zone and "UTC"))
    return replace(cells, names=names), moments


def _chosen(cells: Cells, columns: tuple[str, ...]) -> list[int]:
    numbers = {
        column_key(name): place
        for place, name in enumerate(cells.names)
        if name and cells.holds_numbers(place) and cells.columns[place].count()
    }
    for name in columns:
        if column_key(name) not in numbers:
            hint = suggest(name, [cells.names[place] for place in numbers.values()])
            raise cells.source.fault(f"it has no column of numbers {name!r}.{hint}")
    keys = dict.fromkeys(map(column_key, columns)) or numbers
    if not 1 <= len(keys) <= MOST_COLUMNS:
        raise cells.source.fault(
            f"it has {len(keys)} columns of numbers. Name from 1 to {MOST_COLUMNS} in "
            "forecast.weather_columns."
        )
    return [numbers[key] for key in keys]
