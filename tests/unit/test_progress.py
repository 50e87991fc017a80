"""Real Python processes with the real stack server, sampled as a host's service does it."""

import os
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import replace

import pytest

from raybootstrap.core.progress.samples import HostSample, ProcessSample, Spot
from raybootstrap.core.progress.tracker import Tracker
from raybootstrap.core.progress.usage import Activity, Usage, has_written
from raybootstrap.onhost.facts import troubles
from raybootstrap.onhost.stacks import stack_reader, stack_server
from raybootstrap.onhost.stacks.job_sampler import JobSampler
from tests.bed.records import node_record

START = """
import os, queue, subprocess, sys, threading, time
def beside(work):
    def repeat():
        while True:
            work(), time.sleep(0.2)
    threading.Thread(target=repeat, daemon=True).start()
def ready():
    open("ready", "w").close()
"""
STUCK = {
    "a deadlock": "ready(); queue.Queue().get()",
    "a side thread prints": "beside(lambda: print(time.time())); ready(); queue.Queue().get()",
    "a side process prints": """
        subprocess.Popen(["sh", "-c", "while echo alive; do sleep 1; done"]); ready(); queue.Queue().get()
    """,
    "a side thread prints through tee": """
        open("t.py", "w").write(open(sys.argv[0]).read().partition('open("t.py"')[0] + (
            "beside(lambda: print(time.time(), flush=True)); ready(); queue.Queue().get()"))
        os.execvp("sh", ["sh", "-c", f"{sys.executable} t.py | tee log"])
    """,
    "it polls in MPI": """
        import types; request = types.SimpleNamespace(Test=os.sched_yield); ready()
        while not request.Test(): pass
    """,
    "it polls for a file": "ready()\nwhile not os.path.exists('never'): time.sleep(0.2)",
    "it holds the GIL": "import ctypes; ready(); ctypes.PyDLL(None).sleep(600)",
    "it spins in MPI's barrier": """
        import types; world = types.SimpleNamespace(Barrier=__import__("hashlib").pbkdf2_hmac); ready()
        world.Barrier("sha256", b"", b"", 2**31 - 1)
    """,
    "it spins in MPI's gather": """
        import types; comm = types.SimpleNamespace(gather=__import__("hashlib").pbkdf2_hmac); ready()
        comm.gather("sha256", b"", b"", 2**31 - 1)
    """,
    "it spins on its GPU, with the GIL held": """
        import types; sys.modules["torch.cuda"] = types.SimpleNamespace(_initialized=True); ready()
        time.sleep(1); any(__import__("itertools").repeat(0))
    """,
    "it spins in MPI, with the GIL held": """
        sys.modules["mpi4py.MPI"] = sys; ready(); time.sleep(1); any(__import__("itertools").repeat(0))
    """,
    # It spins on a lock that it holds, after Python has ended.
    "it spins in MPI_Finalize": """
        import ctypes; libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p
        lock = ctypes.c_void_p(libc.malloc(64)); libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock)
        libc.__cxa_atexit(libc.pthread_spin_lock, lock, None); ready(); time.sleep(1)
    """,
}
AT_WORK = {
    "another program in its place": "ready(); time.sleep(1); os.execvp('sh', ['sh', '-c', 'while :; do :; done'])",
    "a compile that holds the GIL": "ready(); time.sleep(1); sum(range(10**12))",
    "an evaluation": "ready()\nwhile True: sum(range(10**5))",
    "a compile in one call": "import hashlib; ready(); hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)",
    "a compile in a child": "ready(); subprocess.run(['sh', '-c', 'while :; do echo x; sleep 0.2; done'])",
    "a slow save": """
        with open("model.pt", "wb", buffering=0) as file:
            ready()
            while True: file.write(b"x" * 100), time.sleep(0.2)
    """,
    "a save in the background": """
        beside(lambda: open("model.pt", "wb").write(b"x" * 10**6)); ready(); queue.Queue().get()
    """,
    "a loop that prints": "ready()\nwhile True: print(time.time()), time.sleep(0.2)",
    "work in a thread that it joins": """
        def train():
            ready()
            while True: print(time.time()), time.sleep(0.2)
        thread = threading.Thread(target=train); thread.start(); thread.join()
    """,
}


@pytest.fixture
def watch(tmp_path):
    """Starts a script as a job's rank, and returns a function that samples it."""
    job, started = f"job-{os.urandom(4).hex()}", []

    def start(script):
        (code := tmp_path / "code").mkdir()
        shutil.copy(stack_server.__file__, code / "sitecustomize.py")
        (tmp_path / "train.py").write_text(START + textwrap.dedent(script))
        env = {"RAYBOOTSTRAP_JOB": job, "RAYBOOTSTRAP_HOST": "a", "RANK": "0", "PYTHONPATH": str(code)}
        command = [sys.executable, "-u", "train.py"]
        options = {"cwd": tmp_path, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started.append(subprocess.Popen(command, env={**os.environ, **env}, start_new_session=True, **options))
        while not (tmp_path / "ready").exists():
            assert started[0].poll() is None
            time.sleep(0.05)
        sampler, tracker = JobSampler(node_record(name="a", temp_dir=str(tmp_path)), job), Tracker(time.monotonic())

        def sample():
            found = sampler.sample(1, 0.2)
            tracker.observe({"a": found}, found.seconds, time.monotonic(), is_partial=False)
            return tracker

        # The first has all of its start-up.
        sample()
        sample.ask = lambda: stack_reader.ask_briefly(job, "a", started[0].pid)
        return sample

    yield start
    for process in started:
        os.killpg(process.pid, 9)
        process.wait()


@pytest.mark.parametrize("script", STUCK.values(), ids=STUCK)
def test_a_stuck_rank_shows_no_progress(watch, script):
    sample = watch(script)
    assert any(sample().stalled_for >= 2 for _ in range(10))


@pytest.mark.parametrize("script", AT_WORK.values(), ids=AT_WORK)
def test_long_quiet_work_is_no_hang(watch, script):
    sample = watch(script)
    assert max(sample().stalled_for for _ in range(3)) < 3


@pytest.mark.parametrize(
    "script",
    [
        "try: raise ValueError('bad shape')\nfinally: ready(); queue.Queue().get()",
        "import atexit; atexit.register(lambda: (ready(), queue.Queue().get())); raise ValueError('bad shape')",
    ],
    ids=["in a finally", "at exit"],
)
def test_an_error_is_seen_in_a_rank_that_hangs_as_it_cleans_up(watch, script):
    _, process = watch(script)().error_in_hand()
    assert (process.rank, process.error[-1]) == (0, "ValueError: bad shape")


@pytest.mark.parametrize(("script", "expected"), [("import json", False), ("import paddle", True)])
def test_a_rank_says_if_it_has_a_library_whose_collectives_are_not_counted(watch, tmp_path, script, expected):
    (tmp_path / "paddle.py").touch()
    assert watch(f"{script}; ready(); time.sleep(60)").ask()["uses_other_collectives"] == expected


def test_looks_never_deadlock_a_rank_that_has_garbage_and_starts_threads(watch):
    sample = watch("""
        import gc
        class Batch:
            def __del__(self):
                time.sleep(0.001)
        for _ in range(30):
            beside(int)
        gc.set_threshold(20), ready()
        while gc.isenabled():
            thread = threading.Thread(target=int); thread.start(); thread.join()
            batch = Batch(); batch.cycle = batch; del batch
            time.sleep(0.001)
    """)
    assert all(sample.ask() and not time.sleep(0.002) for _ in range(100))
    assert "_serve" not in str(sample.ask()["threads"])


def observed(*samples, lines=(), is_partial=False):
    tracker = Tracker(0)
    for number, sample in enumerate(samples):
        if lines:
            tracker.note_output([line.format(number) for line in lines])
        tracker.observe({"a": sample}, 10, 10 * (number + 1), is_partial=is_partial)
    return tracker


def test_a_rank_that_says_the_same_while_the_others_wait_is_stuck_and_one_that_counts_is_not():
    retries = ProcessSample(2, 1, "", 10, spots=[Spot("train.py", 5, "load", "", "", 10)])
    sample = HostSample(10, [ProcessSample(1, 0, "", 10, waiting=10), retries], has_written=True)
    assert observed(*[sample] * 5, lines=["trying again"]).stalled_for == 30
    assert observed(*[sample] * 5, lines=["evaluated {}"]).stalled_for == 0


def test_a_step_that_rises_is_progress_whichever_thread_prints_it():
    assert observed(*[HostSample(10)] * 5, lines=["step {} loss 0.3"]).stalled_for == 0
    assert observed(*[HostSample(10)] * 5, lines=["alive at step 8 after {} s", "alive at step 7"]).stalled_for == 50


def test_what_a_shell_started_beside_a_rank_writes_is_no_progress():
    monitor, python = Activity(2, 1, Usage(bytes_written=900)), Activity(3, 1, Usage(), thread=Usage())
    assert has_written([monitor, python]) and not has_written([monitor, python._replace(has_trained=True)])


def test_output_is_the_sign_where_a_host_tells_too_little():
    assert not observed(*[HostSample(10, has_written=None)] * 5, lines=["alive"]).stalled_for
    assert not observed(*[HostSample(10)] * 5, lines=["alive"], is_partial=True).stalled_for
    assert observed(*[HostSample(10)] * 5, lines=["alive"]).stalled_for == 50


def test_the_rate_is_one_ranks_and_an_error_that_it_trained_past_is_forgotten():
    ranks = [ProcessSample(n, n, "", 10, collectives=900, new_collectives=40, error=["KeyError: x"]) for n in range(4)]
    tracker = observed(*[HostSample(10, ranks, collectives_ago=0)] * 5)
    assert (tracker.collectives_per_second, tracker.error_in_hand()) == (4, None)
    assert observed(HostSample(10)).collectives_per_second is None


@pytest.mark.parametrize("collectives", [0, 900])
def test_an_error_is_not_forgotten_while_the_other_ranks_finish_a_long_step(collectives):
    def sample(ago, **failing):
        ranks = [ProcessSample(n, n, "", 10, collectives=collectives, advanced_ago=ago) for n in range(2)]
        return HostSample(10, [ranks[0], replace(ranks[1], **failing)], ago if collectives else None, is_busy=True)

    finishing = sample(1, advanced_ago=None, error=["ValueError: bad shape"])
    assert observed(sample(1), finishing, finishing, finishing).error_in_hand()[1].rank == 1
    assert not observed(*[sample(1, error=["KeyError: x"])] * 3).error_in_hand()


def test_a_full_disk_and_a_mount_that_hangs_are_found(monkeypatch):
    def statvfs(path):
        time.sleep(60 * (path == "/data"))
        return os.statvfs_result((4096, 4096, 10**6, 0, 0 if path == "/home" else 10**5, 9, 9, 9, 0, 255))

    monkeypatch.setattr(troubles, "_mounts", lambda: ["/", "/home", "/data", "/dev/shm"])
    monkeypatch.setattr(troubles.os, "statvfs", statvfs)
    assert [(trouble.kind, trouble.message) for trouble in troubles.of_storage("a", ["/home/me/job", "/tmp/x"])] == [
        ("disk", "The disk of /home is full: 0 MiB of 3,906 MiB are free."),
        ("other-mount", "The mount /data does not answer."),
    ]


@pytest.mark.parametrize(
    ("line", "is_stuck"), [("2026-01-01 10:00:{:02},123 retrying", True), ("scored {} of 99", False)]
)
def test_a_line_that_differs_only_in_its_time_is_the_same_line_again(line, is_stuck):
    ranks = [ProcessSample(1, 0, "g", 10, asleep=10), ProcessSample(2, 1, "g", 10, waiting=10)]
    tracker = Tracker(0)
    for number in range(10):
        tracker.note_output([line.format(number)])
        tracker.observe({"a": HostSample(10, ranks, has_written=True)}, 10, 10 * number, is_partial=False)
    assert bool(tracker.stalled_for) == is_stuck
