"""Saves on shared storage: where their copies lie, and how much room they take."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.transfer import room
from tests.snapshots.scripts import STORAGE, keep_one_save, links, save, saves_in, train


def bytes_in(root, least=100):
    """Counts each file of a save once, however many names it has."""
    found = (path.stat() for path in Path(root).rglob("*") if path.is_file() and path.read_bytes()[:1].isdigit())
    return sum({status.st_ino: status.st_size for status in found if status.st_size >= least}.values())


def limit_the_project(job, monkeypatch, size):
    """Returns the project's disk, whose size the test may change."""
    real, disk = room.free_bytes, SimpleNamespace(size=size)

    def free_bytes(path):
        return max(0, disk.size - bytes_in(job.folder("a"))) if "/project" in str(path) else real(path)

    monkeypatch.setattr(room, "free_bytes", free_bytes)
    return disk


def resubmit(job):
    job.spec = replace(job.spec, id="job2", continues="job", submitted=job.spec.submitted + 1)
    job.attempts, job.safe = [], None


def save_2000_bytes(job, n, files=("model", "optimizer")):
    """Deletes the last save, and writes one of 2,000 bytes."""
    train(job)
    shutil.rmtree(job.folder("a") / "out", ignore_errors=True)
    for part in files:
        save(job, f"out/checkpoint-{n}00/{part}.bin", str(n) * 1000)


def test_the_only_whole_save_is_not_dropped_while_the_next_fits(on_shared, monkeypatch):
    job = on_shared(home_bytes=1)
    limit_the_project(job, monkeypatch, 4800)  # Room for 2.4 saves.
    save_2000_bytes(job, 1), save_2000_bytes(job, 2), train(job)
    assert len(links(job)) == 2
    save_2000_bytes(job, 3, ["model"])
    job.write("a", "out/checkpoint-300/optimizer.bin", "PK\3\4", closes=False)
    job.idle(10, runs=True, step=0.3)
    assert saves_in(job.restart("cb", lost="a")[0]) == ["2" * 1000] * 2


def test_a_restore_from_links_needs_no_room_for_a_third_save(on_shared, monkeypatch):
    job = on_shared()
    limit_the_project(job, monkeypatch, 4800)
    save_2000_bytes(job, 1), save_2000_bytes(job, 2), save_2000_bytes(job, 3, ["model"])
    save(job, "out/checkpoint-300/optimizer.bin", 3, is_cut=True)
    job.fail(has_exited=True)
    assert links(job) == ["2" * 1000] * 2
    assert saves_in(job.start("ab")[0]) == ["2" * 1000] * 2


def test_a_home_on_the_same_shared_disk_keeps_only_the_newest_save(make_world):
    """The script keeps one save, and deletes the last after the next, so alone it needs room for two."""
    job = make_world(**STORAGE["shared-cwd"])
    job.has_optimizer = True
    job.start("ab")
    for n in (1, 2, 3, 4):
        train(job), save(job, f"out/checkpoint-{n}00/model.bin", str(n) * 1000)
        peak = bytes_in(job.root)
        shutil.rmtree(job.folder("a") / f"out/checkpoint-{n - 1}00", ignore_errors=True)
    assert peak <= 2000, [text[0] for text in job.copies("a")]


def test_a_named_folder_that_is_a_link_to_scratch_gets_links(on_shared, tmp_path, scratch):
    (tmp_path / "project").mkdir(), (scratch / "out").mkdir()
    (tmp_path / "project/out").symlink_to(scratch / "out")
    job = on_shared(checkpoints="out", home_bytes=1)
    for n in (1, 2, 3):
        train(job)
        shutil.rmtree(scratch / f"out/checkpoint-{n - 1}00", ignore_errors=True)
        save(job, f"out/checkpoint-{n}00/model.bin", n, is_cut=n == 3)
    job.restart("ab", has_exited=True)
    assert (scratch / "out/checkpoint-200/model.bin").read_text() == "2"


def test_a_cut_save_in_a_named_shared_folder_is_not_moved_to_the_home(on_shared, scratch):
    job = on_shared(checkpoints=str(scratch / "out"), home_bytes=1)
    for n in (1, 2, 3):
        train(job), save(job, f"{scratch}/out/checkpoint-{n}00/model.bin", n)
        save(job, f"{scratch}/out/checkpoint-{n}00/optimizer.bin", n, is_cut=n == 3)
    job.restart("ab", has_exited=True)
    assert not job.set_aside("a"), job.log


def test_a_cluster_of_one_host_on_shared_storage_gets_links(on_shared, monkeypatch):
    monkeypatch.setattr(storage, "is_remote", lambda path: True)
    job = on_shared(hosts="a", home_bytes=1)
    keep_one_save(job, 4)
    assert saves_in(job.restart("a", has_exited=True)[0]) == ["3", "3"]


@pytest.mark.parametrize("shared", [False, True])
def test_a_save_in_place_that_no_home_has_room_for_is_copied_beside_it(on_shared, shared):
    job = on_shared(home_bytes=1, shared=shared)
    for n in range(1, 7):
        train(job)
        assert not job.guard.warnings and links(job) == [str(n - 1)] * (n > 1)
        save(job, "out/ckpt.pt", n, is_cut=n == 6)
    assert saves_in(job.restart("cb", lost="a")[0]) == ["5"]
    train(job), save(job, "out/ckpt.pt", 6, is_cut=True)
    assert saves_in(job.restart("cb", has_exited=True)[0]) == ["5"]


def test_a_save_in_place_that_no_disk_has_room_for_brings_a_warning_until_there_is(on_shared, monkeypatch):
    job = on_shared(home_bytes=1)
    limit_the_project(job, monkeypatch, 1500)
    for n in (1, 2, 3):
        save(job, "out/ckpt.pt", str(n) * 1000), train(job)
    [warning] = job.guard.warnings
    assert "no disk has room for a copy of out/ckpt.pt" in warning
    monkeypatch.setattr(room, "free_bytes", lambda path: 1 << 40)
    save(job, "out/ckpt.pt", "4" * 1000), train(job)
    assert not job.guard.warnings


@pytest.mark.parametrize("seconds", [10, 86400])
@pytest.mark.parametrize("options", [{}, {"checkpoints": "out"}])
def test_a_save_that_is_deleted_after_a_lost_host_comes_back_only_if_that_host_may_have_done_it(
    on_shared, options, seconds
):
    job = on_shared(**options)
    for n in (1, 2, 3):
        train(job), save(job, f"out/checkpoint-{n}00/model.bin", n)
    train(job)
    job.fail(lost="a")
    shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    os.utime(job.folder("a") / "out", (job.now + seconds,) * 2)
    resubmit(job)
    assert sorted(saves_in(job.start("cb")[0])) == (["1", "2", "3"] if seconds == 10 else ["1", "2"]), job.log


def test_a_save_with_no_room_for_links_is_copied_to_the_home(on_shared, monkeypatch):
    job = on_shared()
    limit_the_project(job, monkeypatch, 3500)
    for n in (1, 2, 3, 4):
        save_2000_bytes(job, n)
    train(job)
    assert not job.guard.warnings
    shutil.rmtree(job.folder("a") / "out")
    save(job, "out/checkpoint-500/model.bin", 5, is_cut=True)
    assert saves_in(job.restart("ab", has_exited=True)[0]) == ["4" * 1000] * 2


def test_links_give_way_when_the_shared_disk_fills_between_saves(on_shared, monkeypatch):
    job = on_shared()
    disk = limit_the_project(job, monkeypatch, 100_000)
    for n in (1, 2, 3):
        save_2000_bytes(job, n)
    train(job)
    disk.size = 2500
    train(job)
    shutil.rmtree(job.folder("a") / "out")
    job.idle(10, runs=True, step=0.3)
    assert room.free_bytes(job.folder("a")) >= 2000


def test_a_copy_on_the_shared_disk_gives_way(on_shared, monkeypatch):
    job = on_shared(home_bytes=1)
    disk = limit_the_project(job, monkeypatch, 100_000)
    for n in (1, 2, 3):
        save(job, "out/ckpt.pt", str(n) * 1000), train(job)
    disk.size = 2100
    train(job)
    assert room.free_bytes(job.folder("a")) >= 1000


def test_a_save_by_rename_gets_no_warning(on_shared, monkeypatch):
    job = on_shared(home_bytes=1)
    limit_the_project(job, monkeypatch, 2500)
    out = job.folder("a") / "out"
    for n in (1, 2, 3):
        save(job, "out/ckpt.pt.tmp", str(n) * 1000)
        job._claim("a", "out/ckpt.pt"), os.replace(out / "ckpt.pt.tmp", out / "ckpt.pt")
        train(job)
    warnings = job.guard.warnings
    save(job, "out/ckpt.pt.tmp", 4, is_cut=True)
    assert job.restart("cb", lost="a")[0]["out/ckpt.pt"] == "3" * 1000
    assert not warnings


def test_room_for_three_and_a_half_saves_protects_each_save(on_shared, monkeypatch):
    job = on_shared(home_bytes=1)
    limit_the_project(job, monkeypatch, 3500)
    for n in (1, 2, 3, 4):
        save(job, "out/ckpt.pt", str(n) * 1000), train(job)
        assert not job.guard.warnings
    save(job, "out/ckpt.pt", 5, is_cut=True)
    assert saves_in(job.restart("ab", has_exited=True)[0]) == ["4" * 1000]


def test_freeing_space_as_the_warning_says_protects_the_save(on_shared, monkeypatch):
    job = on_shared(home_bytes=1)
    disk = limit_the_project(job, monkeypatch, 1500)
    for n in (1, 2, 3):
        save(job, "out/ckpt.pt", str(n) * 1000), train(job)
    assert job.guard.warnings
    disk.size = 1 << 40
    train(job, 1500)
    assert not job.guard.warnings
    save(job, "out/ckpt.pt", 4, is_cut=True)
    assert saves_in(job.restart("ab", has_exited=True)[0]) == ["3" * 1000]


@pytest.mark.parametrize("hosts", ["a", "ab"])
def test_a_save_deleted_a_day_after_all_hosts_were_lost_stays_deleted(on_shared, monkeypatch, hosts):
    monkeypatch.setattr(storage, "is_remote", lambda path: True)
    job = on_shared(hosts=hosts, shared=True)
    for n in (1, 2, 3):
        train(job), save(job, f"out/checkpoint-{n}00/model.bin", n)
    train(job)
    job.up = []  # The controller is lost with them, so nothing runs at the end.
    shutil.rmtree(job.folder("a") / "out/checkpoint-300")
    os.utime(job.folder("a") / "out", (job.now + 86400,) * 2)
    job.up = list(hosts)
    resubmit(job)
    assert sorted(saves_in(job.start(hosts)[0])) == ["1", "2"], job.log


def test_a_cut_second_save_of_the_step_that_was_restored_by_a_link(on_shared):
    job = on_shared()
    keep_one_save(job, 4)
    assert saves_in(job.restart("ab", has_exited=True)[0]) == ["3", "3"]
    job.idle(20, runs=True, step=1)
    save(job, "out/checkpoint-300/model.bin", 3, is_cut=True)
    assert saves_in(job.restart("ab", has_exited=True)[0]) == ["3", "3"]


def test_a_script_that_deletes_early_is_warned_if_no_disk_has_room(on_shared, monkeypatch):
    job = on_shared(home_bytes=1)
    limit_the_project(job, monkeypatch, 3500)
    save_2000_bytes(job, 1), save_2000_bytes(job, 2), train(job)
    [warning] = job.guard.warnings
    assert "no disk has room for a copy of out/checkpoint-200/" in warning


def test_a_save_that_the_job_deleted_itself_outlasts_a_later_change_of_its_folder(on_shared):
    job = on_shared()
    keep_one_save(job, 3)
    job.fail(lost="a")
    os.utime(job.folder("a") / "out", (job.now + 86400,) * 2)
    resubmit(job)
    assert saves_in(job.start("cb")[0]) == ["2", "2"]


@pytest.mark.parametrize("deletes_early", [False, True])
def test_the_warning_about_room_comes_again_after_a_restart(on_shared, monkeypatch, deletes_early):
    job = on_shared(home_bytes=1)
    disk = limit_the_project(job, monkeypatch, 3500 if deletes_early else 1500)
    for n in (1, 2, 3):
        save_2000_bytes(job, n) if deletes_early else save(job, "out/ckpt.pt", str(n) * 1000)
        train(job)
    job.restart("ab", has_exited=True)
    [warning] = job.guard.warnings
    assert "no disk has room for a copy" in warning
    disk.size = 1 << 40
    train(job)
    assert not job.guard.warnings
