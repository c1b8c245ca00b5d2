"""An audit's findings as a page, with pictures of what was recovered."""

from markupsafe import Markup

from covey.report.audit_pictures import figure
from covey.report.story import Section, Table, story
from covey.trust.audit.findings import Attack, Audit, Evasion, Finding

MARK = "<!-- Written by covey audit, which may replace it. -->"
HEADER = ("Attack", "Against", "Result", "Verdict")
LEGEND = "Intervals and bounds are at 95%. A verdict in brackets is of a variant of the job."
SIMULATION = "This is a simulation. An attack that finds no leak does not show that there is none."
METHODS: dict[Attack, tuple[str, str]] = {
    "inversion": (
        "Gradient inversion",
        """The attacker sees the first round, and knows the model, the labels and each column's
        range, mean and spread. It divides the first Linear layer's update by its bias's (analytic),
        and searches for rows whose gradient points the same way (optimised). A row is recovered if
        a guess is at least twice as near to it as the data's mean is, and far nearer to it than to
        any other row. Any guess resembles some row, so a likeness alone is no leak. Errors are root
        mean squares, of pixels or of scaled columns. The control is one row's update.""",
    ),
    "membership": (
        "Membership inference",
        """The attacker has the trained model, and calls a row a member if its loss is lower than
        that of 99% of the rows held out. The calibrated attack first subtracts the loss under a
        model that never saw the row. The result is the share of members found, with a 95% interval.
        It is a leak if luck would find so many less than once in 1,000 audits. The control is a
        model that has memorised some of the same rows.""",
    ),
    "canaries": (
        "Canaries",
        """Each canary joins on the toss of a coin, and pulls on a weight of its own in a probe
        model, through the job's clipping, noise and sums. The attacker sees every round's total and
        guesses which joined. The result is a lower bound on ε at 95% confidence. A claim is refuted
        only if the bound exceeds it at 99.9% confidence. The control has no clipping or noise, and
        shows the most that so many canaries can prove.""",
    ),
}
EVASION = """The attacker has the trained model, and nudges each held-out row to raise its loss: in
one signed gradient step (FGSM), or in 20 smaller ones (PGD). A stronger attack may do more harm."""


def lines(audit: Audit) -> list[tuple[str, str, str, str]]:
    return [(f.attack, f.against, f.result, _verdict(f)) for f in audit.findings]


def headline(audit: Audit) -> str:
    claim = "no ε"
    if audit.claim:
        claim = "ε = {epsilon:g}, δ = {delta:g} for each {unit}".format(**audit.claim)
    deciding = [f.attack for f in audit.findings if f.role == "job" and f.verdict == audit.verdict]
    by = "" if audit.verdict == "no leak found" else f" ({', '.join(dict.fromkeys(deciding))})"
    return f"Verdict: {audit.verdict}{by}. The job claims {claim}."


def evasion_in_words(found: Evasion) -> str:
    spec = ".1%" if found.score == "accuracy" else ".3g"
    return (
        f"Evasion: {found.score} on {found.rows:,} held-out rows is {found.clean:{spec}}, "
        f"{found.fgsm:{spec}} under FGSM and {found.pgd:{spec}} under PGD, which move a row by up "
        f"to {found.radius:.3g} {found.unit}. trust.adversarial trains against them."
    )


def audit_page(audit: Audit) -> str:
    sections = [
        Section("Findings", [LEGEND, *audit.notes], [Table("", HEADER, lines(audit), True)])
    ]
    for attack, (title, method) in METHODS.items():
        panels = [_methods(audit.findings), *map(figure, audit.pictures)]
        sections.append(Section(title, [method], panels if attack == "inversion" else ()))
    if audit.evasion:
        sections.append(Section("Evasion", [evasion_in_words(audit.evasion), EVASION]))
    warning = "This page shows real rows. Guard it as you do the data."
    return story(
        "Privacy audit", sections, [headline(audit), SIMULATION], (), warning, Markup(MARK)
    )


def _verdict(finding: Finding) -> str:
    if finding.role == "control":
        return "control leaks" if finding.verdict == "leak found" else "control failed"
    return f"({finding.verdict})" if finding.role == "variant" else finding.verdict


def _methods(findings: list[Finding]) -> Table:
    rows = [
        (
            f.against,
            method,
            found["recovered"],
            f"{found['error']:.3g}",
            f"{found['mean_error']:.3g}",
        )
        for f in findings
        for method in ("analytic", "optimised")
        if (found := f.figures.get(method))
    ]
    header = ("Against", "Method", "Rows recovered", "Best error", "The mean's error")
    return Table("", header, rows, True)
