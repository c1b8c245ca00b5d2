"""One-run canaries (Steinke et al. 2023), through the job's own clipping, noise and sums."""

import numpy as np

from covey.core.job import Job
from covey.core.wire import Array
from covey.learn.dense import linear_layers
from covey.trust.audit import probe, views
from covey.trust.audit.bound import Guesses, lower_bound
from covey.trust.audit.findings import Finding, Role, Verdict, judge
from covey.trust.audit.subject import Subject

CANARIES = 1024
REPORTED, REFUTING = 0.05, 0.001  # the chances that the bound, and that an accusation, is wrong
MOST_UPLOADS, MOST_SITES = 2000, 20  # beyond either, the full protocol would take minutes


def attack(subject: Subject, notes: list[str]) -> list[Finding]:
    job, delta, sites = subject.job, subject.job.privacy.delta, len(subject.nodes)
    bare = views.without_noise(job, batch=views.WHOLE_BATCH, cohort=None)
    control = _play(subject, views.varied(bare, simulation={"dropout": 0.0}), 1)
    reach = _bound(control, delta, REFUTING)
    findings = [_finding("no clipping or noise", control, delta, judge(reach > 0), "control")]
    if (claimed := job.privacy.epsilon) is None:
        rounds = min(job.rounds, -(-sites // (job.cohort or sites)))  # about a turn for each site
        guesses = _play(subject, views.without_noise(job), rounds)
        verdict = judge(_bound(guesses, delta, REFUTING) > 0, reach > 0)
        notes.append(
            "With no ε, nothing limits what the sums show of a row that stands out, as a canary "
            "does. Set privacy.epsilon to limit it."
        )
        return [*findings, _finding("the sums", guesses, delta, verdict)]
    small = sites <= MOST_SITES and sites * job.rounds <= MOST_UPLOADS
    # Only under the full protocol does each site add its noise by the code that it would deploy.
    if not (in_full := small and job.aggregation != "paillier"):
        notes.append(
            "The canaries ran without the full protocol, which would be slow here: the simulator "
            "drew the sites' shares of each sum's noise at once."
        )
    guesses = _play(subject, job, job.rounds, in_full)
    verdict = judge(False, reach > claimed)  # or even a job with no noise would pass
    if _bound(guesses, delta, REFUTING) > claimed:
        verdict = "claim refuted"
    elif verdict == "inconclusive":
        notes.append(f"At this δ the canaries can refute no ε above {reach:.1f}.")
    return [*findings, _finding(f"the claim of ε = {claimed:g}", guesses, delta, verdict)]


def guess(scores: Array, included: Array) -> list[Guesses]:
    """Three ways, fixed beforehand.

    All canaries are best under little noise, and both ends under much. The top alone serves where
    sampling may have passed over some that were included.
    """
    count, few, ranked = len(scores), len(scores) // 8, included[np.argsort(scores)]
    high = scores > np.quantile(scores, [0.25, 0.75]).mean()
    top, bottom = int(ranked[-few:].sum()), int((~ranked[:few]).sum())
    return [
        Guesses(count, count, int((high == included).sum())),
        Guesses(count, 2 * few, top + bottom),
        Guesses(count, few, top),
    ]


def _bound(ways: list[Guesses], delta: float, error: float) -> float:
    """Taking the best of several ways is paid for by sharing the error among them."""
    return max(lower_bound(guesses, delta, error / len(ways)) for guesses in ways)


def _finding(
    against: str, ways: list[Guesses], delta: float, verdict: Verdict, role: Role = "job"
) -> Finding:
    bound = _bound(ways, delta, REPORTED)
    figures = {
        "epsilon_lower_95": bound,
        "epsilon_lower_999": _bound(ways, delta, REFUTING),
        "delta": delta,
        "guesses": [guesses._asdict() for guesses in ways],
    }
    return Finding("canaries", against, f"ε ≥ {bound:.2f}", verdict, figures, role)


def _play(subject: Subject, job: Job, rounds: int, full_protocol: bool = False) -> list[Guesses]:
    # The coins come from the operating system, so that nothing in the job can depend on them.
    included = np.random.default_rng().random(CANARIES) < 0.5
    module = probe.model(CANARIES, dense=linear_layers(subject.start) is not None)
    nodes = probe.follower(job, module, included, len(subject.nodes))
    seen = views.summed(subject, job, module, nodes, rounds, full_protocol)
    return guess(seen["weight"].ravel(), included)
