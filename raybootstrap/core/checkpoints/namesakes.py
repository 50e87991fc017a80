"""Files that have one name on several hosts."""

from __future__ import annotations

from typing import Collection, Iterable

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.samples import Write
from raybootstrap.core.checkpoints.snapshots import SavedFile

# Actors that each keep a part under one name save it together. A save that is so much later has taken its place.
LATER_SAVES, LATER_SECONDS = 2, 120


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
    differing = _with_several_versions(files)
    return [file for file in files if file.name in differing or (file.role == "report" and names.is_log(file.name))]


class OwnNames:
    """Tells whether hosts each have their own file of a name, or one may have an old copy of another's."""

    def __init__(self, restored: Iterable[Collection[SavedFile]]) -> None:
        """`restored` has what `to_remember` picked at each restart."""
        self._differing: set[str] = set()
        self._spread: set[str] = set()
        for files in restored:
            self._differing |= _with_several_versions(files)
            self._spread.update(file.name for file in files)

    def __contains__(self, name: str) -> bool:
        return name in self._differing or (names.is_log(name) and name not in self._spread)


def _with_several_versions(files: Iterable[SavedFile]) -> set[str]:
    first: dict[str, str] = {}
    return {file.name for file in files if first.setdefault(file.name, file.sha256) != file.sha256}
