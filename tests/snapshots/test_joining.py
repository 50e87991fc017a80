"""A host that joins while a driver runs."""

import os
from types import SimpleNamespace

import pytest

from raybootstrap.core.checkpoints import resuming
from raybootstrap.core.checkpoints.contents import Contents
from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.jobs.records import JobRecord, JobState
from raybootstrap.model.jobs import Job
from raybootstrap.onhost.checkpoints import joining
from raybootstrap.onhost.jobs import job_store
from raybootstrap.onhost.store import job_files


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Stages the job on a host, lets its actors write there, and only then tells the controller."""
    staged = tmp_path / "staged.json"
    monkeypatch.setattr(job_files, "private_dir", lambda node, job: tmp_path)
    # No test can set the time of an inode, so each file's own time stands in for it.
    inodes = SimpleNamespace(lstat=lambda path: SimpleNamespace(st_ctime=os.lstat(path).st_mtime))
    monkeypatch.setattr(joining, "os", inodes)

    def join(job, host, written):
        monkeypatch.setattr(joining, "time", SimpleNamespace(time=lambda: job.now))
        job.idle(1)
        staged.touch()
        os.utime(staged, (job.now, job.now))
        for name, text in written.items():
            job.write(host, name, text)
        job.up.append(host)
        job.ranks = [*job.ranks, host]
        job.guard.add_host(job.guard.prepare_host(host))

    return join


def started_without(world, host):
    world.up.remove(host)
    world.start("ab")
    return world


def test_what_it_writes_outlives_it_and_its_own_files_are_left_alone(make_world, join):
    job = started_without(make_world(hosts="abc"), "c")
    job.write("c", "mine.pt", "the user's")
    job.write("a", "shard0.pt", 1)
    join(job, "c", {"shard1.pt": 1})
    job.train(10)
    assert job.guard.joined == {"c": str(job.folder("c"))}
    assert job.restart("ab", lost="c") == [{"shard0.pt": "1", "shard1.pt": "1"}] * 2
    assert job.read("c")["mine.pt"] == "the user's"


@pytest.mark.parametrize(("later", "kept", "set_aside"), [(2, {}, {"shard1.pt": "2"}), (None, {"shard1.pt": "1"}, {})])
def test_one_that_comes_back_keeps_no_shard_of_a_cut_save(make_world, join, later, kept, set_aside):
    job = make_world(hosts="abc")
    job.start("abc")
    job.write("a", "shard0.pt", 1)
    job.write("c", "shard1.pt", 1)
    job.train(10, step=0.5)
    if later:
        job.write("c", "shard1.pt", later)
    job.restart("ab", lost="c")
    join(job, "c", {"new.txt": "an actor's"})
    assert (job.read("c"), job.set_aside("c")) == ({**kept, "new.txt": "an actor's"}, set_aside)


def test_one_that_shares_the_folder_is_not_a_second_writer(make_world, join):
    job = started_without(make_world(hosts="abc", shared=True), "c")
    join(job, "c", {"ckpt.pt": 1})
    job.train(10)
    assert [file.writer for file in job.guard.ledger.current.files] == ["a"]
    job.write("c", "ckpt.pt", "half", closes=False)
    job.train(10)
    assert job.restart("ab")[0] == {"ckpt.pt": "1"}


def test_the_jobs_record_names_it(make_world):
    spec = make_world(hosts="ab").spec
    view = job_store.as_view(JobRecord(spec, JobState("running", joined={"c": "/work"})))
    assert list(Job.model_validate(view).folders) == ["a", "b", "c"]


def test_a_host_that_inherits_two_files_of_one_name_gets_the_later():
    files = [SavedFile("last.ckpt", 1, save, 0o644, "", "a", f"id{save}", save) for save in (2, 5, 3)]
    assert resuming.share_of("a", files) == resuming.share_of("b", files) == list(Contents(files)) == [files[1]]
