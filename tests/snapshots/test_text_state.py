"""Jobs that keep their state as JSON, and write a binary file only now and then."""

import pytest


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
