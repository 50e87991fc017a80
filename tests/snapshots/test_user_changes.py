"""Checkpoints that a user replaces or deletes between two jobs of a chain, while hosts come and go."""

import shutil
from dataclasses import replace

import pytest

from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord
from tests.snapshots.histories import PAIR, SHARED_CWD, Waits, miss_an_attempt, saves, whole

LOCAL_CWD = {"cwd": "/project"}
TRAINER = [f"out/checkpoint-{{}}00/{name}" for name in ("model.bin", "optimizer.pt", "trainer_state.json")]


def replace_it(job, hosts):
    job.now += 3600
    for host in hosts:
        for name in PAIR:
            job.write(host, name, "mine", by="user")


@pytest.mark.parametrize("options", [LOCAL_CWD, SHARED_CWD], ids=["local", "shared"])
def test_a_returning_host_leaves_the_users_replacement(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2), job.fail("b"), job.resubmit()
    replace_it(job, "ac")
    assert job.start("ac") == whole("mine")
    job.reboot("b"), job.train(300, step=30), job.fail(has_exited=True)
    assert job.start("ac") == whole("mine"), job.log


@pytest.mark.parametrize("options", [LOCAL_CWD, SHARED_CWD], ids=["local", "shared"])
def test_no_job_waits_for_a_snapshot_that_the_user_has_replaced(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2), job.fail("b"), job.resubmit()
    replace_it(job, "ac")
    assert job.start("ac") == whole("mine")
    job.train(60, step=30), job.fail(was_stopped=True), job.resubmit()
    assert job.start("ac") == whole("mine"), job.log


def test_second_attempt_of_a_resubmit_goes_on_waiting(cluster):
    job = cluster("abcde", **LOCAL_CWD)
    job.start("ab"), saves(job, 1, 2), job.fail("ab"), job.resubmit()
    with pytest.raises(Waits):
        job.start("cd")
    # c is lost while the job waits, which ends that attempt.
    job.up.remove("c")
    job.attempts.append(
        AttemptRecord(0, ["c", "d"], job.now, epoch=1, ended=job.now, failure=FailureRecord("", "host-lost"))
    )
    with pytest.raises(Waits):
        job.start("ed")


def test_the_save_that_a_rollback_leaves_is_protected(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), job.fail(was_stopped=True), job.resubmit()
    job.now += 3600
    shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    assert job.start("ab")["out/checkpoint-200/model.bin"] == "2"
    job.train(600, step=30)
    job.fail("a")
    assert job.start("cb")["out/checkpoint-200/model.bin"] == "2" and not job.resumption.setback


def test_a_resubmit_says_that_it_falls_back(cluster):
    job = miss_an_attempt(cluster("ab"))
    job.resubmit()
    assert job.start("a") == whole(2)
    assert job.resumption.setback, job.log


def test_a_restart_says_that_it_falls_back_even_with_no_warning_before(cluster):
    job = cluster("ab")
    job.start("a"), saves(job, 1, 2), job.fail("a")
    job.start("b"), saves(job, 3, 4), job.fail("b"), job.reboot("a")
    assert job.start("a") == whole(2)
    assert job.resumption.setback, job.log


def without_snapshots(job, hosts, *numbers):
    started = job.now
    for number in numbers:
        job.now += 400
        for name in PAIR:
            job.write(hosts[0], name, number, by="user")
    job.attempts.append(AttemptRecord(0, list(hosts), started, epoch=1, ended=job.now))


def test_no_job_waits_for_a_host_of_a_job_without_snapshots(cluster):
    job = cluster("abc", **SHARED_CWD)
    job.start("ab"), saves(job, 1, 2), job.fail(was_stopped=True), job.resubmit()
    job.spec = replace(job.spec, recover=False)
    without_snapshots(job, "ab", 3, 4), job.up.remove("b"), job.resubmit()
    job.spec = replace(job.spec, recover=True)
    assert job.start("ac") == whole(4), job.log


@pytest.mark.parametrize("options", [SHARED_CWD, {**SHARED_CWD, "checkpoints": "out"}])
def test_replacement_soon_after_a_stop_is_kept_by_the_spare(cluster, options):
    job = cluster("ab", **options)
    job.start("a"), saves(job, 1, 2), job.fail(was_stopped=True), job.resubmit()
    job.up.remove("a")
    job.now += 30
    for name in PAIR:
        job.write("b", name, "mine", by="user")
    assert job.start("b") == whole("mine"), job.log


def test_a_returning_host_leaves_the_users_rollback(cluster):
    job = cluster("abc", **LOCAL_CWD)
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), job.fail("b"), job.resubmit()
    job.now += 3600
    shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    assert "out/checkpoint-300/model.bin" not in job.start("ac")
    job.reboot("b"), job.train(300, step=30), job.fail(has_exited=True)
    assert "out/checkpoint-300/model.bin" not in job.start("ac"), job.log


def test_rollback_gives_the_ranks_the_same_save(cluster):
    job = cluster("ab")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), job.fail(has_exited=True)
    job.start("ab"), job.train(100, step=10), job.fail(was_stopped=True), job.resubmit()
    job.now += 3600
    shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    job.start("ab")
    assert max(job.read("a")) == max(job.read("b")) == "out/checkpoint-200/trainer_state.json", job.log


def test_deleting_all_saves_where_they_were_written_starts_every_rank_afresh(cluster):
    job = cluster("ab")
    job.start("ab"), saves(job, 1, 2), job.fail(has_exited=True)
    job.start("ab"), job.fail(was_stopped=True), job.resubmit()
    shutil.rmtree(job.folder("a") / "out")
    assert job.start("ab") == job.read("b") == {}
    saves(job, 7, 8), job.fail(has_exited=True)
    assert job.start("ab") == job.read("b") == whole(8)


def test_deleting_another_hosts_copy_of_a_save_is_no_rollback(cluster):
    job = cluster("ab")
    job.start("ab"), saves(job, 1, 2), job.fail(has_exited=True)
    job.start("ab"), job.fail(was_stopped=True), job.resubmit()
    shutil.rmtree(job.folder("b") / "out")
    assert job.start("ab") == whole(2)
