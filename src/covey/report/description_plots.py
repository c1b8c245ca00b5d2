"""A description's tables and histograms."""

from collections.abc import Iterator

from covey.horizontal.statistics.description import Description
from covey.report import description as words
from covey.report.course import Course
from covey.report.plots import bars
from covey.report.results import counted_unit
from covey.report.story import Panel, Section, Table, Tile

MOST_CHARTS = 40


def tiles(course: Course) -> list[Tile]:
    found = _read(course)
    rows = Tile(f"{found.rows:,}", counted_unit(found.unit) + ", roughly" * bool(found.unit))
    return [rows, Tile(f"{len(found.columns):,}", "columns")]


def result(course: Course) -> Iterator[Section]:
    found = _read(course)
    if len(numbers := words.numbers(found)) > 1:
        yield Section(
            "Numbers and dates", [words.thin(found)], [Table("", numbers[0], numbers[1:], True)]
        )
    counted = [(name, own) for name, own in found.columns.items() if words.cells(own)]
    charts: list[Panel] = [
        bars(words.heading(name, own), dict(words.cells(own)))
        for name, own in counted[:MOST_CHARTS]
    ]
    if charts:
        cut = f"These are the first {MOST_CHARTS} columns, and {words.FILE} has all."
        yield Section("How the values are spread", [cut] * (len(counted) > MOST_CHARTS), charts)
    if rows := words.correlations(found.correlations):
        yield Section("Correlations", panels=[Table("", rows[0], rows[1:], len(rows[0]) > 2)])


def _read(course: Course) -> Description:
    return Description.model_validate_json((course.folder / words.FILE).read_bytes())
