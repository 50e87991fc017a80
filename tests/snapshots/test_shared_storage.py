"""A `--cwd` that all hosts share, and in which hosts outside the job write too."""

import os
import tempfile
import time
from pathlib import Path

import pytest

from raybootstrap.onhost.checkpoints import scanning
from raybootstrap.onhost.checkpoints.restoring import CannotResume, HoldersAway
from tests.snapshots.test_endless_series import HALF, write_results

LAYOUTS = ["runs/shard{rank}.pt", "out/step-{step}/rank{rank}.pt", "{step}/part{rank}.bin", "ckpt_{step}_{rank}.pt"]


@pytest.fixture(params=["shared home", "own homes"])
def job(make_world, request):
    world = make_world(cwd="/project", shares_cwd=True, shared=request.param == "shared home")
    world.write("a", "config.yaml", "as it was")
    world.start("ab")
    return world


def save(job, layout, step, hosts="ab", **how):
    for host in hosts:
        job.write(host, layout.format(step=step, rank="ab".index(host)), step, **how)


def saved(layout, *steps):
    return {layout.format(step=step, rank=rank): str(step) for step in steps for rank in (0, 1)}


def elsewhere(job, name, text):
    """Host `z` is none of the cluster's."""
    job.write("z", name, text, by="user")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lost", ["", "a", "b"])
def test_a_cut_save_is_set_aside_even_if_only_the_lost_host_knew_of_it(job, layout, lost):
    for step in (100, 200):
        save(job, layout, step)
        job.train(10)
    save(job, layout, 300, hosts=lost or "b")
    files = job.restart("ab".replace(lost, "c") if lost else "ab", lost=lost)[0]
    assert files == {"config.yaml": "as it was", **saved(layout, 100, 200)}
    assert not (job.folder("a") / "out/step-300").exists()


def test_a_first_save_that_is_cut_is_set_aside_with_its_notes(job):
    job.write("a", "out/meta.json", 100)
    job.write("a", "out/net.pt", 100)
    assert job.restart("cb", lost="a")[0] == {"config.yaml": "as it was"}


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_compiled_code_is_protected_too(job, layout):
    for step in (100, 200):
        for host in "ab":
            save(job, layout, step, hosts=host, by="compiled", closes=False)
            job.idle(0.5)
            save(job, layout, step, hosts=host, by="compiled")
        job.train(10)
    save(job, layout, 300, hosts="a", by="compiled")
    job.idle(0.5)
    assert job.restart("ab")[0] == {"config.yaml": "as it was", **saved(layout, 100, 200)}


def test_what_other_hosts_write_is_never_touched_and_holds_nothing_up(job):
    theirs = {}
    for step in (100, 200, 300):
        theirs.update(saved("runs/other{rank}.pt", step), **saved("theirs/step-{step}/rank{rank}.pt", step))
        theirs["config.yaml"] = f"edit {step}"
        save(job, LAYOUTS[0], step, hosts="ab" if step < 300 else "b")
        for name, text in theirs.items():
            elsewhere(job, name, text)
        for number in range(20 * (step < 300)):
            elsewhere(job, "busy.pt", number)
            job.train(0.5)
    assert job.restart("ac", lost="b")[0] == {**theirs, "busy.pt": "19", **saved(LAYOUTS[0], 200)}
    assert job.set_aside("a") == {"runs/shard1.pt": "300"}


def test_files_that_a_sweep_has_in_common_stay_as_they_are(job):
    for name in ("study.db", "results.json"):
        job.write("a", name, "mine")
    save(job, LAYOUTS[0], 100)
    job.train(10)
    elsewhere(job, "study.db", "theirs")
    save(job, LAYOUTS[0], 200, hosts="a")
    job.fail()
    elsewhere(job, "results.json", "theirs")
    files = job.start("ab")[0]
    assert files == {
        "config.yaml": "as it was",
        "study.db": "theirs",
        "results.json": "theirs",
        **saved(LAYOUTS[0], 100),
    }


@pytest.mark.parametrize("suffix", ["json", "pt"])
def test_results_that_no_snapshot_has_stay(job, suffix):
    words = [first + second for first in "bcdfghjkl" for second in "bcdfghjkl"]
    for word in words:
        job.write("a", f"features/{word}.{suffix}", word)
        job.train(0.05)
    assert len(job.restart("cb", lost="a")[0]) == len(words) + 1


def test_endless_results_are_not_copied_to_the_home(job):
    write_results(job, "out/part-{}.tar", range(8))
    assert "whole" not in job.copies("a") + job.copies("b")
    files = job.restart("cb", lost="a")[0]
    assert files["progress.json"] == "7" and "out/part-7.tar" in files and "out/part-8.tar" not in files


def test_a_cut_save_over_an_earlier_runs_checkpoint_is_not_loaded(make_world):
    job = make_world(cwd="/project", shares_cwd=True)
    save(job, LAYOUTS[0], 100)
    job.start("ab")
    save(job, LAYOUTS[0], 200, hosts="a")
    with pytest.raises(CannotResume, match=r"written over runs/shard0\.pt"):
        job.restart("ab")


def test_a_folder_of_any_size_is_protected(make_world, monkeypatch):
    for limit in ("MOST_BORROWED_FILES", "MOST_SHARED_FILES", "MOST_OF_ONE_FOLDER"):
        monkeypatch.setattr(scanning, limit, 3)
    job = make_world(cwd="/project", shares_cwd=True)
    data = {f"data/{number}/sample.pt": "data" for number in range(9)}
    for name, text in data.items():
        elsewhere(job, name, text)
    job.start("ab")
    save(job, LAYOUTS[0], 100)
    job.train(10)
    save(job, LAYOUTS[0], 200, hosts="a")
    assert job.restart("ab")[0] == {**data, **saved(LAYOUTS[0], 100)}


def test_a_job_that_has_ended_leaves_nothing_of_ours_and_can_go_on_on_other_hosts(job):
    save(job, LAYOUTS[1], 100)
    job.train(10)
    save(job, LAYOUTS[1], 200, hosts="b")
    job.fail()
    assert not list(job.folder("a").glob(".*"))
    assert job.start("cd")[0] == {"config.yaml": "as it was", **saved(LAYOUTS[1], 100)}


def test_a_cut_save_is_not_moved_to_another_disk(make_world, monkeypatch, tmp_path):
    job = make_world(cwd="/project", shares_cwd=True)
    other_disk = "/var/tmp" if os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev else "/dev/shm"
    with tempfile.TemporaryDirectory(dir=other_disk) as project:
        monkeypatch.setattr(job, "folder", lambda host: Path(project))
        job.start("ab")
        job.write("a", "model.pt", "cut")
        job.restart("ab")
        [moved] = Path(project).glob(".raybootstrap-set-aside-job/*/model.pt")
        assert moved.read_text() == "cut" and str(moved.parent) in job.log[-1] and not job.set_aside("a")


@pytest.mark.parametrize(("draft", "final"), [("new.pt", "model.pt"), ("new/model.pt", "{}/model.pt")])
def test_a_save_that_a_shell_renames_stays_the_jobs(job, draft, final):
    for step in (100, 200, 300):
        job.write("a", draft, step)
        os.rename(*(job.folder("a") / name.partition("/")[0] for name in (draft, final.format(step))))
        if step < 300:
            job.write("b", "optimizer.pt", step)
        job.train(10 if step < 300 else 0.5)
    files = job.restart("cb", lost="a")[0]
    assert files[final.format(200)] == files["optimizer.pt"] == "200" and "300" not in files.values()


def test_a_file_that_every_run_of_a_sweep_writes_does_not_bring_a_mixture(job):
    job.write("a", "data/vocab.pkl", "vocab")
    job.train(10)
    for step in (100, 200):
        save(job, LAYOUTS[0], step)
        job.train(10)
    save(job, LAYOUTS[0], 300, hosts="a")
    job.fail()
    elsewhere(job, "data/vocab.pkl", "vocab")
    assert job.start("ab")[0] == {"config.yaml": "as it was", "data/vocab.pkl": "vocab", **saved(LAYOUTS[0], 200)}, (
        job.log
    )


@pytest.mark.parametrize("name", ["out/checkpoint-100/merged/model.bin", "out/checkpoint-200/pytorch_model.bin"])
def test_what_the_user_exports_into_a_checkpoint_stays(job, name):
    for step in (100, 200):
        save(job, "out/checkpoint-{step}/rank{rank}.pt", step)
        job.train(10)
    elsewhere(job, name, "exported")
    job.train(20)
    assert job.restart("ab")[0].get(name) == "exported", job.log


def test_an_evaluation_beside_an_old_checkpoint_brings_no_warning(job):
    for step in range(100, 900, 100):
        save(job, "out/checkpoint-{step}/rank{rank}.pt", step)
        job.train(10)
        elsewhere(job, f"out/checkpoint-{step}/eval/results.json", step)
        job.train(10)
    assert not job.guard.warnings
    assert job.restart("ab")[0]["out/checkpoint-800/eval/results.json"] == "800"


def test_runs_under_one_folder_named_for_a_step_keep_their_files(job):
    """Two evaluations of one checkpoint. This job happened to make the folder."""
    job.write("a", "evals/checkpoint-500/mmlu/config.json", "mine")
    job.train(70)
    elsewhere(job, "evals/checkpoint-500/gsm8k/results.json", "theirs")
    job.train(0.5)
    assert job.restart("ab")[0].get("evals/checkpoint-500/gsm8k/results.json") == "theirs", job.log


def test_a_sweeps_common_results_are_not_rolled_back(job):
    job.write("a", "results.json", "mine")
    for step in (100, 200):
        save(job, LAYOUTS[0], step)
        job.train(40)
    job.up.remove("b")
    job.idle(5)
    elsewhere(job, "results.json", "mine and theirs")
    job.idle(15)
    assert job.restart("ac", lost="b")[0]["results.json"] == "mine and theirs", job.log


def test_an_empty_folder_that_other_runs_will_save_in_stays(job):
    job._claim("a", "checkpoints/")
    job.write("a", "checkpoints/x", "")
    (job.folder("a") / "checkpoints/x").unlink()
    job.train(5)
    job.restart("ab")
    assert (job.folder("a") / "checkpoints").is_dir()


def test_deleting_finished_results_brings_no_failure(job):
    """The user moves results away as they come."""
    write_results(job, "out/part-{}.tar", range(8))
    job.fail()
    for number in range(3):
        (job.folder("a") / f"out/part-{number}.tar").unlink()
    files = job.start("ab")[0]
    assert HALF not in files.values(), job.log


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_python_without_the_hook_is_protected_too(job, layout):
    job.has_hook = False
    for step in (100, 200):
        job.write("a", "meta.json", step)
        save(job, layout, step)
        job.train(10)
    job.write("a", "meta.json", 300)
    save(job, layout, 300, hosts="a")
    assert job.restart("cb", lost="a")[0] == {"config.yaml": "as it was", "meta.json": "200", **saved(layout, 100, 200)}


def test_an_unlisted_file_that_the_job_only_opens_stays(make_world, monkeypatch):
    monkeypatch.setattr(scanning, "MOST_SHARED_FILES", 0)
    job = make_world(cwd="/project", shares_cwd=True)
    elsewhere(job, "pretrained/model.bin", "theirs")
    # A file's time is only as fine as the kernel's tick.
    time.sleep(0.02)
    job.start("ab")
    job._claim("a", "pretrained/model.bin")
    job.train(1)
    assert job.restart("ab")[0] == {"pretrained/model.bin": "theirs"}


@pytest.mark.parametrize("ranks", ["a", "ab"])
def test_a_host_that_has_not_watched_takes_no_save_for_somebody_elses(make_world, ranks):
    """One is a spare all along, and one comes back long after it was lost."""
    job = make_world(cwd="/project", shares_cwd=True)
    job.start(ranks)
    for lost, spare, first in (("a", "c", 1), ("c", "d", 4)):
        for step in (first, first + 1, first + 2):
            job.train(10), job.train(300, step=10)
            for name in ("model.pt", "optimizer.pt")[: 1 if step == first + 2 else 2]:
                job.write(lost, name, step)
        job.idle(0.5)
        job.fail(lost)
        ranks = ranks.replace(lost, spare)
        assert job.start(ranks)[0] == dict.fromkeys(("model.pt", "optimizer.pt"), str(first + 1)), job.log
        job.reboot(lost)


def test_a_host_that_missed_an_attempt_waits_for_one_that_saw_its_saves(make_world):
    job = make_world(hosts="ab", cwd="/project", shares_cwd=True)
    job.start("a")
    for host, steps in (("a", (1, 2)), ("b", (3, 4))):
        for step in steps:
            job.train(300, step=10), job.write(host, "model.pt", step), job.write(host, "optimizer.pt", step)
            job.train(10)
        if host == "a":
            job.restart("b", lost="a"), job.reboot("a")
    job.write("b", "model.pt", 5)
    job.fail(lost="b")
    with pytest.raises(HoldersAway, match="b"):
        job.start("a")
    job.reboot("b")
    assert job.start("a")[0] == {"model.pt": "4", "optimizer.pt": "4"}
