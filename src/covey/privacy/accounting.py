"""Composition and calibration, by dp-accounting's privacy loss distributions.

Neighbouring data sets differ by one unit, added or removed. Noise on a fine grid is accounted as
Gaussian: a discrete Gaussian whose deviation is many steps, or a sum of such, is a rounded Gaussian
to within far less than any δ (Peikert 2010; Kairouz et al. 2021).
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

RESOLUTION = 2.5e-4  # of the privacy loss, relative to ε; it is always rounded pessimistically
LEAST_SAMPLED = 0.25  # multiplier; less is very slow to account, and a tiny rate could allow none


class Releases(NamedTuple):
    """`times` sums of secret Poisson samples, under noise of `multiplier` × the sensitivity."""

    multiplier: float
    times: int = 1
    rate: float = 1.0


@lru_cache(maxsize=64)
def gaussian_multiplier(epsilon: float, delta: float) -> float:
    """For a single release."""
    import dp_accounting  # it takes most of a second

    return float(dp_accounting.get_sigma_gaussian(epsilon, delta)) * (1 + 1e-9)


def epsilon_of(releases: Sequence[Releases], delta: float, about: float = 1.0) -> float:
    """`about` is the rough size of the answer."""
    import dp_accounting

    releases = [release for release in releases if release.times]
    if all(release.rate == 1 for release in releases):
        precision = sum(release.times / release.multiplier**2 for release in releases)
        return (
            float(dp_accounting.get_epsilon_gaussian(precision**-0.5, delta)) if releases else 0.0
        )
    return float(_accountant(about).compose(_event(releases)).get_epsilon(delta))


@lru_cache(maxsize=64)
def calibrate(
    epsilon: float, delta: float, others: tuple[Releases, ...], times: int, rate: float
) -> float:
    """The least multiplier for `times` releases at `rate` that, with the others, spends ε."""
    import dp_accounting

    left = gaussian_multiplier(epsilon, delta) ** -2 - sum(
        r.times / r.multiplier**2 for r in others
    )
    unsampled = float((times / left) ** 0.5)
    if rate == 1:
        return unsampled
    # Halving from above keeps away from tiny multipliers, which are slow to account.
    high = max(unsampled * 1.01, LEAST_SAMPLED)
    while True:
        low = max(high / 2, LEAST_SAMPLED)
        if epsilon_of([*others, Releases(low, times, rate)], delta, epsilon) >= epsilon:
            break
        if low == LEAST_SAMPLED:
            return low
        high = low
    found = dp_accounting.calibrate_dp_mechanism(
        lambda: _accountant(epsilon),
        lambda multiplier: _event([*others, Releases(multiplier, times, rate)]),
        epsilon,
        delta,
        dp_accounting.ExplicitBracketInterval(low, high),
        tol=high * 1e-3,
    )
    return float(found)


def _accountant(about: float) -> Any:
    from dp_accounting import pld

    return pld.PLDAccountant(value_discretization_interval=RESOLUTION * about)


def _event(releases: Sequence[Releases]) -> Any:
    import dp_accounting as dp

    events = []
    for multiplier, times, rate in releases:
        once = dp.GaussianDpEvent(multiplier)
        events.append(
            dp.SelfComposedDpEvent(
                once if rate == 1 else dp.PoissonSampledDpEvent(rate, once), times
            )
        )
    return dp.ComposedDpEvent(events)
