"""Reads a TOML file that a person wrote."""

import re
import tomllib
from pathlib import Path
from typing import Any

from covey.core.errors import UserError

MAX_BYTES = 1 << 22


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES >> 20} MB, too large to hold settings.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a TOML file.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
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
        "text needs straight quotes, and paths need /."
    )
