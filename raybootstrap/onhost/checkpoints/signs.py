"""Reads from a file's own format whether it was written to its end."""

from __future__ import annotations

import json
import os
import zipfile
from typing import IO

from raybootstrap.core.debug import ignoring

MOST_HEADER_BYTES, MOST_JSON_BYTES = 100 << 20, 1 << 20
ZIP_MAGIC = b"PK\3\4"
NEVER_EMPTY = (".pt", ".pth", ".ckpt", ".tar", ".safetensors", ".npz", ".npy", ".pkl")


def is_whole(path: str) -> bool | None:
    """Whether the file is complete, or None where its format does not say. torch.save and NumPy write zip archives."""
    with ignoring(OSError, because="its copy then fails, and says why"), open(path, "rb") as file:
        start, size = file.read(8), os.fstat(file.fileno()).st_size
        if not size:
            return False if path.endswith(NEVER_EMPTY) else None
        if path.endswith(".safetensors"):
            return _has_all_tensors(file, int.from_bytes(start, "little"), size)
        if ZIP_MAGIC.startswith(start[:4]) and not path.endswith(".distcp"):
            return zipfile.is_zipfile(file)
        if path.endswith(".json") and size <= MOST_JSON_BYTES:
            # Some programs write a line of JSON for each step to such a file, so one that does not parse is not torn.
            return _parses(start + file.read()) or None
    return None


def _has_all_tensors(file: IO[bytes], header_bytes: int, size: int) -> bool:
    try:
        header = json.loads(file.read(min(header_bytes, MOST_HEADER_BYTES)))
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    return bool(size >= 8 + header_bytes + max(ends, default=0))


def _parses(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
