"""What an audit found. An attack that fails proves nothing, so no verdict says "private"."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from covey.core.wire import Array

FORMAT = 1
Verdict = Literal["claim refuted", "leak found", "inconclusive", "no leak found"]
WORST_FIRST: tuple[Verdict, ...] = ("claim refuted", "leak found", "inconclusive", "no leak found")
Attack = Literal["inversion", "membership", "canaries"]
# A control is meant to leak, and a variant has another ε than the job. Neither judges the job.
Role = Literal["job", "control", "variant"]


@dataclass(frozen=True)
class Finding:
    attack: Attack
    against: str
    result: str
    verdict: Verdict
    figures: dict[str, Any]
    role: Role = "job"


@dataclass(frozen=True)
class Picture:
    """The best guess, its nearest true row and the mean.

    Each is [height, width, channels] from 0 to 1, or a text for each of `columns`.
    """

    title: str
    recovered: bool
    guess: Array
    truth: Array
    mean: Array
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Evasion:
    """The trained model's score on held-out rows: as they are, and nudged by each attack."""

    radius: float
    unit: str
    rows: int
    score: Literal["accuracy", "loss"]
    clean: float
    fgsm: float
    pgd: float


@dataclass(frozen=True)
class Audit:
    claim: dict[str, Any] | None  # the job's ε, δ and unit
    findings: list[Finding]
    notes: list[str]
    pictures: list[Picture] = field(repr=False)
    evasion: Evasion | None = None  # no leak, so it has no part in the verdict

    @property
    def verdict(self) -> Verdict:
        return min((f.verdict for f in self.findings if f.role == "job"), key=WORST_FIRST.index)

    @property
    def refuted(self) -> bool:
        return self.verdict == "claim refuted"

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "simulation": True,
            "verdict": self.verdict,
            "claim": self.claim,
            "findings": [asdict(finding) for finding in self.findings],
            "evasion": self.evasion and asdict(self.evasion),
            "notes": self.notes,
        }


def judge(leaks: bool, control_leaks: bool = False) -> Verdict:
    return "leak found" if leaks else "no leak found" if control_leaks else "inconclusive"
