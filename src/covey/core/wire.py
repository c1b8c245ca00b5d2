"""Messages, and their bytes: a versioned, size-limited JSON header, then raw arrays."""

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from covey.core.errors import ProtocolError, require

Array = NDArray[Any]
Arrays = dict[str, Array]
Model = TypeVar("Model", bound=BaseModel)

VERSION = 1
MAX_HEADER = 1 << 26  # bytes; parsing may take some thirty times as much memory
MAX_AXES = 32
DTYPES = ("|u1", "<u4", "<u8", "<i8", "<f4", "<f8")
PREFIX = struct.Struct("<HI")  # version, header length
ALIGN = 8  # bytes; NumPy is slow on arrays that start off their word boundary


@dataclass(frozen=True)
class Message:
    kind: str
    header: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    # Where the arrays lie in a file, this frees the memory that reading them has taken so far.
    page_out: Callable[[], None] = field(default=lambda: None, compare=False)

    def array(self, name: str, dtype: str, *shape: int) -> Array:
        return checked(self.arrays, name, dtype, *shape)

    def pieces(self) -> list[bytes | memoryview]:
        """The message's bytes, without copying its arrays."""
        index = [[name, array.dtype.str, array.shape] for name, array in self.arrays.items()]
        header = json.dumps([self.kind, self.header, index], separators=(",", ":")).encode()
        header += b" " * (-(PREFIX.size + len(header)) % ALIGN)
        pieces: list[bytes | memoryview] = [PREFIX.pack(VERSION, len(header)), header]
        for array in self.arrays.values():
            pieces += [array.ravel().view(np.uint8).data, bytes(-array.nbytes % ALIGN)]
        return pieces

    def size(self) -> int:
        return sum(map(len, self.pieces()))

    def encode(self) -> bytes:
        return b"".join(self.pieces())


def refusal(reason: str) -> Message:
    return Message("refused", {"reason": reason})


def decode(data: bytes | memoryview, most_header: int = MAX_HEADER) -> Message:
    """The arrays are read-only views of `data`."""
    try:
        version, length = PREFIX.unpack_from(data)
        require(version == VERSION, f"message version {version} met version {VERSION}")
        require(length <= most_header, "a message header is too large")
        offset = PREFIX.size + length
        # Unlike `json`, it refuses nesting and broken Unicode that could not be written again.
        kind, header, index = from_json(bytes(data[PREFIX.size : offset]))
        require(isinstance(kind, str) and isinstance(header, dict), "a message is malformed")
        arrays = {}
        for name, dtype, shape in index:
            require(dtype in DTYPES and isinstance(name, str), "an array has an unknown type")
            require(name not in arrays, "an array is repeated")
            require(_is_shape(shape), "an array has a bad shape")
            arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes + -arrays[name].nbytes % ALIGN
    except (struct.error, ValueError, TypeError, OverflowError):
        raise ProtocolError("a message is malformed") from None
    require(offset == len(data), "a message has the wrong length")
    return Message(kind, header, arrays)


def _is_shape(shape: object) -> bool:
    """The bounds keep the product of the lengths cheap to work out."""
    if not isinstance(shape, list) or len(shape) > MAX_AXES:
        return False
    return all(type(length) is int and 0 <= length < 1 << 63 for length in shape)


def checked(arrays: Arrays, name: str, dtype: str, *shape: int) -> Array:
    """An array from another party, of this type and shape. A length of -1 is free."""
    array = arrays.get(name)
    if (
        array is None
        or array.dtype != dtype
        or array.ndim != len(shape)
        or any(want not in (-1, have) for want, have in zip(shape, array.shape, strict=True))
    ):
        raise ProtocolError(f"a message has no well-formed {name!r}")
    return array


def parsed(model: type[Model], header: object) -> Model:
    """A header from another party, validated."""
    try:
        return model.model_validate(header)
    except ValidationError:
        raise ProtocolError("a message is malformed") from None


def pack_rows(rows: list[bytes]) -> Array:
    """Byte strings of one length, as a [rows, length] array."""
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)


def unpack_rows(array: Array) -> list[bytes]:
    data, width = array.tobytes(), array.shape[1]
    return [data[start : start + width] for start in range(0, len(data), width)]
