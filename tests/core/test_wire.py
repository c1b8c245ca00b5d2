import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from covey.core import wire
from covey.core.errors import ProtocolError

ARRAYS = arrays.arrays(st.sampled_from(wire.DTYPES), arrays.array_shapes(min_dims=0, min_side=0))
SAMPLE = wire.Message("keys", {"n": 1}, {"a": np.arange(5), "b": np.ones((2, 3), "f4")}).encode()


@given(st.text(), st.dictionaries(st.text(), st.integers()), st.dictionaries(st.text(), ARRAYS))
def test_a_message_survives_the_wire(kind, header, contents):
    message = wire.Message(kind, header, contents)
    back = wire.decode(message.encode())
    assert (back.kind, back.header, message.size()) == (kind, header, len(message.encode()))
    for name, array in contents.items():
        np.testing.assert_array_equal(back.arrays[name], array, strict=True)


def test_damaged_bytes_are_refused_or_decode_to_a_whole_message():
    rng, decoded = np.random.default_rng(0), 0
    for _ in range(5000):
        data = bytearray(SAMPLE)
        for place in rng.integers(len(data), size=rng.integers(1, 4)):
            data[place] = rng.integers(256)
        with contextlib.suppress(ProtocolError):
            assert all(a.dtype.str in wire.DTYPES for a in wire.decode(bytes(data)).arrays.values())
            decoded += 1
    assert 0 < decoded < 5000


def test_every_truncation_is_refused():
    for end in range(len(SAMPLE)):
        with pytest.raises(ProtocolError):
            wire.decode(SAMPLE[:end])


def test_objects_never_decode():
    with pytest.raises(ProtocolError, match="unknown type"):
        wire.decode(SAMPLE.replace(b'"<i8"', b'"|O8"'))


def test_another_version_is_named():
    with pytest.raises(ProtocolError, match="version 9"):
        wire.decode(b"\x09" + SAMPLE[1:])
