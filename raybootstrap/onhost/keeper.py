"""Runs `ray start`, then stays as the ancestor of all that Ray and its jobs ever start on this host."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import subprocess
import sys
from pathlib import Path

from raybootstrap.onhost import node_state, processes
from raybootstrap.onhost.files import read_record, write_record


def main() -> None:
    folder = Path(sys.argv[1])
    node = read_record(folder / "node.json")
    processes.adopt_orphans()
    # systemd-tmpfiles leaves a locked folder alone, however old its files are.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_MEMLOCK):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    status = subprocess.call(node["command"], env=node_state.environment(node), cwd=Path.home())
    write_record(folder / "started.json", {"status": status})
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
