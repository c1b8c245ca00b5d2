"""Shamir's secret sharing (1979) of 32-byte secrets. Share i is the polynomial at i + 1."""

import math
import secrets
from collections.abc import Sequence

from covey.core.errors import require
from covey.crypto.keys import KEY_BYTES

PRIME = 2**256 + 297  # the first above 2^256
SHARE_BYTES = 33


def split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """`count` shares, of which any `threshold` give the secret and fewer give nothing."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = []
    for x in range(1, count + 1):
        value = 0
        for coefficient in coefficients:
            value = value * x + coefficient  # x is small, so reducing once is cheaper
        shares.append((value % PRIME).to_bytes(SHARE_BYTES))
    return shares


class Combiner:
    """Recovers any number of secrets from the shares of the same holders."""

    def __init__(self, holders: Sequence[int]) -> None:
        points = [holder + 1 for holder in holders]
        self._weights = [
            math.prod(other for other in points if other != x)
            * pow(math.prod(other - x for other in points if other != x), -1, PRIME)
            % PRIME
            for x in points
        ]

    def combine(self, shares: Sequence[bytes]) -> bytes:
        terms = zip(self._weights, shares, strict=True)
        secret = sum(weight * int.from_bytes(share) for weight, share in terms) % PRIME
        require(secret < 2**256, "the shares do not fit together")
        return secret.to_bytes(KEY_BYTES)
