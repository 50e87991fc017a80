"""What others do to a job's files with no thought of changing its checkpoint."""

import os
import shutil

import pytest

from tests.snapshots.histories import (
    EVERYWHERE,
    FOLDERS,
    PAIR,
    SHARED_CWD,
    TRAINER,
    cut,
    saves,
    sharded,
    spread_saves,
    stop,
    whole,
)
from tests.snapshots.scripts import CUT


def touch(job, host, pattern="out/**/*"):
    """As people do so that a scratch disk is not purged."""
    job.now += 3600
    for path in job.folder(host).glob(pattern):
        os.utime(path, (job.now, job.now))


@FOLDERS
@pytest.mark.parametrize("hosts", ["b", "ab"])
def test_a_touch_of_an_old_copy_takes_the_job_nowhere(cluster, options, hosts):
    job = cluster("ab", **options)
    job.start("ab"), saves(job, 1, 2), job.fail(has_exited=True), job.start("ab"), saves(job, 3, 4, 5), stop(job)
    for host in hosts:
        touch(job, host)
    assert job.start("ab") == job.read("b") == whole(5), job.log


@EVERYWHERE
def test_a_touch_of_some_shards_is_no_replacement(cluster, options):
    job = cluster("ab", **options)
    job.start("ab"), sharded(job, "out/step-{n}00/rank{rank}.pt", 1, 2, 3), stop(job), touch(job, "a", "out/*/rank0.pt")
    assert job.start("ab")["out/step-300/rank1.pt"] == job.read("b")["out/step-300/rank0.pt"] == "3"


@EVERYWHERE
def test_a_touch_after_a_power_cut_makes_no_cut_save_whole(cluster, options):
    job = cluster("ab", **options)
    job.start("ab"), saves(job, 1, 2), cut(job, 3), job.fail("a"), job.reboot("a"), job.resubmit(), touch(job, "a")
    assert job.start("ab") == whole(2), job.log


def test_a_touch_of_a_cut_save_whose_shards_have_one_name(cluster):
    job = cluster("ab")
    job.start("ab")
    for number in (1, 2, 3):
        job.train(400, step=40)
        for host in "ab" if number < 3 else "a":
            job.write(host, "out/ckpt.pt", f"{host}{number}")
        job.train(46 if number < 3 else 0.05, step=2)
    stop(job), touch(job, "a"), job.start("ab")
    assert [job.read(host)["out/ckpt.pt"] for host in "ab"] == ["a2", "b2"], job.log


def test_an_uploader_on_one_host_leaves_the_others_results(cluster):
    job = cluster("ab", cwd="/project")
    layout = [*((0, name) for name in PAIR), *((rank, f"eval/preds_step{{}}00_rank{rank}.npy") for rank in (0, 1))]
    job.start("ab"), spread_saves(job, layout, 1, 2, 3), job.fail(has_exited=True)
    for path in job.folder("a").glob("eval/*"):
        path.unlink()
    job.start("ab")
    assert not job.set_aside("b") and job.read("b")["eval/preds_step300_rank1.npy"] == "3"


@pytest.mark.parametrize("ending", ["npz", "pkl", "bin"])
def test_a_shard_of_any_format_comes_back_to_a_host_that_was_short_of_room(cluster, ending):
    job = cluster("ab")
    job.start("ab"), sharded(job, f"out/step-{{n}}00/rank{{rank}}.{ending}", 1, 2, 3), stop(job), touch(job, "a")
    (job.folder("b") / f"out/step-300/rank1.{ending}").unlink()
    assert job.start("ab")[f"out/step-300/rank1.{ending}"] == "3"


@pytest.mark.parametrize("lost", ["", "b"])
def test_a_touch_and_a_backup_between_two_attempts_in_a_named_folder(cluster, lost):
    job = cluster("abc", **SHARED_CWD, checkpoints="out")
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), job.fail(lost, has_exited=not lost), touch(job, "a")
    job.write("a", "out/backup/model.bin", "mine", by="user")
    found = job.start("ac")
    assert (found[TRAINER[0].format(3)], found["out/backup/model.bin"]) == ("3", "mine") and not job.resumption.setback


@pytest.mark.parametrize("options", [{"cwd": "/project"}, SHARED_CWD])
def test_a_later_evaluation_does_not_make_the_jobs_own_deletion_the_users(cluster, options):
    job = cluster("ab", **options)
    job.start("ab"), saves(job, 3, names=["out/step-{}00.pt"]), job.train(400, step=40)
    (job.folder("a") / "out/step-300.pt").unlink(), job.write("a", "out/step-400.pt", CUT, closes=False)
    job.fail("a"), job.reboot("a"), job.resubmit()
    job.now += 3600
    job.write("a", "out/eval.json", "{}", by="user")
    assert job.start("ab")["out/step-300.pt"] == "3", job.log


def test_a_touch_leaves_the_save_before_to_fall_back_to(cluster):
    job = cluster("abc", cwd="/project")
    job.start("ab"), sharded(job, "out/step-{n}00/rank{rank}.pt", 1, 2), job.train(400, step=40)
    job.write("a", "out/step-300/rank0.pt", 3), job.write("b", "out/step-300/rank1.pt", 3)
    job.train(6, step=1, copies=False), job.fail("b"), touch(job, "a", "out/*/*")
    files = job.start("ac")
    assert files["out/step-200/rank0.pt"] == files["out/step-200/rank1.pt"] == "2" and "3" not in files.values()


@pytest.mark.parametrize("name", ["out/step{n}00_rank{rank}.npy", "out/step-{n}00/rank{rank}.pt"])
def test_an_uploader_that_empties_the_first_host_between_two_attempts_takes_the_job_nowhere(cluster, name):
    job = cluster("ab", cwd="/project")
    job.start("ab"), sharded(job, name, 1, 2, 3), job.fail(has_exited=True)
    shutil.rmtree(job.folder("a") / "out")
    files = job.start("ab")
    assert [files[name.format(n=3, rank=rank)] for rank in (0, 1)] == ["3", "3"]
    assert not job.set_aside("b") and any("comes back" in line for line in job.log)


@EVERYWHERE
def test_a_save_that_is_renamed_after_a_lost_host_stays_where_it_was_put(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2, 3, names=TRAINER), job.fail("b"), job.resubmit()
    job.now += 3600
    (job.folder("a") / "out/checkpoint-100").rename(job.folder("a") / "out/keep")
    assert job.start("ac")["out/keep/model.bin"] == "1", job.log


@pytest.mark.parametrize("names", [PAIR, TRAINER], ids=["pair", "trainer"])
def test_an_uploader_that_takes_all_of_rank_0s_saves_between_two_attempts_takes_the_job_nowhere(cluster, names):
    job = cluster("ab", cwd="/project")
    job.start("ab"), job.write("a", "norm_stats.npz", 0), saves(job, 1, 2, 3, names=names), job.fail(has_exited=True)
    shutil.rmtree(job.folder("a") / "out")
    assert job.start("ab")[names[0].format(3)] == "3", job.log
