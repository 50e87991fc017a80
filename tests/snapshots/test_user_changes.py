"""Checkpoints that a user replaces or deletes between two jobs of a chain, while hosts come and go."""

import shutil
from dataclasses import replace

import pytest

from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord
from tests.snapshots.histories import (
    EVERYWHERE,
    FOLDERS,
    PAIR,
    SHARDED_TRAINER,
    SHARED_CWD,
    TRAINER,
    Waits,
    cut,
    miss_an_attempt,
    saves,
    sharded,
    spread_saves,
    stop,
    whole,
)

LOCAL_CWD = {"cwd": "/project"}


def go_on_from_a_replacement(job):
    """Host b is lost with the old snapshot."""
    job.start("ab"), saves(job, 1, 2), job.fail("b"), job.resubmit()
    job.now += 3600
    for host in "ac":
        for name in PAIR:
            job.write(host, name, "mine", by="user")
    assert job.start("ac") == whole("mine")
    return job


@pytest.mark.parametrize("options", [LOCAL_CWD, SHARED_CWD], ids=["local", "shared"])
def test_a_returning_host_leaves_the_users_replacement(cluster, options):
    job = go_on_from_a_replacement(cluster("abc", **options))
    job.reboot("b"), job.train(300, step=30), job.fail(has_exited=True)
    assert job.start("ac") == whole("mine"), job.log


@pytest.mark.parametrize("options", [LOCAL_CWD, SHARED_CWD], ids=["local", "shared"])
def test_no_job_waits_for_a_snapshot_that_the_user_has_replaced(cluster, options):
    job = go_on_from_a_replacement(cluster("abc", **options))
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


def test_a_returning_host_does_not_bring_back_the_deleted_save(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), job.fail("b"), job.resubmit()
    job.now += 3600
    shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    job.start("ac"), job.reboot("b")
    for _ in range(3):
        job.train(20, step=5), job.fail(has_exited=True)
        job.attempts[-1] = replace(job.attempts[-1], resumed_from=job.resumption.saved)
        assert "out/checkpoint-300/model.bin" not in job.start("ac"), job.log


@pytest.mark.parametrize("name", ["out/step{n}00-rank{rank}.pt", "out/rank{rank}/step{n}00.pt"])
def test_rollback_of_loose_shards_restores_no_part(cluster, name):
    job = cluster("ab")
    job.start("ab"), sharded(job, name, 1, 2, 3), stop(job)
    (job.folder("a") / name.format(n=3, rank=0)).unlink()
    assert "3" not in job.start("ab").values(), job.log


def test_deleting_all_is_not_reported_as_a_resume(cluster):
    job = cluster("ab")
    job.start("ab"), saves(job, 1, 2), stop(job)
    shutil.rmtree(job.folder("a") / "out")
    assert job.start("ab") == {}
    job.train(60, step=10)
    assert not any("resumes from" in line for line in job.log) and not job.safe, (job.log, job.resumption, job.safe)


def test_a_swap_for_a_later_checkpoint_is_no_rollback(cluster):
    job = cluster("ab")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), stop(job)
    shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    for host in "ab":
        for name in TRAINER:
            job.write(host, name.format(9), "mine", by="user")
    assert job.start("ab")["out/checkpoint-900/model.bin"] == "mine"
    assert not any("resumes from out/checkpoint-200" in line for line in job.log), job.log


def test_deepspeed_rollback_with_latest_reaches_every_host(cluster):
    job = cluster("ab")
    job.start("ab"), sharded(job, "out/global_step{n}00/zero_pp_rank_{rank}_optim_states.pt", 1, 2, 3, latest=True)
    job.fail(has_exited=True), job.start("ab"), job.train(100, step=10), stop(job)
    shutil.rmtree(job.folder("a") / "out/global_step300")
    job.write("a", "out/latest", "global_step200", by="user")
    job.start("ab")
    assert job.read("a")["out/latest"] == job.read("b")["out/latest"] == "global_step200", job.log


def test_deleting_on_both_hosts_leaves_the_rest_protected(cluster):
    job = cluster("abc")
    job.start("ab"), sharded(job, "out/checkpoint-{n}00/rank{rank}.pt", 1, 2, 3), stop(job)
    for host in "ab":
        shutil.rmtree(job.folder(host) / "out/checkpoint-300")
    job.start("ab"), job.train(200, step=20), job.fail("b"), job.start("ac")
    assert job.read("c").get("out/checkpoint-200/rank1.pt") == "2", job.log


def test_renaming_out_loses_no_older_shard(cluster):
    job = cluster("abc")
    job.start("ab"), sharded(job, "out/checkpoint-{n}00/rank{rank}.pt", 1, 2, 3)
    job.fail("b"), job.start("ac"), job.train(100, step=10), stop(job)
    assert job.read("c")["out/checkpoint-200/rank1.pt"] == "2"
    (job.folder("a") / "out").rename(job.folder("a") / "run1")
    job.start("ac"), sharded(job, "out/checkpoint-{n}00/rank{rank}.pt", 7, 8, 9)
    names = [name for host in "ac" for name in (*job.read(host), *job.set_aside(host))]
    assert any(name.endswith("checkpoint-200/rank1.pt") for name in names), (job.copies("a"), job.copies("c"), names)


def test_deleting_a_part_of_a_save_is_no_rollback(cluster):
    job = cluster("ab")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), stop(job)
    (job.folder("a") / "out/checkpoint-300/model.bin").unlink()
    assert job.start("ab")["out/checkpoint-300/optimizer.pt"] == "3"
    assert "out/checkpoint-300/model.bin" not in job.read("b")


def test_two_saves_that_are_deleted_after_a_lost_host_stay_deleted(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), job.fail(has_exited=True)
    job.start("ba"), job.train(100, step=10), job.fail("a"), job.resubmit()
    for step in (200, 300):
        shutil.rmtree(job.folder("b") / f"out/checkpoint-{step}")
    assert set(job.start("bc").values()) == set(job.read("c").values()) == {"1"}, job.log


@FOLDERS
@pytest.mark.parametrize("host", "ab")
def test_a_rollback_passes_over_a_save_that_was_deleted_on_one_host(cluster, options, host):
    job = cluster("ab", **options)
    job.start("ab"), spread_saves(job, SHARDED_TRAINER, 1, 2, 3), stop(job)
    shutil.rmtree(job.folder(host) / "out/checkpoint-200"), job.start("ab"), job.train(100, step=10), stop(job)
    shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    assert set(job.start("ab").values()) == set(job.read("b").values()) == {"1"}, job.log


@pytest.mark.parametrize("lost", "ab")
def test_a_rollback_after_a_lost_host_takes_other_hosts_notes_too(cluster, lost):
    job = cluster("ab")
    job.start("ab"), spread_saves(job, SHARDED_TRAINER, 1, 2, 3), job.fail(lost), job.reboot(lost), job.resubmit()
    shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    assert "3" not in [*job.start("ab").values(), *job.read("b").values()], job.log


@EVERYWHERE
def test_another_checkpoints_path_deletes_nothing(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2), stop(job)
    job.spec = replace(job.spec, checkpoints=None if job.spec.checkpoints else "out")
    assert job.start("ac") == job.read("c") == whole(2), job.log
    saves(job, 3), cut(job, 4), job.fail("a")
    assert job.start("cb") == whole(3), job.log


@EVERYWHERE
def test_a_rollback_after_a_power_cut_in_the_next_save(cluster, options):
    job = cluster("ab", **options)
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), cut(job, 4, TRAINER[0])
    job.fail("a"), job.reboot("a"), job.resubmit(), shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    assert max(job.start("ab").values()) == "2", job.log
