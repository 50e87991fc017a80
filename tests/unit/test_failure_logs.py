"""The error behind a failure, from what was printed. `failure_logs` has real output of torchrun and of Ray drivers."""

from pathlib import Path

import pytest

from raybootstrap.core.jobs import causes, host_troubles, known_errors, root_cause
from raybootstrap.core.jobs.printed_errors import PrintedErrors
from raybootstrap.core.jobs.records import HostTrouble
from raybootstrap.core.progress import counters

LOGS = Path(__file__).with_name("failure_logs")


def failure_of(lines, status=1, source="rank", since=0):
    errors = PrintedErrors()
    for line in lines:
        errors.feed(line, 1)
    ending = errors.ending(status, since)
    return root_cause.of_ending(ending.address or "b", source, 0 if source == "rank" else None, status, ending)


def log(name):
    return (LOGS / f"{name}.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("fault", "summary", "cause", "told"),
    [
        ("abort", "was killed by SIGABRT", "unknown", "SIGABRT"),
        ("kill", "was killed by SIGKILL", "unknown", "SIGKILL"),
        ("exit", "failed", "program", "bad config"),
        ("value", "", "program", "ValueError: bad shape"),
        ("ecc", "", "unknown", "ECC could not correct"),
        ("loader-raises", "", "program", "KeyError: 'label'"),
        ("loader-killed", "", "unknown", "ran out of memory"),
    ],
)
def test_torchruns_summary_hides_nothing(fault, summary, cause, told):
    failure = failure_of(log(f"torchrun-{fault}"))
    assert failure.summary.startswith(f"worker rank 1 on b {summary}") and causes.of_error(failure).cause == cause
    message = root_cause.as_finding(failure, None).message
    assert told in message and "ChildFailedError" not in message and not root_cause.is_victims(failure)


def test_a_torchrun_whose_workers_only_lost_a_peer_is_no_culprit():
    lines = [line.replace("-6 (pid", "1 (pid").replace("[rank0]", "[rank1]") for line in log("torchrun-abort")]
    assert root_cause.culprit([failure_of(lines)]) is None


@pytest.mark.parametrize(("fault", "told"), [("abort", "killed by SIGABRT"), ("ecc", "ECC could not correct")])
def test_a_drivers_failure_is_that_of_its_actor(fault, told):
    failure = failure_of(log(f"driver-{fault}"), source="driver")
    assert causes.suspect_of(failure) == "10.78.0.3" and told in root_cause.as_finding(failure, None).message


@pytest.mark.parametrize("actor", ["(Logger pid=576, ip=10.78.0.2) ", "(Logger pid=9, ip=10.78.0.3) ", ""])
def test_an_error_that_another_actor_caught_is_not_why_one_was_killed(actor):
    silent = [line for line in log("driver-abort") if "pid=802" not in line]
    failure = failure_of([f"{actor}ConnectionError: upload failed, retrying", *silent], source="driver")
    assert failure.host == "10.78.0.3" and "workers died" in root_cause.as_finding(failure, None).message


def test_a_task_that_dies_is_not_blamed_on_the_drivers_host():
    assert failure_of(log("driver-task-dies"), source="driver").summary == "a worker on 10.78.0.2 failed"


def test_a_shell_passes_on_a_crash():
    assert failure_of(["run.sh: line 2: 7 Segmentation fault python train.py"], 139).signal == "SIGSEGV"


def test_an_error_is_found_under_what_other_threads_print_unless_the_job_got_over_it():
    lines = ["Traceback (most recent call last):", "ValueError: no", *(f"uploading {part}" for part in range(500))]
    assert "ValueError: no" in failure_of(lines).last_lines
    assert "ValueError: no" not in failure_of(lines, since=2).last_lines


@pytest.mark.parametrize(
    ("line", "told", "suspect"),
    [
        ("OSError: [Errno 28] No space left on device", "A disk is full", True),
        ("OSError: [Errno 122] Disk quota exceeded: 'ckpt.pt'", "quota", True),
        ("RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 64 vs 0", "torch.save", True),
        ("OSError: [Errno 116] Stale file handle", "share", True),
        ("OSError: [Errno 5] Input/output error", "refused a read", True),
        ("RuntimeError: unable to write to file </torch_81_2_0>: No space left on device (28)", "/dev/shm", True),
        (
            "NCCL WARN Error: failed to extend /dev/shm/nccl-x to 9637892 bytes: No space left on device",
            "/dev/shm",
            True,
        ),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed. ", "out of memory", True),
        ("RuntimeError: DataLoader worker (pid(s) 7, 8) exited unexpectedly", "data loader died", True),
        ("RuntimeError: received 0 items of ancdata", "open files", True),
        ("RuntimeError: can't start new thread", "threads", True),
        ("NCCL WARN NET/IB : Got completion from peer 10.0.0.2<40> with error 4, opcode 0, vendor err 81", "ACS", True),
        ("NCCL WARN NET/IB: Got completion from peer 10.0.0.2<40> with status=4 opcode=0 vendor err 81", "ACS", True),
        ("NCCL WARN NET/IB : Got completion from peer 10.0.0.2<40> with error 12, opcode 0", "does not answer", True),
        ("NCCL WARN NET/IB : mlx5_0:1 Got async fatal event: local catastrophic error", "fatal error", True),
        ("Unable to determine the device handle for GPU0000:1B:00.0: Unknown Error", "no longer reach", True),
        ("DistNetworkError: The server socket has failed to listen. name: EADDRINUSE", "port", False),
        (
            "torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cuda//0",
            "rank 0",
            False,
        ),
        ("DistBackendError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from [0]", "rank 0", False),
        ("RuntimeError: Expected to have finished reduction in the prior iteration before starting", "DDP", False),
        ("RuntimeError: DDP expects same model across all ranks, but Rank 1 has 2 params", "different models", False),
        ("RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central", "cut short", False),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9", "memory ran out", False),
    ],
)
def test_common_failures_are_named(line, told, suspect):
    assert told in known_errors.explain([line]).meaning.sentence
    assert (causes.suspect_of(failure_of([line])) == "b") == suspect


def found(line, *troubles):
    failure = host_troubles.added_to(failure_of([line]), [HostTrouble(kind, host, kind, "") for kind, host in troubles])
    return failure.kind, [(trouble.kind, trouble.host) for trouble in failure.troubles]


def test_what_a_host_shows_is_told_only_where_it_bears_on_the_failure():
    others = ("other-disk", "b"), ("other-mount", "b"), ("memory-killer", "b")
    assert found("ValueError: no", *others) == ("exit", [])
    assert found("ValueError: no", ("disk", "a"), ("disk", "b")) == ("exit", [("disk", "b")])
    assert found("RuntimeError: unexpected pos 64 vs 0", others[0], others[2]) == ("exit", [others[0]])
    killed = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."
    assert found(killed, *others) == ("out-of-memory", [others[2]])
    assert found(killed, ("memory-killer", "a")) == ("exit", [])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("step 120 loss 0.31", {"step": 120}),
        ("{'loss': 0.3, 'global_step': 40, 'epoch': 0.02}", {"step": 40, "microepoch": 20_000}),
        ("\x1b[31mstep: 10  \x1b[32mloss: 2.1", {"step": 10}),
        ("epoch 001: loss=2.1, num_updates=300, num_epochs=9", {"epoch": 1, "updates": 300}),
        ("Epoch 3:  20%|##  | 200/1000 [00:04<00:16]", {"epoch": 3, "of 1000": 200}),
        ("iteration      500/  10000 | consumed samples", {"iter": 500}),
        ("Loading checkpoint shards: 3/4 [00:04<00:01], step_time=0.25, timestep 9", {}),
    ],
)
def test_how_far_a_job_has_got_is_read_from_its_lines(line, expected):
    assert counters.read(line) == expected


@pytest.mark.parametrize(
    "report",
    [
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "[2026-12-24 10:00:00,000] [ERROR] [launch.py:325:sigkill_handler] ['train.py'] exits with return code = 1",
    ],
)
def test_an_address_that_the_script_prints_is_no_dead_actors(report):
    error = ["[rank0]: Traceback (most recent call last):", "[rank0]: ValueError: bad", report]
    failure = failure_of(["ip: 10.0.0.5", *error], source="node")
    assert failure.host == "b" and "[rank0]: ValueError: bad" in failure.last_lines
