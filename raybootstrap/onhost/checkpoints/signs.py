"""Reads from a file's own format whether it was written to its end, and from a pointer which save it names."""

from __future__ import annotations

import json
import math
import os
import pickletools
import re
import zipfile
from collections import deque
from pathlib import Path
from typing import IO, Any, Callable, Iterator

from raybootstrap.core.checkpoints import names, pointers
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.debug import ignoring

MOST_HEADER_BYTES, MOST_JSON_BYTES = 100 << 20, 1 << 20
# Reading a larger pickle would take seconds. This is about 20,000 tensors.
MOST_PICKLE_BYTES = 4 << 20
# What torch puts in an archive as it closes it, whatever else that has.
TORCHS_OWN = {"version", "byteorder", ".data/version", ".data/serialization_id"}
# The bytes of one number, and the shape.
NUMPY_HEADER = re.compile(rb"'descr': '.[biufc](\d+)', 'fortran_order': \w+, 'shape': \(([\d, ]*)\), \} *\n")
MOST_NUMPY_HEADER_BYTES = 1024
ZIP_MAGIC, PARQUET_MAGIC = b"PK\3\4", b"PAR1"
TAR_MAGIC_AT, TAR_END = 257, bytes(1024)
NEVER_EMPTY = (".pt", ".pth", ".ckpt", ".tar", ".safetensors", ".npz", ".npy", ".pkl", ".parquet")


def is_whole(path: str) -> bool | None:
    """Whether the file is complete, or None where its format does not say. torch.save and NumPy write zip archives."""
    with ignoring(OSError, because="its copy then fails, and says why"), open(path, "rb") as file:
        start, size = file.read(8), os.fstat(file.fileno()).st_size
        if not size:
            return False if path.endswith(NEVER_EMPTY) else None
        if path.endswith(".safetensors"):
            return _has_all_tensors(file, int.from_bytes(start, "little"), size)
        if ZIP_MAGIC.startswith(start[:4]) and not path.endswith(".distcp"):
            return zipfile.is_zipfile(file) and not _lacks_what_torch_was_saving(file)
        if path.endswith(".npy") and (header := NUMPY_HEADER.search(file.read(MOST_NUMPY_HEADER_BYTES))):
            values = math.prod(map(int, re.findall(rb"\d+", header[2])))
            # It may be followed by more arrays.
            return None if size >= len(start) + header.end() + values * int(header[1]) else False
        if path.endswith(".json") and size <= MOST_JSON_BYTES:
            return _is_whole_json(start + file.read())
        if start[:4] == PARQUET_MAGIC:
            return size > len(start) and os.pread(file.fileno(), 4, size - 4) == PARQUET_MAGIC
        if path.endswith(".tar") and os.pread(file.fileno(), 5, TAR_MAGIC_AT) == b"ustar":
            # The member that came last may end in zeros too.
            return None if os.pread(file.fileno(), len(TAR_END), max(0, size - len(TAR_END))) == TAR_END else False
    return None


def is_cut(path: str) -> bool:
    """Also takes a numbered JSON file with no whole record for cut, which `is_whole` allows of one that still grows."""
    if not re.search(r"\d[^/]*\.json$", path):
        return is_whole(path) is False
    with ignoring(OSError, because="it can't be loaded either"), open(path, "rb") as file:
        if len(text := file.read(MOST_JSON_BYTES + 1)) <= MOST_JSON_BYTES:
            verdict = _is_whole_json(text)
            return not _has_a_record(text.decode(errors="replace")) if verdict is None else not verdict
    return False


def _has_a_record(text: str) -> bool:
    try:
        json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return False
    return True


def _lacks_what_torch_was_saving(file: IO[bytes]) -> bool:
    """Whether `torch.save` was broken off by an error, such as a GPU's. It then still gives the archive its end."""
    with ignoring(Exception, because="an archive of another kind is judged by its end"), zipfile.ZipFile(
        file
    ) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members:
            return "byteorder" in members and members.keys() <= TORCHS_OWN
        if members["data.pkl"].file_size <= MOST_PICKLE_BYTES:
            return any(f"data/{key}" not in members for key in _storage_keys(archive.read(members["data.pkl"])))
    return False


def _storage_keys(pickled: bytes) -> Iterator[str]:
    """Yields the key of each ("storage", type, key, device, size) that the pickle refers to. Nothing of it is run."""
    latest: deque[tuple[str, Any]] = deque([("", None)] * 4, maxlen=4)
    for code, argument, _ in pickletools.genops(pickled):
        if code.name == "BINPERSID" and latest[3][0] == "TUPLE" and latest[0][0].endswith("UNICODE"):
            yield latest[0][1]
        if not code.name.endswith(("PUT", "MEMOIZE", "FRAME")):
            latest.append((code.name, argument))


def _has_all_tensors(file: IO[bytes], header_bytes: int, size: int) -> bool:
    try:
        header = json.loads(file.read(min(header_bytes, MOST_HEADER_BYTES)))
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    return bool(size >= 8 + header_bytes + max(ends, default=0))


def _is_whole_json(text: bytes) -> bool | None:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        # Some programs add a record to such a file at each step, so it need not parse.
        return False if text[:1] in b"[{" and not text.rstrip(b" ").endswith((b"\n", b"}", b"]", b",")) else None
    return True


def read_pointers(path_of: Callable[[str], str], listing: Listing) -> dict[str, str]:
    """Maps those that are like `latest` to the save that they name."""
    texts = {}
    for name, stamp in listing.items():
        if stamp.size <= pointers.MOST_BYTES and not stamp.is_folder and names.is_pointer(name):
            if stamp.target:
                texts[name] = stamp.target
            elif not names.WEIGHTS_SUFFIX.search(name):
                with ignoring(OSError, because="it has been deleted"):
                    texts[name] = Path(path_of(name)).read_text(errors="replace")
    return texts
