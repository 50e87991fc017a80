"""Scripts that delete their only save before they write the next, as diffusers does with a limit of one."""

import os
import shutil
from types import SimpleNamespace

import pytest

from raybootstrap.onhost.checkpoints import copies, folder
from raybootstrap.onhost.jobs import stored
from raybootstrap.onhost.jobs.path_patterns import PathPattern
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from raybootstrap.onhost.transfer import room
from tests.snapshots.scripts import keep_one_save, links, save, saves_in, train


@pytest.mark.parametrize("saves", [2, 4])
@pytest.mark.parametrize("lost", ["", "a"])
@pytest.mark.parametrize("disk", [{"home_bytes": 1}, {"home_bytes": 1, "shared": True}, {"has_links": False}])
@pytest.mark.parametrize("name", ["out/checkpoint-{}00/{}.bin", "out/{1}_{0}00.pt"])
def test_the_deleted_save_comes_back(on_shared, name, disk, lost, saves):
    job = on_shared(**disk)
    keep_one_save(job, saves, name)
    assert saves_in(job.restart("cb", lost=lost, has_exited=not lost)[0]) == [str(saves - 1)] * 2


def test_it_comes_back_on_local_disks(job):
    job.has_optimizer = True
    keep_one_save(job, 4)
    assert saves_in(job.restart("cb", lost="a")[0]) == ["3", "3"]


@pytest.mark.parametrize("has_links", [False, True])
def test_the_save_that_an_attempt_resumed_from_comes_back(on_shared, has_links):
    job = on_shared(has_links)
    keep_one_save(job, 3)
    job.restart("ab", has_exited=True)
    keep_one_save(job, 3, first=3)
    assert saves_in(job.restart("cb", has_exited=True)[0]) == ["2", "2"]


def test_links_lie_beside_a_folder_that_is_named(on_shared):
    job = on_shared(checkpoints="out", home_bytes=1)
    keep_one_save(job, 2)
    assert os.listdir(job.folder("a") / "out") == ["checkpoint-200"]
    assert saves_in(job.restart("cb", lost="a")[0]) == ["1", "1"]


@pytest.mark.parametrize("has_links", [False, True])
def test_a_script_that_deletes_its_last_save_after_the_next_gives_up_no_room(on_shared, has_links):
    job = on_shared(has_links)
    for n in (1, 2, 3, 4):
        train(job), save(job, f"out/checkpoint-{n}00/model.bin", n)
        shutil.rmtree(job.folder("a") / f"out/checkpoint-{n - 1}00", ignore_errors=True)
    train(job)
    assert job.copies("a") == [] and links(job) == ["4"] * has_links
    job.fail(has_exited=True)
    assert os.listdir(job.folder("a")) == ["out"]


def test_links_go_if_the_next_save_fits_only_without_them(on_shared, monkeypatch):
    job = on_shared()
    monkeypatch.setattr(room, "free_bytes", lambda path: 0 if "/project" in str(path) else 1 << 40)
    train(job), save(job, "out/checkpoint-100/model.bin", 1), train(job)
    assert links(job) == []
    assert saves_in(job.restart("cb", lost="a")[0]) == ["1"]


@pytest.mark.parametrize("by", ["success", "clean"])
def test_the_only_whole_save_stays_for_fetch_until_the_copies_are_deleted(on_shared, by):
    job = on_shared(shared=True)
    keep_one_save(job, 2)
    job.fail(has_exited=True)
    store = SnapshotStore("all", "job")
    assert links(job) == ["1", "1"] and all(map(store.copy_of, store.manifest(store.manifest_ids()[0]).needed))
    if by == "success":
        job.call("a", copies.delete_all, protected=folder.protected_by(job.spec))
    else:
        stored.delete(SimpleNamespace(cluster="all"), paths=["clusters/all/jobs/job"])
    assert os.listdir(job.folder("a")) == ["out"]


def keep_one_file(job, name, saves):
    """The last is cut."""
    for n in range(1, saves + 1):
        train(job)
        (job.folder("a") / name.format(n - 1)).unlink(missing_ok=True)
        save(job, name.format(n), n, is_cut=n == saves)


@pytest.mark.parametrize("name", ["out/net_{}00.pt", "out/resnet50_e{}.pth", "out/ppo_{}000_steps.zip"])
def test_a_save_with_a_plain_name_still_has_its_link_after_a_few_saves(on_shared, name):
    job = on_shared()
    keep_one_file(job, name, 7)
    assert saves_in(job.restart("ab", has_exited=True)[0]) == ["6"]


def test_a_generator_that_is_rotated_before_the_discriminator_is_saved(on_shared):
    job = on_shared()
    for n in range(1, 8):
        train(job)
        for net in "GD":
            save(job, f"out/{net}_{n}000.pth", n, is_cut=(n, net) == (7, "D"))
            if (n, net) != (7, "D"):
                (job.folder("a") / f"out/{net}_{n - 1}000.pth").unlink(missing_ok=True)
    assert saves_in(job.restart("ab", has_exited=True)[0]) == ["6", "6"]


def test_a_stop_leaves_no_link_to_a_deleted_save(on_shared):
    """The script saves as it is stopped, and then deletes the save before."""
    job = on_shared()
    for n in (1, 2, 3):
        train(job), save(job, f"out/checkpoint-{n}00/model.bin", n)
        shutil.rmtree(job.folder("a") / f"out/checkpoint-{n - 1}00", ignore_errors=True)
    job.fail(has_exited=True, was_stopped=True)
    assert "out/checkpoint-300/model.bin" in [file.name for file in job.guard.ledger.current.needed]
    assert links(job) == []


def test_fetch_leaves_out_the_links(on_shared):
    job = on_shared()
    keep_one_save(job, 2)
    job.fail(has_exited=True)
    names = [entry.name for entry in PathPattern(str(job.folder("a")), ".").scan().entries]
    assert [name for name in names if ".raybootstrap" in name] == []
