"""The public key that the two additive ciphers, `paillier` and `okamoto`, have in common."""

from dataclasses import dataclass
from typing import ClassVar, Self

from covey.core.errors import require
from covey.core.wire import Array, Message
from covey.crypto import integers
from covey.crypto.integers import Big


@dataclass(frozen=True)
class AdditiveKey:
    n: Big
    noise_base: Big

    power: ClassVar[int]  # ciphertexts are modulo n to this power

    @classmethod
    def read(cls, message: Message, bits: int) -> Self:
        n, base = integers.from_rows(message.array("key", "|u1", 2, cls.power * bits // 8))
        require(n.bit_length() == bits, "the key is not of the job's length")
        return cls(n, base)

    def rows(self) -> Array:
        return integers.to_rows([self.n, self.noise_base], self.width)

    @property
    def width(self) -> int:
        """Bytes of a ciphertext."""
        return self.power * integers.byte_length(self.n)
