"""The ways a job ends early, by who can put it right."""

import difflib
from collections.abc import Iterable, Sequence


class CoveyError(Exception):
    """An expected failure, shown without a traceback."""


class UserError(CoveyError, ValueError):
    """Bad input. The text names the cause and the remedy, may quote data, and never travels."""

    def __init__(self, text: str, public: str = "it found a fault in its own files") -> None:
        """`public` is all that a site tells the coordinator."""
        super().__init__(text)
        self.public = public


class DivergedError(UserError):
    """Numbers grew beyond use, at so many sites that the sum cannot go ahead."""


class StoppedError(CoveyError):
    """Too few sites answered. Nothing is lost, and the run can resume."""


class ProtocolError(CoveyError):
    """Another party broke a rule. The text may travel, so it holds no data."""


class SplitChangedError(UserError):
    def __init__(self) -> None:
        super().__init__(
            "Other rows are held out than when this private run began, as happens when Polars or "
            "Covey is upgraded. Going on would overspend its privacy. Go back to the versions "
            "that it began with, or start a new run.",
            public="it now holds out other rows",
        )


def require(condition: object, rule: str) -> None:
    if not condition:
        raise ProtocolError(rule)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing."""
    spellings = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def listing(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
