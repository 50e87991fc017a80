"""What a job's processes on this host are doing: which files they write, and whether they go on."""

from __future__ import annotations

import math
import os
import re
import tempfile
from functools import partial
from typing import Collection, NamedTuple

from raybootstrap.core.checkpoints.samples import ProcessSigns, Step
from raybootstrap.core.debug import ignoring
from raybootstrap.core.diagnosis.report import RawFrame
from raybootstrap.core.jobs.ranks import RANK_VARIABLE
from raybootstrap.core.names import JOB_VARIABLE, NODE_DIR_VARIABLE
from raybootstrap.onhost.checkpoints.scanning import OURS
from raybootstrap.onhost.checkpoints.step_logs import StepLogs
from raybootstrap.onhost.stacks.job_pids import YOUNG_READINGS, is_being_set_up
from raybootstrap.onhost.stacks.stack_reader import BRIEF_SECONDS, OUR_HELPER, Brief, ask_briefly
from raybootstrap.onhost.system import processes, timeouts
from raybootstrap.onhost.system.files import list_visible, read_text

SAVING = re.compile(r"(^|_)(save|state_dict)(_|$)")
# A thread that is in one of these files waits for work, whatever its function is called.
WAITING = ("/queue.py", "/threading.py", "/selectors.py", "/connection.py", "/queues.py")
LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3|^<frozen |/\.raybootstrap/code/")
# Stands for the job of a process that the login runs outside raybootstrap and Ray, such as an editor.
NO_JOB = ""
SSH_SERVER = "sshd"
# Linux's flag on a process that still runs its parent's program.
PF_FORKNOEXEC = 0x40


class WriteCount(NamedTuple):
    is_own: bool
    # It includes the children that have ended. The second has only theirs.
    bytes: float
    childrens_bytes: float


class JobProcesses:
    def __init__(self, job: str, host: str) -> None:
        self._job, self._host = job, host
        # For each pid: its job, its rank, and how often those have been read.
        self._known: dict[int, tuple[str | None, str, int]] = {}
        # For each pid: the page faults of its children that have ended, and their bytes.
        self._children: dict[int, tuple[list[str], float]] = {}
        self._step_logs = StepLogs()

    def refresh(self) -> None:
        pids = [int(name) for name in list_visible("/proc") if name.isdigit()]
        self._known = {pid: self._identify(pid) for pid in pids}

    @property
    def are_gone(self) -> bool:
        return not self._pids()

    def has_ended(self, pid: int) -> bool:
        return pid not in self._known

    def open_for_writing(self, jobs: Collection[str] | None = None) -> set[str]:
        """Returns the paths that this job has open for writing, or that the given jobs have."""
        open_files = {pid: list(processes.open_files(pid)) for pid in self._pids(jobs)}
        if jobs is None:
            self._step_logs.find(open_files)
        return {file.path for files in open_files.values() for file in files if file.is_output}

    def steps(self) -> list[Step]:
        """Returns the latest steps of the processes that `open_for_writing` has seen with an optimizer."""
        return self._step_logs.latest()

    def signs(self, savers: Collection[int]) -> list[ProcessSigns]:
        """`savers` are the processes that have written weights."""
        pids = self._pids()
        answers = timeouts.in_parallel(
            [partial(ask_briefly, self._job, self._host, pid) for pid in pids], BRIEF_SECONDS
        )
        return [self._signs_of(pid, answer, pid in savers) for pid, answer in zip(pids, answers)]

    def bytes_written(self, counter: str, jobs: Collection[str] | None = None) -> dict[int, float]:
        return {pid: bytes_written(pid, counter) for pid in self._pids(jobs)}

    def write_counts(self, counter: str, folder: str) -> dict[int, WriteCount]:
        """Reads those of this job's processes, of other jobs' in its folder, and of the user's own."""
        jobs = {self._job, NO_JOB, *self.other_jobs_in(folder)}
        watched = {pid: job == self._job for pid, (job, _, _) in self._known.items() if job in jobs}
        self._children = {pid: self._of_children(pid, counter) for pid, is_own in watched.items() if is_own}
        return {
            pid: WriteCount(is_own, bytes_written(pid, counter), self._children[pid][1] if is_own else 0)
            for pid, is_own in watched.items()
        }

    def _of_children(self, pid: int, counter: str) -> tuple[list[str], float]:
        """Takes the bytes of its own threads from its total, whenever a child has ended. Every child has faults."""
        faults, earlier = _childrens_faults(pid), self._children.get(pid)
        if faults == ["0"]:
            return faults, 0
        if earlier and earlier[0] == faults:
            return earlier
        total = bytes_written(pid, counter)
        threads = (bytes_written(f"{pid}/task/{thread}", counter) for thread in list_visible(f"/proc/{pid}/task"))
        return faults, total - sum(filter(math.isfinite, threads))

    def ended_logins(self) -> list[list[str]]:
        """Changes when a command ends that came by SSH, which may have lived between two samples."""
        return [_childrens_faults(pid) for pid in self._pids([SSH_SERVER])]

    def words_of(self, jobs: Collection[str] | None = None) -> set[str]:
        """Splits the command lines of this job's processes, or of the given jobs', as far as paths are split."""
        found = filter(None, map(processes.look_up, self._pids(jobs)))
        return {word for process in found for word in re.split(r"[\s/=,]", processes.title(process))}

    def can_claim(self, pid: int) -> bool:
        """Whether it is a Python that has our hook, which a PYTHONPATH of the user's own leaves out."""
        process = processes.look_up(pid)
        return bool(
            process and _is_python(pid) and "/.raybootstrap/code/" in (processes.variable(process, "PYTHONPATH") or "")
        )

    def has_a_log(self, pid: int) -> bool:
        """Whether it has a file open that may explain what it writes."""
        return any(file.is_output and os.path.isfile(file.path) for file in processes.open_files(pid))

    def working_folders(self) -> set[str]:
        found = set()
        for pid in self._pids():
            with ignoring(OSError, because="it has ended"):
                found.add(os.readlink(f"/proc/{pid}/cwd"))
        return found

    def other_jobs_in(self, folder: str) -> set[str]:
        found, real_folder = set(), os.path.realpath(folder)
        for pid, (job, _, _) in self._known.items():
            with ignoring(OSError, because="it has ended"):
                if job and job not in (SSH_SERVER, self._job) and os.readlink(f"/proc/{pid}/cwd") == real_folder:
                    found.add(job)
        return found

    def _pids(self, jobs: Collection[str] | None = None) -> list[int]:
        wanted = [self._job] if jobs is None else jobs
        return [pid for pid, (job, _, _) in self._known.items() if job in wanted]

    def _identify(self, pid: int) -> tuple[str | None, str, int]:
        known = self._known.get(pid, (None, "", 0))
        # In a `--cwd`, each sample looks twice.
        if known[2] >= 2 * YOUNG_READINGS or not (process := processes.look_up(pid)):
            return known
        job = processes.variable(process, JOB_VARIABLE)
        if not job and is_being_set_up(process):
            return None, "", 0
        if not job and process.name.startswith(SSH_SERVER):
            return SSH_SERVER, "", known[2] + 1
        if not job or OUR_HELPER.search(processes.title(process)):
            # What `push` runs here counts as the user's.
            is_users = processes.variable(process, "PATH") and not processes.variable(process, NODE_DIR_VARIABLE)
            return NO_JOB if is_users else None, "", known[2] + 1
        return job, f"{self._host} {processes.variable(process, RANK_VARIABLE) or pid}", known[2] + 1

    def _signs_of(self, pid: int, answer: Brief | None, has_saved: bool) -> ProcessSigns:
        switches = re.findall(r"ctxt_switches:\s*(\d+)", read_text(f"/proc/{pid}/status"))
        ticks = processes.stat_fields(f"{pid}/task/{pid}")[11:13]
        threads = answer["threads"] if answer else []
        at_work = [frames for place, frames in enumerate(threads) if not place or not frames[0][0].endswith(WAITING)]
        is_saving = any(SAVING.search(function) for frames in at_work for _, _, function in frames)
        collectives = answer["collectives"] if answer else 0
        work = sum(map(int, [*switches, *ticks]))
        # A fork has no thread that could answer.
        has_a_second_thread = sum(map(_may_train_or_save, at_work)) > 1 or (has_saved and _is_a_fork(pid))
        rank, steps = self._known[pid][1], self._step_logs.count(pid)
        may_meet_unseen = bool(answer and answer["uses_other_collectives"] and not collectives)
        return ProcessSigns(rank, collectives, work, is_saving, steps, has_a_second_thread, may_meet_unseen)


def _may_train_or_save(frames: list[RawFrame]) -> bool:
    return any(SAVING.search(function) or not LIBRARY.search(path) for path, _, function in frames)


def _is_a_fork(pid: int) -> bool:
    return any(int(flags) & PF_FORKNOEXEC for flags in processes.stat_fields(pid)[6:7])


def _childrens_faults(pid: int) -> list[str]:
    return processes.stat_fields(pid)[8:9]


def _is_python(pid: int) -> bool:
    with ignoring(OSError, because="it has ended"):
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return False


def write_counter(folder: str) -> str:
    """Names the counter for writes to this folder. Only on some file systems does Linux count them apart from pipes."""
    with ignoring(OSError, because="all writes are then counted"), tempfile.TemporaryFile(
        dir=folder, prefix=OURS
    ) as file:
        before = bytes_written("thread-self", "write_bytes")
        os.write(file.fileno(), b"1")
        if bytes_written("thread-self", "write_bytes") > before:
            return "write_bytes"
    return "wchar"


def bytes_written(process: int | str, counter: str) -> float:
    """Reads one of a process's counters, which includes the children that have ended. Infinite if it can't."""
    found = re.search(rf"^{counter}: (\d+)", read_text(f"/proc/{process}/io"), re.MULTILINE)
    return int(found[1]) if found else math.inf
