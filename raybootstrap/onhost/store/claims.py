"""The names in a `--cwd` that could be the user's, and that the job's Pythons have said they write."""

from __future__ import annotations

import contextlib
import os
from typing import Iterable
from urllib.parse import quote

from raybootstrap.core.checkpoints import scope
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from raybootstrap.onhost.system.files import make_private_dir


class Claims:
    """`claims/HOST` only grows. Each name stands between two zero bytes, so one that was cut short spoils no other."""

    def __init__(self, store: SnapshotStore, host: str) -> None:
        self._path = store.folder / "claims" / quote(host, safe="")
        self._names: dict[str, None] = {}
        self._bytes_read = 0

    def read(self) -> dict[str, None]:
        """Returns the names as keys, in the order in which they came."""
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._bytes_read)
            whole, end, _ = file.read().rpartition(b"\0")
            self._bytes_read += len(whole + end)
            self._names.update((os.fsdecode(name), None) for name in whole.split(b"\0") if name)
        return self._names

    def add(self, names: Iterable[str]) -> None:
        """Also makes the record's folder, without which the job's Pythons say nothing."""
        make_private_dir(self._path.parent)
        known = self.read()
        if new := [name for name in names if scope.may_be_edited(name) and name not in known]:
            with open(self._path, "ab", 0) as file:
                file.write(b"".join(b"\0" + os.fsencode(name) + b"\0" for name in new))

    def for_the_hook(self, folder: str) -> str:
        """Returns the value of the variable that `write_hook` reads."""
        return "::".join([str(self._path), " ".join(scope.EDITED_ENDINGS), folder])
