"""X.509 for a federation: one authority, which signs the coordinator and every member."""

import contextlib
import hashlib
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as form
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from covey.core.errors import ProtocolError

CLOCK_SKEW = timedelta(days=1)
AUTHORITY_LIFE = timedelta(days=20 * 365)
UNREADABLE = (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion)


@dataclass(frozen=True)
class TlsKey:
    pem: bytes

    @classmethod
    def generate(cls) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        return cls(
            key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption())
        )

    def load(self) -> ec.EllipticCurvePrivateKey:
        """Raises ValueError if it is damaged."""
        with contextlib.suppress(TypeError, UnsupportedAlgorithm):
            key = form.load_pem_private_key(self.pem, None)
            if isinstance(key, ec.EllipticCurvePrivateKey):
                return key
        raise ValueError("not an elliptic-curve key")

    def fits(self, certificate: str, authority: str) -> bool:
        """Whether `authority` signed `certificate` for this key, and none of them is damaged."""
        try:
            _load(certificate).verify_directly_issued_by(_load(authority))
            return _load(certificate).public_key() == self.load().public_key()
        except (*UNREADABLE, InvalidSignature):
            return False

    def request(self) -> str:
        """Asks for a certificate, and proves that the asker holds the key."""
        builder = x509.CertificateSigningRequestBuilder().subject_name(_name("member"))
        return builder.sign(self.load(), hashes.SHA256()).public_bytes(form.Encoding.PEM).decode()


@dataclass(frozen=True)
class Authority:
    key: TlsKey
    certificate: str

    @classmethod
    def create(cls) -> Self:
        key = TlsKey.generate()
        name = _name(f"Covey authority {x509.random_serial_number():x}"[:40])
        builder = _builder(name, name, key.load().public_key(), AUTHORITY_LIFE)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        return cls(key, _sign(builder.add_extension(usage, True), key))

    def issue(self, request: str, life: timedelta, hosts: Sequence[str] = ()) -> str:
        """With `hosts`, a certificate that can only serve; without, one that can only dial.

        It names no member: the coordinator knows each by its key.
        """
        try:
            asked = x509.load_pem_x509_csr(request.encode())
            key, signed = asked.public_key(), asked.is_signature_valid
        except UNREADABLE:
            raise ProtocolError("the request for a certificate is malformed") from None
        if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
            raise ProtocolError("the request for a certificate is not for a P-256 key")
        if not signed:
            raise ProtocolError("the request for a certificate is not signed by its own key")
        subject = _name("coordinator" if hosts else "member")
        builder = _builder(subject, _load(self.certificate).subject, key, life)
        builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        use = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = builder.add_extension(x509.ExtendedKeyUsage([use]), False)
        if hosts:
            builder = builder.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), False)
        return _sign(builder, self.key)


def key_id(certificate: str) -> str:
    """The same for every certificate of one key."""
    key = _load(certificate).public_key()
    encoded = key.public_bytes(form.Encoding.DER, form.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


def expiry(certificate: str) -> datetime:
    return _load(certificate).not_valid_after_utc


def fingerprint(public: bytes) -> str:
    """128 bits, grouped so that people can read them to each other."""
    return hashlib.sha256(public).digest()[:16].hex(" ", 2)


def _load(certificate: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(certificate.encode())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, life: timedelta
) -> x509.CertificateBuilder:
    now, serial = datetime.now(UTC), x509.random_serial_number()
    return x509.CertificateBuilder(issuer, subject, key, serial, now - CLOCK_SKEW, now + life)


def _sign(builder: x509.CertificateBuilder, key: TlsKey) -> str:
    return builder.sign(key.load(), hashes.SHA256()).public_bytes(form.Encoding.PEM).decode()
