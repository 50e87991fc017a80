"""Drivers whose one run is named like several trials, and trials that only seem to have ended."""

import shutil

import pytest

from tests.snapshots.histories import stop
from tests.snapshots.test_trials import FILES, run_two, save, whole


@pytest.mark.parametrize("folder", ["out/episode_{}0/agent_{}", "out/{}000/member_{}"])
def test_agents_within_a_steps_folder_are_one_save(driver, folder):
    for step in (1, 2, 3, 4):
        driver.train(200, step=10)
        for agent in range(3 if step < 4 else 2):
            driver.write("b", f"{folder.format(step, agent)}/actor.pt", step), driver.idle(1, runs=True, step=0.3)
    assert max(driver.restart("abc").values()) == "3"


@pytest.mark.parametrize(("period", "gap", "count"), [(1800, 45, 4), (60, 4, 8), (100, 45, 3)])
def test_members_that_save_in_one_long_loop_resume_from_one_step(driver, period, gap, count):
    for step in (1, 2, 3, 4):
        driver.train(period, step=period / 10)
        for agent in range(count - (step == 4)):
            driver.write("b", f"out/agent_{agent}/model.pt", step), driver.idle(gap, runs=True, step=2)
    assert list(driver.restart("abc").values()) == ["3"] * count


@pytest.mark.parametrize("folders", [["out/exp1_{}0"], ["seed_1/step_{}00", "seed_2/step_{}00"]])
def test_a_save_that_was_deleted_to_make_room_comes_back(driver, folders):
    for step in (1, 2, 3, 4):
        for folder in folders:
            driver.train(100, step=10), shutil.rmtree(driver.folder("b") / folder.split("/")[0], ignore_errors=True)
            if (step, folder) != (4, folders[-1]):
                save(driver, "b", folder.format(step), step)
    driver.idle(400, step=10)
    assert whole(folders[-1].format(3), 3).items() <= driver.restart("abc").items()


@pytest.mark.parametrize(("note", "seconds"), [("results.json", 1), ("done.json", 100)])
def test_the_drivers_note_does_not_end_a_trial_that_died_in_a_save(driver, note, seconds):
    run_two(driver), driver.train(90, step=10), save(driver, "b", "seed_1", 4, FILES[:1])
    driver.train(seconds, step=10), driver.write("a", note, "seed_2: 0.9")
    driver.train(200, step=10), save(driver, "c", "seed_2", 4), driver.train(200, step=10)
    assert whole("seed_1", 3).items() <= driver.restart("abc").items()


def test_results_in_the_middle_of_each_save_do_not_end_a_trial(driver):
    for step in (1, 2, 3, 4):
        for trial in ("seed_1", "seed_2"):
            driver.train(150, step=10), save(driver, "b", trial, step, FILES[:1]), driver.idle(20, runs=True, step=3)
            driver.write("b", f"{trial}/val_results_{step}.json", step), driver.idle(80, runs=True, step=5)
            if (step, trial) != (4, "seed_2"):
                save(driver, "b", trial, step, FILES[1:2])
    assert whole("seed_2", 3).items() <= driver.restart("abc").items()


def test_a_user_points_latest_at_an_older_save_in_the_last_runs_folder(cluster):
    job = cluster("abc", launcher="ray")
    job.start("abc")
    for step in range(1, 7):
        folder = f"run_{int(step > 3)}/step_{step}00"
        job.train(200, step=10), save(job, "b", f"runs/{folder}", step), job.write("b", "runs/latest", folder)
        job.train(20, step=2)
        if step == 3:
            job.restart("abc")
    stop(job), job.write("b", "runs/latest", "run_1/step_500", by="user")
    assert whole("runs/run_1/step_500", 5).items() <= job.start("abc").items()
