"""Finds and ends exactly the processes that we started."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Callable, Iterator, Literal, NamedTuple

from raybootstrap.core.debug import ignoring
from raybootstrap.core.records import ProcessIdentity
from raybootstrap.onhost.system.files import list_dir, list_visible, read_text

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
M_MMAP_THRESHOLD = -3
# Prints the pid, and gives the new process stderr for its output.
SPAWN = """import os, sys
print(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)]))"""
FILTERS = ("tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "ts")


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    group: int
    # With the start time, a recycled pid is not mistaken for the process that had it.
    started: int


class OpenFile(NamedTuple):
    descriptor: str
    path: str
    is_output: bool


def open_files(pid: int) -> Iterator[OpenFile]:
    """Yields what the process has open by a path, and so no pipe or socket."""
    for number in list_visible(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{number}"
        try:
            # The link's own mode says how the file was opened.
            file = OpenFile(number, os.readlink(link), bool(os.lstat(link).st_mode & 0o200))
        except OSError:
            # It was closed meanwhile.
            continue
        if file.path.startswith("/"):
            yield file


def adopt_orphans() -> None:
    """Makes every process started below this one stay below it, whatever it does."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def give_back_free_memory() -> None:
    """Returns free heap memory to the system. Compiling our sources leaves megabytes in the heap."""
    with ignoring(AttributeError, because="only glibc has this"):
        ctypes.CDLL(None).malloc_trim(0)


def keep_large_blocks_off_the_heap() -> None:
    """Has each given back as it is freed. glibc would else keep them, in a heap of its own for each thread."""
    with ignoring(AttributeError, because="only glibc has this"):
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 19)


def start_detached(argv: list[str], env: dict[str, str], log: Path) -> int:
    """Starts a process that descends from nothing of ours, and returns its pid.

    Ray looks among a driver's ancestors for `uv run`, and would act on it.
    """
    with open_log(log, "wb") as file:
        command = [sys.executable, "-I", "-S", "-c", SPAWN, *argv]
        return int(
            subprocess.check_output(
                command, env=env, stdin=subprocess.DEVNULL, stderr=file, cwd="/", start_new_session=True
            )
        )


def open_log(path: Path, mode: Literal["wb", "ab"]) -> IO[bytes]:
    with ignoring(OSError, because="a full disk must not keep a process from starting"):
        return open(path, mode)
    return open(os.devnull, mode)


def is_same(process: Process) -> bool:
    """Whether it still lives, and its pid has not been given to another."""
    current = look_up(process.pid)
    return current is not None and current.started == process.started


def look_up(pid: int) -> Process | None:
    front, _, back = read_text(f"/proc/{pid}/stat").rpartition(")")
    fields = back.split()
    # A zombie with more than one thread is still tearing itself down, and holds its ports and GPUs.
    if not fields or (fields[0] in "ZX" and fields[17] == "1"):
        return None
    return Process(pid, front.partition("(")[2], int(fields[1]), int(fields[2]), int(fields[19]))


def identity(pid: int) -> ProcessIdentity:
    """Returns the pid and start time by which `recognise` finds the process again."""
    process = look_up(pid)
    return ProcessIdentity(pid=pid, started=process.started if process else None)


def recognise(known: ProcessIdentity | None) -> Process | None:
    process = look_up(known["pid"]) if known else None
    return process if process and known and process.started == known["started"] else None


def title(process: Process) -> str:
    return read_text(f"/proc/{process.pid}/cmdline").replace("\0", " ").strip()


def is_filter(process: Process) -> bool:
    """Whether it only passes on what another process prints, as `tee` does behind a pipe."""
    with ignoring(OSError, because="it has ended"):
        return process.name in FILTERS and os.readlink(f"/proc/{process.pid}/fd/0").startswith("pipe:")
    return False


def stat_fields(process: int | str) -> list[str]:
    """Reads those that follow its name, or none if it has ended. A thread is `PID/task/ID`."""
    return read_text(f"/proc/{process}/stat").rpartition(")")[2].split()


def work_done(pid: int) -> list[str]:
    """Changes whenever the process or one below it gets the processor."""
    family = [pid, *(process.pid for process in descendants([pid]))]
    times = (stat_fields(relative)[11:15] for relative in family)
    return [ticks for of_process in times for ticks in of_process]


def is_stopped(process: Process) -> bool:
    return stat_fields(process.pid)[:1] == ["T"]


def exit_status(wait_status: int) -> int:
    """Converts a status from `wait` to an exit status, which is negative for a signal."""
    return -os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)


def all_processes() -> list[Process]:
    return [*filter(None, (look_up(int(name)) for name in list_dir("/proc") if name.isdigit()))]


def descendants(roots: list[int], table: list[Process] | None = None) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in table or all_processes():
        children.setdefault(process.parent, []).append(process)
    found, frontier = [], list(roots)
    while frontier:
        for child in children.pop(frontier.pop(), []):
            found.append(child)
            frontier.append(child.pid)
    return found


def variable(process: Process, name: str) -> str | None:
    _, found, rest = ("\0" + read_text(f"/proc/{process.pid}/environ")).partition(f"\0{name}=")
    return rest.partition("\0")[0] if found else None


def send(process: Process, number: int) -> None:
    if is_same(process):
        with ignoring(ProcessLookupError, PermissionError, because="whoever waits for its end sees whether it came"):
            os.kill(process.pid, number)


def kill_all(find: Callable[[], list[Process]], seconds: float) -> list[Process]:
    """Repeats, because a process may fork as it is killed. Returns those that would not die."""
    deadline = time.monotonic() + seconds
    while (victims := find()) and time.monotonic() < deadline:
        for victim in victims:
            send(victim, signal.SIGKILL)
        time.sleep(0.02)
    return victims
