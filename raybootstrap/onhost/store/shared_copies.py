"""A job's newest save, kept on the shared disk where it lies: as hard links, or as copies for which no home has room.

A link in a home would be on another disk, and a save may be larger than the whole home.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Collection

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.store import hidden_folders
from raybootstrap.onhost.system.files import make_private_dir, unshared_bytes


class SharedCopies:
    """Each is named by its file's id. A symbolic link in the store says where they are, for `fetch` and `clean`."""

    def __init__(self, store: Path) -> None:
        self._pointer = store / "shared-copies"
        self.folder: Path | None = None
        with ignoring(OSError, because="the job does not save to shared storage"):
            target = Path(os.readlink(self._pointer))
            # All that is in this folder will be deleted, so it must be one of ours.
            self.folder = target if target.name.startswith(hidden_folders.COPIES) else None

    def place_in(self, parent: Path, job: str) -> None:
        if not self.folder:
            self.folder = parent / f"{hidden_folders.COPIES}{job}"
            make_private_dir(self._pointer.parent)
            with ignoring(FileExistsError, because="a host that shares the home has just made it"):
                self._pointer.symlink_to(self.folder)

    def free_path(self, source: str, name: str) -> str | None:
        """Returns a path in the folder. None if that would be on another disk than `source`, or can't be made."""
        with ignoring(OSError, because="the caller copies the file to the home, or leaves it"):
            if self.folder and os.stat(source).st_dev == self.folder.parent.stat().st_dev:
                hidden_folders.make(self.folder)
                self.remove(name)
                return f"{self.folder}/{name}"
        return None

    def own_bytes(self) -> dict[str, int]:
        """Maps each id to the room that dropping it would free."""
        return unshared_bytes(self.folder, self.ids()) if self.folder else {}

    def ids(self) -> list[str]:
        return hidden_folders.names_in(self.folder) if self.folder else []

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
                self.remove(hidden_folders.IGNORE_FILE)
                self.folder.rmdir()
