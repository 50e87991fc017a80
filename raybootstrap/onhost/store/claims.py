"""The names in a `--cwd` that a job is known to write.

On a local disk they are only those that could be the user's. In a shared folder they are all that counts as the job's.
There each host also keeps a journal of them in the folder itself, which outlives the host.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Iterable
from urllib.parse import quote

from raybootstrap.core.checkpoints import scope
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.store import hidden_folders
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from raybootstrap.onhost.system.files import make_private_dir


class Claims:
    """`claims/HOST` only grows. Each name stands between two zero bytes, so one that was cut short spoils no other.

    `out/` is a folder that the job has made, and `out/.` one that it wanted and found there.
    """

    def __init__(self, store: SnapshotStore, host: str, folder: str) -> None:
        self._path, self._folder = store.folder / "claims" / quote(host, safe=""), folder
        self._shared_mark = store.folder / "claims" / ".shared"
        self._journal = Path(folder, hidden_folders.CLAIMS + store.folder.parent.name, self._path.name)
        # As of the last reading.
        self.known: dict[str, None] = {}
        self._bytes_read = 0

    @property
    def is_folder_shared(self) -> bool:
        # A host that joins has no mark yet.
        return self._shared_mark.exists() or self._journal.parent.is_dir()

    def read(self) -> dict[str, None]:
        """Returns the names as keys, in the order in which they came."""
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._bytes_read)
            whole, end, _ = file.read().rpartition(b"\0")
            self._bytes_read += len(whole + end)
            self.known.update(dict.fromkeys(_names_in(whole)))
        return self.known

    def add(self, names: Iterable[str], is_own_finding: bool = False) -> None:
        """Also makes the record's folder, without which the job's Pythons say nothing."""
        make_private_dir(self._path.parent)
        known, takes_all = self.read(), self.is_folder_shared
        if new := [name for name in names if (takes_all or scope.may_be_edited(name)) and name not in known]:
            _append(self._path, new)
            if is_own_finding and takes_all:
                with ignoring(OSError, because="the other hosts are told too"):
                    _append(self._journal, new)

    def begin_journal(self) -> None:
        """Marks the folder as shared."""
        make_private_dir(self._path.parent)
        self._shared_mark.touch()
        with ignoring(OSError, because="the hosts still tell each other"):
            hidden_folders.make(self._journal.parent)

    def take_in_journals(self) -> None:
        found: dict[str, None] = {}
        for host in hidden_folders.names_in(self._journal.parent):
            with ignoring(FileNotFoundError, because="the job has ended, and its hosts have them all"):
                found.update(dict.fromkeys(_names_in((self._journal.parent / host).read_bytes().rpartition(b"\0")[0])))
        if found:
            self.add(found)

    def delete_journals(self) -> None:
        with ignoring(OSError, because="there are none, or another host is deleting them"):
            shutil.rmtree(self._journal.parent)

    def for_the_hook(self) -> str:
        """Returns the value of the variable that `write_hook` reads."""
        journal, endings = self._journal.relative_to(self._folder), " ".join(scope.EDITED_ENDINGS)
        return "::".join(map(str, [self._path, self._shared_mark, journal, endings, self._folder]))


def _names_in(record: bytes) -> Iterable[str]:
    return (os.fsdecode(name) for name in record.split(b"\0") if name)


def _append(path: Path, names: Iterable[str]) -> None:
    with open(path, "ab", 0) as file:
        file.write(b"".join(b"\0" + os.fsencode(name) + b"\0" for name in names))
