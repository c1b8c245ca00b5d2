"""When two spellings mean the same column or the same category."""

import re
import unicodedata

MAX_BYTES = 256  # of a name or category, as sites compare them


def tidy(text: str) -> str:
    """The spelling that is kept and shown."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())
    return text.encode()[:MAX_BYTES].decode(errors="ignore").rstrip()


def column_key(name: str) -> str:
    """`Heart Rate`, `heart_rate` and `HeartRate` are one column."""
    return re.sub(r"(?<=\w)-(?=\w)|[\s_\ufeff]", "", _fold(tidy(name)).casefold())


def category_key(text: str, match_case: bool) -> str:
    """`Yes` is `yes`, and `1.0` is `1`. Leading zeros count, as they do in codes."""
    key = re.sub(r"^(-?\d+)[.,]0+$", r"\1", _fold(tidy(text)))
    return key if match_case else key.casefold()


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


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text)
