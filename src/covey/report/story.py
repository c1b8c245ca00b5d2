"""A page that loads nothing and runs nothing. Its template escapes all text."""

from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Template
from markupsafe import Markup


class Chart(NamedTuple):
    title: str
    svg: Markup
    legend: Sequence[str] = ()


class Table(NamedTuple):
    title: str
    header: Sequence[object]
    rows: Sequence[Sequence[object]]
    wide: bool = False  # it takes the whole width of the page


class Points(NamedTuple):
    title: str
    points: Sequence[str]


class Code(NamedTuple):
    title: str
    text: str


Panel = Chart | Table | Points | Code


class Section(NamedTuple):
    title: str
    words: Sequence[str] = ()
    panels: Sequence[Panel] = ()

    @property
    def is_wide(self) -> bool:
        """Or it shares a row with its neighbour."""
        return len(self.panels) != 1 or any(isinstance(p, Table) and p.wide for p in self.panels)


class Tile(NamedTuple):
    """A figure at the head of the page."""

    value: str
    name: str


def story(
    title: str,
    sections: Iterable[Section],
    lead: Sequence[str] = (),
    tiles: Sequence[Tile] = (),
    alert: str = "",
    mark: str = "",
) -> str:
    """`mark` is put in the source, for a program to find."""
    return _template().render(
        title=title, sections=sections, lead=lead, tiles=tiles, alert=alert, mark=mark
    )


@cache
def _template() -> Template:
    folder = files(__package__) / "templates"
    source, style = ((folder / f"story.{kind}").read_text("utf-8") for kind in ("html", "css"))
    template: Template = Template(source, autoescape=True, trim_blocks=True)
    template.globals["style"] = Markup(style)
    return template
