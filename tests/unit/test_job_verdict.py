"""What a command says of a job that the real controller has ended."""

from dataclasses import replace

import pytest

from raybootstrap.actions.jobs.job_control import verdict
from raybootstrap.core.jobs.records import JobRecord, JobSpec
from raybootstrap.model.jobs import Job
from raybootstrap.onhost.controller import job_controller
from raybootstrap.onhost.jobs.job_store import as_view
from tests.unit.fake_hosts import on_a_fake_clock

CRASH = {"b": [(1, "ValueError: no"), (1, 3)]}
LOSS = {"b": [(1, {"kind": "lost", "reason": "Ray lost it"})]}


@pytest.fixture
def services(monkeypatch):
    return on_a_fake_clock(monkeypatch)


def finding_of(spec, state):
    [finding] = verdict(Job.model_validate(as_view(JobRecord(spec, state))))
    return finding


@pytest.mark.parametrize("restarts", [0, 1])
def test_the_failure_that_ended_a_job_leads_however_its_message_is_worded(services, restarts):
    state = services.run(CRASH, CRASH, max_restarts=restarts)
    finding = finding_of(services.spec, replace(state, message="in other words"))
    assert finding.hosts == ("b",) and finding.message.startswith("rank 1 on b exited with status 3")


def test_a_job_that_cannot_be_placed_again_says_so_and_not_its_earlier_failure(services):
    state = services.run(LOSS, max_restarts=1)
    assert state.failure.host == "b"
    assert finding_of(services.spec, state).message == f"{services.spec.id} failed: too few are up."


def test_an_older_record_leads_with_its_failure_only_if_that_is_its_message(services):
    state = replace(services.run(CRASH), ended_by_failure=None)
    assert finding_of(services.spec, state).hosts == ("b",)
    assert finding_of(services.spec, replace(state, message="too few are up")).message.endswith("too few are up.")


def test_a_bug_in_the_controller_is_ours_though_restarts_are_left(services, monkeypatch):
    monkeypatch.setattr(job_controller.JobController, "_pause", lambda self, seconds: 1 / 0)
    state = services.run(CRASH, max_restarts=2)
    assert finding_of(services.spec, state).code == "internal-error"


def test_a_record_without_attempts_leads_with_its_failure_unless_it_is_damaged(services):
    state = replace(services.run(CRASH), attempts=[])
    assert finding_of(services.spec, state).hosts == ("b",)
    damaged = replace(state, message=f"{state.message}; job.json is damaged")
    assert finding_of(JobSpec(id="job-1"), damaged).message.endswith("job.json is damaged.")
