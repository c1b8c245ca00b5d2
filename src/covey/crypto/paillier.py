"""Paillier's additively homomorphic encryption (1999), with noise from a table of powers.

A ciphertext is (1 + mn)·h^x modulo n². As in Damgård, Jurik and Nielsen 2010, h generates the
n-th residues of Jacobi symbol 1. Unlike there, x is longer than n, so the noise is uniform.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import gmpy2
import numpy as np

from covey.core.wire import Array
from covey.crypto import integers, noise
from covey.crypto.additive import AdditiveKey
from covey.crypto.integers import Big

WIDEST_WINDOW = 10  # about 130 MB of powers


class PublicKey(AdditiveKey):
    power = 2

    @cached_property
    def modulus(self) -> Big:
        return self.n**2

    def encrypt(self, plaintexts: Sequence[Big], uses: int) -> Array:
        """`uses` is about how many encryptions this process will make, and sizes its table."""
        window = noise.best_window(uses, WIDEST_WINDOW)
        sealed = noise.hide(plaintexts, self.noise_base, self.n, window)
        return integers.to_rows(sealed, self.width)

    def add(self, *terms: Array) -> Array:
        """Arrays of ciphertexts, element by element."""
        totals, *others = map(integers.from_rows, terms)
        for other in others:
            totals = [a * b % self.modulus for a, b in zip(totals, other, strict=True)]
        return integers.to_rows(totals, self.width).reshape(terms[0].shape)

    def combine(self, ciphertexts: Array, weights: Array) -> Array:
        """For each row of integer `weights`, the weighted sum of the plaintexts. Not re-randomised.

        Taken in falling order of weight, each term costs one product, and each drop in weight a
        short power: Σ wᵢcᵢ = Σ (wᵢ − wᵢ₊₁)(c₁ + … + cᵢ), where the weights end in zero.
        """
        terms, modulus, sums = integers.from_rows(ciphertexts), self.modulus, []
        for row in weights:
            order = np.argsort(row)[::-1]
            drops = -np.diff(row[order], append=0)
            running = total = gmpy2.mpz(1)
            for index, drop in zip(order.tolist(), drops.tolist(), strict=True):
                running = running * terms[index] % modulus
                if drop:
                    raised = running if drop == 1 else pow(running, drop, modulus)
                    total = total * raised % modulus
            sums.append(total)
        return integers.to_rows(sums, self.width)


@dataclass(frozen=True, repr=False)
class SecretKey:
    p: Big
    q: Big
    public: PublicKey

    @classmethod
    def generate(cls, bits: int) -> Self:
        (p, of_p), (q, of_q) = integers.new_prime(bits // 2), integers.new_prime(bits // 2)
        generator, n = integers.join_residues(of_p, p, of_q, q), p * q
        return cls(p, q, PublicKey(n, pow(generator, n, n**2)))

    def decrypt(self, ciphertexts: Array) -> list[Big]:
        """Each plaintext, from 0 up to n."""
        p, q, numbers = self.p, self.q, integers.from_rows(ciphertexts)
        halves = []
        for prime, other in ((p, q), (q, p)):
            unit = gmpy2.invert(-other, prime)
            halves.append([pow(c, prime - 1, prime**2) // prime * unit % prime for c in numbers])
        return [integers.join_residues(a, p, b, q) for a, b in zip(*halves, strict=True)]
