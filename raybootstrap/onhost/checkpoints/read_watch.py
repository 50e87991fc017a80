"""A host's side of `read_hook`: says which notes to watch, reports what was read, and ends the watch in time."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Callable, Sequence, TypedDict

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.epoch_notes import is_regular_weights
from raybootstrap.core.checkpoints.samples import WARM_UP_STEPS, Listing, Step
from raybootstrap.onhost.checkpoints import read_hook, signs
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.system.files import write_private

LOOKUP_ENDINGS = (*names.NOTE_SUFFIXES, *names.LIST_SUFFIXES, ".log")


class Watch(TypedDict):
    # Maps the real path of each note to its name. For those that no host has, it counts as a read to look for them.
    files: dict[str, str]
    missing: list[str]
    # After a first save: the files to note when the script looks for them.
    top: str
    endings: Sequence[str]


class Reads(TypedDict):
    read: list[str]
    looked_for: list[str]


@operation(300)
def begin(
    session: Session, *, protected: Protected, notes: list[str], missing: list[str], first_save: list[str]
) -> None:
    """`first_save` has the weights of a save that may lack a note which nobody has seen yet."""
    folder = ProtectedFolder(session, protected)
    files = {os.path.realpath(folder.path(name)): name for name in notes}
    may_lose_its_place = first_save and not any(signs.counts_its_epochs(folder.path(name)) for name in first_save)
    watch = Watch(
        files=files,
        missing=[path for path, name in files.items() if name in missing],
        top=os.path.join(os.path.realpath(folder.path(folder.top)), ""),
        endings=LOOKUP_ENDINGS if may_lose_its_place else (),
    )
    if files or may_lose_its_place:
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

    def reads(self, changed: Listing, steps: Callable[[], Sequence[Step]]) -> Reads:
        """A script that reads a note once it has trained, or has written it anew, does not resume from it."""
        if not (watch := self._watch):
            return self._reads
        has_saved = any(is_regular_weights(name, stamp.size) for name, stamp in changed.items() if not stamp.is_folder)
        has_trained = has_saved or any(count > WARM_UP_STEPS for _, count in steps())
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
