import itertools

import numpy as np
import pytest
import sympy
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import ProtocolError
from covey.crypto import masks, shamir
from covey.crypto.identity import Identity, seal, verify
from covey.crypto.keys import Channel, KeyPair, derive, digest, new_secret

SECRETS = st.binary(min_size=32, max_size=32)


def test_the_field_is_the_first_prime_above_a_key():
    assert sympy.nextprime(2**256) == shamir.PRIME


@given(SECRETS, st.integers(1, 4))
def test_any_threshold_of_shares_gives_the_secret(secret, threshold):
    shares = shamir.split(secret, threshold, 6)
    for holders in itertools.combinations(range(6), threshold):
        assert shamir.Combiner(holders).combine([shares[h] for h in holders]) == secret


def test_fewer_shares_do_not():
    shares = shamir.split(bytes(32), 4, 6)
    assert shamir.Combiner([0, 1, 2]).combine(shares[:3]) != bytes(32)
    assert shares != shamir.split(bytes(32), 4, 6)


def test_a_mask_is_one_aes_ctr_stream_across_chunks_and_vectors():
    seed = new_secret()
    narrow, wide = np.zeros(masks.CHUNK // 2 + 3, np.uint32), np.zeros(11, np.uint64)
    masks.apply_masks([narrow, wide], [seed])
    stream = Cipher(algorithms.AES(seed), modes.CTR((2).to_bytes(16))).encryptor()
    assert narrow.tobytes() + wide.tobytes() == stream.update(bytes(narrow.nbytes + wide.nbytes))
    masks.apply_masks([narrow, wide], [], [seed])
    assert not narrow.any()


def test_key_derivation_matches_rfc_5869_case_3():
    expected = "8da4e775a563c18f715f802a063c5a31b8a11f5c5ee1879ec3454e5f3c738d2d"
    assert derive(b"\x0b" * 22, b"").hex() == expected


def test_key_agreement_matches_rfc_7748():
    alice = KeyPair(
        bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    )
    bob = bytes.fromhex("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f")
    shared = bytes.fromhex("4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742")
    assert alice.agree(bob, b"use") == derive(shared, b"use") != alice.agree(bob, b"other")
    with pytest.raises(ProtocolError):
        alice.agree(bytes(32), b"use")


def test_a_channel_message_cannot_be_reflected():
    channel = Channel(new_secret())
    assert channel.decrypt(1, channel.encrypt(1, b"share")) == b"share"
    with pytest.raises(ProtocolError):
        channel.decrypt(2, channel.encrypt(1, b"share"))


def test_only_the_recipient_unseals_and_only_the_signer_verifies():
    alice, bob = Identity(), Identity()
    assert alice.unseal(seal(alice.public, b"key")) == b"key"
    with pytest.raises(ProtocolError):
        bob.unseal(seal(alice.public, b"key"))
    verify(alice.public, b"said", alice.sign(b"said"))
    with pytest.raises(ProtocolError):
        verify(bob.public, b"said", alice.sign(b"said"))


def test_digests_frame_their_fields():
    assert digest(b"ab", b"c") != digest(b"a", b"bc")
