"""`resubmit --in-place` after a job that has no snapshots, since it succeeded or could not restart."""

from dataclasses import replace

import pytest

from raybootstrap.core.jobs.records import AttemptRecord
from tests.snapshots.histories import (
    EVERYWHERE,
    FOLDERS,
    PAIR,
    TRAINER,
    cut,
    saves,
    sharded,
    start_once_it_has_waited,
    stop,
    succeed,
    whole,
)


def save_and_exit(job, number, names=PAIR):
    job.train(400, step=40), [job.write(job.ranks[0], name.format(number), number) for name in names]


@EVERYWHERE
@pytest.mark.parametrize("has_restarted", [False, True])
def test_every_host_gets_the_last_save_of_a_job_that_succeeded(cluster, options, has_restarted):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2)
    if has_restarted:
        job.restart("ab")
    save_and_exit(job, 3), succeed(job)
    assert not job.copies("a") + job.copies("b")
    job.reboot("a"), job.start("ab")
    assert [job.read(host) for host in "ab"] == [whole(3)] * 2 and not job.resumption.setback


@EVERYWHERE
def test_that_save_outlasts_a_cut_in_the_next(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2), save_and_exit(job, 3), succeed(job)
    job.start("ab"), cut(job, 4), job.train(20, step=1)
    assert job.restart("cb", lost="a") == whole(3)


@FOLDERS
def test_a_run_can_be_extended_again_and_again(cluster, options):
    job = cluster("abc", **options)
    job.start("ab")
    for number, end in enumerate([succeed, stop, succeed, succeed], 1):
        saves(job, number), end(job), job.start("ab")
        assert job.read("b") == whole(number)


def test_a_job_that_never_began_does_not_break_the_chain(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), succeed(job), job.resubmit()
    assert job.start("cb") == whole(2)


def test_a_checkpoint_that_the_job_deleted_at_its_end_does_not_come_back(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), job.restart("ab"), job.write("a", "out/final.pt", 3)
    [(job.folder("a") / name).unlink() for name in PAIR]
    succeed(job), job.start("ab")
    assert [job.read(host) for host in "ab"] == [{"out/final.pt": "3"}] * 2


def test_older_saves_and_results_are_not_spread(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), job.write("a", "out/part-7.npy", 1), succeed(job)
    assert len(job.start("ab")) == 10
    assert job.read("b") == {name.format(3): "3" for name in TRAINER}


def test_each_host_keeps_its_own_file_of_one_name(cluster):
    job = cluster("abc")
    job.start("ab"), sharded(job, "shard.pt", 1, 2), job.restart("ab")
    job.write("a", "shard.pt", "a"), job.write("b", "shard.pt", "b"), succeed(job), job.start("ac")
    assert [job.read(host) for host in "ac"] == [{"shard.pt": "a"}, {"shard.pt": "b"}]


@FOLDERS
def test_what_a_user_has_changed_since_counts_or_is_left_alone(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2), job.restart("ab"), saves(job, 3), succeed(job)
    [job.write("a", name, "mine", by="user") for name in (*PAIR, "other/net.pt")]
    assert job.start("ab") == {**whole("mine"), "other/net.pt": "mine"}
    assert job.read("b") == whole("mine")


def test_a_host_that_missed_the_end_brings_no_old_snapshot_back(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), job.restart("cb", lost="a"), saves(job, 3), succeed(job), job.reboot("a")
    assert job.start("ab") == whole(3)


def test_it_waits_for_the_host_that_has_the_files(cluster):
    job = cluster("abc")
    job.start("a"), saves(job, 1, 2), succeed(job), job.up.remove("a")
    assert start_once_it_has_waited(job, "b", "a") == whole(2)


def test_a_job_that_could_not_restart_hands_its_checkpoint_to_one_that_can(cluster):
    job = cluster("abc")
    job.write("a", "train.py", "shipped"), job.write("c", "train.py", "shipped")
    job.now += 10
    job.spec, job.attempts = replace(job.spec, recover=False, submitted=job.now), [AttemptRecord(0, ["a"], job.now)]
    [job.write("a", name, 2) for name in PAIR]
    job.resubmit()
    job.spec = replace(job.spec, recover=True, cwd="~/.raybootstrap/clusters/lab/jobs/job/work")
    job.start("a"), job.train(20, step=1)
    assert job.restart("c", lost="a") == {**whole(2), "train.py": "shipped"}
