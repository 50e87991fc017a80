import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybootstrap.onhost.executor.line_reader import LineReader
from raybootstrap.onhost.node import lifecycle
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system import files, limits, processes
from raybootstrap.onhost.system.refusal import Refusal
from tests.bed.machine import CHECKOUT
from tests.bed.records import node_record


def test_the_probe_runs_by_hand_on_the_standard_library_alone():
    done = subprocess.run([sys.executable, "-S", "-m", "raybootstrap.onhost.probe"], cwd=CHECKOUT, capture_output=True)
    assert b'"127.0.0.1/8"' in done.stdout, done.stderr


@given(
    st.lists(st.text(st.characters(exclude_characters="\r\n\x1b", codec="utf-8"))),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 9),
)
def test_lines_survive_any_split_of_the_bytes(lines, line_end, step):
    reader, writer = os.pipe()
    output, content, seen = LineReader(reader), "".join(line + line_end for line in lines).encode(), []
    for start in range(0, len(content), step):
        os.write(writer, content[start : start + step])
        seen += output.read()
    os.close(writer)
    seen += output.read(to_the_end=True)
    os.close(reader)
    assert [one.text for one in seen if not one.is_redraw] == lines


@pytest.mark.parametrize(
    ("quotas", "share"),
    [
        ({}, 8),
        (
            {
                "proc/self/cgroup": "0::/pod/job",
                "sys/fs/cgroup/pod/cpu.max": "600000 100000",
                "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
    ],
)
def test_a_ranks_share_is_of_physical_cores_within_the_quota(tmp_path, quotas, share):
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 16},{n % 16 + 16}" for n in range(32)
    }
    for name, text in {**siblings, **quotas}.items():
        files.write_private(tmp_path / name, text)
    assert limits.thread_share(2, tmp_path, set(range(32))) == share


def test_a_recycled_pid_is_not_signalled():
    with subprocess.Popen(["sleep", "60"]) as sleeper:
        process = processes.look_up(sleeper.pid)
        processes.send(process._replace(started=process.started - 1), signal.SIGKILL)
        processes.send(process, signal.SIGTERM)
    assert sleeper.returncode == -signal.SIGTERM


def test_a_record_from_a_newer_release_is_not_misread(tmp_path):
    (tmp_path / "node.json").write_text('{"format": 3}')
    with pytest.raises(Refusal, match="newer raybootstrap"):
        files.read_record(tmp_path / "node.json", dict)


def test_a_node_is_never_taken_for_dead_just_after_its_start(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    real_read, unready = node_state.read_text, iter([True] * 3)
    # For a moment after exec, the kernel shows an empty command line.
    monkeypatch.setattr(node_state, "read_text", lambda path: "" if next(unready, False) else real_read(path))
    session = Session({"raybootstrap/__init__.py": "", **onhost_sources()}, "lab", "a")
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nexec /bin/sleep 60")
    python.chmod(0o755)
    record = node_record(temp_dir=str(tmp_path / "node"), python=str(python))

    session.lock = "held"
    watched = {"gpus": [], "ports": [], "interface": "lo", "ignored": [], "notify": None}
    service = {"release": "1.0", "watched": watched, "pynvml": "", "key": ""}
    lifecycle.start(session, node=record, env={}, heads={}, unset=[], token="token", service=service)
    try:
        assert lifecycle.await_start(session, seconds=0) is None
    finally:
        assert lifecycle.stop(session)["left"] == []


def onhost_sources():
    return {str(file.relative_to(CHECKOUT)): file.read_text() for file in CHECKOUT.glob("raybootstrap/*/**/*.py")}


def test_a_recycled_pid_is_not_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    session = Session({}, "lab", "a")
    with subprocess.Popen(["sleep", "60"]) as heir:
        record = node_record(temp_dir=str(tmp_path / "node"), keeper_pid=heir.pid)
        files.write_record(node_state.record_path("lab", "a"), record)
        assert lifecycle.stop(session, is_locked=False) == {"stopped": 0, "left": []}
        processes.send(processes.look_up(heir.pid)._replace(started=1), signal.SIGKILL)
        heir.terminate()
    assert heir.returncode == -signal.SIGTERM
