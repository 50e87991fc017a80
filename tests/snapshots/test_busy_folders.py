"""Scratch files, streams of samples, and saves that never pause."""

import random
import string
import uuid

import pytest

from raybootstrap.core.checkpoints import streams
from raybootstrap.onhost.checkpoints.restoring import CannotResume
from raybootstrap.onhost.controller import checkpoints
from tests.snapshots.test_saves import shards


def save_progress(job, steps, seconds=10):
    for step in steps:
        job.write("a", "progress.json", step)
        job.train(seconds, step=1)


@pytest.mark.parametrize("saves_before", [0, 4])
def test_small_saves_go_on_after_a_scratch_file_is_deleted(job, saves_before):
    save_progress(job, range(saves_before))
    job.write("a", "scratch.npy", 1)
    job.train(1)
    (job.folder("a") / "scratch.npy").unlink()
    save_progress(job, [10, 11])
    assert job.restart("cb", lost="a")[0] == {"progress.json": "11"}


def test_small_saves_go_on_after_a_scratch_file_that_was_in_a_snapshot_is_deleted(job):
    job.write("a", "scratch.npy", 1)
    save_progress(job, [1])
    (job.folder("a") / "scratch.npy").unlink()
    save_progress(job, range(2, 12), seconds=40)
    assert job.restart("cb", lost="a")[0] == {"progress.json": "11"}


def test_a_job_that_hangs_after_deleting_its_weights_gets_them_back(job):
    job.write("a", "ckpt.pt", 1)
    job.train(10)
    (job.folder("a") / "ckpt.pt").unlink()
    for beat in range(12):
        job.write("a", "alive.txt", beat)
        job.idle(40, runs=True, step=4)
    assert job.restart("ab")[0]["ckpt.pt"] == "1"


@pytest.mark.parametrize(
    "form", ["samples/{word}.png", "rollouts/{word}.pt", "{uuid}.npz", "out/{uuid}.json", "games/{uuid}/moves.npy"]
)
@pytest.mark.parametrize("rotates", [False, True])
def test_a_stream_of_randomly_named_files_holds_no_snapshot_up(job, form, rotates):
    chance, written = random.Random(0), []

    def train(steps):
        for _ in range(steps):
            word = "".join(chance.choices(string.ascii_lowercase + string.digits, k=8))
            written.append(form.format(word=word, uuid=uuid.UUID(int=chance.getrandbits(128))))
            job.write("b", written[-1], "x")
            if rotates and len(written) > 3:
                (job.folder("b") / written.pop(0)).unlink()
            job.train(0.1)

    train(20)
    for step in (1, 2):
        job.write("a", "model.pt", step)
        job.write("a", "optimizer.pt", step)
        train(40)
    job.write("a", "model.pt", 3)
    train(10)
    for files in job.restart("cb", lost="a"):
        assert (files.get("model.pt"), files.get("optimizer.pt")) == ("2", "2")


@pytest.mark.parametrize(
    "name",
    [
        "ckpt/ocdbt.process_0/d/9f86d081884c7d659a2feaa0c55ad015",
        "step-100/9f86d081884c7d65.bin",
        "runs/9f86d081/net.pt",
        "runs/9f86d081/tensors/encoder.bias.npy",
        "image_generation/net.pt",
        "samples/ckpt_100.pt",
        "out/layer_01.pt",
        "out/1700000000.pt",
    ],
)
def test_a_piece_of_a_save_is_in_no_stream(name):
    assert streams.item_of(name) is None


@pytest.mark.parametrize("name", ["ckpt.pt", "ckpt_step{}.pt"])
def test_saves_of_one_file_that_never_pause_get_snapshots(job, name):
    for step in range(100):
        job.write("a", name.format(step), step)
        job.train(0.05)
    assert max(map(int, job.restart("cb", lost="a")[0].values())) > 60


def save_with_no_pause(job, save):
    for step in range(330):
        save(step)
        job.train(0.1, step=0.1)


@pytest.mark.parametrize("shared", [False, True])
def test_a_job_whose_saves_get_no_snapshot_is_warned_and_does_not_start_from_nothing(make_world, shared):
    job = make_world(shared=shared)
    job.start("ab")
    save_with_no_pause(job, lambda step: shards(job, step))
    assert "fallen behind" in job.guard.warnings[0]
    with pytest.raises(CannotResume, match="none of its saves could be proven whole"):
        job.restart("ab")
    assert job.read("a")["runs/shard0.pth.tar"] == "329"


def test_a_job_that_goes_back_past_saves_with_no_snapshot_says_so(job):
    shards(job, "early")
    job.train(10)
    save_with_no_pause(job, lambda step: shards(job, step))
    assert set(job.restart("ab")[0].values()) == {"early"}
    assert "none of its later saves" in job.restored.setback


def test_small_saves_that_never_pause_get_the_warning(job):
    save_with_no_pause(job, lambda step: [job.write(host, "progress.json", step) for host in "ab"])
    assert "fallen behind" in job.guard.warnings[0]


def test_a_deleted_cache_does_not_make_it_forget_which_files_belong_together(job):
    for step in (1, 2):
        job.write("a", "model.pt", step)
        job.write("a", "optimizer.pt", step)
        job.train(5, step=0.5)
    job.write("a", "eval_cache.npy", 1)
    job.train(5, step=0.5)
    (job.folder("a") / "eval_cache.npy").unlink()
    job.write("a", "scores.json", 1)
    job.train(400, step=20)
    job.write("a", "model.pt", 3)
    job.train(10, step=1)
    assert job.restart("ab")[0].items() >= {"model.pt": "2", "optimizer.pt": "2"}.items()


def test_a_job_whose_results_get_no_snapshot_is_warned_and_told_that_it_restarts_without_them(job):
    save_with_no_pause(job, lambda step: [job.write(host, "progress.json", step) for host in "ab"])
    job.restart("cd", lost="ab")
    resumption = checkpoints.announce(job.restored, is_restart=True, was_warned=True, say=job.log.append)
    assert "restarts with no snapshot" in resumption.setback and resumption.setback in job.log[-1]
