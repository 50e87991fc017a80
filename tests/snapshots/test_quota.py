"""A script on shared storage that deletes its save to make room for the next, under a quota of less than two."""

import shutil
from dataclasses import replace

import pytest

from raybootstrap.onhost.checkpoints import disk_room
from tests.snapshots.scripts import links, save, saves_in, train
from tests.snapshots.test_shared_copies import bytes_in, save_2000_bytes

OVER_QUOTA = "OSError: [Errno 122] Disk quota exceeded"


@pytest.fixture
def failed(cluster, tmp_path, scratch):
    """Returns a job that has failed in its third save, with its project on another disk than its homes."""
    (tmp_path / "project").symlink_to(scratch)

    def fail(error, **disk_bytes):
        job = cluster("abc", shares_cwd=True, cwd="/project")
        job.disk_bytes = disk_bytes
        job.start("ab")
        save_2000_bytes(job, 1), save_2000_bytes(job, 2), save_2000_bytes(job, 3, [])
        save(job, "out/checkpoint-300/model.bin", "3" * 500)
        job.fail(has_exited=True)
        last = job.attempts[-1]
        job.attempts[-1] = replace(last, failure=replace(last.failure, last_lines=(error,)))
        return job

    return fail


@pytest.mark.parametrize("is_resubmitted", [False, True])
@pytest.mark.parametrize("error", [OVER_QUOTA, "RuntimeError: PytorchStreamWriter failed writing file data/0"])
def test_the_restart_leaves_the_whole_quota_to_the_job(failed, scratch, error, is_resubmitted):
    job = failed(error)
    if is_resubmitted:
        job.resubmit()
    assert saves_in(job.start("ab")) == ["2" * 1000] * 2
    assert job.set_aside("a") == {"out/checkpoint-300/model.bin": "3" * 500}
    assert any(f"See {job.job_dir('a')}/set-aside/" in line for line in job.log)
    for number in (3, 4):
        save_2000_bytes(job, number)
        assert bytes_in(scratch) == 2000


@pytest.mark.parametrize("saves", [0, 1])
def test_its_save_then_outlasts_a_deletion_and_the_loss_of_its_host(failed, saves):
    job = failed(OVER_QUOTA)
    job.start("ab")
    for number in range(3, 3 + saves):
        save_2000_bytes(job, number)
    train(job), shutil.rmtree(job.folder("a") / "out")
    save(job, "out/checkpoint-900/model.bin", 9, is_cut=True)
    assert saves_in(job.restart("cb", lost="a")) == [str(2 + saves) * 1000] * 2


def test_it_keeps_its_links_if_the_home_has_no_room(failed):
    job = failed(OVER_QUOTA, a=1, b=1, c=1)
    job.start("ab"), train(job)
    assert links(job) == ["2" * 1000] * 2 and not job.set_aside("a")


def test_it_keeps_its_links_if_the_home_is_on_that_disk(failed, monkeypatch):
    job = failed(OVER_QUOTA)
    monkeypatch.setattr(disk_room, "is_one_disk", lambda folder: True)
    job.start("ab"), save_2000_bytes(job, 3), train(job)
    assert links(job) == ["3" * 1000] * 2 and "3" * 1000 not in job.copies("a")


def test_another_failure_moves_nothing_to_the_home(failed):
    job = failed("RuntimeError: Connection reset by peer")
    job.start("ab"), save_2000_bytes(job, 3), train(job)
    assert links(job) == ["3" * 1000] * 2 and not job.set_aside("a")
