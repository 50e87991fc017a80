"""A checkpoint that a user replaces on one local disk reaches every host."""

import os
import shutil
from dataclasses import replace

import pytest

from raybootstrap.onhost.controller.ports import Unresumable
from tests.snapshots.histories import (
    DEEPSPEED,
    EVERYWHERE,
    FOLDERS,
    PAIR,
    SHARDED_TRAINER,
    TRAINER,
    cut,
    link,
    saves,
    sharded,
    spread_saves,
    stop,
    whole,
)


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


def test_the_job_does_not_start_without_a_host_whose_shard_may_have_been_replaced_too(cluster):
    job = cluster("abc")
    job.start("ab"), sharded(job, "out/rank{rank}.pt", 1, 2), stop(job)
    replace_files(job, "a", ["out/rank0.pt"]), replace_files(job, "b", ["out/rank1.pt"])
    job.up.remove("b")
    with pytest.raises(Unresumable, match=r"b, with out/rank1\.pt, is down"):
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
    assert job.log[0] == "out/rank1.pt was deleted on b, and comes back. To drop that save, delete it on a"


@EVERYWHERE
def test_a_replacement_that_keeps_an_old_time_counts_after_a_lost_host(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1)
    then = job.now_ns()
    saves(job, 2, 3), job.fail("b"), job.resubmit(), replace_files(job, "a", PAIR)
    for name in PAIR:
        os.utime(job.folder("a") / name, ns=(then, then))
    assert job.start("ac") == whole("mine"), job.log


@EVERYWHERE
def test_a_slow_replacement_just_after_a_lost_host_is_never_mixed(cluster, options):
    job = cluster("abc", **options)
    job.start("ab"), saves(job, 1, 2, 3), job.fail("b"), job.resubmit()
    for name, seconds in zip(PAIR, (120, 45), strict=True):
        job.now += seconds
        replace_files(job, "a", [name])
    assert job.start("ac") == whole(3 if job.shares_cwd else "mine"), job.log


@FOLDERS
@pytest.mark.parametrize(
    "names",
    [
        ["out/model_000{0}00.pt", "out/optim_000{0}00.pt", "out/meta_000{0}00.json"],
        ["out/{0}00/model.pt", "out/{0}00/config.json"],
        ["out/save-{0}00/model.pt"],
        ["out/epoch={0}-step={0}00.ckpt/model_states.pt"],
        ["out/checkpoint-{0}00/model.bin", "out/checkpoint-{0}00/global_step{0}00/mp_rank_00_model_states.pt"],
    ],
    ids=lambda names: names[-1],
)
def test_a_later_save_reaches_every_host_whole(cluster, options, names):
    job, added = cluster("ab", **options), [name.format(9) for name in names]
    job.start("ab"), saves(job, 1, 2, 3, names=names), stop(job), replace_files(job, "a", added), job.start("ab")
    assert [job.read("b").get(name) for name in added] == ["mine"] * len(names) and "900" in job.log[-1], job.log


@pytest.mark.parametrize(
    "name",
    [
        "out/seed{}_step{}00.pt",
        "out/model_{}/ckpt_{}00.pt",
        "out/gpt_s{}_step{}00.pt",
        "logs/version_{}/checkpoints/step={}00.ckpt",
    ],
)
def test_a_later_save_of_another_run_is_not_the_jobs(cluster, name):
    job = cluster("ab", cwd="/project")
    job.start("ab"), saves(job, 1, 2, 3, names=[name.format(42, "{}")]), stop(job)
    replace_files(job, "a", [name.format(43, 9)]), job.start("ab")
    assert job.read("b") == {name.format(42, 3): "3"}, job.log


def test_a_later_save_may_have_fewer_shards(cluster):
    job = cluster("abc")
    job.start("ab"), sharded(job, "out/step-{n}00/rank{rank}.pt", 1, 2), job.fail("b"), job.resubmit()
    replace_files(job, "a", ["out/step-900/rank0.pt"]), job.start("ac")
    assert job.read("c")["out/step-900/rank0.pt"] == "mine"


def test_the_job_does_not_start_from_some_replaced_shards(cluster):
    job = cluster("ab")
    job.start("ab"), sharded(job, "out/rank{rank}.pt", 1, 2), stop(job), replace_files(job, "a", ["out/rank0.pt"])
    with pytest.raises(Unresumable, match=r"rank0\.pt was replaced on a, but out/rank1\.pt on b was not"):
        job.start("ab")
    replace_files(job, "a", ["out/rank1.pt"])
    assert job.start("ab") == job.read("b") == {"out/rank0.pt": "mine", "out/rank1.pt": "mine"}


def test_a_folder_that_has_become_a_link_must_be_named(cluster, tmp_path):
    job = cluster("ab")
    job.start("ab"), saves(job, 1, 2), stop(job)
    link(job, "out", (job.folder("a") / "out").rename(tmp_path / "larger"))
    with pytest.raises(Unresumable, match="--checkpoints out"):
        job.start("ab")
    job.spec = replace(job.spec, checkpoints="out")
    job.start("ab")
    assert job.read("b") == whole(2) and (tmp_path / "larger/model.pt").read_text() == "2", job.log


@EVERYWHERE
def test_a_link_that_is_corrected_after_a_rollback_reaches_every_host(cluster, options):
    job = cluster("ab", **options)
    job.start("ab")
    spread_saves(job, SHARDED_TRAINER, 1, 2, 3, then=lambda n: link(job, "out/latest", f"checkpoint-{n}00", True))
    stop(job), shutil.rmtree(job.folder("a") / "out/checkpoint-300"), link(job, "out/latest", "checkpoint-200")
    assert job.start("ab")["out/latest"] == job.read("b")["out/latest"] == "-> checkpoint-200", job.log


@EVERYWHERE
def test_every_host_gets_the_save_that_an_edited_pointer_names(cluster, options):
    job = cluster("ab", **options)
    (
        job.start("ab"),
        spread_saves(job, DEEPSPEED, 1, 2, 3, then=lambda n: job.write("a", "out/latest", f"global_step{n}00")),
    )
    stop(job), job.write("a", "out/latest", "global_step200", by="user"), job.start("ab")
    assert all(name.format(2) in job.read("b") for _, name in DEEPSPEED) and "global_step200," in job.log[-1], job.log
