"""Scripts that delete their only save before they write the next, as diffusers does with a limit of one."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from raybootstrap.onhost.checkpoints import copies, folder
from raybootstrap.onhost.jobs import stored
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from raybootstrap.onhost.transfer import room
from tests.snapshots.scripts import save, train

LINKS = ".raybootstrap-links-job"


@pytest.fixture
def start(make_world, monkeypatch):
    """The project is on shared storage, and the homes on another disk."""
    link = os.link

    def begin(has_links=True, home_bytes=None, **options):
        def link_within_a_disk(source, target):
            if not has_links or "/.raybootstrap/" in str(target):
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            link(source, target)

        monkeypatch.setattr(os, "link", link_within_a_disk)
        job = make_world(**{"shares_cwd": True, "cwd": "/project", **options})
        job.has_optimizer = True
        job.disk_bytes = dict.fromkeys([*job.all, "all"], home_bytes) if home_bytes else {}
        job.start("ab")
        return job

    return begin


def run(job, saves, name="out/checkpoint-{}00/{}.bin", first=1):
    """The last save is cut in its second file."""
    for n in range(first, saves + 1):
        train(job)
        shutil.rmtree(job.folder("a") / "out", ignore_errors=True)
        save(job, name.format(n, "model"), n)
        save(job, name.format(n, "optimizer"), n, is_cut=n == saves)


def saves_in(files):
    return [text for name, text in files.items() if name.startswith("out/")]


@pytest.mark.parametrize("saves", [2, 4])
@pytest.mark.parametrize("lost", ["", "a"])
@pytest.mark.parametrize("disk", [{"home_bytes": 1}, {"home_bytes": 1, "shared": True}, {"has_links": False}])
@pytest.mark.parametrize("name", ["out/checkpoint-{}00/{}.bin", "out/{1}_{0}00.pt"])
def test_the_deleted_save_comes_back(start, name, disk, lost, saves):
    job = start(**disk)
    run(job, saves, name)
    assert saves_in(job.restart("cb", lost=lost, has_exited=not lost)[0]) == [str(saves - 1)] * 2


def test_it_comes_back_on_local_disks(job):
    job.has_optimizer = True
    run(job, 4)
    assert saves_in(job.restart("cb", lost="a")[0]) == ["3", "3"]


@pytest.mark.parametrize("has_links", [False, True])
def test_the_save_that_an_attempt_resumed_from_comes_back(start, has_links):
    job = start(has_links)
    run(job, 3)
    job.restart("ab", has_exited=True)
    run(job, 3, first=3)
    assert saves_in(job.restart("cb", has_exited=True)[0]) == ["2", "2"]


def test_links_lie_beside_a_folder_that_is_named(start):
    job = start(checkpoints="out", home_bytes=1)
    run(job, 2)
    assert os.listdir(job.folder("a") / "out") == ["checkpoint-200"]
    assert saves_in(job.restart("cb", lost="a")[0]) == ["1", "1"]


def links(job):
    return sorted(path.read_text() for path in job.folder("a").glob(f"{LINKS}/[!.]*"))


@pytest.mark.parametrize("has_links", [False, True])
def test_a_script_that_deletes_its_last_save_after_the_next_gives_up_no_room(start, has_links):
    job = start(has_links)
    for n in (1, 2, 3, 4):
        train(job), save(job, f"out/checkpoint-{n}00/model.bin", n)
        shutil.rmtree(job.folder("a") / f"out/checkpoint-{n - 1}00", ignore_errors=True)
    train(job)
    assert job.copies("a") == [] and links(job) == ["4"] * has_links
    job.fail(has_exited=True)
    assert os.listdir(job.folder("a")) == ["out"]


def test_links_go_if_the_next_save_fits_only_without_them(start, monkeypatch):
    job = start()
    monkeypatch.setattr(room, "free_bytes", lambda path: 0 if "/project" in str(path) else 1 << 40)
    train(job), save(job, "out/checkpoint-100/model.bin", 1), train(job)
    assert links(job) == []
    assert saves_in(job.restart("cb", lost="a")[0]) == ["1"]


@pytest.mark.parametrize("by", ["success", "clean"])
def test_the_only_whole_save_stays_for_fetch_until_the_copies_are_deleted(start, by):
    job = start(shared=True)
    run(job, 2)
    job.fail(has_exited=True)
    store = SnapshotStore("all", "job")
    assert links(job) == ["1", "1"] and all(map(store.copy_of, store.manifest(store.manifest_ids()[0]).needed))
    if by == "success":
        job.call("a", copies.delete_all, protected=folder.protected_by(job.spec))
    else:
        stored.delete(SimpleNamespace(cluster="all"), paths=["clusters/all/jobs/job"])
    assert os.listdir(job.folder("a")) == ["out"]
