"""Copying snapshots, restoring them, and leaving the user's files alone."""

import os
import shutil
from dataclasses import replace

import pytest

from raybootstrap.onhost.checkpoints.restoring import CannotResume, HoldersAway
from tests.snapshots.test_saves import both, shards


def series(job, *steps, **how):
    for step in steps:
        shards(job, step, f"step-{step}")
        job.train(10, **how)


def test_every_host_gets_the_newest_save_and_only_its_own_part_of_older_ones(job):
    series(job, 10, 20, 30)
    first, second = job.restart("cd", lost="a")
    assert first == {**both(30, "step-30"), "step-10/shard0.pth.tar": "10", "step-20/shard0.pth.tar": "20"}
    assert second == {**both(30, "step-30"), "step-10/shard1.pth.tar": "10", "step-20/shard1.pth.tar": "20"}


def test_each_rank_gets_its_own_file_of_a_shared_name_and_what_one_rewrites_beats_what_others_were_given(job):
    for host in "ab":
        job.write(host, "state.pt", host)
    job.write("a", "meta.pt", 1)
    job.train(10)
    assert job.restart("cb", lost="a") == [{"state.pt": "a", "meta.pt": "1"}, {"state.pt": "b", "meta.pt": "1"}]
    for host in "cb":
        job.write(host, "state.pt", host * 2)
    job.write("c", "meta.pt", 2)
    job.train(10)
    assert job.restart("db", lost="c") == [{"state.pt": "cc", "meta.pt": "2"}, {"state.pt": "bb", "meta.pt": "2"}]


def test_two_snapshots_are_kept(job):
    for step in range(1, 6):
        shards(job, step)
        job.train(10)
    assert job.copies("a") == job.copies("b") == ["4", "4", "5", "5"]


def test_the_newest_is_copied_first_and_what_it_superseded_is_skipped(job):
    for step in range(1, 6):
        shards(job, step)
        job.train(10, copies=False)
    [warning] = job.guard.warnings
    assert "fallen behind" in warning and job.safe is None
    job.train(2)
    assert job.copies("b") == ["5", "5"] and not job.guard.warnings


def test_a_save_that_was_not_yet_copied_falls_back_and_says_why(job):
    series(job, 10)
    series(job, 20, copies=False)
    shutil.rmtree(job.folder("a") / "step-10")
    assert job.restart("ac", lost="b") == [both(10, "step-10")] * 2
    assert job.restored.setback == "b was lost before step-20/shard1.pth.tar was copied"


def test_what_rank_0_rotates_away_does_not_come_back_in_part(job):
    series(job, 10, 20)
    shutil.rmtree(job.folder("a") / "step-10")
    series(job, 30)
    assert not [name for files in job.restart("cd", lost="a") for name in files if "step-10" in name]


def test_it_waits_for_the_holders_and_never_starts_from_nothing(job):
    series(job, 10)
    job.fail(lost="ab")
    with pytest.raises(HoldersAway, match=r"a, ?b"):
        job.start("cd")
    job.reboot("b")
    assert job.start("cd") == [both(10, "step-10")] * 2


def test_it_waits_for_the_writer_of_a_first_save_that_was_never_copied(job):
    series(job, 10, copies=False)
    job.fail(lost="b")
    with pytest.raises(HoldersAway, match="b"):
        job.start("ac")


def test_it_fails_when_every_copy_is_gone(job):
    shards(job, 1)
    job.train(10)
    shards(job, 2, hosts="a")
    job.fail()
    for host in "ab":
        shutil.rmtree(job.job_dir(host) / "snapshots/files")
    with pytest.raises(CannotResume, match="no copy is left"):
        job.start("ab")
    assert job.read("a") == {"runs/shard0.pth.tar": "2"}


def spoil(path):
    status = path.stat()
    path.write_text("?" * status.st_size)
    os.utime(path, ns=(status.st_mtime_ns, status.st_mtime_ns))


def test_a_damaged_copy_is_passed_over_and_a_damaged_snapshot_too(job):
    for step in (1, 2):
        shards(job, step)
        job.train(10)
    job.fail()
    for host, ranks, step in (("a", "cd", 2), ("b", "dc", 1)):
        for path in job.job_dir(host).glob("snapshots/files/*"):
            if path.read_text() == "2":
                spoil(path)
        for other in job.all:
            shutil.rmtree(job.folder(other) / "runs", ignore_errors=True)
        assert job.start(ranks) == [both(step)] * 2
        job.fail()
        for other in "cd":
            shutil.rmtree(job.job_dir(other) / "snapshots/files", ignore_errors=True)


def test_a_file_that_a_power_cut_has_emptied_is_replaced(job):
    shards(job, 1)
    job.train(10)
    job.fail(lost="a")
    spoil(job.folder("a") / "runs/shard0.pth.tar")
    job.reboot("a")
    assert job.start("ab") == [both(1)] * 2


def test_the_snapshot_before_is_tried_once_when_the_newest_fails_at_once(job):
    for step in (1, 2):
        shards(job, step)
        job.train(10)
    assert [job.restart("ab", has_exited=True)[0] for _ in range(4)] == [both(2), both(2), both(1), both(2)]


@pytest.mark.parametrize("name", ["gpt2.pt", "ckpt_rank3.pt", "step-1/w.pt"])
def test_a_frozen_file_is_no_link_until_its_series_is_known(job, name):
    job.write("a", name, "whole")
    job.train(10, copies=False)
    job.write("a", name, "ha", closes=False)
    assert job.restart("ab")[0] == {name: "whole"}


def test_a_series_costs_its_writer_no_room(job):
    series(job, 10, 20)
    assert (job.folder("a") / "step-20/shard0.pth.tar").stat().st_nlink == 2


def test_a_host_that_misses_a_call_is_taken_back(make_world):
    job = make_world("ab")
    job.start("a")
    job.unheard.add("b")
    job.write("a", "ckpt.pt", 1)
    job.train(10)
    assert job.safe is None
    job.unheard.clear()
    job.train(10)
    assert job.restart("b", lost="a") == [{"ckpt.pt": "1"}]


def test_copies_go_to_another_host_when_one_is_full(job):
    job.disk_bytes["b"] = 1
    job.write("a", "ckpt.pt", "x" * 1000)
    job.train(10)
    assert job.safe.hosts == ["a", "c"] and not job.guard.warnings


def test_copies_give_way_to_the_job_and_it_is_told(make_world):
    job = make_world("ab")
    job.disk_bytes = dict.fromkeys("ab", 1_000_000)
    job.start("ab")
    for step in range(10, 90, 10):
        assert all(job.used(host) + 100_000 < 1_000_000 for host in "ab")
        shards(job, str(step) * 50_000, f"step-{step}")
        job.train(20)
    [warning] = job.guard.warnings
    assert "no room for copies" in warning
    assert job.restart("ab") and job.read("a")["step-80/shard0.pth.tar"].startswith("80")


def test_files_from_before_the_job_are_neither_moved_nor_spread(make_world):
    job = make_world(checkpoints="out")
    job.write("a", "out/old/model.pt", "mine")
    job.write("a", "elsewhere.pt", "mine")
    job.start("ab")
    shards(job, 1, "out")
    job.train(10)
    shards(job, 2, "out", hosts="a")
    job.write("a", "elsewhere.pt", "changed")
    mine = {"out/old/model.pt": "mine", "elsewhere.pt": "changed"}
    assert job.restart("ac", lost="b") == [{**both(1, "out"), **mine}, both(1, "out")]


def test_a_cut_save_over_an_earlier_runs_checkpoint_ends_the_job(make_world):
    job = make_world()
    job.ranks = ["a", "b"]
    shards(job, 1)
    job.start("ab")
    shards(job, 2, hosts="a")
    with pytest.raises(CannotResume, match=r"written over runs/shard0\.pth\.tar on a"):
        job.restart("ab")


def test_a_shipped_checkpoint_comes_back_after_a_cut_save(make_world):
    job = make_world()
    for host in "ab":
        job.write(host, "model.pt", "shipped")
        shutil.copytree(job.folder(host), job.job_dir(host) / "files")
    job.start("ab")
    job.write("a", "model.pt", "cut", closes=False)
    assert job.restart("ab") == [{"model.pt": "shipped"}] * 2


def test_one_file_outside_the_jobs_folder(make_world):
    job = make_world(checkpoints="../scratch/ckpt.pt")
    job.start("ab")
    job.write("a", "../scratch/ckpt.pt", 1)
    job.write("a", "../scratch/other.pt", 1)
    job.train(10)
    job.restart("cb", lost="a")
    assert [(path.name, path.read_text()) for path in (job.job_dir("c") / "scratch").iterdir()] == [("ckpt.pt", "1")]


def test_a_folder_that_takes_no_mark_does_not_stop_the_job(make_world):
    job = make_world(checkpoints="/proc/typo")
    assert job.start("ab") == [{}, {}] and job.guard.ledger.current is None


def test_shared_storage_gets_no_copies_and_a_cut_save_is_set_aside_there(make_world):
    job = make_world(shared=True)
    job.start("ab")
    series(job, 10, 20)
    assert job.safe and job.used("a") < 10_000 and not job.log
    assert {(path.parent.name, path.stat().st_nlink) for path in job.folder("a").rglob("*.tar")} == {
        ("step-10", 1),
        ("step-20", 2),
    }
    shards(job, 30, "step-30", hosts="a")
    job.train(100, step=1)
    assert job.restart("cd", lost="ab") == [{**both(10, "step-10"), **both(20, "step-20")}] * 2


def in_place(job):
    job.spec = replace(job.spec, id="next", continues="job", submitted=2)
    job.attempts, job.safe = [], None


def test_a_job_in_the_place_of_another_gets_its_snapshot_and_leaves_new_files_alone(job):
    series(job, 10)
    shards(job, 20, "step-20", hosts="a")
    job.fail()
    job.write("a", "fix.py", "mine")
    job.up.remove("b")
    in_place(job)
    assert job.start("ac") == [{**both(10, "step-10"), "fix.py": "mine"}, both(10, "step-10")]


def test_a_checkpoint_that_the_user_deletes_between_two_jobs_stays_away(job):
    series(job, 10, 20)
    job.fail()
    for host in "ab":
        shutil.rmtree(job.folder(host) / "step-20")
    in_place(job)
    assert job.start("ab") == [{"step-10/shard0.pth.tar": "10", "step-10/shard1.pth.tar": "10"}] * 2
