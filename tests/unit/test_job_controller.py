"""The controller and its attempts, on fakes."""

import pytest

from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.head import Head
from raybootstrap.core.cluster.liveness import Liveness
from raybootstrap.core.cluster.now import Now
from raybootstrap.core.cluster.outbox import RunNotify, Send
from raybootstrap.core.jobs import root_cause, states
from raybootstrap.core.jobs.records import JobRecord
from tests.unit.fake_hosts import on_a_fake_clock

FINE = {"a": [(1, "hello"), (2, 0)], "b": [(3, 0)], "c": [(3, 0)]}
B_CRASHES = {"b": [(1, "ValueError: no"), (1, 3)]}
B_IS_LOST = {"b": [(1, {"kind": "lost", "reason": "Ray lost it"})]}


@pytest.fixture
def around(monkeypatch):
    return on_a_fake_clock(monkeypatch)


def test_a_job_succeeds_once_every_rank_has(around):
    state = around.run(FINE)
    assert (state.state, state.exit_status, state.exited) == ("succeeded", 0, [0, 1])
    assert around.log.lines == ["hello"]


def test_the_first_failure_ends_the_rest_within_ten_seconds_though_they_ignore_sigterm(around):
    around.deaf = {"a"}
    state = around.run(B_CRASHES)
    assert (state.exit_status, state.failure.host, state.failure.last_lines) == (3, "b", ("ValueError: no",))
    assert around.closed_at - around.start < 10 and "killing what still runs on a" in around.log.lines


def test_a_victim_that_exits_first_is_not_the_failure(around):
    state = around.run({"a": [(1, "RuntimeError: Connection closed by peer"), (1, 1)], "b": [(3, -11)]})
    assert state.failure.summary == "rank 1 on b was killed by SIGSEGV"


def test_restarts_keep_the_gpus_and_are_counted(around):
    state = around.run(B_CRASHES, B_CRASHES, FINE, max_restarts=2)
    assert (state.state, state.attempt, around.acquired) == ("succeeded", 2, [["a", "b"]])
    counts = [order["env"]["TORCHELASTIC_RESTART_COUNT"] for _, _, order in around.orders if order["do"] == "spawn"]
    assert counts == ["0", "0", "1", "1", "2", "2"]
    assert [(one.number, one.cause) for one in state.attempts] == [(0, "program"), (1, "program"), (2, None)]
    assert around.told == ["restarted", "restarted"]


@pytest.mark.parametrize(("script", "event"), [(FINE, "succeeded"), (B_CRASHES, "failed")])
def test_the_head_tells_of_the_ending_once_and_only_when_it_is_stored(around, script, event):
    ending, now = around.run(script, notify="true"), Now(0, 0)
    head = Head(Liveness("a", ["a"], 0), 0, {"a": 1}, [])
    head.restore(JobRecord(around.spec, around.committed[0]), None, True, now)
    head.answer(messages.Commit(around.spec.id, ending), now)
    [store] = head.advance(now)
    assert isinstance(store, Send) and not around.told
    head.note_reply(store, messages.Stored())
    assert [action.event for action in head.advance(now) + head.advance(now) if isinstance(action, RunNotify)] == [
        event
    ]


def test_restarts_run_out(around):
    assert around.run(B_CRASHES, B_CRASHES, FINE, max_restarts=1).state == "failed" and around.scripts == [FINE]


def test_a_lost_host_is_replaced_by_a_spare(around):
    state = around.run(B_IS_LOST, FINE, hosts="abc", nodes=2, max_restarts=1)
    assert (state.state, around.acquired) == ("succeeded", [["a", "b"], ["a", "c"]])


def test_with_no_spare_the_job_fails_and_keeps_its_first_failure(around):
    state = around.run(B_IS_LOST, max_restarts=1)
    assert (state.state, state.message, state.failure.host) == ("failed", "too few are up", "b")


def test_a_second_stop_shortens_the_grace(around):
    around.deaf, around.stops = {"a"}, [(5, 100), (20, 0)]
    state = around.run({})
    assert (state.state, state.exit_status) == ("stopped", 143) and 20 <= around.closed_at - around.start < 21


def test_the_time_limit_does_not_count_the_wait(around):
    around.busy_until = 500
    state = around.run({}, timeout=60)
    assert (state.state, state.exit_status) == ("timed-out", 124) and 560 < around.closed_at - around.start < 562
    assert around.log.lines[0] == "waiting for its turn"


@pytest.mark.parametrize(("options", "stops", "end"), [({"may_wait": False}, [], "busy"), ({}, [(9, 0)], "stopped")])
def test_a_job_that_waits_can_end_without_running(around, options, stops, end):
    around.busy_until, around.stops = 500, stops
    assert around.run(**options).state == end and not around.orders


def test_silence_is_diagnosed_and_then_fails_the_attempt(around):
    state = around.run({"a": [(50, "still here")]}, hang_timeout=100)
    assert (state.exit_status, state.failure.host) == (124, "b") and around.closed_at - around.start > 150
    assert state.message == "it made no progress for 100 s. Rank 1 is elsewhere"


@pytest.mark.parametrize("event", [{"kind": "bug", "traceback": "KeyError"}, {"kind": "from the future"}])
def test_our_own_bug_is_no_lost_host(around, event):
    finding = root_cause.as_finding(around.run({"b": [(1, event)]}).failure, "job-1")
    assert (finding.code, finding.hosts) == ("internal-error", ())


@pytest.mark.parametrize("limit", ["timeout", "hang_timeout"])
def test_a_rank_that_fails_and_then_hangs_as_it_exits_is_named(around, limit):
    jax = (
        "jax.errors.JaxRuntimeError: UNKNOWN: Gloo context initialization failed: [external/gloo/gloo/transport/tcp/"
        "pair.cc:163] timed out connecting: SO_ERROR: Connection refused, remote=[127.0.1.1]:9119$0"
    )
    state = around.run({"a": [(1, jax), (1, "--------------------")]}, **{limit: 60})
    told = str(root_cause.as_finding(state.failure, None)) if state.failure else state.message
    assert "failed without exiting" in told and "JAX's gloo uses" in told and "/etc/hosts" in told


def test_an_error_leads_the_time_out_that_it_causes_elsewhere(around):
    waited = "[rank0]: RuntimeError: Timed out waiting 1800000ms for recv operation to complete"
    state = around.run({"a": [(1800, waited), (1800, 1)], "b": [(1, "[rank1]: ValueError: no")]})
    assert (state.failure.host, state.failure.last_lines) == ("b", ("[rank1]: ValueError: no",))
    assert state.attempts[0].cause == "program"


def test_an_endless_last_line_keeps_its_beginning_and_stays_short(around):
    pieces = [(1, "ValueError: " + "x" * 70_000), *[(1, "x" * 70_000)] * 700, (1, "x"), (1, 1)]
    finding = root_cause.as_finding(around.run({"b": pieces}).failure, None)
    assert "ValueError: xxx" in finding.message and len(finding.message) < 2000


def test_an_ended_job_stays_ended():
    for state in states.EXIT_STATUS:
        with pytest.raises(ValueError, match="can't go"):
            states.check_transition(state, "running")
