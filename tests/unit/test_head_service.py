"""The parts of the head's service, and of `up` and `down`, that work on a real home."""

import errno
from unittest import mock

import pytest

from raybootstrap.actions.lifecycle import down, up
from raybootstrap.core.cluster import messages
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.jobs.records import JobRecord, JobState, StopRequest
from raybootstrap.onhost.head import controllers, head_service
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.service.archive import Archive
from raybootstrap.onhost.store import job_index, node_state, record_store
from raybootstrap.onhost.system import files
from tests.bed.records import job_spec, node_record


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def node(tmp_path):
    return node_record(temp_dir=str(tmp_path / "node"), epoch=2, members=[{"name": "a", "gpus": []}])


@pytest.mark.parametrize(
    ("recover", "stop", "outcome"),
    [(False, None, "succeed: lost"), (True, StopRequest(5, "asked"), "succeed: stopped"), (True, None, "success of")],
)
def test_a_job_waits_for_no_other_that_only_a_stale_record_has_as_live(node, recover, stop, outcome):
    record_store.write("lab", JobRecord(job_spec(recover=recover), JobState("running", epoch=1), stop))
    service = head_service.HeadService(node, None, Archive(node, lambda is_busy: None).answer, 0)
    later = JobRecord(job_spec("job-2", after="job-1"), JobState("pending", epoch=2))
    assert outcome in service.answer(messages.Accept(later), 10).state.message


def test_the_longest_name_in_any_script_finds_its_job():
    names = {"job-1": "训" * 64, "job-2": "训" * 63 + "练"}
    for job, name in names.items():
        record_store.write("lab", JobRecord(job_spec(job, name=name), JobState("pending")))
    assert [job_index.by_name("lab", name) for name in names.values()] == list(names)


def test_a_users_program_that_is_called_controller_is_none_of_ours(node, monkeypatch):
    titles = {1: "controller --port 80", 2: "python /home/a b/.raybootstrap/code/0123 controller job-1 1", 3: ""}
    monkeypatch.setattr(controllers.node_state, "own_processes", lambda node: list(titles))
    monkeypatch.setattr(controllers.processes, "title", titles.get)
    assert controllers.Controllers(node).running == {"job-1": 2}


class Homes(Hosts):
    """Each host keeps its records under its own name, in place of the cluster's."""

    exchange, inventory = None, mock.Mock(head="a")

    def call(self, host, function, **keywords):
        try:
            return function(Session({}, host, host), **keywords)
        except OSError as problem:
            raise Failure(error("host-refused", [host], str(problem), "")) from None


@pytest.mark.parametrize(
    ("recover", "hosts", "codes"), [(False, "a", []), (True, "ab", []), (True, "a", ["job-not-stopped"])]
)
def test_down_needs_room_only_for_a_job_that_would_come_back(monkeypatch, recover, hosts, codes):
    def write_unless_on_a(path, record):
        if files.cluster_dir("a") in path.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        files.write_record(path, record)

    record_store.write("a", JobRecord(job_spec(recover=recover), JobState("running")))
    monkeypatch.setattr(record_store, "write_record", write_unless_on_a)
    assert [finding.code for finding in down.settle_jobs(Homes(), list(hosts))] == codes


@pytest.mark.parametrize("recover", [False, True])
def test_down_makes_up_no_ending_on_a_host_that_is_behind(recover):
    spec, running = job_spec(recover=recover), JobState("running")
    record_store.write("a", JobRecord(spec, running))
    record_store.write("b", JobRecord(spec, running.ending(0, "succeeded", "")))
    assert not down.settle_jobs(Homes(), ["a", "b"])
    assert record_store.read("a", spec.id).state.state == "succeeded"


def test_up_hands_over_a_job_without_recover_to_a_head_that_it_keeps(monkeypatch):
    converge = up._Converge(mock.MagicMock(), None, None, None, force=False, mandate=None)
    converge.planned = mock.MagicMock()
    converge.planned.plan.head.action, converge.planned.plan.head.name = "keep", "a"
    converge.planned.facts = {"a": mock.Mock(has_live_jobs=True, has_jobs_to_recover=False)}
    monkeypatch.setattr(up.resume, "resume_jobs", resume_jobs := mock.Mock(return_value=[]))
    converge._resume_jobs()
    resume_jobs.assert_called_once()


@pytest.mark.parametrize("record", [{"head": "a", "since": 1}, {"head": "a", "epoch": 1, "address": "10.0.0.1:6379"}])
def test_down_marks_the_last_head_unless_the_first_release_recorded_it(record):
    session = Session({}, "a", "a")
    files.write_record(node_state.last_head_path(session), record)
    down.settle_jobs(Homes(), ["a"])
    assert node_state.last_head(session).was_taken_down == ("since" not in record)


def test_the_log_of_a_job_that_came_and_went_during_a_long_sync_is_copied_by_the_next(node, monkeypatch):
    node["members"].append({"name": "b", "gpus": []})
    service, asked = head_service.HeadService(node, None, None, 0), []
    service.answer(messages.Heartbeat("b", "b", 600), 1)

    def sync(own, other, jobs, **options):
        asked.append(jobs)
        if jobs is None:
            service._head.jobs["job-1"] = mock.Mock(has_controller=True)
            service._sync_archives()
            service._head.jobs.clear()
        return []

    tasks = []
    monkeypatch.setattr(head_service.archiver, "sync", sync)
    monkeypatch.setattr(head_service, "Task", tasks.append)
    for _ in range(2):
        service._sync_archives()
        tasks.pop()()
    assert asked == [None, ["job-1"]]
