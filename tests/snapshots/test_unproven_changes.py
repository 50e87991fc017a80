"""A user edits, touches or deletes what a save that was never proven whole has left."""

import os

import pytest

from tests.snapshots.histories import EVERYWHERE, PAIR, SHARDED_TRAINER, cut, saves, spread_saves, stop, whole


@EVERYWHERE
@pytest.mark.parametrize("lost", ["", "b"])
def test_an_edit_does_not_keep_its_folder_in_place(cluster, options, lost):
    job = cluster("abc", **options)
    job.start("ab"), spread_saves(job, SHARDED_TRAINER, 1, 2, 3), job.train(400, step=40)
    for place, name in SHARDED_TRAINER:
        job.write(job.ranks[place], name.format(4), 4)
    job.idle(0.05), job.fail(lost, has_exited=not lost), job.resubmit()
    job.now += 3600
    job.write("a", "out/checkpoint-400/trainer_state.json", "mine", by="user")
    assert max(job.start("ac")) == "out/checkpoint-300/trainer_state.json", job.log
    assert job.set_aside("a")["out/checkpoint-400/trainer_state.json"] == "mine"


@EVERYWHERE
def test_an_edit_of_its_state_is_not_mixed_with_older_weights(cluster, options):
    job, names = cluster("ab", **options), ["out/trainer_state.json", *PAIR]
    job.start("ab"), saves(job, 1, 2, names=names), job.train(400, step=40)
    for name in names:
        job.write("a", name, 3)
    job.idle(0.05), job.fail(has_exited=True), job.resubmit()
    job.now += 3600
    job.write("a", names[0], "3, edited", by="user")
    assert set(job.start("ab").values()) == {"2"}, job.log


@EVERYWHERE
def test_a_touch_of_all_files_makes_no_cut_save_whole(cluster, options):
    job = cluster("ab", **options)
    job.start("ab"), saves(job, 1, 2), cut(job, 3), stop(job)
    for name in PAIR:
        os.utime(job.folder("a") / name, (job.now, job.now))
    assert job.start("ab") == whole(2), job.log


@EVERYWHERE
def test_deleting_a_file_that_was_cut_brings_its_whole_version_back(cluster, options):
    job = cluster("ab", **options)
    job.start("ab"), saves(job, 1, 2), cut(job, 3), stop(job), (job.folder("a") / PAIR[0]).unlink()
    assert job.start("ab") == whole(2), job.log


@EVERYWHERE
def test_a_whole_replacement_of_a_cut_save_counts(cluster, options):
    job = cluster("ab", **options)
    job.start("ab"), saves(job, 1, 2), cut(job, 3), stop(job)
    for name in PAIR:
        job.write("a", name, "mine", by="user")
    assert job.start("ab") == job.read("b") == whole("mine"), job.log


@EVERYWHERE
def test_a_write_that_shows_only_after_the_ranks_have_exited(cluster, options):
    job = cluster("ab", **options)
    job.start("ab"), saves(job, 1, 2), job.fail(has_exited=True), job.write("a", PAIR[0], 3)
    assert job.start("ab") == whole(2), job.log
