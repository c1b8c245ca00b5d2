"""A description as text, and what making one reveals."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from covey.core.job import Job
from covey.data.column import FEWEST_ROWS
from covey.horizontal.schema.follow import FEWEST_SITES
from covey.horizontal.statistics.description import Cell, Description, Summary, span, spelled
from covey.report.results import counted_unit, hiding, spent

BAR, MOST_CATEGORIES, MOST_IN_MATRIX, MOST_PAIRS = 30, 12, 8, 15
SHOWN = (0.05, 0.25, 0.5, 0.75, 0.95)
THIN = "–"
FILE = "description.json"  # in a run's folder


def totals(job: Job) -> list[str]:
    if job.private:
        return [
            f"The names of columns that {FEWEST_SITES} or more sites hold, and how many hold each, "
            "without noise.",
            "Noisy counts of rows, ranges, means, spreads, histograms and products of numbers; "
            "common categories, with their text.",
        ]
    return [
        f"Names of columns that {FEWEST_SITES} or more sites hold; for those that {FEWEST_ROWS} or "
        "more rows fill, their counts, means and spreads, and products of two numbers.",
        f"Categories and cells of histograms that {FEWEST_ROWS} or more rows hold; counts, without "
        "their text or place, of the rarer ones.",
        "In the search for quantiles, the rows between cuts of its own choosing. Those counts "
        "can be small, and a coordinator that lies could narrow them to single values, the "
        "largest included, without their sites.",
    ]


def lines(found: Description, summary: Mapping[str, Any]) -> Iterator[str]:
    unit = counted_unit(found.unit)
    yield f"{'About ' * bool(found.unit)}{found.rows:,} {unit} at {found.sites:,} sites."
    yield hiding(summary["privacy"]).replace(" (--full-protocol)", "")
    if found.unit:
        yield f"Every figure is noisy. {spent(summary['privacy'], 'the figures')}"
    if len(table := numbers(found)) > 1:
        yield from _aligned(table)
    for name, own in found.columns.items():
        yield from _bars(name, own)
    if table := correlations(found.correlations):
        yield from _aligned(table)
    yield f"\n{thin(found)}"


def thin(found: Description) -> str:
    why = "is lost in the noise" if found.unit else f"under {FEWEST_ROWS} rows are behind"
    return f"{THIN} marks a figure that {why}."


def numbers(found: Description) -> list[list[str]]:
    """A table, with its header."""
    header = ["Column", "Count", "Missing", "Mean", "Deviation", *(f"{q:.0%}" for q in SHOWN)]
    columns = found.columns.items()
    return [header, *(_moments(name, own) for name, own in columns if own.kind != "category")]


def _moments(name: str, own: Summary) -> list[str]:
    # Enough digits to tell the quantiles of a column that lies far from zero apart.
    digits = (4 if own.noise else 6) + len(
        f"{abs(own.mean or 0) / (own.std or float('inf')) / 1000:.0f}".lstrip("0")
    )
    mean, *quantiles = (
        THIN if value is None else spelled(value, own.kind, digits)
        for value in (own.mean, *map(own.quantiles.get, SHOWN))
    )
    std = spelled(own.std or 0, "number", digits) + " days" * (own.kind == "date")
    return [name, f"{own.count:,}", f"{own.missing:.1%}", mean, std, *quantiles]


def cells(own: Summary) -> list[tuple[str, int | None]]:
    found = [(span(cell, own.kind), cell.count) for cell in _shown(own)]
    found += list(own.categories.items())[:MOST_CATEGORIES]
    if rest := list(own.categories.values())[MOST_CATEGORIES:]:
        found.append((f"({len(rest):,} more)", sum(filter(None, rest)) or None))
    if own.kind == "category" and own.other != 0:
        found.append(("(other)", own.other))
    return found


def _shown(own: Summary) -> Sequence[Cell]:
    """Codes such as 0 and 1 leave most cells empty, which shows where the rest hold every row."""
    filled = [cell for cell in own.histogram if cell.count]
    whole = not own.noise and sum(cell.count or 0 for cell in filled) == own.count
    return filled if whole and 2 * len(filled) <= len(own.histogram) else own.histogram


def heading(name: str, own: Summary) -> str:
    facts = [f"{own.count:,} values", f"{own.missing:.1%} missing"]
    facts += [f"each count ±{spelled(own.noise, 'number', 2)}"] * bool(own.noise)
    if own.within:
        facts.append("clipped from {} to {}".format(*(spelled(e, own.kind) for e in own.within)))
    return f"{name}: {', '.join(facts)}"


def _bars(name: str, own: Summary) -> Iterator[str]:
    if not (found := cells(own)):
        return
    yield f"\n{heading(name, own)}"
    most = max(count or 1 for _, count in found)
    rows = [(f"  {text[:40]}", THIN if count is None else f"{count:,}") for text, count in found]
    for row, (_, count) in zip(list(_aligned(rows))[1:], found, strict=True):
        yield f"{row}  {'#' * round(BAR * (count or 0) / most)}".rstrip()


def correlations(found: dict[str, dict[str, float | None]]) -> list[list[str]]:
    """A table with its header, or nothing."""
    if len(found) > MOST_IN_MATRIX:
        pairs = [(a, b, r) for a in found for b, r in found[a].items() if a < b and r is not None]
        strongest = sorted(pairs, key=lambda pair: -abs(pair[2]))[:MOST_PAIRS]
        rows = ([f"{a} and {b}", f"{r:.2f}"] for a, b, r in strongest)
        return [["Strongest correlations", ""], *rows]
    header = ["Correlations", *(f"({place})" for place in range(1, len(found) + 1))]
    matrix = (
        [
            f"({place}) {name}",
            *(THIN if (r := own.get(other, 1)) is None else f"{r:.2f}" for other in found),
        ]
        for place, (name, own) in enumerate(found.items(), 1)
    )
    return [header, *matrix] if found else []


def _aligned(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    """After an empty line: names to the left, and figures to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    yield ""
    for name, *figures in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, figures, widths)]).rstrip()
