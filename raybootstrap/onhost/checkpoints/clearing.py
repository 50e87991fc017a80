"""Takes out of a job's folder what no snapshot vouches for."""

from __future__ import annotations

import os
import shutil
import time
from pathlib import Path
from typing import Collection, Mapping

from raybootstrap.core.checkpoints import ahead, footprint, names
from raybootstrap.core.checkpoints.epoch_notes import series_of
from raybootstrap.core.checkpoints.samples import Listing, Stamp
from raybootstrap.onhost.checkpoints import done_lists, signs
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.scanning import is_same
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.store import hidden_folders, job_files
from raybootstrap.onhost.system.files import make_private_dir


class Clearing:
    """Removes leftover files. It deletes only those that raybootstrap put there, and sets the rest aside."""

    def __init__(
        self,
        session: Session,
        protected: Protected,
        folder: ProtectedFolder,
        before: Listing,
        given: Listing,
        aside: str = "",
    ) -> None:
        """`aside` is where an earlier step of this restore has set files aside."""
        self._folder, self._before, self.given = folder, before, given
        self.authors = folder.authors()
        self._shipped = job_files.submitted_dir(session.cluster, protected["owner"])
        job_dir, name = (
            job_files.job_dir(session.cluster, protected["owner"]),
            f"{time.strftime('%Y%m%d-%H%M%S')}-{session.host}",
        )
        # A save on shared storage may be larger than the whole home.
        beside, disk = folder.beside, folder.nearest_folder.stat().st_dev
        self._near = beside / (hidden_folders.SET_ASIDE + protected["owner"])
        is_far = (folder.is_shared_cwd or folder.store.shared_copies.folder) and disk != job_dir.stat().st_dev
        stays_near = is_far and os.access(beside, os.W_OK) and beside.stat().st_dev == disk
        self.aside = Path(aside) if aside else (self._near if stays_near else job_dir / "set-aside") / name
        self.set_aside: list[str] = []
        self.ruined: list[str] = []

    def clear(
        self, written: Listing, staying: Collection[str], notes_ahead: Mapping[str, int], read: Collection[str]
    ) -> None:
        """`notes_ahead` came after work that goes back. Each has its size in the snapshot, or 0.

        `read` has the series of the logs that the script resumes from.
        """
        leftovers = {
            name: stamp for name, stamp in written.items() if name not in staying and self._is_own(name, stamp)
        }
        files = {name: stamp for name, stamp in leftovers.items() if not stamp.is_folder}
        stale = {name: stamp for name, stamp in files.items() if read and series_of(name) in read}
        if self._folder.is_shared_cwd:
            torn = [name for name in files if name not in self._before and signs.is_cut(self._folder.path(name))]
            files = footprint.of_a_cut_save(files, staying, set(torn), notes_ahead)
            leftovers = footprint.folders_of_a_cut_save(leftovers, files, staying)
        # A log would keep the folder of a cut save in place, for the script to take as its newest.
        cut = {names.step_folder(name) for name, stamp in files.items() if names.is_state(name, stamp.size)}
        cut.difference_update([None], map(names.step_folder, staying))
        files = {
            name: stamp
            for name, stamp in files.items()
            if names.step_folder(name) in cut or not _is_harmless(name, stamp, name in notes_ahead)
        }
        files.update(stale)
        for name, stamp in files.items():
            if name not in self._before:
                self.make_way(name)
            elif self._was_shipped(name):
                self.make_way(name)
                shutil.copy2(self._shipped / name, self._folder.path(name), follow_symlinks=False)
            elif names.is_state(name, stamp.size):
                self.ruined.append(name)
        self._cut_lists(written, files, staying)
        self._cut_stages(notes_ahead)
        # A script may take an empty `checkpoint-300` for its newest.
        for name in sorted((name for name, stamp in leftovers.items() if stamp.is_folder), reverse=True):
            if not os.listdir(self._folder.path(name)):
                os.rmdir(self._folder.path(name))

    def _cut_lists(self, written: Listing, removed: Listing, staying: Collection[str]) -> None:
        """Takes the results that were set aside off lists like `done.txt`, or the script would not make them again."""
        lists = {name: stamp for name, stamp in written.items() if names.may_be_a_list(name) and name not in removed}
        results = done_lists.results_among(removed, staying) if lists and removed else []
        for name, stamp in lists.items() if results else ():
            if stamp.target or stamp.is_folder or not self._is_own(name, stamp):
                continue
            earlier = [result for result in results if removed[result].mtime_ns <= stamp.mtime_ns]
            path = self._folder.path(name)
            if (size := done_lists.size_without(path, earlier)) is not None:
                self._cut(name, size)

    def _cut_stages(self, notes_ahead: Mapping[str, int]) -> None:
        """Takes a list like `stages.txt` back to the lines that it had in the snapshot, or before the job."""
        for name in filter(ahead.lists_stages, notes_ahead):
            stamp, size = self._folder.stamp(name), max(notes_ahead[name], self._before.get(name, Stamp(0)).size)
            if stamp and stamp.size > size and self._is_own(name, stamp) and self._ends_a_line(name, size):
                self._cut(name, size)

    def _ends_a_line(self, name: str, size: int) -> bool:
        with open(self._folder.path(name), "rb") as file:
            return not size or os.pread(file.fileno(), 1, size - 1) == b"\n"

    def _cut(self, name: str, size: int) -> None:
        shutil.copy2(self._folder.path(name), self._place_aside(name))
        os.truncate(self._folder.path(name), size)

    def make_way(self, name: str) -> None:
        if not (stamp := self._folder.stamp(name)):
            return
        path = self._folder.path(name)
        is_as_given = name in self.given and is_same(self.given[name], stamp)
        if is_as_given or (self._was_shipped(name) and is_same(self._before[name], stamp)):
            os.unlink(path)
            return
        shutil.move(path, self._place_aside(name))

    def _place_aside(self, name: str) -> Path:
        target = self.aside / os.path.normpath(f"/{name}").lstrip("/")
        while os.path.lexists(target):
            target = target.with_name(f"{target.name}~")
        make_private_dir(target.parent)
        if self.aside.parent == self._near and not self.set_aside:
            hidden_folders.make(self._near)
        self.set_aside.append(name)
        return target

    def _is_own(self, name: str, stamp: Stamp) -> bool:
        if stamp.is_folder and self.authors.record["is_there"]:
            # Another job may have made it for its next save.
            return self.authors.of_series(f"{name}/") == "own"
        return self.authors.of(name, stamp) == "own"

    def _was_shipped(self, name: str) -> bool:
        original = self._shipped / name
        if name not in self._before or os.path.isabs(name) or not original.is_file():
            return False
        return (original.stat().st_size, original.stat().st_mtime_ns) == self._before[name][:2]


def _is_harmless(name: str, stamp: Stamp, is_ahead: bool) -> bool:
    """Whether a leftover may stay: a log, or an empty file by which a script knows that it has run."""
    is_marker = not stamp.size and not stamp.target and "/" not in name and not names.is_state(name)
    return (is_marker and ahead.may_stay(name, is_ahead)) or names.is_log(name)
