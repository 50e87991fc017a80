"""The cause of a failure, what follows it, and what `supervise` does."""

import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raybootstrap.core.findings import error
from raybootstrap.core.gpu.report import Gpu
from raybootstrap.core.health import symptoms
from raybootstrap.core.jobs import causes, recovery, root_cause
from raybootstrap.core.nccl_test.verdict import Verdict
from raybootstrap.onhost.system import notify
from raybootstrap.planning.supervision import Seen, Supervision
from tests.bed.records import job_spec

H100 = Path(__file__).with_name("h100")
DAY = 86400
XID = symptoms.of_xid(Gpu(0, "GPU-0", "H100", "bus"), 79).at(0)


def attempt(cause, seconds=10, host=None, is_ours=False):
    failure = root_cause.plain("it failed", host)
    return {"cause": cause, "started": 0, "ended": seconds, "failure": failure, "is_ours": is_ours}


def step(*attempts, **options):
    return recovery.next_step(attempts, job_spec(**{"recover": True, **options}))


@pytest.mark.parametrize(
    ("status", "lines", "cause"),
    [
        (1, ["ValueError: bad shape"], "program"),
        (3, [], "program"),
        (1, "out-of-memory", "program"),
        (1, "device-assert", "program"),
        (1, ["RuntimeError: CUDA error: uncorrectable ECC error encountered"], "hardware"),
        (1, "illegal-access", None),
        (-6, "peer-killed", None),
        (-11, [], None),
    ],
)
def test_what_a_ranks_own_words_say(status, lines, cause):
    said = (H100 / f"{lines}.txt").read_text().splitlines() if isinstance(lines, str) else lines
    found = causes.of_error(root_cause.of_process("b", "rank", 1, status, said))
    assert (found and found.cause) == cause
    assert not found or list(found.culprits) == ["b"] * (cause == "hardware")


def test_a_host_out_of_memory_and_a_killed_helper_cordon_nobody():
    assert causes.of_error(root_cause.of_process("b", "rank", 1, -9, [], out_of_memory=True))[:1] == ("program",)
    killed = causes.of_error(root_cause.plain("the job's supervisor on b was killed", "b"))
    assert (killed.cause, killed.is_ours, killed.culprits) == ("unknown", True, {})


def test_health_and_the_search_name_only_a_hosts_own_fault():
    assert list(causes.of_health({"a": [], "b": [XID]}).culprits) == ["b"] and not causes.of_health({"a": [], "b": []})
    assert causes.of_health({"a": [XID], "b": [XID]})[::2] == ("hardware", {})
    for code, hosts, expected in (("bad-gpu", "b", ["b"]), ("bad-link", "ab", ["b"]), ("culprit-unknown", "ab", [])):
        found = causes.of_test(Verdict("nccl", (error(code, hosts, "It fails.", ""),)))
        assert (found.cause, list(found.culprits)) == ("hardware" if expected else "unknown", expected)


def test_each_cause_has_its_own_budget():
    hardware, program, hang = attempt("hardware"), attempt("program"), attempt("hang", 10 + 600)
    assert step(hardware).goes_on and not step(hardware).pause and step(*[hardware] * 500).pause == 300
    assert not step(*[attempt("hardware", host=host) for host in "abcd" * 20]).pause
    assert not step(program).goes_on and step(hardware, hardware, program, max_restarts=1).goes_on
    assert not step(hardware, hardware, recover=False, max_restarts=1).goes_on
    pauses = [step(*[hang] * count, hang_timeout=600) for count in (1, 2, 3)]
    assert [(one.goes_on, one.pause) for one in pauses] == [(True, 2), (True, 10), (False, 0)]
    assert step(hang, hang, attempt("hang", DAY), hang, hang_timeout=600).goes_on
    assert step(*[attempt("unknown", is_ours=True)] * 9).goes_on


def test_a_host_that_is_first_to_fail_again_is_left_out_and_the_rest_keep_their_ranks():
    assert not recovery.left_out([attempt("unknown", host=host) for host in "abcda"])
    assert recovery.left_out([attempt("unknown", host=host) for host in "bab"]) == ["b"]
    assert not recovery.left_out([attempt("program", host="b")] * 3)
    assert recovery.keeping_places("abcd", "acdx") == list("axcd") and recovery.keeping_places("", "ab") == list("ab")


@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_three_months_on_1024_hosts(seed):
    """Llama 3 stopped about every three hours, on twice as many. One host here also fails for no visible reason."""
    chance, spec = random.Random(seed), job_spec(recover=True, hang_timeout=600)
    everyone, hosts, attempts = [f"h{number}" for number in range(1024)], [], []
    flaky, back_at, now, moved = "h7", {}, 0.0, 0
    while now < 90 * DAY:
        shunned, had = set(recovery.left_out(attempts)), set(hosts)
        usable = [host for host in everyone if back_at.get(host, 0) <= now]
        chosen = sorted(usable, key=lambda host: (host in shunned, host not in had))[:1000]
        before, hosts = hosts, recovery.keeping_places(hosts, chosen)
        moved += sum(
            old != new and back_at.get(old, 0) <= now and old not in shunned
            for old, new in zip(before, hosts, strict=False)
        )
        means = {"hardware": 6 * 3600, "hang": 2 * DAY, "unknown": 900 if flaky in hosts else 5 * DAY}
        seconds, cause = min((chance.expovariate(1 / mean), cause) for cause, mean in means.items())
        host = flaky if cause == "unknown" and flaky in hosts else chance.choice(hosts)
        seconds += 60 + 600 * (cause == "hang")
        attempts.append({**attempt(cause, host=host), "started": now, "ended": now + seconds})
        following = recovery.next_step(attempts, spec)
        assert following.goes_on and len(hosts) == 1000
        now += seconds + 35 + following.pause
        if cause == "hardware":
            back_at[host] = now + chance.uniform(600, 2 * DAY)
    assert not moved and sum(one["failure"]["host"] == flaky for one in attempts) < 12
    assert recovery.running_share([(one["started"], one["ended"]) for one in attempts], 0, now) > 0.99


def test_a_notifier_that_fails_or_hangs_holds_nothing_up(tmp_path, monkeypatch):
    monkeypatch.setattr(notify, "SECONDS", 0.5)
    complaints = []
    for line in ("cat > told; echo no route; exit 7", "sleep 60"):
        notifier = notify.Notifier(line, "lab", tmp_path, {}, complaints.append)
        notifier.tell("failed", "job-1 has\nfailed: $(rm x)", "job-1")
        notifier.finish()
    assert (tmp_path / "told").read_text().startswith('{"text": "lab: job-1 has failed: $(rm x)", "event": "failed"')
    assert complaints == [
        "--notify exited with 7, for the event `failed`: no route",
        "--notify was killed after 0.5 s, for the event `failed`",
    ]


WORKER = Seen("a", "run", 1, is_running=True, reaches_head=True)
HEAD = WORKER._replace(members=tuple("abcd"), alive=frozenset("abcd"))
HEALTHY = {"a": HEAD, **dict.fromkeys("bcd", WORKER)}
ORPHAN = WORKER._replace(reaches_head=False)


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
        ({**HEALTHY, "c": ORPHAN._replace(is_running=False)}, None),
        (dict.fromkeys("bcd", WORKER), None),
        ({"b": ORPHAN, "c": ORPHAN}, None),
        (dict.fromkeys("abcd", Seen()), None),
        ({**HEALTHY, "c": WORKER._replace(is_running=False)}, (5, "abcd", "a")),
        ({"a": HEAD, "b": Seen(), "c": WORKER}, (5, "abc", "a")),
        ({**HEALTHY, "a": HEAD._replace(is_running=False, alive=None)}, (5, "abcd", "a")),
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
    assert len(ups({**HEALTHY, "c": WORKER._replace(is_running=False)}, seconds=7200)) < 14
