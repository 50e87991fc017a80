"""Two jobs in one `--cwd`, whose files appear by a rename: from a draft, or from a restore."""

import os

import pytest

from raybootstrap.onhost.checkpoints.restoring import CannotResume
from tests.snapshots.test_saves import both, shards


@pytest.fixture
def job(make_world):
    world = make_world(cwd="/project")
    world.start("ab")
    return world


def save_by_draft(job, name, draft, text, by_other=False, meanwhile=lambda: None):
    """The draft still grows after its last sample."""
    job.write("a", draft, text * 500, closes=False, by_other=by_other)
    job.train(1)
    job.write("a", draft, text * 10, appends=True, by_other=by_other)
    meanwhile()
    os.replace(job.folder("a") / draft, job.folder("a") / name)
    job.train(10, step=0.5)


@pytest.mark.parametrize("draft", ["ckpt.pt.tmp", "tmpab12cd34"])
def test_a_file_that_the_other_job_renames_its_draft_onto_is_not_resumed_from(job, draft):
    save_by_draft(job, "ckpt.pt", draft, "M")
    job.other_job = "job-2"
    job.train(2)
    save_by_draft(job, "ckpt.pt", draft, "T", by_other=True)
    assert "job-2 has run in the same folder" in job.guard.warnings[0]
    with pytest.raises(CannotResume):
        job.restart("ab")


@pytest.mark.parametrize("draft", ["mine/tmpab12cd34", "mine/model.pt.new"])
def test_its_own_draft_stays_its_own_while_the_other_job_writes_more(job, draft):
    def write_more():
        job.write("a", "theirs/out.jsonl", "x" * 2000, by_other=True)

    job.other_job = "job-2"
    save_by_draft(job, "mine/model.pt", draft, "M", meanwhile=write_more)
    assert job.restart("cb", lost="a")[0]["mine/model.pt"].startswith("M")


def test_what_the_other_jobs_restore_puts_in_place_is_not_claimed(job):
    job.other_job = "job-2"
    for rank, host in enumerate("ab"):
        job.write(host, f"theirs/shard{rank}.pt", 1000, by_other=True)
    job.train(5)
    job.other_job = None
    job.train(3)
    for rank, host in enumerate("ba"):
        (job.folder(host) / f"theirs/shard{rank}.pt").write_text("1000")
    job.train(3)
    job.other_job = "job-2"
    shards(job, 10, "mine/step-10")
    job.train(10)
    assert job.restart("ac", lost="b")[1] == both(10, "mine/step-10")


def test_a_hard_link_to_its_own_save_is_its_own_after_the_other_job_has_left(job):
    job.other_job = "job-2"
    job.train(1)
    job.other_job = None
    job.train(2)
    job.write("a", "step_100.pt", "x" * 100)
    job.idle(2)
    os.link(job.folder("a") / "step_100.pt", job.folder("a") / "last.pt")
    job.train(10)
    assert not job.guard.warnings and job.restart("ab")[1]["last.pt"] == "x" * 100
