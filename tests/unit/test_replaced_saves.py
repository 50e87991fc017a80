"""`jobs` calls no save safe that a later job has dropped."""

import pytest

from raybootstrap.core.jobs.records import JobRecord, JobState, SafeSnapshot
from raybootstrap.onhost.jobs import job_store
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.store import record_store
from tests.bed.records import job_spec

OLD, NEW = (SafeSnapshot(f"1-{saved}", saved, 9, ["a", "b"]) for saved in (1, 2))


@pytest.mark.parametrize(
    ("state", "safe", "options", "is_kept"),
    [
        ("succeeded", None, {}, False),
        ("stopped", NEW, {}, False),
        ("failed", OLD, {}, True),
        ("failed", None, {}, True),
        ("succeeded", None, {"recover": False}, False),
        ("succeeded", None, {"recover": False, "cwd": "/project"}, True),
        ("succeeded", NEW, {"continues": None}, True),
    ],
)
def test_a_stopped_jobs_save_is_shown_until_one_in_its_place_saves_or_succeeds(
    tmp_path, monkeypatch, state, safe, options, is_kept
):
    monkeypatch.setenv("HOME", str(tmp_path))
    later = job_spec("job-2", **{"submitted": 2.0, "recover": True, "continues": "job-1", **options})
    record_store.write(
        "lab", JobRecord(job_spec("job-1", recover=True), JobState("stopped", exit_status=1, checkpoint=OLD))
    )
    record_store.write("lab", JobRecord(later, JobState(state, exit_status=0, checkpoint=safe)))
    session = Session({}, "lab", "a")
    first, second = job_store.list_jobs(session)
    assert bool(first["checkpoint"]) == is_kept and bool(second["checkpoint"]) == bool(safe)
    assert [job_store.find(session, job=view["id"]) for view in (first, second)] == [first, second]
