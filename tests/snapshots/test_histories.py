"""Long runs over several attempts and jobs, on hosts that come and go."""

import shutil
from dataclasses import replace

import pytest

from raybootstrap.onhost.controller.ports import Unresumable
from tests.snapshots.histories import PAIR, SHARED_CWD, cut, miss_an_attempt, saves, start_once_it_has_waited, whole


def test_second_resubmit_does_not_wait_for_a_healthy_host(cluster):
    job = cluster("abcd")
    job.start("ab"), saves(job, 1, 2), job.fail(), job.resubmit()
    assert job.start("cd") == whole(2)
    saves(job, 3, 4, 5)
    assert not job.guard.warnings
    job.fail(), job.resubmit()
    assert job.start("ab") == whole(5), job.log


def test_second_resubmit_resumes_from_the_newest_save(cluster):
    job = cluster("abcd")
    job.start("ab"), saves(job, 1, 2), job.fail(), job.resubmit()
    job.start("ab"), saves(job, 3), job.fail("a")
    job.start("cb"), saves(job, 4), job.fail("b")
    job.start("cd"), saves(job, 5, 6), job.reboot("a"), job.reboot("b")
    assert not job.guard.warnings
    job.fail(), job.resubmit()
    assert job.start("ab") == whole(6), job.log


@pytest.mark.parametrize("options", [{}, {"cwd": "/project"}], ids=["own-folder", "local-cwd"])
def test_deleting_stale_files_on_a_host_that_the_job_has_left(cluster, options):
    job = cluster("abcde", **options)
    job.start("ab"), saves(job, 1, 2), job.fail(), job.resubmit()
    job.start("cd"), saves(job, 3, 4)
    shutil.rmtree(job.folder("a") / "out")
    saves(job, 5), job.fail("c")
    assert job.start("ed") == whole(5), (job.log, job.resumption, {host: job.copies(host) for host in job.up})


def test_another_run_on_a_host_that_the_job_has_left(cluster):
    job = cluster("abcd", cwd="/project")
    job.start("ab"), saves(job, 1, 2), job.fail("a")
    job.start("cb"), saves(job, 3), job.reboot("a")
    job.write("a", PAIR[0], "another run", by="user")
    saves(job, 4, 5), job.fail("c")
    assert job.start("db") == whole(5), (job.log, job.resumption, {host: job.copies(host) for host in job.up})


@pytest.mark.parametrize("options", [SHARED_CWD, {**SHARED_CWD, "checkpoints": "out"}], ids=["cwd", "checkpoints"])
def test_a_host_that_missed_the_resubmitted_job(cluster, options):
    job = cluster("abcd", **options)
    job.start("ab"), saves(job, 1, 2), job.fail("a"), job.resubmit()
    job.start("cb"), job.reboot("a"), saves(job, 3, 4), cut(job, 5), job.fail("bc")
    assert start_once_it_has_waited(job, "ad", "c") == whole(4), job.log


def test_a_spare_that_was_off_during_the_same_attempt(cluster):
    job = cluster("ab", **SHARED_CWD)
    job.start("a"), saves(job, 1, 2), job.up.remove("b")
    saves(job, 3, 4), cut(job, 5), job.fail("a"), job.reboot("b")
    assert start_once_it_has_waited(job, "b", "a") == whole(4), job.log


def test_a_spare_that_was_there_to_the_end_sees_the_users_change(cluster):
    job = cluster("ab", **SHARED_CWD)
    job.start("a"), saves(job, 1, 2), job.fail("a"), job.resubmit()
    job.now += 3600
    for name in PAIR:
        job.write("z", name, "mine", by="user")
    assert job.start("b") == whole("mine"), job.log


def test_a_host_that_missed_an_attempt_says_that_it_falls_back(cluster):
    job = miss_an_attempt(cluster("ab"))
    assert job.start("a") == whole(2) and "since b was lost before any later save" in job.resumption.setback


def test_a_host_that_missed_an_attempt_sets_no_newer_save_aside_in_a_named_folder(cluster):
    job = miss_an_attempt(cluster("ab", **SHARED_CWD, checkpoints="out"))
    assert start_once_it_has_waited(job, "a", "b") == whole(6)


@pytest.mark.parametrize("options", [{}, SHARED_CWD, {**SHARED_CWD, "shared": True}])
def test_a_host_that_comes_back_takes_copies_again(cluster, options):
    job = cluster("ab", **options)
    job.start("a"), saves(job, 1, 2), job.fail("a")
    job.start("b"), saves(job, 3), job.come_back("a")
    saves(job, 4, 5, 6, 7)
    assert not job.guard.warnings
    cut(job, 8), job.fail("b")
    assert job.start("a") == whole(7) and not job.resumption.setback, job.log


def test_resubmit_on_a_host_that_came_back_during_the_last_attempt(cluster):
    job = cluster("abcd", **SHARED_CWD)
    job.start("ab"), saves(job, 1, 2), job.fail("a")
    job.start("cb"), job.reboot("a"), saves(job, 3, 4), cut(job, 5), job.fail("bc"), job.resubmit()
    assert start_once_it_has_waited(job, "ad", "c") == whole(4), job.log


def test_a_job_on_shared_storage_is_not_warned_after_its_spare_took_over(cluster):
    job = cluster("ab", shared=True, **SHARED_CWD)
    job.start("a"), saves(job, 1, 2), job.fail("a")
    job.start("b"), job.reboot("a"), saves(job, 3, 4, 5, 6)
    assert not job.guard.warnings


def test_deleting_stale_trainer_output_on_a_host_that_the_job_has_left(cluster):
    job = cluster("abcde")
    names = [f"out/checkpoint-{{}}00/{name}" for name in ("model.bin", "optimizer.pt", "trainer_state.json")]
    job.start("ab"), job.write("a", "out/args.json", "{}"), saves(job, 1, 2, names=names), job.fail(), job.resubmit()
    job.start("cd"), saves(job, 3, 4, names=names)
    shutil.rmtree(job.folder("a") / "out")
    saves(job, 5, names=names), job.fail("c")
    assert job.start("ed").get("out/checkpoint-500/model.bin") == "5", job.log


def test_a_spare_that_was_off_for_a_while_knows_the_saves_of_that_time(cluster):
    job = cluster("ab", **SHARED_CWD)
    names = ["out/step-{}00/model.pt"]
    job.start("a"), saves(job, 1, 2, names=names), job.up.remove("b")
    saves(job, 3, 4, names=names), job.reboot("b"), job.train(100, step=10), job.fail("a")
    assert job.start("b").get("out/step-400/model.pt") == "4", job.log


def resubmit_while_its_holders_are_down(job):
    job.start("ab"), saves(job, 1, 2), job.fail("ab"), job.resubmit()
    return job


def test_a_holder_that_was_down_at_the_resubmit_is_asked_once_it_is_back(cluster):
    job = resubmit_while_its_holders_are_down(cluster("abcd"))
    assert start_once_it_has_waited(job, "cd", "a") == whole(2)


def test_a_job_that_does_not_recover_says_so_if_it_is_not_staged_on_its_holders(cluster):
    job = resubmit_while_its_holders_are_down(cluster("abcd"))
    job.spec = replace(job.spec, recover=False, max_restarts=1)
    job.reboot("a"), job.reboot("b"), job.unheard.update("ab")
    with pytest.raises(Unresumable, match="only on a,b, where it is not staged"):
        job.start("cd")


def test_a_job_that_can_never_reach_its_snapshot_fails_at_once(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2), job.fail("ab"), job.resubmit()
    job.spec = replace(job.spec, recover=False, max_restarts=1)
    with pytest.raises(Unresumable, match="where it is not staged"):
        job.start("c")
