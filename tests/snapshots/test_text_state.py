"""Jobs that keep their state as JSON, and write a binary file only now and then."""

import pytest

from tests.snapshots.test_epochs import wait


@pytest.mark.parametrize("last", [9, 30])
def test_a_json_state_beside_a_best_model_that_improves_again(job, last):
    """A search keeps its state as JSON, and pickles a model whenever it is the best so far."""
    for trial in range(1, last + 1):
        job.train(120, step=10)
        if trial in (1, 2, 6):
            job.write("a", "out/best_model.pkl", trial)
        job.write("a", "out/checkpoint.json", trial)
    job.train(100, step=10)
    warnings = job.guard.warnings
    assert job.restart("cb", lost="a")[0].get("out/checkpoint.json") == str(last), (warnings, job.log)


@pytest.mark.parametrize("last", [4, 12, 20])
@pytest.mark.parametrize("state", ["checkpoint.json", "progress.json"])
def test_a_text_checkpoint_beside_an_array_now_and_then(job, state, last):
    """XGBoost and LightGBM save as JSON and text. Predictions are dumped at every fourth save."""
    for step in range(1, last + 1):
        job.train(120, step=10)
        job.write("a", f"out/{state}", step)
        if step % 4 == 1:
            job.write("a", "out/val_preds.npy", step)
    job.train(100, step=10)
    warnings = job.guard.warnings
    assert job.restart("cb", lost="a")[0].get(f"out/{state}") == str(last), (warnings, job.log)


@pytest.mark.parametrize("last", [2, 4])
def test_a_json_checkpoint_after_a_pickle_at_the_start(job, last):
    job.write("a", "out/label_encoder.pkl", 0)
    job.write("a", "out/checkpoint.json", 0)
    for step in range(1, last + 1):
        job.train(600, step=20)
        job.write("a", "out/checkpoint.json", step)
    job.train(500, step=20)
    assert job.restart("cb", lost="a")[0].get("out/checkpoint.json") == str(last), job.log


def test_a_cut_between_two_json_files_beside_a_best_model(job):
    for trial in range(1, 11):
        job.train(120, step=10)
        job.write("a", "out/state.json", trial)
        job.idle(1, runs=True, step=0.25)
        if trial < 10:
            job.write("a", "out/trials.json", trial)
        if trial in (1, 2, 6):
            job.write("a", "out/best_model.pkl", trial)
    files = job.restart("ab")[0]
    assert (files["out/state.json"], files["out/trials.json"]) == ("9", "9"), job.log


@pytest.mark.parametrize("last", [15, 30])
@pytest.mark.parametrize("every", [3, 10])
def test_a_json_checkpoint_beside_a_milestone_model(job, last, every):
    for step in range(1, last + 1):
        job.train(200, step=20)
        job.write("a", "out/checkpoint.json", step)
        if step % every == 1:
            wait(job, 1)
            job.write("a", f"out/model_{step * 500}.pkl", step)
    job.train(100, step=10)
    warnings = job.guard.warnings
    assert job.restart("cb", lost="a")[0].get("out/checkpoint.json") == str(last), (warnings, job.log)


@pytest.mark.parametrize(
    ("weights", "cut"), [("unet.h5", True), ("q_table.npy", True), ("q_table.npy", False), ("best_run/model.pt", False)]
)
def test_a_state_note_around_weights_with_a_plain_name(job, weights, cut):
    for epoch in range(1, 6 if cut else 2):
        job.train(200, step=20)
        job.write("a", "out/state.json", epoch)
        wait(job, 1)
        job.write("a", f"out/{weights}", epoch)
        wait(job, 2)
        job.write("a", "out/state.json", epoch)
    job.train(200, step=10)
    if cut:
        job.write("a", "out/state.json", 6)
        wait(job, 8)
    assert set(job.restart("cb", lost="a")[0].values()) == {str(epoch)}, job.log
