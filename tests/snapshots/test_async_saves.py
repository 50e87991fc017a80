"""A thread begins each save as soon as the last is done, while training goes on. The files never stop changing."""

import shutil

import pytest

from raybootstrap.onhost.checkpoints.restoring import CannotResume
from tests.snapshots.scripts import STORAGE

LAYOUTS = {
    "folder": [("a", "out/step-{}/model.pt"), ("a", "out/step-{}/optim.pt")],
    "dcp": [("a", "out/step-{}/__0_0.distcp"), ("b", "out/step-{}/__1_0.distcp"), ("a", "out/step-{}/.metadata")],
    "one file": [("a", "out/epoch=0-step={}.ckpt")],
    "loose shards": [("a", "out/step{}_rank0.pt"), ("b", "out/step{}_rank1.pt")],
}


def write_slowly(job, host, name, step, is_cut=False):
    job.write(host, name.format(step), "half", closes=False)
    job.train(10, step=2)
    if not is_cut:
        job.write(host, name.format(step), step)


@pytest.mark.parametrize("storage", ["local", "shared-cwd"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("saves, cut_in", [(2, 0), (5, -1)])
def test_the_last_whole_save_comes_back(make_world, storage, layout, saves, cut_in):
    job, files = make_world(**STORAGE[storage]), LAYOUTS[layout]
    job.start("ab"), job.train(20)
    for step in range(100, 100 * saves + 1, 100):
        for host, name in files:
            write_slowly(job, host, name, step)
        shutil.rmtree(job.folder("a") / f"out/step-{step - 200}", ignore_errors=True)
    for host, name in files[:cut_in]:
        write_slowly(job, host, name, step + 100)
    write_slowly(job, *files[cut_in], step + 100, is_cut=True)
    assert not job.guard.warnings
    for found in job.restart("cb", lost="a"):
        assert [found.get(name.format(step)) for _, name in files] == [str(step)] * len(files), job.log
        assert not any(name.format(step + 100) in found for _, name in files)


BARE_NUMBERS = [["out/ckpt_{}.pt"], ["G_{}.pth", "D_{}.pth"], ["out/{}/model.pt", "out/{}/optim.pt"]]


@pytest.mark.parametrize("names", BARE_NUMBERS, ids=str)
@pytest.mark.parametrize("has_optimizer, saves", [(True, 6), (False, 36)])
def test_bare_numbers_that_rise_evenly_are_steps(job, names, has_optimizer, saves):
    job.has_optimizer = has_optimizer
    job.train(20)
    for step in range(100, 100 * saves + 1, 100):
        for name in names:
            write_slowly(job, "a", name, step)
    write_slowly(job, "a", names[0], step + 100, is_cut=True)
    assert not job.guard.warnings
    found = job.restart("cb", lost="a")[0]
    assert [found.get(name.format(step)) for name in names] == [str(step)] * len(names), job.log
    assert names[0].format(step + 100) not in found


def test_numbers_that_may_count_pieces_are_never_split_and_never_pass_in_silence(job):
    job.has_optimizer = True
    job.train(20)
    for number in range(1, 70):
        write_slowly(job, "a", "out/model_{}.pt", number)
    with pytest.raises(CannotResume, match="none of its saves could be proven whole"):
        job.restart("cb", lost="a")


def test_a_host_that_lags_by_a_save_proves_nothing(job):
    job.train(20), write_slowly(job, "a", "out/step{}_rank0.pt", 100)
    for step in range(100, 600, 100):
        write_slowly(job, "a", "out/step{}_rank0.pt", step + 100)
        write_slowly(job, "b", "out/step{}_rank1.pt", step)
    write_slowly(job, "a", "out/step{}_rank0.pt", 700, is_cut=True)
    with pytest.raises(CannotResume, match="none of its saves could be proven whole"):
        job.restart("ab")
