"""Expands seeds into masks: one AES-256-CTR stream a seed."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike

from covey.core.wire import Array

CHUNK = 1 << 17  # bytes; the vector's chunk stays in cache while every mask is added to it
ZEROS = memoryview(bytes(CHUNK))


def apply_masks(
    vectors: Sequence[Array], add: Iterable[bytes], subtract: Iterable[bytes] = ()
) -> None:
    """Adds and subtracts each seed's stream in place. One stream runs on through all vectors."""
    # GCM's keystream is CTR's from block 2, and OpenSSL makes it 2.5 times as fast.
    streams = [
        (Cipher(algorithms.AES(seed), modes.GCM(bytes(12))).encryptor(), operation)
        for seeds, operation in ((add, np.add), (subtract, np.subtract))
        for seed in seeds
    ]
    buffer = bytearray(CHUNK + 16)  # the cipher wants a spare block
    for vector in vectors:
        length = CHUNK // vector.itemsize
        for start in range(0, len(vector), length):
            chunk = vector[start : start + length]
            mask, zeros = np.frombuffer(buffer, vector.dtype, len(chunk)), ZEROS[: chunk.nbytes]
            for stream, operation in streams:
                stream.update_into(zeros, buffer)
                operation(chunk, mask, out=chunk)


def random_words(count: int, dtype: DTypeLike) -> Array:
    return np.frombuffer(os.urandom(count * np.dtype(dtype).itemsize), dtype)
