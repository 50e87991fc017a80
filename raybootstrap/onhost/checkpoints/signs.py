"""Signs that a file is not finished."""

from __future__ import annotations

import json
import os
import zipfile
from pathlib import Path

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.system.files import list_visible, read_text

MOST_HEADER_BYTES = 100 << 20


def being_written(folder: Path) -> set[str]:
    """The files in it that a process has open for writing, by their names in it."""
    start, found = f"{os.path.realpath(folder)}/", set()
    for pid in filter(str.isdigit, list_visible("/proc")):
        for number in list_visible(f"/proc/{pid}/fd"):
            try:
                path = os.readlink(f"/proc/{pid}/fd/{number}")
            except OSError:
                # It was closed meanwhile.
                continue
            info = read_text(f"/proc/{pid}/fdinfo/{number}").split() if path.startswith(start) else []
            if "flags:" in info and int(info[info.index("flags:") + 1], 8) & os.O_ACCMODE != os.O_RDONLY:
                found.add(path[len(start) :])
    return found


def is_torn(path: Path) -> bool:
    """Known for what torch.save and safetensors write, which both say where they end."""
    with ignoring(OSError, because="its copy then fails, and says why"), open(path, "rb") as file:
        start, size = file.read(8), os.fstat(file.fileno()).st_size
        if path.suffix == ".safetensors":
            length = int.from_bytes(start, "little")
            try:
                header = json.loads(file.read(min(length, MOST_HEADER_BYTES)))
                ends = [one["data_offsets"][1] for name, one in header.items() if name != "__metadata__"]
            except (ValueError, LookupError, TypeError, AttributeError):
                return True
            return bool(size < 8 + length + max(ends, default=0))
        if path.suffix in (".pt", ".pth", ".ckpt", ".bin"):
            return not start or (start.startswith(b"PK\3\4") and not zipfile.is_zipfile(file))
    return False
