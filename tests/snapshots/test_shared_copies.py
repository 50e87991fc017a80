"""Saves on shared storage: where their copies lie, and how much room they take."""

import os
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.transfer import room
from tests.snapshots.scripts import STORAGE, keep_one_save, links, save, saves_in, train


def bytes_in(root, least=100):
    """Counts each file of a save once, however many names it has."""
    found = (path.stat() for path in Path(root).rglob("*") if path.is_file() and path.read_bytes()[:1].isdigit())
    return sum({status.st_ino: status.st_size for status in found if status.st_size >= least}.values())


def limit_the_project(job, monkeypatch, size):
    real = room.free_bytes
    monkeypatch.setattr(
        room, "free_bytes", lambda path: size - bytes_in(job.folder("a")) if "/project" in str(path) else real(path)
    )


def save_2000_bytes(job, n, files=("model", "optimizer")):
    """Deletes the last save, and writes one of 2,000 bytes."""
    train(job)
    shutil.rmtree(job.folder("a") / "out", ignore_errors=True)
    for part in files:
        save(job, f"out/checkpoint-{n}00/{part}.bin", str(n) * 1000)


@pytest.fixture
def scratch(tmp_path):
    other_disk = "/var/tmp" if os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev else "/dev/shm"
    with tempfile.TemporaryDirectory(dir=other_disk) as folder:
        assert os.stat(folder).st_dev != tmp_path.stat().st_dev
        yield Path(folder)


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
    os.utime(job.folder("a") / "out", (time.time() + seconds,) * 2)
    job.spec = replace(job.spec, id="job2", continues="job", submitted=job.spec.submitted + seconds)
    job.attempts, job.safe = [], None
    assert sorted(saves_in(job.start("cb")[0])) == (["1", "2", "3"] if seconds == 10 else ["1", "2"]), job.log
