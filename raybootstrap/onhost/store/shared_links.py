"""Hard links to a job's newest save, on the shared disk where it lies. They keep a save that the script deletes early.

A link in a home would be on another disk, and a copy there could be larger than the whole home.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Collection

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.system.files import list_dir, make_private_dir

PREFIX, IGNORE_FILE = ".raybootstrap-links-", ".gitignore"


class SharedLinks:
    """Each is named by its file's id. A symbolic link in the store says where they are, for `fetch` and `clean`."""

    def __init__(self, store: Path) -> None:
        self._pointer = store / "shared-links"
        self.folder: Path | None = None
        with ignoring(OSError, because="the job does not save to shared storage"):
            target = Path(os.readlink(self._pointer))
            # All that is in this folder will be deleted, so it must be one of ours.
            self.folder = target if target.name.startswith(PREFIX) else None

    def place_in(self, parent: str, job: str) -> None:
        if not self.folder:
            self.folder = Path(parent, PREFIX + job)
            make_private_dir(self._pointer.parent)
            with ignoring(FileExistsError, because="a host that shares the home has just made it"):
                self._pointer.symlink_to(self.folder)

    def add(self, source: str, identity: str) -> bool:
        """Returns False if that folder is on another disk than the file, can't be written to, or takes no links."""
        with ignoring(OSError, because="the caller copies the file, or leaves it"):
            if self.folder and os.stat(source).st_dev == self.folder.parent.stat().st_dev:
                if not self.folder.is_dir():
                    (make_private_dir(self.folder) / IGNORE_FILE).write_text("*\n")
                self.remove(identity)
                os.link(source, self.folder / identity)
                return True
        return False

    def ids(self) -> list[str]:
        return [name for name in list_dir(self.folder) if name != IGNORE_FILE] if self.folder else []

    def remove(self, identity: str) -> None:
        if self.folder:
            (self.folder / identity).unlink(missing_ok=True)

    def keep_only(self, ids: Collection[str]) -> None:
        """Removes the others, and the folder once it is empty."""
        present = set(self.ids())
        for identity in present.difference(ids):
            self.remove(identity)
        if self.folder and present.isdisjoint(ids):
            with ignoring(OSError, because="there is none, or another host is deleting it"):
                self.remove(IGNORE_FILE)
                self.folder.rmdir()
