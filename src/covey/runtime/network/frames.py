"""How messages cross a stream: a head with the request's id and the size, then chunks."""

import struct
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc
import numpy as np

from covey.core.errors import ProtocolError, require
from covey.core.wire import Message

PROTOCOL = "1"  # both ends must speak the same
VERSION_KEY = "covey-protocol"
SERVICE = "covey.Coordinator"
CHUNK = 1 << 19  # bytes
RUN_BYTES = 16  # a request's id starts with its run's, and a reply repeats the id
HEAD = struct.Struct("<32sQ")

# Pings come from gRPC's own threads, so they go on while Python is busy training.
HEARTBEAT_MS, SILENCE_MS = 5_000, 20_000

Read = Callable[[], Awaitable[Any]]


def options() -> list[tuple[str, int]]:
    return [
        ("grpc.keepalive_time_ms", HEARTBEAT_MS),
        ("grpc.keepalive_timeout_ms", SILENCE_MS),
        ("grpc.http2.ping_timeout_ms", SILENCE_MS),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", HEARTBEAT_MS // 2),
        ("grpc.max_receive_message_length", 2 * CHUNK + HEAD.size),
    ]


def split(id: bytes, message: Message) -> Iterator[bytes]:
    """Small pieces share a frame, so most messages take one."""
    pieces = message.pieces()
    held: list[bytes | memoryview] = [HEAD.pack(id, sum(map(len, pieces)))]
    size = 0
    for piece in pieces:
        for start in range(0, len(piece), CHUNK):
            held.append(piece[start : start + CHUNK])
            size += len(held[-1])
            if size >= CHUNK:
                yield b"".join(held)
                held, size = [], 0
    if held:
        yield b"".join(held)


async def read_head(read: Read) -> tuple[bytes, int, bytes]:
    """The id, the message's size and its first bytes. Raises EOFError once the stream has ended."""
    frame = await _next(read)
    try:
        id, size = HEAD.unpack_from(frame)
    except struct.error:
        raise ProtocolError("a frame is malformed") from None
    return id, size, frame[HEAD.size :]


async def read_body(read: Read, size: int, chunk: bytes, write: Callable[[bytes], object]) -> None:
    while True:
        size -= len(chunk)
        require(size >= 0, "a message is longer than it said")
        write(chunk)
        if not size:
            return
        require(chunk := await _next(read), "a frame is empty")


async def read_whole(read: Read, size: int, first: bytes) -> memoryview:
    whole, filled = np.empty(size, np.uint8).data, 0

    def write(chunk: bytes) -> None:
        nonlocal filled
        whole[filled : filled + len(chunk)] = chunk
        filled += len(chunk)

    await read_body(read, size, first, write)
    return whole


async def _next(read: Read) -> bytes:
    frame = await read()
    if frame is grpc.aio.EOF:
        raise EOFError
    return bytes(frame)
