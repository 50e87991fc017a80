"""The one framing of our streams: a byte for the kind, the length of the payload, and the payload."""

from __future__ import annotations

import json
import struct
from typing import Any, Callable, Container

HEADER = struct.Struct("!cI")
MOST_FRAME_BYTES = 1 << 26
JSON = b"j"
NOT_FRAMES, ENDED = "something else has written into the stream", "the connection ended"


class BadFrame(ConnectionError):
    """The stream has ended, or holds something other than frames."""


def pack_frame(kind: bytes, *parts: bytes) -> bytes:
    return b"".join([HEADER.pack(kind, sum(map(len, parts))), *parts])


def pack_json(value: object) -> bytes:
    return pack_frame(JSON, json.dumps(value).encode())


def read_frame(
    read: Callable[[int], bytes], kinds: Container[bytes], most_bytes: int = MOST_FRAME_BYTES
) -> tuple[bytes, bytes]:
    """Returns a frame's kind and payload. `read` returns fewer bytes than asked only at the stream's end."""
    kind, length = HEADER.unpack(_exactly(read, HEADER.size))
    if kind not in kinds or length > most_bytes:
        raise BadFrame(NOT_FRAMES)
    return kind, _exactly(read, length)


def read_json(read: Callable[[int], bytes], most_bytes: int = MOST_FRAME_BYTES) -> Any:
    _, payload = read_frame(read, [JSON], most_bytes)
    try:
        return json.loads(payload)
    except (ValueError, RecursionError):
        raise BadFrame(NOT_FRAMES) from None


def _exactly(read: Callable[[int], bytes], size: int) -> bytes:
    if len(data := read(size)) < size:
        raise BadFrame(ENDED)
    return data
