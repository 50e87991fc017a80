"""A host's side of `read_hook`: says which notes to watch, reports what was read, and ends the watch in time."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Callable, Sequence, TypedDict

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.samples import WARM_UP_STEPS, Listing, Step
from raybootstrap.onhost.checkpoints import positions, read_hook
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.system.files import write_private

LOOKUP_ENDINGS = (*names.NOTE_SUFFIXES, *names.LIST_SUFFIXES, ".log")


class Watch(TypedDict):
    # Maps the real path of each note to its name. For those that this host lacks, it counts as a read to look for them.
    files: dict[str, str]
    missing: list[str]
    # After a first save: the files to note when the script looks for them.
    top: str
    endings: Sequence[str]


class Reads(TypedDict):
    read: list[str]
    looked_for: list[str]


@operation(300)
def find_position(session: Session, *, protected: Protected, weights: list[str]) -> bool | None:
    """Whether any of these files says how far training has come, or None if that is not known."""
    folder = ProtectedFolder(session, protected)
    answers = [positions.has_a_position(folder.path(name)) for name in weights]
    return any(answers) or (None if None in answers else False)


@operation(300)
def begin(session: Session, *, protected: Protected, notes: list[str], notes_lookups: bool) -> None:
    """With `notes_lookups`, it also notes which other notes the script looks for."""
    folder = ProtectedFolder(session, protected)
    files = {os.path.realpath(folder.path(name)): name for name in notes}
    watch = Watch(
        files=files,
        missing=[path for path in files if not os.path.exists(path)],
        top=os.path.join(os.path.realpath(folder.path(folder.top)), ""),
        endings=LOOKUP_ENDINGS if notes_lookups else (),
    )
    write_private(_path(session, protected), json.dumps(watch), sync=False)


def forget(session: Session, protected: Protected) -> None:
    path = _path(session, protected)
    for stale in (path, _record_of(path)):
        stale.unlink(missing_ok=True)


class ReadWatch:
    def __init__(self, session: Session, protected: Protected, folder: ProtectedFolder) -> None:
        self._path, self._folder = _path(session, protected), folder
        self._watch: Watch | None = None
        with contextlib.suppress(FileNotFoundError):
            self._watch = json.loads(self._path.read_bytes())
        self._reads = Reads(read=[], looked_for=[])

    def reads(self, changed: Listing, steps: Callable[[], Sequence[Step]], has_trained: bool) -> Reads:
        """A script that reads a note once it has trained, or has written it anew, does not resume from it."""
        if not (watch := self._watch):
            return self._reads
        has_trained = has_trained or any(count > WARM_UP_STEPS for _, count in steps())
        files = {path: name for path, name in watch["files"].items() if name not in changed and not has_trained}
        self._take_in({**watch, "files": files})
        if has_trained:
            self._watch = None
            self._path.unlink(missing_ok=True)
        elif files != watch["files"]:
            watch["files"] = files
            write_private(self._path, json.dumps(watch), sync=False)
        return self._reads

    def _take_in(self, watch: Watch) -> None:
        with contextlib.suppress(FileNotFoundError):
            *entries, _ = map(os.fsdecode, _record_of(self._path).read_bytes().split(b"\0"))
            read = {entry[1:] for entry in entries if entry[0] == read_hook.READ}.intersection(watch["files"])
            sought = {entry[1 + len(watch["top"]) :] for entry in entries if entry[0] == read_hook.LOOKED_FOR}
            self._reads = Reads(
                read=sorted(watch["files"][path] for path in read),
                looked_for=sorted(os.path.normpath(os.path.join(self._folder.top, name)) for name in sought),
            )


def _path(session: Session, protected: Protected) -> Path:
    return job_files.watched_notes(node_state.require(session), protected["job"])


def _record_of(path: Path) -> Path:
    return path.with_name(path.name + read_hook.RECORD_SUFFIX)
