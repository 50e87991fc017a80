"""The folders that a job on shared storage makes among the user's files."""

from __future__ import annotations

import re
from pathlib import Path

from raybootstrap.onhost.system.files import list_dir, make_private_dir

# Each is followed by the job's id.
CLAIMS, COPIES, SET_ASIDE = ".raybootstrap-claims-", ".raybootstrap-copies-", ".raybootstrap-set-aside-"
# These only list or repeat the job's files, and so are no outputs.
NO_OUTPUTS = re.compile(rf"(^|/)({re.escape(CLAIMS)}|{re.escape(COPIES)})")
IGNORE_FILE = ".gitignore"


def make(folder: Path) -> None:
    """Makes the folder, and keeps it out of the user's commits."""
    if not (folder / IGNORE_FILE).exists():
        (make_private_dir(folder) / IGNORE_FILE).write_text("*\n")


def names_in(folder: Path) -> list[str]:
    return [name for name in list_dir(folder) if name != IGNORE_FILE]
