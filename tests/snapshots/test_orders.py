"""Hand-written training loops: the order of notes, best models and weights, and a crash between them."""

import pytest

from tests.snapshots.test_sweeps import save_in_step


def shared(make_world):
    job = make_world(cwd="/project", shares_cwd=True)
    job.start("ab")
    return job


def test_numbered_weights_after_a_best_model_and_a_note(job):
    for step in (100, 200, 300, 400):
        for name in ["out/best.pt"] * (step in (100, 400)) + ["out/metrics.json", f"out/ckpt_{step}.pt"]:
            job.write("a", name, step)
        job.train(40, step=4)
    assert "out/ckpt_400.pt" in job.restart("ab")[0], job.log


@pytest.mark.parametrize("note", ["out/checkpoint-{}/trainer_state.json", "out/meta.json"])
@pytest.mark.parametrize("hangs", [0, 8])
def test_a_json_that_the_crash_broke_off_is_no_part_of_a_whole_save(job, note, hangs):
    """`json.dump` meets a full disk or a float32. The rank dies, and the launcher takes a while to end the others."""
    weights = note.rpartition("/")[0] + "/model.pt"
    for step in (100, 200, 300):
        job.write("a", weights.format(step), step)
        job.write("a", note.format(step), f'{{"step": {step}}}' if step < 300 else '{"step": 300, "loss": ')
        job.train(20, step=2) if step < 300 else job.idle(hangs, step=1)
    files = job.restart("ab", has_exited=True)[0]
    assert '{"step": 300, "loss": ' not in files.values(), job.log


def test_a_state_json_alone_that_the_crash_broke_off(job):
    for step in (100, 200, 300):
        job.write("a", "state.json", f'{{"step": {step}}}' if step < 300 else '{"step": 300, "loss": ')
        job.train(20, step=2) if step < 300 else job.idle(0.5, step=1)
    assert job.restart("ab", has_exited=True)[0]["state.json"] == '{"step": 200}', job.log


def test_a_stopped_job_whose_json_was_broken_off(job):
    for step in (100, 200, 300):
        job.write("a", "out/model.pt", step)
        job.write("a", "out/meta.json", f'{{"step": {step}}}' if step < 300 else '{"step": 3')
        job.train(20, step=2) if step < 300 else None
    assert job.restart("ab", was_stopped=True)[0]["out/meta.json"] == '{"step": 200}', job.log


@pytest.mark.parametrize(
    "commands",
    [
        ("train.py --out runs low", "train.py --config high.yaml"),
        ("train.py --name low --init runs high model.pt", "train.py --name high"),
    ],
    ids=["other has a config", "warm start"],
)
def test_a_run_that_names_the_common_folder_leaves_its_neighbour_alone(make_world, commands):
    """Commands are split as `words_of` splits them: `--out runs/low`."""
    job = shared(make_world)
    job.has_hook, job.other_job, job.commands = False, "other", commands
    save_in_step(job, "runs/", step=1)
    files = job.restart("ab")[0]
    assert (files.get("runs/high/model.pt"), files.get("runs/high/optim.pt")) == ("400", "400"), job.log


@pytest.mark.parametrize(
    "commands", [("train.py --lr 1", "train.py --lr 2"), ("train.py --out runs low", "train.py")], ids=["lr", "out"]
)
def test_a_hooked_run_with_tee_beside_a_neighbour(make_world, commands):
    """`python train.py | tee train.log`: all its weights are claimed by its Python."""
    job = shared(make_world)
    job.other_job, job.commands = "other", commands
    for step in (100, 200, 300, 400):
        job.write("a", "runs/low/model.pt", str(step) * 1000)
        job.write("a", "runs/low/train.log", "saved\n", appends=True, by="shell")
        job.write("a", "runs/high/model.pt", str(step) * 1000, by_other=True)
        if step < 400:
            job.write("a", "runs/low/optim.pt", str(step) * 1000)
        job.train(20 if step < 400 else 0.3, step=1)
    warnings = job.guard.warnings
    assert (job.restart("ab")[0].get("runs/high/model.pt", "")[:3], warnings) == ("400", []), job.log


@pytest.mark.parametrize("where", ["own", "shared"])
def test_a_note_written_at_each_start_over_two_restarts(make_world, where):
    job = shared(make_world) if where == "shared" else make_world()
    if where == "own":
        job.start("ab")
    step = 0
    for _ in range(3):
        job.write("a", "out/progress.json", step)
        job.train(10, step=2)
        step += 100
        job.write("a", "out/model.pt", step)
        job.write("a", "out/progress.json", step)
        job.train(40, step=4)
        job.write("a", "out/model.pt", step + 100)
        job.idle(8, step=2)
        files = job.restart("ab")[0]
        assert files["out/model.pt"] == files["out/progress.json"] == str(step), job.log


@pytest.mark.parametrize("lag", [0, 5])
def test_a_note_from_the_start_that_follows_the_weights_after_a_while(job, lag):
    """The script uploads or evaluates between the two."""
    job.write("a", "out/progress.json", 0)
    job.train(20, step=2)
    for step in (100, 200, 300, 400):
        job.write("a", "out/model.pt", step)
        job.idle(lag, runs=True, step=1)
        job.write("a", "out/progress.json", step)
        job.train(60, step=5)
    files = job.restart("ab")[0]
    assert (files.get("out/model.pt"), files["out/progress.json"]) == ("400", "400"), job.log


@pytest.mark.parametrize("weights", ["out/model.pt", "out/model_{}.pt"])
def test_a_note_as_each_epoch_begins_and_after_its_save(job, weights):
    for step in (100, 200, 300, 400):
        job.write("a", "out/progress.json", step - 100)
        job.train(40, step=4)
        job.write("a", weights.format(step), step)
        job.write("a", "out/progress.json", step)
        job.idle(0.5)
    job.train(40, step=4)
    assert job.restart("ab")[0].get(weights.format(400)) == "400", job.log


@pytest.mark.parametrize("cut", [2, 4])
@pytest.mark.parametrize("weights", ["out/model.pt", "out/model_{}.pt"])
def test_a_cut_between_the_note_and_slow_weights(job, weights, cut):
    """The best model, the step, a gather of some seconds, and then the weights."""
    for step in range(1, cut + 1):
        for name in ["out/best.pt"] * (step % 2 == 0) + ["out/progress.json"]:
            job.write("a", name, step)
        job.train(5, step=1)
        if step < cut:
            job.write("a", weights.format(step * 100), step)
            job.train(40, step=4)
    files = job.restart("ab")[0]
    step = files["out/progress.json"]
    assert files.get(weights.format(int(step) * 100)) == step, (files, job.log)


@pytest.mark.parametrize("weights", ["out/model.pt", "out/model_{}.pt"])
def test_a_note_from_the_start_and_a_cut_before_the_closing_note(job, weights):
    job.write("a", "out/progress.json", 0)
    job.train(20, step=2)
    for step in (100, 200, 300):
        job.write("a", weights.format(step), step)
        if step < 300:
            job.write("a", "out/progress.json", step)
        job.train(40, step=4) if step < 300 else job.idle(8, step=1)
    files = job.restart("ab")[0]
    assert "300" not in files.values() and files["out/progress.json"] == "200", (files, job.log)


def test_evaluations_since_the_save_stay_in_a_shared_cwd(make_world):
    job = shared(make_world)
    for step in (100, 200):
        job.write("a", "out/model.pt", step)
        job.write("a", f"eval/scores_{step}.json", step)
        job.train(20, step=2)
    job.write("a", "eval/scores_250.json", 250)
    job.train(1, step=1)
    assert "eval/scores_250.json" in job.restart("ab")[0], job.log


@pytest.mark.parametrize("bests", ["11101", "11111"])
@pytest.mark.parametrize("how", ["silent gather", "barriers", "weights open"])
def test_a_cut_after_the_best_model_and_the_note(job, bests, how):
    for step, is_best in enumerate(bests, 1):
        for name in ["out/best.pt"] * int(is_best) + ["out/progress.json"]:
            job.write("a", name, step)
        job.idle({"silent gather": 6, "barriers": 1, "weights open": 0}[how], trains=how == "barriers", step=0.25)
        if step < 5:
            job.write("a", "out/last.pt", step)
            job.train(40, step=8)
    if how == "weights open":
        job.write("a", "out/last.pt", "half", closes=False)
        job.idle(2, step=1)
    files = job.restart("cb", lost="a")[0]
    assert files["out/progress.json"] == files["out/last.pt"], files


@pytest.mark.parametrize("bests", ["1110101010", "1110010010"])
def test_each_epoch_becomes_safe_when_only_some_are_the_best(job, bests):
    stale = []
    for step, is_best in enumerate(bests, 1):
        for name in ["out/best.pt"] * int(is_best) + ["out/history.json", "out/last.pt"]:
            job.write("a", name, step)
            job.idle(0.4, step=1)
        job.train(40, step=8)
        stale += [step] * (job.now - job.safe.saved > 45)
    assert (stale, job.guard.warnings) == ([], [])


def test_a_note_written_after_each_of_two_weights(job):
    """One helper saves a file and updates `index.json`. It is called for the best model and for the last."""
    job.train(10, step=2)
    for step in (100, 200, 300, 400):
        for name in ("out/last.pt", "out/best.pt"):
            job.write("a", name, step)
            job.write("a", "out/index.json", step)
            job.idle(0.5)
        job.train(40, step=8)
    assert job.restart("ab")[0].get("out/last.pt") == "400", job.log


def test_a_trainer_that_dies_in_its_state_file(job):
    for step in (100, 200, 300):
        for name in ("pytorch_model.bin", "training_args.bin", "optimizer.pt", "rng_state.pth"):
            job.write("a", f"out/checkpoint-{step}/{name}", step)
        job.write("a", f"out/checkpoint-{step}/trainer_state.json", "{}" if step < 300 else '{"log_history": [')
        # The traceback is output from the rank.
        job.train(20, step=2) if step < 300 else job.train(1, step=0.25)
    assert "out/checkpoint-300/trainer_state.json" not in job.restart("ab", has_exited=True)[0], job.log


def test_a_restart_after_ten_epochs_of_which_some_are_the_best(job):
    for step, is_best in enumerate("1110101010", 1):
        for name in ["out/best.pt"] * int(is_best) + ["out/history.json", "out/last.pt"]:
            job.write("a", name, step)
        job.train(40, step=8)
    warnings = job.guard.warnings
    assert job.restart("ab")[0]["out/last.pt"] == "10", warnings
