"""Reads a TOML file that a person wrote, perhaps in Notepad or by pasting from a page."""

import itertools
import re
import tomllib
from pathlib import Path
from typing import Any

from covey.core.errors import UserError

MAX_BYTES = 1 << 22
MAX_DEPTH = 32  # of brackets, and of a dotted key, which takes the parser quadratic time
# An unclosed string is one token too, so that no text is scanned twice.
TOKEN = re.compile(
    r'''(?P<kept>\#.*|"""(?s:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|\'\'\'(?s:.)*?(?:'{3,5}|\Z)|'[^'\n]*'?)
    |(?P<basic>"(?:\\.|[^"\\\n])*+"?)
    |[“”„](?P<curly>[^“”"\n]*+)[“”"]?|[‘’](?P<single>[^‘’'\n]*+)[‘’']?
    |(?P<space>[\xa0\u202f\u3000])''',
    re.VERBOSE,
)
ESCAPES = r'(?:[^\\]|\\[btnfr"\\]|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8})*+'  # that TOML allows
SURELY_ESCAPES = r'(?:[^\\]|\\["\\]|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8})*+'


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES >> 20} MB, too large to hold settings.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a TOML file.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if _depth(TOKEN.sub("", text)) > MAX_DEPTH:
        raise UserError(f"{path} nests over {MAX_DEPTH} levels deep. Close each bracket.")
    try:
        return tomllib.loads(TOKEN.sub(_as_meant, text))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.{_quote_line(text, error)}") from None


def _depth(bare: str) -> int:
    """Of a text without its strings and comments."""
    steps = (1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", bare))
    dots = (piece.count(".") + 1 for piece in re.split(r"[=,\n]", bare))
    return max(itertools.chain(itertools.accumulate(steps), dots))


def _as_meant(token: re.Match[str]) -> str:
    """Valid TOML keeps its meaning, but for a tab or line break in what is plainly a path."""
    match token.lastgroup:
        case "space":
            return " "
        case "basic" | "curly" | "single" if kind := token.lastgroup:
            text = token[0] if kind == "basic" else f'"{token[kind]}"'
            if re.fullmatch(SURELY_ESCAPES, text):
                return text
            before = token.string[max(token.start() - 20, 0) : token.start()]
            is_path = re.search(r'(\.\w{2,7}|\*)"$', text) or re.search(r"start_from *= *$", before)
            if is_path or not re.fullmatch(ESCAPES, text):
                return text.replace("\\", "\\\\")
            return text
    return token[0]


def _quote_line(text: str, error: Exception) -> str:
    """`repr` shows what an editor hides."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return " Close each quote and bracket."
    line = text.split("\n")[int(place[1]) - 1]
    return (
        f" The line is {line[:100]!r}. Write each key once, as key = value; text needs quotes, "
        "a number has a decimal point, true and false are lower case, and no path ends in \\."
    )
