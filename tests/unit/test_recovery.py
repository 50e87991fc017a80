"""The cause of a failure, what follows it, and what `supervise` does."""

import queue
from dataclasses import replace
from pathlib import Path

import pytest

from raybootstrap.core.cluster.supervision import Pulse, Supervision
from raybootstrap.core.findings import error
from raybootstrap.core.gpu.report import Gpu
from raybootstrap.core.health import symptoms
from raybootstrap.core.jobs import causes, recovery, root_cause
from raybootstrap.core.jobs.printed_errors import Ending
from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord, HostTrouble
from raybootstrap.core.nccl_test.verdict import Verdict
from raybootstrap.core.progress.samples import HostSample
from raybootstrap.core.progress.tracker import Tracker
from raybootstrap.core.records import LastHead
from raybootstrap.onhost.system import notify
from tests.bed.records import job_spec

H100 = Path(__file__).with_name("h100")
DAY = 86400
XID = symptoms.of_xid(Gpu(0, "GPU-0", "H100", "bus"), 79).at(0)


def attempt(cause, seconds=10, host=None, error="ValueError: bad shape", **fields):
    failure = FailureRecord("it failed", "hang" if cause == "hang" else "exit", host, last_lines=(error,))
    return AttemptRecord(0, ["a", "b"], 0, seconds, cause, failure, **fields)


def bug(seconds=10, **fields):
    return attempt("program", seconds, **fields)


def step(*attempts, **options):
    return recovery.next_step(attempts, job_spec(**{"recover": True, **options}))


@pytest.mark.parametrize(
    ("status", "lines", "cause", "suspect"),
    [
        (1, ["ValueError: bad shape"], "program", None),
        (3, [], "program", None),
        (1, "out-of-memory", "program", None),
        (1, "device-assert", "program", None),
        (1, ["RuntimeError: CUDA error: uncorrectable ECC error encountered"], "unknown", "b"),
        (1, "illegal-access", "unknown", "b"),
        (-6, "peer-killed", "unknown", None),
        (-11, [], "unknown", "b"),
    ],
)
def test_a_ranks_own_words_point_at_a_host_and_never_cordon_it(status, lines, cause, suspect):
    said = (H100 / f"{lines}.txt").read_text().splitlines() if isinstance(lines, str) else lines
    failure = root_cause.of_process("b", "rank", 1, status, said)
    found = causes.of_error(failure)
    assert (found.cause, found.culprits, causes.suspect_of(failure)) == (cause, {}, suspect)


def test_a_host_out_of_memory_and_a_killed_helper_cordon_nobody():
    out_of_memory = root_cause.of_ending("b", "rank", 1, -9, Ending([], "SIGKILL"), out_of_memory=True)
    assert causes.of_error(out_of_memory).cause == "program"
    killed = causes.of_error(FailureRecord("the job's supervisor on b was killed", "helper-ended", "b"))
    assert (killed.cause, killed.is_ours, killed.culprits) == ("unknown", True, {})


def test_health_and_the_search_name_only_a_hosts_own_fault():
    assert list(causes.of_health({"a": [], "b": [XID]}).culprits) == ["b"] and not causes.of_health({"a": [], "b": []})
    assert causes.of_health({"a": [XID], "b": [XID]})[:3:2] == ("hardware", {})
    for code, hosts, expected in (("bad-gpu", "b", ["b"]), ("bad-link", "ab", ["b"]), ("culprit-unknown", "ab", [])):
        found = causes.of_test(Verdict("nccl", (error(code, hosts, "It fails.", ""),)))
        assert (found.cause, list(found.culprits)) == ("hardware" if expected else "unknown", expected)


def test_faults_of_the_hardware_and_of_our_own_processes_cost_the_job_nothing():
    hardware = attempt("hardware")
    assert step(hardware).goes_on and not step(hardware).pause and step(*[hardware] * 500).pause == 300
    assert not step(*[attempt("hardware", host=host) for host in "abcd" * 20]).pause
    assert step(bug(), hardware, bug()).goes_on
    assert not step(hardware, hardware, recover=False, max_restarts=1).goes_on
    ours = attempt("unknown", is_ours=True)
    assert step(*[ours] * 9).goes_on and not step(*[ours] * 10).goes_on and not step(bug(), ours, bug()).goes_on


def test_a_typo_costs_one_more_attempt_and_max_restarts_adds_to_that():
    assert step(bug()).goes_on and not step(bug(), bug()).goes_on
    assert step(*[bug()] * 3, max_restarts=2).goes_on and not step(*[bug()] * 4, max_restarts=2).goes_on


def test_one_error_is_the_same_on_another_host_with_other_numbers():
    first = bug(host="a", error="[rank0]: OSError: /tmp/tmpab_x/0x7f31 has 17 of 2.5e9 bytes")
    again = bug(host="b", error="[rank9]: OSError: /tmp/tmpzzqq/0x11aa has 4 of 3 bytes")
    assert not step(first, again).goes_on and step(first, bug()).goes_on


@pytest.mark.parametrize("mark", ["", "[rank1]: "])
def test_errors_are_told_apart_whatever_their_names(mark):
    def raised(error):
        lines = ["Traceback (most recent call last):", '  File "a.py", line 1, in load', "    f()", error, "done: 1"]
        return replace(bug(), failure=root_cause.of_process("b", "rank", 1, 1, [mark + line for line in lines]))

    timeout, empty = raised("subprocess.TimeoutExpired: Command 'ls' timed out"), raised("_queue.Empty")
    assert step(timeout, empty).goes_on and not step(empty, empty).goes_on
    assert causes.of_error(empty.failure).evidence == "_queue.Empty"


def test_errors_that_take_turns_or_never_repeat_end_a_job_that_gets_no_further():
    assert not step(bug(), bug(error="KeyError: x"), bug()).goes_on
    different = [bug(error=f"KeyError: {letter}") for letter in "abcdefghij"]
    assert step(*different[:9]).goes_on and not step(*different).goes_on


@pytest.mark.parametrize(
    ("first", "second", "goes_on"),
    [
        (bug(DAY, saved="x"), bug(60, saved="y"), True),
        (bug(saved="x", reached={"step": 20}), bug(saved="y", reached={"step": 40}), True),
        (bug(reached={"step": 20}), bug(reached={"step": 40}), True),
        (bug(DAY, collectives=9000), bug(DAY, collectives=5000), True),
        (bug(DAY, reached={"epoch": 0}), bug(DAY / 2, reached={"epoch": 0}), True),
        (bug(DAY, saved="settings"), bug(DAY / 2, saved="settings"), True),
        (bug(DAY), bug(DAY), True),
        (bug(DAY, collectives=9000), bug(DAY, collectives=9100), True),
        (bug(900), bug(910), False),
        (bug(DAY, saved="x"), bug(200, saved="x"), False),
        (bug(DAY, collectives=9000), bug(DAY / 2, collectives=9010), False),
        (bug(DAY, reached={"step": 500}), bug(900, reached={"step": 500}), False),
        (bug(DAY, saved="x", reached={"step": 500}), bug(DAY, saved="y", reached={"step": 500}), False),
    ],
    ids=[
        "a new save",
        "a new save, soon",
        "a later step",
        "saves that we can't see",
        "one long epoch",
        "only its settings are in its folder",
        "a token that expires each day",
        "a leak",
        "the same quarter of an hour",
        "a bug after the last save",
        "the same number of collectives",
        "the same step",
        "it saves and never loads",
    ],
)
def test_what_counts_as_new_progress(first, second, goes_on):
    assert step(first, second).goes_on == goes_on


@pytest.mark.parametrize(
    ("suspects", "used", "avoided"),
    [("b", "ab", "b"), ("b", "abc", ""), ("ab", "ab", "b"), ("b", "ac", "b"), ("bc", "ac", "b"), ("x", "ax", "")],
    ids=["a spare", "only a smaller one", "one for two", "as before", "the spare fails too", "it is cordoned"],
)
def test_a_driver_is_kept_off_a_suspect_only_if_a_spare_can_stand_in(suspects, used, avoided):
    gpus = {"a": 8, "b": 8, "c": 8, "small": 4}
    assert recovery.replaceable(list(suspects), gpus, set(used)) == list(avoided)


@pytest.mark.parametrize(
    ("lines", "goes_on"),
    [
        (["warmup_step=100", "max_step=90000"], True),
        (["batch: 32", "Epoch 0", "Epoch 0"], True),
        (["Map: 10/5000 [00:01<00:09]", "Map: 5000/5000 [00:10<00:00]"], True),
        (["global_step 499", "global_step 500"], False),
    ],
)
def test_only_a_number_that_counts_shows_that_two_attempts_ended_at_one_step(lines, goes_on):
    tracker = Tracker(0)
    tracker.note_output(lines)
    assert step(*(bug(days * DAY, reached=tracker.reached) for days in (3, 1))).goes_on == goes_on
    assert step(*(bug(3600, saved=save, reached=tracker.reached) for save in "xy")).goes_on == goes_on


def test_a_fault_that_comes_each_day_never_ends_a_job_that_saves():
    assert step(*[bug(DAY, saved=str(day)) for day in range(100)]).goes_on
    assert step(*[bug(reached={"step": step}) for step in range(100)]).goes_on
    assert not step(*[bug(saved=f"settings {start}") for start in range(10)]).goes_on


def test_a_mount_that_is_seen_to_be_broken_is_waited_out_and_a_full_disk_is_not():
    def with_trouble(kind):
        failed = bug(host="b", error="OSError: [Errno 116] Stale file handle")
        return replace(failed, failure=replace(failed.failure, troubles=(HostTrouble(kind, "b", "", ""),)))

    assert [step(*[with_trouble("mount")] * count).pause for count in (1, 2, 9)] == [2, 4, 300]
    assert not step(*[with_trouble("mount")] * 10).goes_on and not step(*[with_trouble("disk")] * 2).goes_on


def test_a_hang_repeats_like_any_error_and_its_wait_is_no_work():
    hang = attempt("hang", 10 + 1800, error="")
    assert step(hang).goes_on and not step(hang, hang).goes_on
    assert step(hang, attempt("hang", DAY, error="")).goes_on


def test_an_error_that_came_with_a_save_gets_a_try_from_the_one_before():
    cut = bug(error="EOFError: ran out of input", saved="x", resumed_from=5)
    assert step(bug(DAY, saved="x"), cut, cut).goes_on
    assert not step(bug(DAY, saved="x"), cut, cut, replace(cut, resumed_from=4)).goes_on


def test_the_host_that_an_error_last_pointed_at_is_avoided_most_and_the_rest_keep_their_ranks():
    assert recovery.left_out([bug(host="c"), *(attempt("unknown", suspect=host) for host in "bab")]) == ["a", "b"]
    assert recovery.keeping_places("abcd", "acdx") == list("axcd") and recovery.keeping_places("", "ab") == list("ab")


def test_a_notifier_that_fails_or_hangs_holds_nothing_up(tmp_path, monkeypatch):
    monkeypatch.setattr(notify, "SECONDS", 0.5)
    complaints, heard = [], queue.SimpleQueue()
    for line in ("cat > told; echo no route; exit 7", "sleep 60"):
        notifier = notify.Notifier(line, "lab", tmp_path, {}, heard.put)
        notifier.tell("failed", "job-1 has\nfailed: $(rm x)", "job-1")
        complaints.append(heard.get(timeout=30))
    assert (tmp_path / "told").read_text().startswith('{"text": "lab: job-1 has failed: $(rm x)", "event": "failed"')
    assert complaints == [
        "--notify exited with 7, for the event `failed`: no route",
        "--notify was killed after 0.5 s, for the event `failed`",
    ]


LAST = LastHead("a", 1, "10.0.0.1:6379", list("abcd"))
WORKER = Pulse(LAST, "run", 1, is_running=True)
HEAD = replace(WORKER, members=list("abcd"), alive=list("abcd"))
HEALTHY = {"a": HEAD, **dict.fromkeys("bcd", WORKER)}
ORPHAN = replace(WORKER, unreachable_head=LAST.address)


def ups(seen, seconds=100, head_may_move=True):
    """When `up` is run, on which hosts and under which head, if the hosts go on saying this."""
    supervision, found = Supervision("abcd", "a", head_may_move), []
    assert not supervision.decide(HEALTHY, -1).hosts
    for now in range(seconds):
        if (decided := supervision.decide(seen, now)).hosts:
            supervision.note_try(decided.due, now)
            found.append((now, "".join(decided.hosts), decided.head))
    return found


@pytest.mark.parametrize(
    ("seen", "first"),
    [
        (HEALTHY, None),
        ({}, None),
        ({name: HEALTHY[name] for name in "abc"}, None),
        ({**HEALTHY, "c": replace(ORPHAN, is_running=False)}, None),
        (dict.fromkeys("bcd", WORKER), None),
        ({"b": ORPHAN, "c": ORPHAN}, None),
        (dict.fromkeys("abcd", Pulse(LAST)), None),
        ({**HEALTHY, "c": replace(WORKER, is_running=False)}, (5, "abcd", "a")),
        ({"a": HEAD, "b": Pulse(), "c": WORKER}, (5, "abc", "a")),
        ({**HEALTHY, "a": replace(HEAD, is_running=False, alive=None)}, (5, "abcd", "a")),
        (dict.fromkeys("bcd", ORPHAN), (20, "bcd", "b")),
        ({"a": HEAD, **dict.fromkeys("bcd", ORPHAN)}, (20, "bcd", "b")),
    ],
    ids=[
        "healthy",
        "its own network is lost",
        "a worker is dead",
        "a worker is cut off",
        "only it has lost the head",
        "half have lost the head",
        "after down",
        "a worker has rebooted",
        "a worker is new",
        "the head has rebooted",
        "the head is dead",
        "the head is cut off",
    ],
)
def test_what_supervise_does(seen, first):
    assert next(iter(ups(seen)), None) == first


def test_a_fixed_head_is_waited_for_and_a_host_that_keeps_failing_is_backed_off_from():
    assert not ups(dict.fromkeys("bcd", ORPHAN), head_may_move=False)
    assert len(ups({**HEALTHY, "c": replace(WORKER, is_running=False)}, seconds=7200)) < 14


def test_a_warm_up_is_not_taken_for_how_far_a_long_attempt_got():
    tracker = Tracker(0)
    tracker.note_output(["warm-up step 1", "warm-up step 2"])
    assert tracker.reached == {"step": 2}
    tracker.observe({"a": HostSample(DAY, is_busy=True)}, DAY, DAY, is_partial=False)
    tracker.note_output(["epoch 1", "epoch 2"])
    assert tracker.reached == {"epoch": 2}


@pytest.mark.parametrize(
    "error",
    [
        "[rank3]: ConnectionResetError: [Errno 104] Connection reset by peer",
        "botocore.exceptions.ResponseStreamingError: ('Connection broken', 'Connection reset by peer')",
    ],
)
def test_a_rank_whose_own_connection_breaks_is_no_victim(error):
    failure = root_cause.of_process("b", "rank", 3, 1, [error])
    assert root_cause.culprit([failure]) == failure and causes.of_error(failure).cause == "program"


@pytest.mark.parametrize(
    "warning",
    [
        "WARNING skipping 17.jpg: [Errno 5] Input/output error",
        "UserWarning: could not write cache: [Errno 30] Read-only file system",
        "[W101 socket.cpp:464] [c10d] The server socket has failed to bind (errno: 98 - Address already in use).",
    ],
)
def test_a_warning_that_the_program_got_over_does_not_explain_its_error(warning):
    failure = root_cause.of_process("b", "rank", 1, 1, [warning, "KeyError: 'labels'"])
    assert causes.of_error(failure).evidence == "KeyError: 'labels'" and causes.suspect_of(failure) is None


def test_long_attempts_that_show_no_progress_are_not_tried_for_ever():
    assert step(*[bug(7200)] * 9).goes_on and not step(*[bug(7200)] * 10).goes_on
    assert not step(*[bug(7200, reached={"epoch": 9})] * 2).goes_on


def test_torchs_warning_that_cuda_did_not_start_explains_the_error_after_it():
    warning = "UserWarning: CUDA initialization: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet"
    lines = [f"{warning} initialized", "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!"]
    assert causes.suspect_of(root_cause.of_process("b", "rank", 1, 1, lines)) == "b"
