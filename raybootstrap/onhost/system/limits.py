"""What this process may use of the machine."""

from __future__ import annotations

import os
import re
import resource
import signal
from pathlib import Path
from typing import Iterator

from raybootstrap.core.debug import ignoring
from raybootstrap.core.names import CPUS_VARIABLE
from raybootstrap.onhost.system.files import read_text


def undo_inherited_settings() -> None:
    """Undoes what our own processes may hand down: blocked and ignored signals, and their place in the OOM line."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGCHLD):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    with ignoring(OSError, because="the job then keeps its place in the memory killer's line"):
        Path("/proc/self/oom_score_adj").write_text("0")


def raise_soft_limits() -> None:
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_MEMLOCK):
        with ignoring(OSError, ValueError, because="`plan` warns of a limit that is too low"):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)


def oom_kills() -> int:
    """Returns how many processes the kernel's memory killer has ended since boot."""
    found = re.search(r"^oom_kill (\d+)", read_text("/proc/vmstat"), re.MULTILINE)
    return int(found[1]) if found else 0


def thread_share(ranks: int, root: Path = Path("/"), cpus: set[int] | None = None) -> int:
    """Returns one rank's share of the physical cores, within the cgroup's quota."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {read_text(root / topology.format(cpu)) or cpu for cpu in cpus or os.sched_getaffinity(0)}
    given = int(os.environ.get(CPUS_VARIABLE) or len(cores))
    return max(1, int(min([len(cores), given, *_cpu_quotas(root)]) / ranks))


def most_tasks(root: Path = Path("/")) -> int | None:
    """Returns the cgroup's limit on processes and threads together."""
    limits = (read_text(folder / "pids.max") for folder in _cgroups(root, "pids"))
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def reached_task_limit(share: float, root: Path = Path("/")) -> int | None:
    """Returns a cgroup's limit on processes and threads, if that share of it is in use."""
    for folder in _cgroups(root, "pids"):
        limit, used = read_text(folder / "pids.max"), read_text(folder / "pids.current")
        if limit.isdigit() and used.isdigit() and int(used) >= share * int(limit):
            return int(limit)
    return None


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder in _cgroups(root, "cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(read_text(folder / name) for name in names).split()
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) / int(words[1])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Ours and each one above it, in either cgroup version."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                yield root / "sys/fs/cgroup" / controllers / level.relative_to("/")
