"""Remembers the inventory of the last `up` on this machine."""

import contextlib
from pathlib import Path

from raybootstrap.core.findings import bad_usage
from raybootstrap.onhost.system.files import read_record, state_root, write_record

RECORD = "last-inventory.json"


def remember(path: Path, group: str | None) -> None:
    # A read-only home costs only the shortcut.
    with contextlib.suppress(OSError):
        write_record(state_root() / RECORD, {"path": str(path.absolute()), "group": group})


def recall() -> tuple[Path, str | None]:
    with contextlib.suppress(OSError):
        if record := read_record(state_root() / RECORD):
            return Path(record["path"]), record.get("group")
    raise bad_usage("No inventory was given, and `up` has not been run here.", "Name one with -i FILE.")
