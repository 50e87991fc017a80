"""A host's report of what a job has written since the last one."""

from __future__ import annotations

import itertools
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any, Collection, Literal, TypedDict

from raybootstrap.core.checkpoints import drivers, names, scope
from raybootstrap.core.checkpoints.ownership import unchanged_replicas
from raybootstrap.core.checkpoints.samples import Listing, ProcessSigns, Stamp, Step, listing_of, step_before
from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints import signs
from raybootstrap.onhost.checkpoints.claiming import Claimer
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.job_processes import JobProcesses
from raybootstrap.onhost.checkpoints.neighbours import Neighbours
from raybootstrap.onhost.checkpoints.note_contents import NoteContents
from raybootstrap.onhost.checkpoints.read_watch import Reads, ReadWatch
from raybootstrap.onhost.checkpoints.rewrites import Rewrites
from raybootstrap.onhost.checkpoints.scanning import CROWDED
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import make_private_dir
from raybootstrap.onhost.system.refusal import Refusal

# The record's time says until when the job was seen here.
TOUCH_SECONDS = 30
ACTORS_SECONDS = 5
# A script may add a line to its log as it starts, and then read that log to resume.
GREETING_SECONDS = 120
# Of a shared `--cwd`, so many folders are watched in case compiled code saves there. The job's own need watches too.
EARLIER_FOLDERS = 1000


class Report(TypedDict):
    # Names this state of the folder. The changes are since the state that was asked about, or else are all there is.
    state: str
    is_everything: bool
    changed: dict[str, Any]
    gone: list[str]
    now_ns: int
    being_written: list[str]
    growing: list[str]
    torn: list[str]
    whole: list[str]
    blank: list[str]
    times_written: dict[str, int]
    steps: list[Step]
    pointers: dict[str, str]
    notes: Reads
    # By pid: a checkpoint that each process has saved.
    savers: dict[str, str]
    # Those of them that have ended.
    ended_savers: list[str]
    # Those after the ones that the caller knows of.
    claims: list[str]
    processes: list[ProcessSigns]
    # Of the disk that has the copies.
    free_bytes: int
    disk_bytes: int
    # Why its saves can't be told from those of another job in its folder, if they can't.
    contested: str
    # Whether, for that reason, no snapshot has some of what may be its weights.
    has_unclaimed_weights: bool
    # How long the host took over this.
    seconds: float


class Sampler:
    def __init__(self, session: Session, protected: Protected) -> None:
        self.folder = ProtectedFolder(session, protected)
        if not (ownership := self.folder.ownership()):
            raise Refusal(f"the record {self.folder.record_path} has been deleted", "Leave that folder to the job.")
        self._before = listing_of(ownership["before"])
        self.processes = JobProcesses(protected["job"], session.host)
        self._neighbours, listing = None, self.folder.scan(self._before)
        self._claimer = Claimer(self.folder, self.processes) if protected["is_borrowed"] else None
        if protected["is_borrowed"] and not self.folder.is_shared_cwd:
            written = self.folder.written(self._before, listing)
            self._neighbours = Neighbours(self.folder, self.processes, written, ownership["given"])
        self._read_watch, self._began = ReadWatch(session, protected, self.folder), time.monotonic()
        # Files outside the protected folder that the job has been seen to write.
        self.written_elsewhere: set[str] = set()
        self._state = ""
        self._listing: Listing = {}
        self._open: set[str] = set()
        self._torn: set[str] = set()
        self._changed_logs: set[str] = set()
        self._latest_whole: list[str] = []
        self._pointers: dict[str, str] = {}
        self._savers: dict[str, str] = {}
        # By pid, as of the last save.
        self._bytes_written: dict[int, float] = {}
        self._notes = NoteContents(self.folder.path)
        self._next_touch, self._deletion_mark = 0.0, self.folder.deletion_mark(ownership)
        if not self._deletion_mark.exists():
            self._mark_deletion((0, 0))
        self.rewrites = Rewrites(lambda path: self.folder.is_tools_own(self.folder.name_of(path)))
        self.rewrites.watch(self.folder.folders(listing))
        self._watched_folders = 0
        if self.folder.is_shared_cwd:
            self.rewrites.watch(self.folder.folders(self._before)[:EARLIER_FOLDERS])

    def watches(self, name: str) -> bool:
        """Whether a scan reaches the file of this name, which is from the protected folder."""
        parts = (str(part) for part in (Path(name), *Path(name).parents) if part.name)
        is_left_out = any(scope.is_tools_own(part) or self._before.get(part) == CROWDED for part in parts)
        return not is_left_out or name in self._listing

    def report(self, since: str, wants_signs: bool, has_trained: bool, known_claims: int) -> Report:
        start, old = time.thread_time(), self._listing
        # Before the scan, so that no write is counted before it is seen.
        events = self.rewrites.take()
        if self._claimer:
            self._claimer.observe(time.time(), events, self._open)
        began, listing = time.monotonic(), self.folder.written(self._before, self.folder.scan(self._before))
        seconds = time.monotonic() - began
        self.processes.refresh()
        rewritten = {self.folder.name_of(path): times for path, times in events.counts.items()}
        contested = doubt = self._claimer.doubt(listing) if self._claimer else ""
        if self.folder.is_shared_cwd:
            rewritten = {name: times for name, times in rewritten.items() if name in listing}
        if self._neighbours:
            listing, authors = self._neighbours.own_share(listing), self._neighbours.authors
            if authors.record["other_job"]:
                contested = authors.warning(listing)
                rewritten = {name: times for name, times in rewritten.items() if name in listing}
        changed = {name: stamp for name, stamp in listing.items() if old.get(name) != stamp}
        gone = [name for name in old if name not in listing]
        if any(names.is_state(name, old[name].size) and not old[name].is_folder for name in gone):
            self._mark_deletion()
        self._watch_claimed_folders(has_changed=bool(changed))
        was_open, self._open = self._open, self._being_written(listing, changed)
        files = [name for name in {*changed, *was_open} if name in listing and not listing[name].is_folder]
        self._examine([name for name in files if not listing[name].target], listing, old)
        pointers = {**self._pointers, **signs.read_pointers(self.folder.path, changed)}
        self._pointers = {name: text for name, text in pointers.items() if name in listing}
        # The steps are slow to read, and say nothing of a log that gains a line in each.
        busy_logs, self._changed_logs = self._changed_logs, set(filter(names.is_log, changed))
        is_everything = since != self._state
        is_starting = time.monotonic() - self._began < GREETING_SECONDS
        notes = self._read_watch.reads({} if is_starting else changed, self.processes.steps, has_trained)
        self._listing, self._state = listing, os.urandom(6).hex() if changed or gone or not self._state else self._state
        self._torn.intersection_update(listing)
        self._note_presence()
        disk = shutil.disk_usage(self.folder.store.folder)
        return Report(
            state=self._state,
            is_everything=is_everything,
            changed=listing if is_everything else changed,
            gone=gone,
            now_ns=time.time_ns(),
            being_written=sorted(self._open),
            growing=[name for name in self._notes.growing if name in listing],
            torn=sorted(self._torn),
            whole=self._latest_whole,
            blank=self._notes.blank_among({name: stamp for name, stamp in changed.items() if name not in old}),
            times_written=rewritten,
            steps=self._steps_before(changed) if wants_signs or not changed.keys() <= busy_logs else [],
            pointers=self._pointers,
            notes=notes,
            savers=self._find_savers({} if is_everything else changed),
            ended_savers=[pid for pid in self._savers if self.processes.has_ended(int(pid))],
            claims=list(itertools.islice(self.folder.claims.read(), known_claims, None)) if self._claimer else [],
            processes=self.processes.signs(set(map(int, self._savers))) if wants_signs else [],
            free_bytes=disk.free,
            disk_bytes=disk.total,
            contested=contested,
            has_unclaimed_weights=bool(doubt),
            seconds=max(seconds, time.thread_time() - start),
        )

    def _find_savers(self, changed: Listing) -> dict[str, str]:
        """Linux does not say who wrote a file. It is a process that has written as much since the last save."""
        saved = (item for item in changed.items() if not names.is_log(item[0]))
        name, stamp = max(saved, key=lambda item: item[1].size, default=("", Stamp(0)))
        # What a process prints would outweigh a small text.
        if (size := stamp.size) > 0 and drivers.is_resumed_from(name, size) and not names.is_text(name, size):
            before, self._bytes_written = self._bytes_written, self.processes.bytes_written("wchar")
            writers = (pid for pid, count in self._bytes_written.items() if count - before.get(pid, 0) >= size / 2)
            self._savers.update(dict.fromkeys(map(str, writers), name))
        return self._savers

    def _steps_before(self, changed: Listing) -> list[Step]:
        steps = self.processes.steps()
        times = [*(stamp.mtime_ns for stamp in changed.values()), math.inf] if steps else []
        return sorted({step_before(steps, time_ns) for time_ns in times})

    def _watch_claimed_folders(self, has_changed: bool) -> None:
        """Another host may have made them, of which this one gets no event."""
        folders = self.folder.claimed_folders
        if has_changed or len(folders) != self._watched_folders:
            self.rewrites.watch(filter(os.path.isdir, folders[-EARLIER_FOLDERS:]))
            self._watched_folders = len(folders)

    def _being_written(self, listing: Listing, changed: Listing) -> set[str]:
        top, found = os.path.realpath(self.folder.path(self.folder.top)), set()
        for path in self.processes.open_for_writing():
            name = os.path.normpath(self.folder.top + path[len(top) :])
            if f"{path}/".startswith(f"{top}/") and name in listing:
                found.add(name)
            elif not names.is_log(path):
                self.written_elsewhere.add(path)
        # One that was closed between the scan and now was listed before its end.
        found.update(name for name, stamp in changed.items() if self.folder.stamp(name) != stamp)
        return found.intersection(listing)

    def _examine(self, changed: Collection[str], listing: Listing, old: Listing) -> None:
        saved = [name for name in changed if not names.is_log(name)]
        verdicts = {name: signs.is_whole(self.folder.path(name)) for name in saved if name not in self._open}
        self._torn = self._torn.difference(changed) | {name for name, is_whole in verdicts.items() if is_whole is False}
        if saved:
            # Only a file that came alone is ever judged by this.
            self._latest_whole = [name for name, is_whole in verdicts.items() if is_whole][:1]
        for name in saved:
            if name in old and listing[name] != old[name] and not names.is_state(name, listing[name].size):
                self._notes.note_change(name, listing[name].size, is_open=name in self._open)

    def _note_presence(self) -> None:
        if time.monotonic() > self._next_touch:
            self._next_touch = time.monotonic() + TOUCH_SECONDS
            self.folder.note_presence()

    def _mark_deletion(self, times: tuple[int, int] | None = None) -> None:
        with ignoring(OSError, because="a later deletion then counts as the job's own"):
            make_private_dir(self._deletion_mark.parent)
            self._deletion_mark.touch()
            os.utime(self._deletion_mark, times)


class _Current:
    sampler: Sampler | None = None


def sampler_of(session: Session, protected: Protected) -> Sampler:
    current = session.state(_Current)
    current.sampler = current.sampler or Sampler(session, protected)
    return current.sampler


@operation(300)
def sample(
    session: Session,
    *,
    protected: Protected,
    since: str,
    wants_signs: bool,
    has_trained: bool,
    known_claims: int,
    claims: list[str],
) -> Report:
    """`claims` are from other hosts that share the folder. `has_trained`: whether any host has, in this attempt."""
    sampler = sampler_of(session, protected)
    if claims:
        sampler.folder.claims.add(claims)
    return sampler.report(since, wants_signs, has_trained, known_claims)


@operation(300)
def await_end(session: Session, *, protected: Protected) -> bool:
    """Returns whether the job has no process left here. Ray takes a moment to end a driver's actors."""
    processes, deadline = JobProcesses(protected["job"], session.host), time.monotonic() + ACTORS_SECONDS
    while True:
        processes.refresh()
        if processes.are_gone or time.monotonic() > deadline:
            return processes.are_gone
        time.sleep(0.1)


@operation(300)
def note_presence(session: Session, *, protected: Protected) -> None:
    ProtectedFolder(session, protected).note_presence()


Work = Literal["none", "results", "checkpoint"]


@operation(300)
def note_end(session: Session, *, protected: Protected) -> Work:
    """Records the files as the job has left them. Whatever changes after this is not the job's doing.

    Says which kind of the job's own work they may include. A log or another host's file is none.
    """
    folder = ProtectedFolder(session, protected)
    # A job that goes on in this one's place may have begun.
    if (ownership := folder.ownership()) and ownership["job"] == protected["job"]:
        left = folder.scan_afresh(ownership)
        # After a lost host the controller does not wait for a long scan, and the next attempt may have begun.
        if (latest := folder.ownership()) and latest["order"] == ownership["order"]:
            folder.store_ownership({**ownership, "left": left})
        written = folder.written(listing_of(ownership["before"]), left)
        own = written.keys() - unchanged_replicas(ownership, written).keys()
        work = [name for name in own if not written[name].is_folder and not names.is_log(name)]
        if not any(drivers.is_resumed_from(name, written[name].size) for name in work):
            return "results" if work else "none"
    return "checkpoint"
