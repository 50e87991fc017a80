"""The kernel's real memory killer, in a control group that holds one rank."""

import os
import re
from pathlib import Path

import pytest

from tests.bed.site import eventually

GREEDY = """
    import os, time
    print("started")
    while not os.path.exists("/opt/shared/eat"):
        time.sleep(0.1)
    hoard = [os.urandom(1 << 20) for _ in range(500)]
"""


@pytest.fixture
def small_cgroup(bed):
    version_1 = Path("/sys/fs/cgroup/memory")
    # In version 1 it goes inside our own group, whose limits then still hold. Version 2 forbids that.
    ours = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())
    group = (version_1 / ours[1] if ours else version_1.parent) / f"raybootstrap-test-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as problem:
        pytest.skip(f"no control group can be made: {problem}")
    (group / ("memory.limit_in_bytes" if ours else "memory.max")).write_text("50M")
    if (group / "memory.swap.max").exists():
        (group / "memory.swap.max").write_text("0")
    yield group
    eventually(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_a_rank_ended_by_the_kernel_is_reported_so(lab, small_cgroup):
    job = lab.detach(GREEDY, "--launcher", "node", "--hosts", "gpu02")
    lab.await_log(job, "started")
    host = lab.hosts[1]
    namespace = os.readlink(f"/proc/{host.pid}/ns/pid")
    [rank] = [pid for pid in os.popen("pgrep -f 'job[.]py$'").read().split() if _namespace(pid) == namespace]
    (small_cgroup / "cgroup.procs").write_text(rank)
    (lab.shared / "eat").touch()

    failure = lab.json("logs", "-f", job)["details"]["failure"]

    assert failure["exit_status"] == 137 and "memory killer" in failure["summary"]


def _namespace(pid):
    return os.readlink(f"/proc/{pid}/ns/pid") if os.path.exists(f"/proc/{pid}") else None
