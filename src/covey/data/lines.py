"""Turns text in an older encoding into UTF-8: a whole file at once, or a line at a time."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from functools import lru_cache

import charset_normalizer

WORDS = 20  # that an encoding is judged by
WHOLE = {"gb2312": "gbk"}  # its everyday part tells it apart: unlike GBK, that cannot decode "Köln"


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def likeliest(data: bytes, encodings: Sequence[str]) -> str:
    """By the first words beyond ASCII, which a table's digits would otherwise drown."""
    runs = itertools.islice(re.finditer(rb"[\x80-\xff][A-Za-z\x80-\xff]*", data), 10_000)
    words = dict.fromkeys(
        re.split(rb"[^A-Za-z]", data[max(run.start() - 12, 0) : run.start()])[-1] + run[0][:200]
        for run in runs
    )
    return _judged(b" ".join(itertools.islice(words, WORDS)), tuple(encodings))


def as_utf8(data: bytes, encodings: Sequence[str]) -> tuple[bytes, int]:
    """No row's bytes change how another is read. Also counts the lines that were not UTF-8."""
    if is_utf8(data):
        return data, 0
    lines = data.splitlines()
    others = [place for place, line in enumerate(lines) if not is_utf8(line)]
    for place in others:
        lines[place] = _recoded(lines[place], encodings)
    return b"\n".join(lines), len(others)


@lru_cache(maxsize=1 << 12)  # lines repeat their words
def _judged(words: bytes, encodings: tuple[str, ...]) -> str:
    found = charset_normalizer.from_bytes(
        words, cp_isolation=list(encodings), threshold=100, preemptive_behaviour=False
    ).best()
    return WHOLE.get(found.encoding, found.encoding) if found else encodings[-1]


def _recoded(line: bytes, encodings: Sequence[str]) -> bytes:
    encoding = likeliest(line, encodings) if len(encodings) > 1 else encodings[0]
    with contextlib.suppress(ValueError):
        recoded = line.decode(encoding).encode()
        # The job picks the encoding, and some could make a quote or a second row of a letter.
        if all(recoded.count(mark) == line.count(mark) for mark in b'\n\r",;\t'):
            return recoded
    return line.decode(errors="replace").encode()
