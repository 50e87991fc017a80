"""Claims the files in a `--cwd` that the job's shells and compiled code write, which its Pythons can't speak for."""

from __future__ import annotations

import functools
import math
import mmap
import os
from typing import Collection

from raybootstrap.core.checkpoints import authors, names, scope
from raybootstrap.core.checkpoints.attribution import Attribution, Moment, NamedBy
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.job_processes import JobProcesses, WriteCount, write_counter
from raybootstrap.onhost.checkpoints.rewrites import Events
from raybootstrap.onhost.rpc.session import Session, operation


class Claimer:
    def __init__(self, folder: ProtectedFolder, processes: JobProcesses) -> None:
        self._folder, self._processes, self._attribution = folder, processes, Attribution(self._named_by)
        self._counter, self._other_job = write_counter(folder.base), ""
        # Read at most once a sample, however many files are in doubt.
        self._words = functools.lru_cache(1)(self._read_words)
        processes.refresh()
        self._counts, self._logins = processes.write_counts(self._counter, folder.base), processes.ended_logins()

    def observe(self, now: float, events: Events, open_files: Collection[str]) -> None:
        """`events` are of all that was written on this host, by anybody. `open_files` are the job's."""
        folder = self._folder
        folder.claims.read()
        self._words.cache_clear()
        for old, new in events.renames if folder.is_shared_cwd else ():
            self._follow_rename(folder.name_of(old), folder.name_of(new))
        closed = (name for name in map(folder.name_of, events.written) if not folder.is_tools_own(name))
        sizes = {name: stamp.size for name in closed if (stamp := folder.stamp(name)) and not stamp.is_folder}
        own = {name: size for name, size in sizes.items() if folder.is_claimed(name)}
        is_saving = any(map(names.is_state, open_files)) or any(names.is_state(*file) for file in sizes.items())
        # In a local folder the job's files need no claim, so their bytes may be anybody's.
        explained = sum(map(self._as_counted, own.values())) if folder.is_shared_cwd else 0
        moment = self._moment(now, explained, is_saving)
        if found := self._attribution.observe(moment, {name: sizes[name] for name in sizes.keys() - own.keys()}):
            folder.claims.add(found, is_own_finding=True)
        self._claim_open_files()

    def doubt(self, listing: Listing) -> str:
        """Says if the job has no weights in a shared folder but those that may as well be another job's."""
        names_in_doubt = self._attribution.in_doubt if self._folder.is_shared_cwd else ()
        doubtful = [name for name in names_in_doubt if not self._folder.is_claimed(name)]
        weights = (name for name, stamp in listing.items() if not stamp.is_folder and names.is_state(name, stamp.size))
        if not doubtful or any(weights):
            return ""
        return authors.in_words(min(doubtful), self._other_job)

    def _named_by(self, name: str) -> NamedBy:
        """The runs of a sweep are mostly told where to save."""
        if not (words := self._words()):
            return "no other job"
        # An outer folder, like `runs`, may be common to all of them.
        folder = names.base_name(names.folder_name(names.step_folder(name) or name))
        parts = {folder, os.path.splitext(names.base_name(name))[0]} - {""}
        own, others = parts & words[0], parts & words[1]
        return "own" if own > others else "other" if others > own else "neither"

    def _read_words(self) -> tuple[set[str], set[str]] | None:
        """Returns the words of this job's command lines and of the other jobs', or None if it is alone."""
        if not (other_jobs := self._processes.other_jobs_in(self._folder.base)):
            return None
        self._other_job = min(other_jobs)
        return self._processes.words_of(), self._processes.words_of(other_jobs)

    def _follow_rename(self, old: str, new: str) -> None:
        claims = self._folder.claims
        if os.path.isdir(self._folder.path(new)):
            moved = [new + name[len(old) :] for name in claims.known if name.startswith(f"{old}/")]
        else:
            moved = [new] * self._folder.is_claimed(old)
        claims.add(moved, is_own_finding=True)
        claims.read()

    def _claim_open_files(self) -> None:
        """Takes only weights and settings, since a log may be open in other jobs too."""
        paths = self._processes.open_for_writing()
        top = os.path.join(os.path.realpath(self._folder.base), "")
        inside = (path[len(top) :] for path in paths if path.startswith(top))
        stamps = {name: self._folder.stamp(name) for name in inside if not self._folder.is_claimed(name)}
        saved = [
            name
            for name, stamp in stamps.items()
            if stamp and (names.is_state(name, stamp.size) or name.endswith(scope.SETTINGS_ENDINGS))
        ]
        if saved:
            self._folder.claims.add(saved, is_own_finding=True)

    def _moment(self, now: float, explained: int, is_saving: bool) -> Moment:
        self._processes.refresh()
        before, self._counts = self._counts, self._processes.write_counts(self._counter, self._folder.base)
        logins, self._logins = self._logins, self._processes.ended_logins()
        own = others = unclaimed = 0.0
        by_a_tool = False
        for pid, count in self._counts.items():
            earlier = before.get(pid, WriteCount(count.is_own, 0, 0))
            if not 0 < (written := count.bytes - earlier.bytes) < math.inf:
                continue
            if not count.is_own:
                others += written
                continue
            own += written
            by_a_child, is_silent = count.childrens_bytes > earlier.childrens_bytes, not self._processes.can_claim(pid)
            unclaimed += written if is_silent else max(0, count.childrens_bytes - earlier.childrens_bytes)
            # On shared storage the user edits from another host, so a write that is seen here is seldom theirs.
            by_a_tool |= by_a_child or (
                is_silent and (self._folder.is_shared_cwd or not self._processes.has_a_log(pid))
            )
        own = max(own - explained, unclaimed)
        return Moment(now, own, others, by_a_tool, is_saving, has_a_login=logins != self._logins)

    def _as_counted(self, size: int) -> int:
        return size if self._counter == "wchar" else math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE


@operation(300, is_long=True)
def begin_journal(session: Session, *, protected: Protected, claims: list[str]) -> None:
    """From now on only what the job claims counts as its own. `claims` are those of its earlier attempts."""
    record = ProtectedFolder(session, protected).claims
    record.begin_journal()
    record.add(claims)


@operation(300, is_long=True)
def delete_journals(session: Session, *, protected: Protected) -> None:
    ProtectedFolder(session, protected).claims.delete_journals()
