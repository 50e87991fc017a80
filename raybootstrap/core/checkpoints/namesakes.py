"""Files that have one name on several hosts."""

from __future__ import annotations

from typing import Collection, Iterable

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.samples import Place, Write
from raybootstrap.core.checkpoints.snapshots import SavedFile

# Actors that each keep a part under one name save it together. A save that is so much later has taken its place.
LATER_SAVES, LATER_SECONDS = 2, 120
# Of a snapshot with more files, only the likeliest namesakes are remembered.
MOST_REMEMBERED = 5000


def without_outdated(files: Collection[SavedFile]) -> list[SavedFile]:
    """For a driver, whose tasks may save the same checkpoint on whichever host they land. Keeps only its latest."""
    newest: dict[str, SavedFile] = {}
    for file in files:
        if file.role == "save" and file.save >= newest.get(file.name, file).save:
            newest[file.name] = file
    return [file for file in files if not _is_outdated(file, newest.get(file.name, file))]


def _is_outdated(file: SavedFile, newest: SavedFile) -> bool:
    if file.role != "save" or file.save == newest.save or not names.is_checkpoint(file.name, file.size):
        return False
    return newest.save - file.save >= LATER_SAVES or newest.mtime_ns - file.mtime_ns > LATER_SECONDS * 1e9


def has_moved(earlier: Write, write: Write) -> bool:
    """Whether a driver's write is the next version of a file that it had saved on another host."""
    is_namesake = names.without_temporary_mark(write.place[1]) == earlier.place[1]
    return is_namesake and write.at - earlier.at > LATER_SECONDS


def to_remember(files: Collection[SavedFile]) -> list[SavedFile]:
    """Picks those of a restored snapshot by which `OwnNames` can tell, once the snapshot is gone."""
    if len(files) <= MOST_REMEMBERED:
        return list(files)
    differing = _with_several_versions(files)
    return [file for file in files if file.name in differing or (file.role == "report" and names.is_log(file.name))]


class OwnNames:
    """Tells a host's own file from an old copy of another's, which a restart has put there."""

    def __init__(self, restored: Iterable[Collection[SavedFile]]) -> None:
        """`restored` has what `to_remember` picked at each restart."""
        # Those of which hosts had different versions.
        self.differing: set[str] = set()
        self._written: set[Place] = set()
        self._spread: set[str] = set()
        for files in restored:
            self.differing |= _with_several_versions(files)
            self._written.update((file.writer, file.name) for file in files)
            self._spread.update(file.name for file in files if file.is_needed)

    def is_own(self, host: str, name: str) -> bool:
        """Whether a restart has given it to the host as that of its own ranks."""
        return (host, name) in self._written

    def was_never_spread(self, name: str) -> bool:
        return names.is_log(name) and name not in self._spread


def _with_several_versions(files: Iterable[SavedFile]) -> set[str]:
    first: dict[str, str] = {}
    return {file.name for file in files if first.setdefault(file.name, file.sha256) != file.sha256}
