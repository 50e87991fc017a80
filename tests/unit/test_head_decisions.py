"""The head's decisions, with each host's home as a dict."""

import pytest

from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.head import Head
from raybootstrap.core.cluster.liveness import Liveness
from raybootstrap.core.cluster.now import Now
from raybootstrap.core.cluster.outbox import RunNotify, Send, StartController
from raybootstrap.core.cluster.replication import MOST_UNDER_WAY
from raybootstrap.core.jobs.records import AttemptRecord, JobRecord, JobState, StopRequest
from tests.bed.records import job_spec

RUNNING = JobState("running", hosts=["a", "b"], attempts=[AttemptRecord(0, ["a", "b"], 0)], epoch=1, term=1, saves=2)


class Run:
    """A head, and hosts that answer it at once."""

    def __init__(self, name="a", epoch=1, hosts="abc", homes=None):
        self.now, self.heard, self.done = Now(0, 0), list(hosts), []
        self.head = Head(Liveness(name, hosts, 0), epoch, dict.fromkeys(hosts, 1), [])
        self.homes = homes or {host: {} for host in hosts}

    def accept(self, spec, state=None):
        self.head.answer(messages.Accept(JobRecord(spec, state or JobState("pending", epoch=1))), self.now)

    def state(self, job="job-1"):
        return self.head.answer(messages.Describe(job), self.now)[0].state

    def started(self):
        return [action.spec.id for action in self.done if isinstance(action, StartController)]

    def told(self):
        return [action.event for action in self.done if isinstance(action, RunNotify)]

    def wait(self, seconds, controllers_fail=False):
        for _ in range(seconds):
            self.now = Now(self.now.monotonic + 1, 0)
            for host in self.heard:
                self.head.answer(messages.Heartbeat(host, host, 1), self.now)
            for _ in range(10):
                self.step(controllers_fail)

    def step(self, controllers_fail=False):
        for action in self.head.advance(self.now):
            self.done.append(action)
            if isinstance(action, Send):
                self.head.note_reply(action, self._answer(*action))
            elif isinstance(action, StartController) and controllers_fail:
                self.head.note_controller_ended(action.spec.id, "it is not staged", self.now)

    def _answer(self, host, request):
        if isinstance(request, messages.EndProcesses):
            return messages.HostAfterAttempt()
        home = self.homes[host]
        kept = home[request.job] = JobRecord(request.spec, request.state, request.stop).merged(home.get(request.job))
        return messages.Stored(kept.state if kept.state.version > request.state.version else None, kept.stop)


def test_a_job_whose_controller_cannot_start_is_stopped_once_its_old_ranks_are_gone():
    run = Run("b", epoch=2, hosts="bc")
    run.accept(job_spec(recover=True), RUNNING)
    run.wait(5, controllers_fail=True)
    run.head.answer(messages.Stop("job-1", StopRequest(5, "asked")), run.now)
    run.wait(10, controllers_fail=True)
    assert not run.state().has_ended, "the old head's lease has not run out"
    run.wait(10, controllers_fail=True)
    assert run.state().is_final and run.state().state == "stopped"


def test_a_job_whose_controller_cannot_start_says_so_once():
    run = Run(epoch=2)
    run.accept(job_spec(recover=True, notify="true"), RUNNING)
    run.wait(100, controllers_fail=True)
    assert run.state().state == "waiting" and "it is not staged" in run.state().message
    assert run.told() == ["waiting"]


def test_a_replaced_head_that_shares_the_home_leaves_the_job_to_the_new_one():
    home, spec = {}, job_spec(recover=True)
    homes = dict.fromkeys("abc", home)
    old, new = Run(homes=homes), Run("b", epoch=2, homes=homes)
    old.heard, new.heard = ["a"], ["b", "c"]
    old.head.restore(JobRecord(spec, RUNNING), None, True, old.now)
    new.accept(spec, RUNNING)
    new.wait(1)
    term = new.state().term
    old.head.note_controller_ended(spec.id, "it was replaced", old.now)
    old.wait(30)
    assert home[spec.id].state == new.state() and new.state().term == term
    assert not old.started() and not old.head.jobs


def test_of_two_hosts_both_have_an_ending_before_it_is_told():
    run = Run(hosts="ab")
    run.head.restore(JobRecord(job_spec(recover=True), RUNNING), None, True, run.now)
    run.wait(1)
    commit = messages.Commit("job-1", RUNNING.ending(0, "succeeded", ""))
    while run.head.answer(commit, run.now) is not True:
        had_it = run.homes["b"]["job-1"].state.has_ended
        run.step()
    assert had_it


def test_of_two_hosts_the_head_alone_tells_of_an_ending_if_the_other_is_silent():
    run = Run(hosts="ab")
    run.heard = ["a"]
    run.head.restore(JobRecord(job_spec(recover=True), RUNNING), None, True, run.now)
    run.head.answer(messages.Commit("job-1", RUNNING.ending(0, "succeeded", "")), run.now)
    run.wait(1)
    assert run.state().is_final


def test_a_job_that_needs_more_gpus_than_a_host_now_has_holds_nobody_up():
    run, small = Run(), job_spec("job-2", submitted=2)
    run.accept(job_spec(slots=[{**slot, "gpus": 2} for slot in small.slots]))
    run.accept(small)
    run.wait(1)
    assert "job-2" in run.started()
    assert not run.head.answer(messages.Watch("job-2", run.state("job-2")), run.now).promised


def test_a_job_without_recover_that_the_service_has_forgotten_never_runs_again():
    run = Run()
    run.accept(job_spec(max_restarts=1), RUNNING)
    run.wait(1)
    assert run.state().state == "lost" and not run.started()


def test_a_long_queue_floods_no_host_after_a_restart_and_the_job_that_runs_goes_first():
    run = Run()
    run.head.restore(JobRecord(job_spec(recover=True), RUNNING), None, True, run.now)
    for number in range(2, 61):
        spec = job_spec(f"job-{number}", submitted=number, recover=True)
        run.head.restore(JobRecord(spec, JobState("pending", epoch=1)), None, False, run.now)
    run.step()
    sent = [action.request.job for action in run.done if isinstance(action, Send)]
    assert sent[0] == "job-1" and len(sent) <= MOST_UNDER_WAY
    run.wait(5)
    assert [len(home) for home in run.homes.values()] == [60] * 3


@pytest.mark.parametrize("was_cut_off_already", [False, True])
def test_a_head_that_may_have_been_replaced_starts_only_jobs_that_were_submitted_since(was_cut_off_already):
    run = Run()
    run.heard = ["a"] if was_cut_off_already else list("abc")
    run.wait(10)
    run.accept(job_spec(hosts="a"))
    run.heard = ["a"]
    run.wait(10)
    commit = messages.Commit("job-1", RUNNING)
    run.head.answer(commit, run.now)
    run.wait(1)
    assert (run.head.answer(commit, run.now) is True) == was_cut_off_already
    run.heard = list("abc")
    run.wait(1)
    assert run.head.answer(commit, run.now) is True
