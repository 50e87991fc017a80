"""A driver's trials, each of which saves several files at its own pace."""

import random
import re
import shutil

import pytest

from tests.snapshots.histories import SHARED_CWD

TUNE = "results/exp/train_3fa9c_0000{trial}_{trial}_lr=0.0{trial}1,max_steps=90_2027-01-02_10-00-00"
MODELS = ("resnet", "vit", "mlp", "convnext", "swin", "unet")
# Each with whether its names say that they are trials.
LAYOUTS = {
    "seeds": ("runs/seed_4{trial}/{file}", True),
    "folds": ("fold{trial}/checkpoints/{file}", True),
    "steps": ("sweep/lr_0.0{trial}1/step_{step}00/{file}", True),
    "tune": (TUNE + "/checkpoint_00000{step}/{file}", True),
    "flat": ("ckpt/seed{trial}_{file}", True),
    "models": ("runs/{model}/{file}", False),
    "lightning": ("lightning_logs/version_{trial}/checkpoints/{file}", False),
}
FILES = ("model.pt", "optimizer.pt", "progress.json")


def name_of(layout, trial, step, file):
    return layout.format(trial=trial, step=step, file=file, model=MODELS[trial])


def play(job, events, until):
    """Each event is a time, and the arguments of a write."""
    start = job.now
    for at, *write in sorted(event for event in events if event[0] < until):
        job.train(max(0, start + at - job.now), step=2), job.write(*write)
    job.train(max(0, start + until - job.now), step=2)


def steps_in(found, layout, trial):
    """Returns the newest step of each of a trial's files."""
    forms = (re.escape(name_of(layout, trial, "STEP", file)).replace("STEP", r"\d+") for file in FILES)
    return [max((int(found[name]) for name in found if re.fullmatch(form, name)), default=0) for form in forms]


def sweep(seed, layout, first_steps):
    """Returns the writes, and by trial when each of its saves ended."""
    draw, events, ends = random.Random(seed), [], {}
    for trial, first in enumerate(first_steps):
        at, period, gap = draw.uniform(0, 60), draw.uniform(60, 130), draw.choice([0.01, 1, 2])
        for step in range(first + 1, first + draw.choice([4, 99, 99, 99])):
            at += period * draw.uniform(0.97, 1.03)
            for place, file in enumerate(FILES):
                events.append((at + place * gap, "abc"[trial % 3], name_of(layout, trial, step, file), step))
            ends.setdefault(trial, {})[step] = at + 2 * gap
    return events, ends


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("layout", "is_named"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_trial_resumes_from_its_own_newest_whole_save(cluster, layout, is_named, seed):
    draw = random.Random(f"{layout} {seed}")
    job = cluster("abc", launcher="ray", **(SHARED_CWD if seed % 2 else {}))
    job.start("abc")
    steps = [0] * draw.choice([2, 4, 6])
    for attempt in range(2):
        events, ends = sweep(draw.random(), layout, steps)
        earliest = 330 if is_named or attempt else 800
        cut = draw.choice([event[0] for event in events if earliest < event[0] < earliest + 300] or [earliest])
        play(job, events, until=cut + 0.005)
        assert not job.guard.warnings
        job.restart("abc")
        for trial in range(len(steps)):
            [found] = {tuple(steps_in(job.read(host), layout, trial)) for host in "abc"}
            # A save may wait for others that have so far come with it.
            newest = max((step for step, end in ends[trial].items() if end < cut - 80), default=steps[trial])
            assert len(set(found)) == 1 and found[0] >= newest, (attempt, trial, found, newest, job.log)
            steps[trial] = found[0]


def save(job, host, folder, step, files=FILES[:2]):
    for file in files:
        job.write(host, f"{folder}/{file}", step)


def whole(folder, step):
    return {f"{folder}/{file}": str(step) for file in FILES[:2]}


@pytest.mark.parametrize("has_hung", [False, True])
@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize("first", [0, 42])
def test_members_that_save_in_step_resume_from_one_step(driver, first, rounds, has_hung):
    members = [f"member_{first + place}" for place in range(3)]
    for step in range(1, rounds + 1):
        driver.train(300, step=30)
        for host, member in zip("abc", members, strict=True):
            save(driver, host, member, step), driver.train(4, step=1)
    driver.train(300, step=30), save(driver, "a", members[0], 9), driver.train(8, step=1)
    driver.idle(900 * has_hung, step=30)
    assert list(driver.restart("abc").values()) == [str(rounds)] * 6


def test_a_note_of_the_drivers_that_follows_each_save_comes_back_with_it(driver):
    for fold, step in [(0, 1), (0, 2), (1, 1), (1, 2), (1, 3)]:
        driver.train(300, step=30), save(driver, "b", f"fold_{fold}", step)
        driver.train(40, step=4), driver.write("a", "progress.json", f"{fold} {step}"), driver.train(6, step=1)
    driver.train(300, step=30), save(driver, "b", "fold_1", 4), driver.train(30, step=3)
    assert driver.restart("abc") == {**whole("fold_0", 2), **whole("fold_1", 3), "progress.json": "1 3"}


def test_the_drivers_state_is_never_ahead_of_a_trials_saves(driver):
    for step in (1, 2, 3):
        (
            driver.train(100, step=10),
            save(driver, "b", "trial_1", step),
            driver.train(70, step=7),
            save(driver, "c", "trial_2", step),
        )
        driver.train(6, step=1), driver.write("a", "state.json", step), driver.train(6, step=1)
    driver.train(100, step=10), save(driver, "b", "trial_1", 4, FILES[:1])
    driver.train(1), driver.write("a", "state.json", 4), driver.train(200, step=5)
    assert driver.restart("abc") == {**whole("trial_1", 3), **whole("trial_2", 3), "state.json": "3"}


def run_two(job, steps=(1, 2, 3)):
    for step in steps:
        job.train(100, step=10), save(job, "b", "seed_1", step), job.train(100, step=10), save(job, "c", "seed_2", step)
    job.train(10, step=1)


def test_a_later_trials_first_save_is_compared_with_the_others(driver):
    run_two(driver)
    driver.write("a", "seed_3/config.json", 0), driver.train(100, step=10)
    save(driver, "a", "seed_3", 1, FILES[:1]), driver.train(20, step=1)
    assert driver.restart("abc") == {**whole("seed_1", 3), **whole("seed_2", 3), "seed_3/config.json": "0"}


def test_a_trial_that_dies_in_a_save_holds_up_no_other(driver):
    run_two(driver), save(driver, "b", "seed_1", 4, FILES[:1])
    for step in (4, 5, 6):
        driver.train(200, step=10), save(driver, "c", "seed_2", step), driver.train(6, step=1)
    assert driver.restart("abc") == {**whole("seed_1", 3), **whole("seed_2", 6)}


def test_a_trial_whose_saves_are_never_whole_is_named_while_the_others_go_on(driver):
    run_two(driver)
    for step in range(4, 9):
        (
            driver.write("b", "seed_1/model.pt", "PK\3\4" + "cut short" * 20),
            driver.write("b", "seed_1/optimizer.pt", step),
        )
        driver.train(100, step=10), save(driver, "c", "seed_2", step), driver.train(100, step=10)
    [warning] = driver.guard.warnings
    assert re.search("snapshots have fallen behind.*: in seed_1, .*seed_1/model.pt", warning)
    assert driver.restart("abc") == {**whole("seed_1", 3), **whole("seed_2", 8)}
    assert "none of its later saves could be proven whole" in driver.resumption.setback


def test_a_trial_that_the_job_deletes_does_not_come_back(driver):
    run_two(driver)
    shutil.rmtree(driver.folder("b") / "seed_1")
    driver.train(200, step=10), save(driver, "c", "seed_2", 4), driver.train(200, step=10)
    assert driver.restart("abc") == whole("seed_2", 4)


def test_trials_and_their_logs_outlive_a_host(cluster):
    job = cluster("abc", launcher="ray")
    job.start("abc"), run_two(job)
    job.write("b", "seed_1/train.log", "done\n"), job.write("b", "sweep.log", "1 of 2\n")
    job.train(190, step=10), save(job, "c", "seed_2", 4), job.train(10, step=1)
    logs = {"seed_1/train.log": "done\n", "sweep.log": "1 of 2\n"}
    assert job.restart("ac", lost="b") == {**whole("seed_1", 3), **whole("seed_2", 4), **logs}
