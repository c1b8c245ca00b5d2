"""The additively homomorphic encryption of Okamoto and Uchiyama (1998), with n = p²q.

Only the key's holder encrypts, and others add. A ciphertext is an element that carries m modulo
p², times uniform noise from the group of n-th residues that `noise_base` generates.

No decryption may ever be returned to another party: one of a large plaintext gives away p.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from covey.core.wire import Array
from covey.crypto import integers, noise
from covey.crypto.additive import AdditiveKey
from covey.crypto.integers import Big

WIDEST_WINDOW = 10  # wider tables fall out of the cache, and gain nothing
REFRESH_WINDOW = 7


def plaintext_bits(key_bits: int) -> int:
    """Room for a signed number."""
    return key_bits // 3 - 2


class PublicKey(AdditiveKey):
    power = 1

    def bundle(self, ciphertexts: Sequence[Big], bits: int, together: int) -> Array:
        """Packs runs of plaintexts `bits` apart, under fresh noise that hides their terms."""
        n, starts = self.n, range(0, len(ciphertexts), together)
        order_bits = 2 * n.bit_length() // 3 + 2  # the noise group is smaller than pq
        bundles = noise.random_powers(self.noise_base, n, order_bits, REFRESH_WINDOW, len(starts))
        for place, start in enumerate(starts):
            *rest, packed = ciphertexts[start : start + together]
            for ciphertext in reversed(rest):
                packed = pow(packed, 1 << bits, n) * ciphertext % n
            bundles[place] = bundles[place] * packed % n
        return integers.to_rows(bundles, self.width)


@dataclass(frozen=True, repr=False)
class SecretKey:
    p: Big
    q: Big
    public: PublicKey

    @classmethod
    def generate(cls, bits: int) -> Self:
        p, of_p = integers.new_prime((bits + 1) // 3)
        q, of_q = integers.new_prime(bits - 2 * p.bit_length())
        # A square modulo p leaves the two orders coprime, so that one element generates the group.
        generator, n = integers.join_residues(of_p**2 % p, p**2, of_q, q), p * p * q
        return cls(p, q, PublicKey(n, pow(generator, n, n)))

    def encrypt(self, plaintexts: Sequence[Big], uses: int) -> Array:
        """`uses` is about how many encryptions this process will make, and sizes its table."""
        square, window = self.p**2, noise.best_window(uses, WIDEST_WINDOW)
        carriers = noise.hide(plaintexts, self.public.noise_base % square, self.p, window)
        # Modulo q the noise is any unit at all, which a random multiple of p² gives.
        lifts = integers.random_below(self.q, len(carriers))
        sealed = (carrier + square * lift for carrier, lift in zip(carriers, lifts, strict=True))
        return integers.to_rows(sealed, self.public.width)

    def decrypt(self, ciphertexts: Array) -> list[Big]:
        """Signed plaintexts."""
        p, numbers = self.p, integers.from_rows(ciphertexts)
        return [integers.centred(-(pow(c, p - 1, p * p) // p), p) for c in numbers]
