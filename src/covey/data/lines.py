"""Turns a text file into lines of UTF-8: all at once, or each line by itself."""

import codecs
import contextlib
import itertools
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import charset_normalizer

from covey.core.errors import UserError
from covey.data.sheet import empty
from covey.data.text import Notice

LEGACY = {"gb2312": "GBK", "cp1252": "Windows-1252"}
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
CONTROL = rb"[\0-\x08\x0e-\x19]"
WORDS = 20  # that an encoding is judged by
WHOLE = {"gb2312": "gbk"}  # its everyday part tells it apart: unlike GBK, that cannot decode "Köln"


def decoded(path: Path, data: bytes, encoding: str | None, notice: Notice, by_row: bool) -> bytes:
    """UTF-8, in lines that each end in one line feed."""
    data, wide = data.removeprefix(codecs.BOM_UTF8), b"\0" in data[:4]
    if data.startswith(UTF16_MARKS):
        data = _recoded(path, data, "utf-32" if data.startswith(codecs.BOM_UTF32_LE) else "utf-16")
    elif by_row and not wide:
        data, mended = as_utf8(data, [encoding] if encoding else list(LEGACY))
        if mended and not encoding:
            notice(
                f"{path}: {mended:,} lines are not UTF-8, and are guessed at. Set data.encoding."
            )
    elif encoding and (wide or not _is_utf8(data)):
        data = _recoded(path, data, encoding)
    elif not _is_utf8(data):
        data = _recoded(path, data, guess := _likeliest(data, list(LEGACY)))
        name = LEGACY.get(guess, guess.upper())
        notice(f"{path} is read as {name}. If that is wrong, set data.encoding.")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not re.match(rb"[^\n\0\x1a]\n", data[-2:]):
        data = data.rstrip(b"\n\0\x1a") + b"\n"
    if re.search(CONTROL, data[:4096].partition(b"\n")[0]):
        raise _unreadable(path)
    if data.isspace():
        raise empty(path)
    return data


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _likeliest(data: bytes, encodings: Sequence[str]) -> str:
    """By the first words beyond ASCII, which a table's digits would otherwise drown."""
    runs = itertools.islice(re.finditer(rb"[\x80-\xff][A-Za-z\x80-\xff]*", data), 10_000)
    words = dict.fromkeys(
        re.split(rb"[^A-Za-z]", data[max(run.start() - 12, 0) : run.start()])[-1] + run[0][:200]
        for run in runs
    )
    return _judged(b" ".join(itertools.islice(words, WORDS)), tuple(encodings))


def as_utf8(data: bytes, encodings: Sequence[str]) -> tuple[bytes, int]:
    """No row's bytes change how another is read. Also counts the lines that were not UTF-8."""
    if _is_utf8(data):
        return data, 0
    lines = data.splitlines()
    # GBK's 女 is also valid UTF-8. The first line is no row, so it may speak for the others.
    is_read = _is_utf8 if _is_utf8(lines[0]) else bytes.isascii
    others = [place for place, line in enumerate(lines) if not is_read(line)]
    for place in others:
        lines[place] = _recoded_line(lines[place], encodings)
    return b"\n".join(lines), len(others)


def _recoded(path: Path, data: bytes, encoding: str) -> bytes:
    try:
        return data.decode(encoding).encode()
    except ValueError:
        raise _unreadable(path) from None


def _unreadable(path: Path) -> UserError:
    return UserError(
        f"{path} is not readable text. Save it as UTF-8 CSV, xlsx or Parquet, or name its "
        "encoding in data.encoding."
    )


@lru_cache(maxsize=1 << 12)  # lines repeat their words
def _judged(words: bytes, encodings: tuple[str, ...]) -> str:
    found = charset_normalizer.from_bytes(
        words, cp_isolation=list(encodings), threshold=100, preemptive_behaviour=False
    ).best()
    return WHOLE.get(found.encoding, found.encoding) if found else encodings[-1]


def _recoded_line(line: bytes, encodings: Sequence[str]) -> bytes:
    encoding = _likeliest(line, encodings) if len(encodings) > 1 else encodings[0]
    with contextlib.suppress(ValueError):
        recoded = line.decode(encoding).encode()
        # The job picks the encoding, and some could make a quote or a second row of a letter.
        if all(recoded.count(mark) == line.count(mark) for mark in b'\n\r",;\t'):
            return recoded
    return line.decode(errors="replace").encode()
