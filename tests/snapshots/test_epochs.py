"""Files that are numbered by epoch, with numbers that could be ranks, and weights that join a save later on."""

import os
from dataclasses import replace

import pytest


def world_of(make_world, ranks, **options):
    job = make_world(**options)
    job.spec = replace(job.spec, slots=[{**slot, "processes": ranks // 2} for slot in job.spec.slots])
    job.start("ab")
    return job


def wait(job, seconds):
    job.idle(seconds, runs=True, step=max(0.5, seconds / 6))


def newest(files, word):
    return max((int(text) for name, text in files.items() if word in name), default=None)


def save(job, name, step, seconds=1):
    job.write("a", name, "PK\3\4", closes=False)
    job.idle(seconds, runs=True, step=seconds / 3)
    job.write("a", name, step)


@pytest.mark.parametrize(("ranks", "first"), [(2, 1), (16, 0)])
@pytest.mark.parametrize(
    "names",
    [
        ("checkpoint{}.pt", "checkpoint_last.pt"),
        ("model_{}.pt", "last_checkpoint"),
        ("model_{}.pt", "optimizer.pt"),
    ],
    ids=["fairseq", "pointer", "optimizer in place"],
)
def test_an_epoch_number_that_outgrows_the_ranks(make_world, names, ranks, first):
    job, last = world_of(make_world, ranks), ranks + 8
    for epoch in range(first, last + 1):
        job.train(120, step=10)
        save(job, "out/" + names[0].format(epoch), epoch)
        job.write("a", "out/" + names[1], epoch)
    job.train(100, step=10)
    warnings = job.guard.warnings
    assert job.restart("cb", lost="a")[0].get("out/" + names[1]) == str(last), (warnings, job.log)


@pytest.mark.parametrize("ranks", [2, 16])
def test_timm(make_world, ranks):
    job, last = world_of(make_world, ranks), ranks + 8
    out = job.folder("a") / "out"
    for epoch in range(last + 1):
        job.train(120, step=10)
        save(job, "out/tmp.pth.tar", epoch)
        (out / "last.pth.tar").unlink(missing_ok=True)
        os.rename(out / "tmp.pth.tar", out / "last.pth.tar")
        os.link(out / "last.pth.tar", out / f"checkpoint-{epoch}.pth.tar")
    job.train(100, step=10)
    warnings = job.guard.warnings
    assert job.restart("cb", lost="a")[0].get("out/last.pth.tar") == str(last), (warnings, job.log)


@pytest.mark.parametrize("ranks", [2, 16])
def test_a_cut_between_numbered_weights_and_an_optimizer_in_place(make_world, ranks):
    job = world_of(make_world, ranks)
    for epoch in range(1, 7):
        job.train(120, step=10)
        save(job, f"out/model_{epoch}.pt", epoch)
        job.idle(8 if epoch == 6 else 0.3, runs=True, step=1)
        if epoch < 6:
            save(job, "out/optimizer.pt", epoch)
    files = job.restart("cb", lost="a")[0]
    newest = max(text for name, text in files.items() if "model_" in name)
    assert newest == files["out/optimizer.pt"], (files, job.log)


@pytest.mark.parametrize("folder", ["out", "runs/resnet50"])
def test_a_restart_gives_other_hosts_only_the_newest_of_epochs_that_could_be_ranks(make_world, folder):
    job = world_of(make_world, 16)
    for epochs, hosts in ((range(4), "ab"), (range(4, 6), "ac")):
        for epoch in epochs:
            save(job, f"{folder}/model_{epoch}.pt", epoch)
            job.train(60, step=10)
        assert job.restart(hosts)[1] == {f"{folder}/model_{epoch}.pt": str(epoch)}


@pytest.mark.parametrize("last", [5, 9])
def test_weights_that_open_each_save_after_a_warm_up(job, last):
    for epoch in range(1, last):
        job.train(120, step=10)
        for name in ["ema.pt"] * (epoch >= 4) + ["model.pt", "optim.pt"]:
            save(job, name, epoch)
    job.train(120, step=10)
    save(job, "ema.pt", last)
    job.idle(8, runs=True, step=1)
    assert set(job.restart("cb", lost="a")[0].values()) == {str(last - 1)}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("ranks", "folder", "every"),
    [
        (2, "outputs/2026-03-05/10-22-41", 1),
        (2, "runs/resnet50", 1000),
        (16, "runs/llama_7b", 1),
        (16, "out/fold0", 1),
    ],
)
def test_numbered_weights_in_a_run_folder_with_a_number(make_world, ranks, folder, every, shared):
    job = world_of(make_world, ranks, shared=shared)
    for epoch in range(1, 7):
        job.train(200, step=20)
        job.write("a", f"{folder}/model_{epoch * every}.pt", epoch)
        wait(job, 2 if epoch < 6 else 8)
        if epoch < 6:
            job.write("a", f"{folder}/optim.pt", epoch)
    files = job.restart("cb", lost="a")[0]
    assert (newest(files, "model"), newest(files, "optim")) == (5, 5), job.log


@pytest.mark.parametrize("ranks", [2, 16])
def test_a_numbered_pair_in_a_run_folder_with_a_number_after_restarts(make_world, ranks):
    job = world_of(make_world, ranks)
    for epoch in range(1, 7):
        job.train(200, step=20)
        job.write("a", f"runs/resnet18/model_{epoch}.pt", epoch)
        wait(job, 2 if epoch < 6 else 8)
        if epoch < 6:
            job.write("a", f"runs/resnet18/optim_{epoch}.pt", epoch)
        if epoch < 3:
            job.train(100, step=10)
            job.restart("ab")
    files = job.restart("cb", lost="a")[0]
    assert (newest(files, "model"), newest(files, "optim")) == (5, 5), job.log


@pytest.mark.parametrize(("ranks", "last"), [(2, 6), (2, 12), (4, 6), (4, 12)])
def test_a_cut_before_optimizer_shards_with_bare_epoch_and_rank(make_world, ranks, last):
    job = world_of(make_world, ranks)
    for epoch in range(1, last + 1):
        job.train(200, step=20)
        job.write("a", "out/model.pt", epoch)
        wait(job, 2 if epoch < last else 8)
        for rank in range(ranks * (epoch < last)):
            job.write("ab"[2 * rank // ranks], f"out/optim_{epoch}_{rank}.pt", epoch)
    files = job.restart("cb", lost="a")[0]
    assert (newest(files, "model"), newest(files, "optim")) == (last - 1, last - 1), job.log


@pytest.mark.parametrize("ranks", [2, 16])
def test_a_cut_after_a_milestone_that_opens_some_saves(make_world, ranks):
    job = world_of(make_world, ranks)
    for epoch in range(1, 6):
        job.train(200, step=20)
        for name in [f"ckpt_{epoch}.pt"] * (epoch == 3) + ["model.pt", "optim.pt"]:
            save(job, name, epoch)
    job.train(200, step=20)
    save(job, "ckpt_6.pt", 6)
    wait(job, 8)
    assert job.restart("cb", lost="a")[0] == {"ckpt_3.pt": "3", "model.pt": "5", "optim.pt": "5"}
