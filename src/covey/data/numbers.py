"""Numbers as people write them: either decimal mark, grouped digits, currency and per cent."""

import re

import polars as pl

# Each stands for a missing number, as do spreadsheets' errors in any language.
NOTHING = (
    r"^(?i:|none|nat|-+|–|—|\.|[+-]?nan|[nk]\.\s?a\.?|\\n|<na>|\((?:null|blank)\)"
    r"|#n[./]?[abdv]|#[¡¿]?\pL[\pL/0]*[!?])$"
)
SIGN = r"(?:US|CA?|AU?|NZ|HK|S|R|MX)?\p{Sc}|元|円|zł"
CODE = "USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|HKD|SGD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR"
WORD = rf"{CODE}|kr\.?|Kč|Ft|Rs\.?"  # set off by a space, or CAD1 would be money
CURRENCY = rf"\s*(?:{SIGN})\s*|^(?:{WORD})\s+|\s+(?:{WORD})$"
GROUPS = {".": "[, ']", ",": "[. ']"}  # by decimal mark
PLAIN = r"[-+.,0-9eE]*"
TWO_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is about one, or about a thousand


def cast(texts: pl.Series) -> pl.Series | None:
    """The quick way, for a column of plain numbers. None if some text needs a closer look."""
    head = [text for text in texts.head(100).to_list() if text is not None]
    if not re.fullmatch(PLAIN, "".join(head)):
        return None
    proofs = "".join(text for text in head if not TWO_WAYS.fullmatch(text))
    if ("," in proofs or "." not in proofs) and texts.str.contains(".", literal=True).any():
        return None
    if "," in proofs:
        texts = texts.str.replace(",", ".", literal=True)
    values = texts.cast(pl.Float64, strict=False)
    return values if values.count() == texts.count() and not values.is_nan().any() else None


def parse(texts: pl.Series, decimal: str) -> pl.Series:
    """Float64, null where a text is no number."""
    texts = _plain(texts)
    digits = texts.str.replace_all(f"{GROUPS[decimal]}|%", "").str.replace(",", ".", literal=True)
    valid = texts.str.contains(_pattern(decimal)).fill_null(False)
    scale = 1 + 99 * texts.str.ends_with("%").cast(pl.Float64)
    return (digits.cast(pl.Float64, strict=False) / scale).set(~valid, None)


def proven_marks(texts: pl.Series) -> set[str]:
    """The decimal marks that some number needs, if most texts with a mark are numbers."""
    marked = _plain(texts.filter(texts.str.contains("[.,]")))
    point, comma = (marked.str.contains(_pattern(mark)) for mark in ".,")
    if 2 * (point | comma).sum() <= len(marked):
        return set()
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


def _pattern(decimal: str) -> str:
    group = GROUPS[decimal]
    thousands, lakhs = rf"[1-9]\d{{0,2}}({group}\d{{3}})+", r"[1-9]\d?(,\d\d)+,\d{3}"
    whole = rf"\d+|{thousands}|{lakhs}" if decimal == "." else rf"\d+|{thousands}"
    digits = rf"({whole})([{decimal}]\d*)?|[{decimal}]\d+"
    return rf"^[+-]?(({digits})([eE][+-]?\d+)?( ?%)?|(?i:inf(inity)?))$"


def _plain(texts: pl.Series) -> pl.Series:
    texts = texts.str.replace_all("[²³¹½¼¾]", "?")  # NFKC would make 102 of 10²
    texts = texts.str.normalize("NFKC").str.replace_many({"−": "-", "’": "'"})
    # As accounts have them: a dash for no money, and brackets or a minus behind for a debt.
    texts = texts.str.replace(r"^\p{Sc}\s*-$|^-\s*\p{Sc}$", "0").str.replace_all(CURRENCY, "")
    return texts.str.replace(r"^\((\d.*)\)$|^(\d.*[.,]\d+)-$", "-$1$2")


def currencies(texts: pl.Series) -> list[str]:
    return (
        texts.str.extract(f"({CURRENCY})").str.strip_chars().drop_nulls().unique().sort().to_list()
    )
