"""Looks for what on this host can make a job fail: full disks, broken mounts, and limits that are reached."""

from __future__ import annotations

import os
import re
from functools import partial
from typing import Iterable, Iterator, Sequence

from raybootstrap.core.jobs.known_errors import ENLARGE_SHM, FREE_ROOM
from raybootstrap.core.jobs.records import HostTrouble
from raybootstrap.onhost.system import limits, timeouts
from raybootstrap.onhost.system.files import list_visible, read_text

SHM = "/dev/shm"
ANSWER_SECONDS = 2
# A disk is full with less than both of these free. /dev/shm empties as soon as its user dies, so less is enough there.
FULL_BYTES, FULL_SHARE, SHM_FULL_SHARE = 64 << 20, 0.02, 0.1
NEAR_A_LIMIT = 0.95
MOST_MOUNTS = 64
# The kinds of file system that a job may save on.
STORAGE = re.compile(
    r"ext\d|xfs|btrfs|zfs|tmpfs|overlay|nfs\d?|lustre|gpfs|beegfs|ceph|cifs|wekafs|virtiofs|fuse(\..*)?$"
)
SYSTEMS_OWN = ("/proc/", "/sys/", "/dev/", "/run/", "/snap/", "/boot/", "/var/lib/")


def of_storage(host: str, folders: Sequence[str]) -> list[HostTrouble]:
    """Finds full disks and broken mounts. Those that hold none of the job's `folders` are marked as other ones."""
    mounts = list(dict.fromkeys(_mounts()))
    used = [_mount_of(folder, mounts) for folder in [*folders, SHM]]
    paths = list(dict.fromkeys([*used, *mounts[:MOST_MOUNTS]]))
    answers = timeouts.in_parallel([partial(_of_mount, host, path, path in used) for path in paths], ANSWER_SECONDS)
    return [
        trouble
        for path, found in zip(paths, answers)
        for trouble in (found if found is not None else [_broken(host, path, path in used, "does not answer")])
    ]


def of_shm(host: str) -> list[HostTrouble]:
    return _of_mount(host, SHM, is_used=True) if os.path.isdir(SHM) else []


def of_limits(host: str, pids: Iterable[int]) -> Iterator[HostTrouble]:
    for pid in pids:
        limit = re.search(r"Max open files\s+(\d+)", read_text(f"/proc/{pid}/limits"))
        if limit and len(list_visible(f"/proc/{pid}/fd")) >= NEAR_A_LIMIT * int(limit[1]):
            remedy = "Look for files that it never closes, or raise the hard limit `nofile` in /etc/security/limits.d."
            yield HostTrouble("limit", host, f"One of its processes was at its limit of {limit[1]} open files.", remedy)
            break
    if most := limits.reached_task_limit(NEAR_A_LIMIT):
        remedy = "Use fewer workers or threads, or raise TasksMax (for a container: --pids-limit)."
        yield HostTrouble("limit", host, f"Its control group was at its limit of {most} processes and threads.", remedy)


def of_memory_killer(host: str) -> HostTrouble:
    remedy = "Use fewer data loaders, or load less at once. `dmesg` there shows what it ended."
    return HostTrouble("memory-killer", host, "The kernel's memory killer has just ended a process.", remedy)


def _mounts() -> Iterator[str]:
    for line in read_text("/proc/self/mounts").splitlines():
        _, escaped, kind, options, *_ = line.split()
        path = re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), escaped)
        is_systems = f"{path}/".startswith(SYSTEMS_OWN) and path != SHM
        if STORAGE.match(kind) and not is_systems and (path == "/" or "ro" not in options.split(",")):
            yield path


def _mount_of(folder: str, mounts: Sequence[str]) -> str:
    """Finds a folder's mount by name alone, since following links could hang on the very mount that is broken."""
    return max((path for path in mounts if f"{folder}/".startswith(f"{path}/")), key=len, default=folder)


def _of_mount(host: str, path: str, is_used: bool) -> list[HostTrouble]:
    try:
        disk = os.statvfs(path)
    except (FileNotFoundError, PermissionError):
        return []
    except OSError as error:
        return [_broken(host, path, is_used, f"is broken: {error.strerror}")]
    free, size = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
    figures = f"{free >> 20:,} MiB of {size >> 20:,} MiB are free"
    if path == SHM:
        is_full = free < SHM_FULL_SHARE * size
        return [HostTrouble("disk", host, f"{SHM} is full: {figures}.", ENLARGE_SHM)] if is_full else []
    if is_used and disk.f_flag & os.ST_RDONLY:
        return [_broken(host, path, is_used, "is read-only")]
    if free < min(FULL_BYTES, FULL_SHARE * size):
        message = f"The disk of {path} is full: {figures}."
    elif disk.f_files and not disk.f_favail:
        message = f"The disk of {path} has room for no more files."
    else:
        return []
    return [HostTrouble("disk" if is_used else "other-disk", host, message, FREE_ROOM)]


def _broken(host: str, path: str, is_used: bool, how: str) -> HostTrouble:
    remedy = "Look in `dmesg` there, check its disk or server, and mount it again."
    return HostTrouble("mount" if is_used else "other-mount", host, f"The mount {path} {how}.", remedy)
