"""How a driver's trials end, what their folders may be called, and what a user may do to one of them."""

import itertools
import shutil

import pytest

from raybootstrap.onhost.checkpoints import freezing
from tests.snapshots.histories import stop
from tests.snapshots.test_trials import FILES, save, whole
from tests.snapshots.test_troubles import just_before


def run(job, folder, host="b", steps=(1, 2, 3)):
    for step in steps:
        job.train(100, step=10), save(job, host, folder, step)
    job.train(20, step=2)


def everything(job):
    return {name: text for host in "abc" for name, text in job.read(host).items()}


@pytest.mark.parametrize(
    ("end", "marker"),
    [
        *itertools.product(["rename", "best-alone", "delete"], ["{}/result.json", "done.json"]),
        *(("best-alone", marker) for marker in ("{}/metrics.json", "results.csv")),
    ],
)
def test_what_a_trial_leaves_as_it_ends_is_protected(driver, end, marker):
    for trial in ("runs/seed_40", "runs/seed_41"):
        run(driver, trial)
        folder = driver.folder("b") / trial
        if end == "rename":
            (folder / "model.pt").rename(folder / "final.pt")
        elif end == "best-alone":
            driver.write("b", f"{trial}/model.pt", "best")
        else:
            [(folder / file).unlink() for file in FILES[:2]]
        driver.idle(1), driver.write("b" if "{}" in marker else "a", marker.format(trial), trial)
    run(driver, "runs/seed_42", "c", steps=range(1, 8))
    before = everything(driver)
    assert driver.restart("abc") == before


def test_a_marker_beside_a_trials_folder_is_not_ahead_of_it(cluster):
    driver = cluster("abc", launcher="ray")
    driver.start("abc")
    for trial in range(3):
        run(driver, f"out/trial_{trial}")
    driver.write("b", "out/trial_2/model.pt", "best"), driver.idle(1), driver.write("a", "out/trial_2.json", 1)
    driver.train(100, step=5)
    assert "out/trial_2.json" not in driver.restart("abc")


def test_trials_that_each_saved_once_are_no_first_save(driver):
    for trial in range(3):
        run(driver, f"runs/trial_{trial}", steps=[1])
    driver.train(100, step=10), save(driver, "b", "runs/trial_3", 1, FILES[:1]), driver.train(20, step=1)
    assert len(driver.restart("abc")) == 6 and not driver.resumption.setback


def test_a_first_trial_that_was_pruned_does_not_come_back(driver):
    run(driver, "runs/trial_0"), shutil.rmtree(driver.folder("b") / "runs/trial_0")
    run(driver, "runs/trial_1", steps=range(1, 6))
    assert driver.restart("abc") == whole("runs/trial_1", 5)


def test_members_stay_in_step_after_a_restart(driver):
    files = ["models/agent0/actor.pt", "models/agent1/actor.pt", "models/critic.pt"]
    for step in (1, 2, 3):
        driver.train(300, step=30), [driver.write("a", name, step) for name in files], driver.train(10, step=1)
    for written in (1, 2):
        assert driver.restart("abc") == dict.fromkeys(files, "3")
        driver.train(300, step=30), [driver.write("a", name, 4) for name in files[:written]], driver.train(5, step=1)
    assert driver.restart("abc") == dict.fromkeys(files, "3")


def test_folders_with_large_numbers_are_trials_if_they_are_written_over(driver):
    for step in (1, 2, 3, 4):
        for trial, host in enumerate("abc", 100):
            driver.train(50, step=10), save(driver, host, f"optuna/{trial}", step)
    driver.train(20, step=2)
    assert list(driver.restart("ac", lost="b").values()) == ["4"] * 6


@pytest.mark.parametrize("folder", ["ckpt/run1_{}000", "ckpt/lr0.001_{}000", "ckpt/{}000"])
def test_a_single_runs_steps_are_no_trials(cluster, folder):
    job = cluster("abc", launcher="ray")
    job.start("abc")
    for step in (1, 2, 3, 4):
        run(job, folder.format(step), steps=[step])
    assert job.restart("abc") == whole(folder.format(4), 4)


def stop_three(job, folder):
    for step in (1, 2, 3):
        for trial, host in enumerate("abc"):
            job.train(70, step=10), save(job, host, folder.format(trial=trial, step=step + 3 * trial), step)
    job.train(20, step=2), stop(job)


def test_a_user_replaces_one_trial_and_deletes_another(driver):
    stop_three(driver, "trial_{trial}")
    [driver.write("b", f"trial_1/{file}", "mine", by="user") for file in FILES[:2]]
    shutil.rmtree(driver.folder("c") / "trial_2")
    assert driver.start("abc") == {**whole("trial_0", 3), **whole("trial_1", "mine")}


def test_a_user_adds_a_save_to_the_slowest_trial_and_takes_another_back(cluster):
    job = cluster("abc", launcher="ray")
    job.start("abc"), stop_three(job, "seed_{trial}/step_{step}00")
    [job.write("a", f"seed_0/step_400/{file}", "mine", by="user") for file in FILES[:2]]
    shutil.rmtree(job.folder("b") / "seed_1/step_600")
    job.start("abc")
    others = {name: text for name, text in job.read("c").items() if not name.startswith("seed_2")}
    assert others == {**whole("seed_0/step_400", "mine"), **whole("seed_1/step_500", 2)}


def test_a_trial_that_writes_over_its_save_before_it_is_frozen_holds_up_no_other(cluster):
    job = cluster("abc", launcher="ray")
    job.start("abc")
    for step in (1, 2, 3):
        for trial, host in enumerate("ab"):
            job.train(70, step=10), save(job, host, f"seed_{trial}", step)
    job.train(70, step=10), save(job, "a", "seed_0", 4)
    just_before(job, freezing.freeze, lambda: job.write("a", "seed_0/model.pt", "half", closes=False))
    job.train(70, step=1), save(job, "b", "seed_1", 4), job.train(20, step=1)
    assert job.restart("abc") == {**whole("seed_0", 3), **whole("seed_1", 4)}
