"""Dates as people write them, as days since 1970. A time with an offset counts in UTC."""

import polars as pl

MICROSECONDS_A_DAY = 86_400e6
# How each name starts in English, German, French, Spanish, Italian, Portuguese and Dutch.
STARTS = (
    *("jan jän ene gen", "feb fév fev", "mar mär mrz mrt maa", "apr avr abr", "may mai mag mei"),
    *("jun juin giu", "jul juil lug", "aug aoû ago", "sep set", "oct okt ott out", "nov"),
    "dec dez déc dic",
)
MONTHS = {start: str(n) for n, starts in enumerate(STARTS, 1) for start in starts.split()}
TIME = (  # SAS joins it with a colon, and Oracle parts it with dots
    r"(?:[ t,:]+(?<hour>\d\d?)[:.](?<minute>\d\d)(?:[:.](?<second>\d\d(?:\.\d+)?))?"
    r" ?(?<half>[ap]m)? ?(?:z|(?<sign>[+-])(?<hours>\d\d):?(?<minutes>\d\d)?)? ?(?:utc|gmt)?)?"
)
NAME = rf"(?<month>{'|'.join(MONTHS)})[a-zäçéû]*\.?"
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
YEAR = r"(?<year>\d{4}|\d\d)"
SPELLINGS = (
    r"(?<year>\d{4})[-/.年년] ?(?<month>\d\d?)[-/.月월] ?(?<day>\d\d?)[日일.]?",
    rf"(?<year>\d{{4}})[- /]{NAME}[- /](?<day>\d\d?)",
    rf"(?<day>\d\d?)(?:st|nd|rd|th|er|\.| de)?[- /]?{NAME}(?:,| de)?[- /]?{YEAR}",
    rf"{NAME}[- /](?<day>\d\d?)(?:st|nd|rd|th)?,?[- /]{YEAR}",
    r"(?<day>\d\d?)\. ?(?<month>\d\d?)\. ?(?<year>\d{4})",
    r"(?<day>\d\d)\.(?<month>\d\d)\.(?<year>\d\d)",
)
DAY_FIRST = rf"(?<day>\d\d?)[-/](?<month>\d\d?)[-/]{YEAR}"
MONTH_FIRST = rf"(?<month>\d\d?)[-/](?<day>\d\d?)[-/]{YEAR}"
# Every date must match: under differential privacy, another row's match must not decide for it.
MAYBE = (
    r"\d[-/.年년]\s*\d\d?[-/.月월]\s*\d"
    rf"|(?is:({'|'.join(MONTHS)}).*\d\d|\d{{4}}[-/\s]+({'|'.join(MONTHS)}))"
)
EXCEL_1970, EXCEL_2100 = 25_569, 73_051


def parse(texts: pl.Series, day_first: bool) -> pl.Series:
    """Float64, null where a text is no date."""
    text = pl.col("text").str.to_lowercase().str.replace_all(r"\s+", " ")
    patterns = [
        f"^{WEEKDAY}{date}{TIME}$".replace(r"\d", "[0-9]")  # other scripts' digits do not cast
        for date in (*SPELLINGS, DAY_FIRST if day_first else MONTH_FIRST)
    ]
    distinct = texts.drop_nulls().unique().to_frame("text").with_columns(plain=text)
    plain = pl.col("plain")
    days = [
        distinct.filter(plain.str.contains(pattern))
        .with_columns(parts=plain.str.extract_groups(pattern))
        .unnest("parts")
        .select("text", days=_days())
        for pattern in patterns
        if distinct.select(plain.str.contains(pattern).any()).item()
    ]
    if not days:
        return pl.Series([None] * len(texts), dtype=pl.Float64)
    known = pl.concat(days).unique("text")
    return texts.replace_strict(known["text"], known["days"], default=None, return_dtype=pl.Float64)


def from_typed(cells: pl.Series) -> pl.Series:
    return cells.dt.timestamp("us") / MICROSECONDS_A_DAY


def from_digits(texts: pl.Series) -> pl.Series:
    """As in 20240131, or a spreadsheet's 45322. A smaller count may start from another year."""
    days = from_typed(texts.str.extract(r"^(\d{8})$").str.to_date("%Y%m%d", strict=False))
    serial = texts.str.extract(r"^([0-9]{5}(?:\.[0-9]+)?)$").cast(pl.Float64)
    outside = ~serial.is_between(EXCEL_1970, EXCEL_2100).fill_null(False)
    return days.fill_null((serial - EXCEL_1970).set(outside, None))


def _days() -> pl.Expr:
    def number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Float64).fill_null(0)

    year = pl.col("year").cast(pl.Int32)
    century = pl.when(pl.col("year").str.len_chars() == 4).then(0).when(year < 69).then(2000)
    month = pl.col("month").replace(MONTHS)
    date = pl.format("{}-{}-{}", year + century.otherwise(1900), month, pl.col("day"))
    hour = (
        pl.when(pl.col("half").is_null())
        .then(number("hour"))
        .otherwise(number("hour") % 12 + 12 * (pl.col("half") == "pm"))
    )
    offset = (number("hours") * 60 + number("minutes")) * (
        pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    )
    seconds = (hour * 60 + number("minute") - offset) * 60 + number("second")
    midnight = date.str.to_date("%Y-%m-%d", strict=False).dt.timestamp("us")
    return (midnight + seconds * 1e6) / MICROSECONDS_A_DAY
