"""The results of energy runs, from the portfolio's files. No home's own file is read."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from covey.report.course import Course
from covey.report.plots import bars, lines
from covey.report.story import Chart, Panel, Section, Table, Tile
from covey.report.units import figure

RECENT = 96  # intervals that a chart shows
BAND = {"forecast_kwh": "forecast", "actual_kwh": "actual"}
AGAINST = {"baseline_kwh": "baseline", "actual_kwh": "actual"}
MOVED = {"after_kw": "after", "before_kw": "before", "limit_kw": "limit", "target_kw": "target"}
FORECASTERS = {
    "error": "This forecast",
    "local_only_error": "Each home's model alone",
    "yesterday_error": "Yesterday's load",
    "seven_day_mean_error": "The last seven days' mean",
}
HEADLINES = {
    "forecast": {
        "error": ("{:.1%}", "error of the portfolio's forecast"),
        "coverage": ("{:.0%}", "of intervals in the 10-90% band"),
    },
    "anomalies": {
        "flagged": ("{:,}", "meter-days flagged"),
        "meter_days": ("{:,}", "meter-days checked"),
    },
    "baseline": {
        "delivered_kwh": ("{:,.1f} kWh", "delivered in the events"),
        "portfolio_error": ("{:.1f}%", "error on days without one"),
    },
    "dispatch": {
        "peak_before_kw": ("{:,.1f} kW", "peak before"),
        "peak_kw": ("{:,.1f} kW", "peak after"),
    },
}


def tiles(course: Course) -> list[Tile]:
    found, wanted = course.metrics, HEADLINES[course.job.task].items()
    return [Tile(form.format(found[key]), name) for key, (form, name) in wanted if key in found]


def result(course: Course) -> Section:
    tasks = {"forecast": _forecast, "anomalies": _anomalies, "baseline": _baseline}
    return tasks.get(course.job.task, _dispatch)(course)


def _forecast(course: Course) -> Section:
    table, found = _read(course.folder / "forecast.csv"), course.metrics
    panels = [_chart("The latest load, in kWh", table.tail(RECENT), BAND, ("q10_kwh", "q90_kwh"))]
    if errors := {name: found[key] for key, name in FORECASTERS.items() if key in found}:
        title = "Error in the back-test (lower is better)"
        panels.append(bars(title, errors, "{:.1%}".format, list(errors)[1:]))
    words = "Each forecast uses the sums of earlier days alone. Error is a share of the real load."
    return Section("The forecast", [words], panels)


def _anomalies(course: Course) -> Section:
    table = _read(course.folder / "anomalies.csv")
    panels = [
        bars(f"{title} flagged", dict(table.select("kind", column).iter_rows()))
        for title, column in (("Meter-days", "meter_days"), ("Meters", "meters"))
    ]
    words = (
        "A dead meter reads zero or nothing, and a stuck one repeats a value. A spike is a peak "
        "far above the usual, and lower is a fall in the day's levels. Each home keeps its own "
        "findings."
    )
    return Section("Faults, by kind", [words], panels)


def _baseline(course: Course) -> Section:
    days, found = _read(course.folder / "baseline.csv"), course.metrics
    panels: list[Panel] = [
        _chart(f"kWh in the hours of {kind} days", table.tail(RECENT), AGAINST)
        for (kind,), table in sorted(days.partition_by("kind", as_dict=True).items())
    ]
    if events := course.summary["events"]:
        rows = [(e["start"][:16].replace("T", " "), figure(e["delivered_kwh"])) for e in events]
        panels.append(Table("Each event", ("Start", "Delivered, kWh"), rows))
    words = "The baseline is what the homes would have used without an event."
    if "placebo_kwh" in found:
        words += (
            f" As many days without one would show {found['placebo_kwh']:,.1f} ± "
            f"{found['noise_kwh']:,.1f} kWh delivered."
        )
    return Section("Baseline against actual load", [words], panels)


def _dispatch(course: Course) -> Section:
    found = course.metrics
    panels = [_chart("The day's load, in kW", _read(course.folder / "dispatch.csv"), MOVED)]
    for title, before, after in (
        ("Peak, in kW", "peak_before_kw", "peak_kw"),
        ("Cost", "cost_before", "cost"),
        ("Off the target or over the limit, in kWh", "shortfall_before_kwh", "shortfall_kwh"),
    ):
        if after in found:
            values = {"Dispatched": found[after], "Left alone": found[before]}
            panels.append(bars(title, values, rivals=["Left alone"]))
    words = "Each home plans its own devices against a common price."
    return Section("Load before and after dispatch", [words], panels)


def _read(path: Path) -> pl.DataFrame:
    return pl.read_csv(path, infer_schema_length=None, glob=False)


def _chart(
    title: str, table: pl.DataFrame, names: Mapping[str, str], band: Sequence[str] = ()
) -> Chart:
    times = table["timestamp"].str.slice(5, 11).str.replace("T", " ").to_list()
    series = {name: table[column].to_list() for column, name in names.items() if column in table}
    ends = [table[column].to_list() for column in band]
    return lines(title, times, series, band={"10-90% band": ends} if ends else {})
