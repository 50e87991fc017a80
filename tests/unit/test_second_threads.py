"""Which threads of a real Python count as being at work beside the one that trains."""

import os
import subprocess
import sys

import pytest

from raybootstrap.onhost.checkpoints.job_processes import JobProcesses
from raybootstrap.onhost.system import code_cache
from raybootstrap.transport import bootstrap

SCRIPT = """
import concurrent.futures, os, queue, sys, threading, time
def write_pieces():
    time.sleep(600)
def await_work():
    queue.Queue().get()
pool = concurrent.futures.ThreadPoolExecutor()
{}
time.sleep(0.2), print(flush=True), input()
"""


def signs_of(line, home, monkeypatch, have_saved=False):
    monkeypatch.setenv("HOME", str(home))
    job = f"job-{os.urandom(4).hex()}"
    env = {**os.environ, "PYTHONPATH": str(code_cache.install(bootstrap._sources()))}
    env.update(RAYBOOTSTRAP_JOB=job, RAYBOOTSTRAP_HOST="gpu01")
    command = [sys.executable, "-c", SCRIPT.format(line)]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        try:
            rank.stdout.readline()
            processes = JobProcesses(job, "gpu01")
            processes.refresh()
            return processes.signs(processes.bytes_written("wchar") if have_saved else ())
        finally:
            rank.kill()


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("threading.Thread(target=write_pieces).start()", True),
        ("pool.submit(write_pieces)", True),
        ("pool.submit(int).result()", False),
        ("threading.Thread(target=await_work).start()", False),
        ("threading.Thread(target=time.sleep, args=[600]).start()", False),
    ],
)
def test_only_a_thread_in_the_scripts_own_code_counts(tmp_path, monkeypatch, line, counts):
    [signs] = signs_of(line, tmp_path, monkeypatch)
    assert signs.has_a_second_thread == counts


@pytest.mark.parametrize("have_saved", [True, False])
def test_a_fork_counts_once_it_has_saved(tmp_path, monkeypatch, have_saved):
    found = signs_of("os.fork() or os._exit(len(sys.stdin.read()))", tmp_path, monkeypatch, have_saved)
    assert sorted(signs.has_a_second_thread for signs in found) == [False, have_saved]
