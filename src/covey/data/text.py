"""When two spellings mean the same column or the same category."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

MAX_BYTES = 256  # of a name or category, as sites compare them
INVISIBLE = dict.fromkeys(map(ord, "\0\xad\u200b\ufeff"))
# No and yes, as programs and their translations write them.
ANSWERS = (
    *(("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t"), ("0", "1"), ("nein", "ja")),
    *(("falsch", "wahr"), ("non", "oui"), ("faux", "vrai"), ("no", "sí"), ("não", "sim")),
    *(("falso", "verdadero"), ("否", "是")),
)
TRUTHS = {word: bool(truth) for pair in ANSWERS for truth, word in enumerate(pair)}

Notice = Callable[[str], None]


def tidy(text: str) -> str:
    """The spelling that is kept and shown."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(INVISIBLE).split())
    return text.encode()[:MAX_BYTES].decode(errors="ignore").rstrip()


@lru_cache(maxsize=1 << 16)  # every site asks for the same names
def column_key(name: str) -> str:
    """`Heart Rate`, `heart_rate` and `HeartRate` are one column."""
    return re.sub(r"(?<=\w)-(?=\w)|[\s_]", "", _fold(tidy(name)).casefold())


@lru_cache(maxsize=1 << 16)
def category_key(text: str, match_case: bool) -> str:
    """`Yes` is `yes`, and `1.0` is `1`. Leading zeros count, as they do in codes."""
    key = _fold(tidy(text))
    if re.fullmatch(r"[+-]?\d\.\d+[eE][+-]\d+", key):  # as NumPy saves numbers
        key = repr(float(key))
    if number := re.fullmatch(r"(?:\+|(-))?(\d+)(?:(?:\.|,(?!\d{3}$))(\d+))?", key):
        sign, whole, decimals = number.groups("")
        decimals = re.sub(r"^(\d{3})0$", r"\1", decimals)  # a workbook's reader may add this zero
        key = sign + whole + (f".{decimals}" if decimals.strip("0") else "")
    key = re.sub(r"(?<=\d{4}-\d\d-\d\d)[ T]00:00:00(\.0+)?$", "", key)  # a typed date
    return key if match_case else key.casefold()


@lru_cache(maxsize=1 << 16)
def names_an_id(name: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)
    last = words[-1].casefold() if words else ""
    person = r"(first|last|full|sur|given|family|patient|customer|client|user)?name|e?mail"
    return last in ("id", "uuid", "guid", "mrn", "ssn", "iban") or bool(
        re.fullmatch(rf"{person}|(patient|customer|client|user|row|record)id", column_key(name))
    )


def natural_order(text: str) -> tuple[float, str]:
    """Sorts numbers by value, before other texts."""
    return (float(text), "") if re.fullmatch(r"-?\d+(\.\d+)?", text) else (float("inf"), text)


def site_order(name: str) -> tuple[tuple[float, str], str]:
    return natural_order(name.casefold()), name


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text)
