"""Charts as inline SVG, which the page's own style sheet colours. Users' text stays text."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pygal
from markupsafe import Markup
from pygal.etree import etree
from pygal.style import Style

from covey.report.story import Chart
from covey.report.units import figure

WIDTH, HEIGHT, BAR = 440, 230, 26  # so that the text can still be read on a phone
MOST_POINTS, MOST_DOTS, MOST_BARS, LABELS = 400, 30, 24, 5
LONGEST_NAME, LABEL_ROOM = 26, 45  # characters
# pygal lays text out as if it were of fixed width, and the page's is narrower.
STYLE = Style(label_font_size=11, major_label_font_size=11, value_font_size=12, title_font_size=12)
LARGEST = 1e100  # pygal's axes overflow near the end of the floats
Pair = tuple[float, float]


class Mark(NamedTuple):
    x: float  # above zero, since its axis is logarithmic
    y: float
    spread: float
    label: str


def lines(
    title: str,
    across: Sequence[object],
    series: Mapping[str, Sequence[Any]],
    below: str = "",
    band: Mapping[str, Sequence[Sequence[Any]]] | None = None,
) -> Chart:
    """None is a gap. A long series is thinned evenly, and keeps its last point.

    `band` has a name and its two edges, which are drawn faintly after two series.
    """
    places = range(len(across) - 1, -1, -math.ceil(len(across) / MOST_POINTS))[::-1]
    fitting = min(LABELS, LABEL_ROOM // (len(str(across[-1])) + 3))
    labelled = places[:: -math.ceil(len(places) / fitting)]
    counts = all(isinstance(value, int) for values in series.values() for value in values)
    chart = pygal.Line(
        x_title=below or None,
        x_labels=[str(across[place]) if place in labelled else "" for place in places],
        x_labels_major=[str(across[place]) for place in labelled],
        show_minor_x_labels=False,
        show_dots=len(places) <= MOST_DOTS,
        dots_size=2.5,
        include_x_axis=counts,
        order_min=0 if counts else None,
    )
    for name, values in series.items():
        chart.add(name, [_finite(values[place]) for place in places])
    for edge in (edge for edges in (band or {}).values() for edge in edges):
        chart.add("", [_finite(edge[place]) for place in places], show_dots=False)
    names = [*series, *(band or ())]
    return _inline(title, chart, names if len(names) > 1 else (), classes=["banded"] * bool(band))


def bars(
    title: str,
    values: Mapping[str, float | None],
    spell: Callable[[float], str] = figure,
    rivals: Collection[str] = (),
) -> Chart:
    """In the order given, each with its value. `rivals` are grey."""
    shown = [(name, _finite(value)) for name, value in values.items()][:MOST_BARS][::-1]
    ends = [0.0, *(value for _, value in shown if value)]
    room = (max(ends) - min(ends) or 1) / 3.5  # for a value beside its bar
    chart = pygal.HorizontalBar(
        x_labels=[_shortened(name) for name, _ in shown],
        range=(min(ends) - room * (min(ends) < 0), max(ends) + room),
        show_x_labels=False,
        show_y_guides=False,
        print_values=True,
        print_values_position="top",
        formatter=spell,
    )
    chart.add("", [{"value": v, "node": {"class": "rival" * (n in rivals)}} for n, v in shown])
    if len(values) > MOST_BARS:
        title += f" ({MOST_BARS} of {len(values):,})"
    return _inline(title, chart, height=BAR * len(shown) + 16, margin=8)


def largest(title: str, values: Mapping[str, float]) -> Chart:
    """Bars, of the values that lie farthest from zero."""
    names = sorted(values, key=lambda name: -abs(_finite(values[name]) or 0))
    return bars(title, {name: values[name] for name in names})


def scatter(title: str, marks: Sequence[Mark], below: str, level: float | None = None) -> Chart:
    """`level` is a line to compare the marks with."""
    xs = [math.log10(mark.x) for mark in marks]
    ys = [mark.y + sign * mark.spread for mark in marks for sign in (-1, 1)]
    across, up = _padded(xs), _padded(ys if level is None else [*ys, level])
    chart = pygal.XY(
        x_title=f"{below}, on a log scale",
        xrange=across,
        range=up,
        x_labels=[{"value": math.log10(x), "label": figure(x)} for x in _round_values(*across)],
        print_labels=True,
        dots_size=4,
    )
    points: list[dict[str, Any]] = []
    for x, mark in sorted(zip(xs, marks, strict=True)):
        points.append({"value": (x, mark.y), "label": ""})
        first = next(p for p in points if _crowds(p["value"], (x, mark.y), across, up))
        first["label"] = f"{first['label']} {mark.label}".strip()
    chart.add("", points, stroke=False)
    chart.add("", [(x, level) for x in across if level is not None], show_dots=False)
    for x, mark in zip(xs, marks, strict=True):
        if mark.spread:
            chart.add("", [(x, mark.y - mark.spread), (x, mark.y + mark.spread)], show_dots=False)
    return _inline(title, chart, classes=["xy"])


def _round_values(low: float, high: float) -> list[float]:
    """A few of 1, 2 and 5 times a power of ten, whose logarithms lie between these."""
    powers = range(math.floor(low), math.ceil(high))
    every = [times * 10.0**power for power in powers for times in (1, 2, 5)]
    inside = [x for x in every if low <= math.log10(x) <= high] or [10 ** ((low + high) / 2)]
    return inside[:: math.ceil(len(inside) / LABELS)]


def _crowds(one: Pair, other: Pair, *axes: Pair) -> bool:
    """Whether two points are too near for a label each."""
    gaps = zip(one, other, axes, strict=True)
    return all(abs(a - b) < (high - low) / 12 for a, b, (low, high) in gaps)


def _padded(values: Sequence[float]) -> Pair:
    room = max(max(values) - min(values), 1e-3) / 8
    return min(values) - room, max(values) + room


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and abs(value) < LARGEST else None


def _shortened(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"


def _inline(title: str, chart: Any, legend: Sequence[str] = (), **look: Any) -> Chart:
    """Without pygal's styles, scripts, date and random id, so that a run always gets one page."""
    usual = {"width": WIDTH, "height": HEIGHT, "margin": 12, "margin_right": 24, "max_scale": 6}
    tree = chart.render_tree(
        **usual | look,
        style=STYLE,
        css=[],
        js=[],
        no_prefix=True,
        show_legend=False,
        truncate_label=-1,
        value_formatter=figure,
    )
    for parent in list(tree.iter()):
        for part in [p for p in parent if p.tag in ("defs", "desc", "title", etree.Comment)]:
            parent.remove(part)
    for value in tree.iterfind(".//text[@class='value']"):  # pygal centres it on its bar's end
        value.set("text-anchor", "end" if value.text.startswith("-") else "start")
    del tree.attrib["id"]
    tree.attrib.update({"role": "img", "aria-label": title})
    return Chart(title, Markup(etree.tostring(tree, encoding="unicode")), legend)
