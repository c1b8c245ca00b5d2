"""Fuzzes the wire decoder and the frame reader. It needs `pip install atheris`.

    python -m benchmarks.fuzz_wire decode -max_total_time=120
    python -m benchmarks.fuzz_wire frames -max_total_time=120

Further options are libFuzzer's. Any input must be refused with a ProtocolError, or give a message
that survives being sent again.
"""

import contextlib
import struct
import sys
import tempfile
from pathlib import Path

import atheris
import grpc
import numpy as np

with atheris.instrument_imports(include=["covey"]):
    from covey.core import wire
    from covey.core.errors import ProtocolError
    from covey.runtime.network import frames

MOST = 1 << 16  # bytes of a message; both ends check such a limit before they read the body
LENGTH = struct.Struct("<H")  # before each frame of an input
SEEDS = [
    wire.refusal("no"),
    wire.Message("keys", {"n": [1, 2.5, None, {"é": True}]}, {"a": np.arange(3)}),
    wire.Message("upload", arrays={"narrow": np.ones((2, 3), "<u4"), "none": np.ones((0, 2))}),
]


def check(data: bytes | memoryview) -> None:
    try:
        message = wire.decode(data)
    except ProtocolError:
        return
    assert sum(array.nbytes for array in message.arrays.values()) <= len(data)
    encoded = message.encode()
    assert wire.decode(encoded).encode() == encoded


def fuzz_decode(data: bytes) -> None:
    check(data)
    # Few mutations keep the prefix right, so the input is also tried as a header and its arrays.
    header, _, arrays = data.partition(b"\0")
    check(wire.PREFIX.pack(wire.VERSION, len(header)) + header + arrays)


def fuzz_frames(data: bytes) -> None:
    async def read() -> object:
        nonlocal data
        if len(data) < LENGTH.size:
            return grpc.aio.EOF
        end = LENGTH.size + LENGTH.unpack_from(data)[0]
        frame, data = data[LENGTH.size : end], data[end:]
        return frame

    async def receive() -> None:
        while True:
            _, size, first = await frames.read_head(read)
            if size > MOST:
                return
            whole = await frames.read_whole(read, size, first)
            assert len(whole) == size
            check(whole)

    with contextlib.suppress(ProtocolError, EOFError, StopIteration):
        receive().send(None)  # nothing waits, so it needs no event loop


def decode_seeds(message: wire.Message) -> list[bytes]:
    _, header, *arrays = message.pieces()
    return [message.encode(), b"".join([header, b"\0", *arrays])]


def frame_seeds(message: wire.Message) -> list[bytes]:
    (whole,) = frames.split(bytes(32), message)
    ways = [[whole], [whole[:50], whole[50:]], [whole, whole]]
    return [b"".join(LENGTH.pack(len(frame)) + frame for frame in way) for way in ways]


TARGETS = {"decode": (fuzz_decode, decode_seeds), "frames": (fuzz_frames, frame_seeds)}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    target, seeds_of = TARGETS[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp(prefix="covey-fuzz-"))  # it also takes any input that fails
    for number, seed in enumerate(seed for message in SEEDS for seed in seeds_of(message)):
        (corpus / str(number)).write_bytes(seed)
    options = [f"-artifact_prefix={corpus}/", "-timeout=10", "-rss_limit_mb=1024"]
    atheris.Setup([sys.argv[0], str(corpus), *options, *sys.argv[2:]], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
