"""Scripts that keep a backup of their last save. Each file holds its save's number."""

import os
import shutil

import pytest

from tests.snapshots.test_epochs import world_of


def start(make_world, ranks=2):
    job = world_of(make_world, ranks)
    job.has_optimizer = True
    return job


@pytest.mark.parametrize(("gather", "training"), [(4, 600), (8, 100)])
def test_each_file_is_renamed_to_a_backup_before_it_is_written(make_world, gather, training):
    job = start(make_world)
    out = job.folder("a") / "out"
    for number in range(1, 7):
        job.train(training, step=training / 20)
        for name in ("model.pt", "optim.pt"):
            if number > 1:
                os.replace(out / name, out / f"{name}.bak")
            job.idle(gather, runs=True, step=0.3)
            job.write("a", f"out/{name}", number)
    job.train(training, step=training / 20)
    for files in job.restart("cb", lost="a"):
        assert files.get("out/model.pt") == files.get("out/optim.pt") == "6", (files, job.log)


@pytest.mark.parametrize("back_up", [os.replace, shutil.copy2, shutil.copy])
def test_a_crash_after_the_first_save_was_backed_up(make_world, back_up):
    job = start(make_world)
    out = job.folder("a") / "out"
    job.train(300, step=15)
    job.write("a", "out/model.pt", 1), job.write("a", "out/optim.pt", 1)
    job.train(300, step=15)
    assert job.safe
    back_up(out / "model.pt", out / "model.pt.bak")
    if back_up is shutil.copy:
        os.utime(out / "model.pt.bak", ns=(job.now_ns(), job.now_ns()))
    job.idle(3, runs=True, step=0.3)
    for files in job.restart("cb", has_exited=True):
        assert files.get("out/model.pt") == files.get("out/optim.pt") == "1", (files, job.log)


@pytest.mark.parametrize("has_optimizer", [False, True])
@pytest.mark.parametrize("back_up", [os.replace, shutil.copy2])
@pytest.mark.parametrize("backup", ["model.pt.1", "model_last.pt", "model-earlier.pt"])
def test_a_backup_of_the_first_save_has_any_name(make_world, backup, back_up, has_optimizer):
    job = start(make_world)
    job.has_optimizer, out = has_optimizer, job.folder("a") / "out"
    job.train(300, step=15)
    job.write("a", "out/model.pt", 1), job.write("a", "out/optim.pt", 1)
    job.train(300, step=15)
    back_up(out / "model.pt", out / backup)
    job.idle(3, runs=True, step=0.3)
    for files in job.restart("cb", has_exited=True):
        assert files.get("out/model.pt") == files.get("out/optim.pt") == "1", (files, job.log)


def test_an_old_policy_that_is_saved_with_no_step_between_is_a_part(make_world):
    job = start(make_world)
    job.train(300, step=15)
    job.write("a", "out/policy.pt", 1)
    job.idle(20, meets=True, step=1)
    job.write("a", "out/policy_old.pt", 1, closes=False)
    job.idle(1, runs=True, step=0.3)
    assert job.restart("cb", lost="a") == [{}, {}]
