"""A party's long-term Ed25519 key: it signs, and opens what was sealed to it (libsodium)."""

from nacl.bindings import crypto_sign_open
from nacl.exceptions import CryptoError
from nacl.public import SealedBox
from nacl.signing import SigningKey, VerifyKey

from covey.core.errors import ProtocolError

SIGNATURE_BYTES = 64
SEAL_BYTES = 48  # what sealing adds to a message


class Identity:
    def __init__(self, seed: bytes | None = None) -> None:
        self._key = SigningKey(seed) if seed else SigningKey.generate()
        self.public = bytes(self._key.verify_key)

    def sign(self, statement: bytes) -> bytes:
        return self._key.sign(statement).signature

    def unseal(self, sealed: bytes) -> bytes:
        try:
            return SealedBox(self._key.to_curve25519_private_key()).decrypt(sealed)
        except CryptoError:
            raise ProtocolError("a sealed message does not open") from None


def verify(public: bytes, statement: bytes, signature: bytes) -> None:
    try:
        crypto_sign_open(signature + statement, public)
    except CryptoError:
        raise ProtocolError("a signature does not match the roster") from None


def seal(public: bytes, message: bytes) -> bytes:
    """Hides `message` from all but the holder of `public`. It says nothing of the sender."""
    try:
        return bytes(SealedBox(VerifyKey(public).to_curve25519_public_key()).encrypt(message))
    except CryptoError:
        raise ProtocolError("a key on the roster is malformed") from None
