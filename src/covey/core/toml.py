"""Reads a TOML file that a person wrote."""

import itertools
import re
import tomllib
from pathlib import Path
from typing import Any

from covey.core.errors import UserError

MAX_BYTES = 1 << 22
MAX_DEPTH = 32  # of brackets, and of a dotted key, which takes the parser quadratic time
LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES >> 20} MB, too large to hold settings.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a TOML file.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    steps = (1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", text))
    if max(itertools.accumulate(steps), default=0) > MAX_DEPTH or LONG_KEY.search(text):
        raise UserError(f"{path} nests over {MAX_DEPTH} levels deep. Close each bracket.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.{_quote_line(text, error)}") from None


def _quote_line(text: str, error: Exception) -> str:
    """`repr` shows what an editor hides, such as a no-break space from a web page."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return " Close each quote and bracket."
    line = text.split("\n")[int(place[1]) - 1]
    return (
        f" The line is {line[:100]!r}. Write each key once, as key = value with plain spaces; "
        "text needs straight quotes, a number has a decimal point, and a path with \\ needs "
        "'single quotes'."
    )
