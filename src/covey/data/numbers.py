"""Numbers as people write them: either decimal mark, grouped digits, currency and per cent."""

from collections.abc import Iterable

import polars as pl

NOTHING = r"^(?i:|none|-+|–|—|\.|nan|#[a-z/0]+[!?])$"  # stands for a missing number
CURRENCY = r"\s*[$€£¥₹]\s*"


def _pattern(decimal: str) -> str:
    group = "[. ']" if decimal == "," else "[, ']"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return rf"^[+-]?({whole}(\{decimal}\d*)?|\{decimal}\d+)([eE][+-]?\d+)?( ?%)?$".replace(
        r"\,", ","
    )


def _plain(texts: pl.Series) -> pl.Series:
    texts = texts.str.normalize("NFKC").str.replace_all(CURRENCY, "")
    return texts.str.replace_many({"−": "-", "’": "'"})


def parse(texts: pl.Series, decimal: str) -> pl.Series:
    """Float64, null where a text is no number."""
    if decimal == "." and (quick := texts.cast(pl.Float64, strict=False)).null_count() == (
        texts.null_count()
    ):
        return quick
    texts = _plain(texts)
    digits = texts.str.replace_all("[. '%]" if decimal == "," else "[, '%]", "")
    numbers = digits.str.replace(",", ".").cast(pl.Float64, strict=False)
    percent = texts.str.ends_with("%").cast(pl.Float64)
    valid = texts.str.contains(_pattern(decimal)) | texts.str.contains("^[+-]?(?i:inf|infinity)$")
    return (numbers / (1 + 99 * percent)).set(~valid.fill_null(False), None)


def evidence(columns: Iterable[pl.Series]) -> tuple[set[str], str | None]:
    """The decimal marks that columns of numbers prove, and a value like 1,234 that proves none."""
    marks, doubtful = set(), None
    for texts in columns:
        marked = _plain(texts.filter(texts.str.contains("[.,]")).unique(maintain_order=True))
        point, comma = (marked.str.contains(_pattern(mark)) for mark in ".,")
        if len(marked) and 2 * (point | comma).sum() > len(marked):
            marks |= {
                mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()
            }
            if (both := point & comma).any():
                doubtful = marked.filter(both)[0]
    return marks, doubtful
