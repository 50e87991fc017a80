"""A checkpoint that a user replaces on one local disk reaches every host."""

import shutil

import pytest

from tests.snapshots.histories import PAIR, TRAINER, Waits, cut, saves, sharded, stop, whole

FOLDERS = pytest.mark.parametrize("options", [{}, {"cwd": "/project"}], ids=["own-folder", "local-cwd"])


def replace_files(job, host, names):
    for name in names:
        job.write(host, name, "mine", by="user")


@FOLDERS
@pytest.mark.parametrize("host", "ab")
def test_every_host_gets_it_and_it_outlives_the_host_and_a_cut_save(cluster, options, host):
    job = cluster("abcd", **options)
    job.start("ab"), saves(job, 1, 2), job.fail(has_exited=True), job.start("ab"), stop(job)
    replace_files(job, host, PAIR)
    assert job.start("ab") == job.read("b") == whole("mine")
    assert f"changed on {host} since the last snapshot" in job.log[0]
    cut(job, 3), job.fail(host)
    assert job.start("cd") == job.read("d") == whole("mine") and not job.resumption.setback


def test_the_version_that_it_replaces_on_another_host_is_set_aside(cluster):
    job = cluster("ab")
    job.start("ab"), saves(job, 1, 2), stop(job)
    replace_files(job, "b", PAIR), job.start("ab")
    assert job.set_aside("a") == whole(2)


def test_replicas_follow_and_shards_of_one_name_do_not(cluster):
    job = cluster("ab")
    job.start("ab")
    for number in (1, 2):
        job.train(400, step=40)
        for host in "ab":
            job.write(host, "model.pt", number), job.write(host, "optimizer.pt", f"{host}{number}")
        job.train(6, step=1), job.train(40, step=10)
    stop(job), replace_files(job, "a", ["model.pt", "optimizer.pt"]), job.start("ab")
    assert job.read("b") == {"model.pt": "mine", "optimizer.pt": "b2"}


def test_the_job_waits_for_a_host_whose_shard_may_have_been_replaced_too(cluster):
    job = cluster("abc")
    job.start("ab"), sharded(job, "out/rank{rank}.pt", 1, 2), stop(job)
    replace_files(job, "a", ["out/rank0.pt"]), replace_files(job, "b", ["out/rank1.pt"])
    job.up.remove("b")
    with pytest.raises(Waits, match="b"):
        job.start("ac")
    job.reboot("b")
    assert job.start("ac") == job.read("c") == {"out/rank0.pt": "mine", "out/rank1.pt": "mine"}


@FOLDERS
@pytest.mark.parametrize("name", ["out/pretrained.bin", "run2/checkpoint-900/model.bin", "out/checkpoint-200/fp32.bin"])
def test_other_files_of_the_users_stay_on_their_host(cluster, options, name):
    job = cluster("ab", **options)
    job.start("ab"), saves(job, 1, 2, names=TRAINER), stop(job), replace_files(job, "a", [name])
    assert job.start("ab")[name] == "mine" and name not in job.read("b")
    assert job.log[0].startswith("the job resumes from out/checkpoint-200,")


def test_older_saves_that_were_deleted_for_room_do_not_come_back(cluster):
    job = cluster("ab")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), stop(job)
    shutil.rmtree(job.folder("a") / "out/checkpoint-100")
    assert set(job.start("ab").values()) == {"2", "3"}


def test_a_shard_that_is_deleted_on_a_later_host_alone_comes_back(cluster):
    job = cluster("ab")
    job.start("ab"), sharded(job, "out/rank{rank}.pt", 1, 2), stop(job)
    shutil.rmtree(job.folder("b") / "out")
    assert job.start("ab") == job.read("b") == {"out/rank0.pt": "2", "out/rank1.pt": "2"}
    assert job.log[0] == "out/rank1.pt was deleted on b, and comes back. To do without that save, delete it on a"
