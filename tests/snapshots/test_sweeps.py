"""Training jobs in a shared `--cwd`: they resume as in their own folder, and leave a sweep's other runs alone."""

import pytest

from raybootstrap.onhost.checkpoints.restoring import CannotResume
from tests.snapshots.test_shared_storage import elsewhere


@pytest.fixture(params=["shared", "own folder"])
def either(make_world, request):
    world = make_world(cwd="/project", shares_cwd=True) if request.param == "shared" else make_world()
    world.start("ab")
    return world


@pytest.fixture
def job(make_world):
    world = make_world(cwd="/project", shares_cwd=True)
    world.start("ab")
    return world


@pytest.mark.parametrize(("between", "note"), [("out/metrics.json", "out/meta.json"), ("out/best.pt", "out/step.txt")])
def test_the_step_goes_back_with_the_weights_after_an_evaluation(either, between, note):
    job = either
    for step in (100, 200, 300):
        job.write("a", note, step)
        job.write("a", "out/model.pt", step)
        job.train(60, step=0.5)
        if between:
            job.write("a", between.format(step), step)
        job.train(60, step=0.5)
    job.write("a", note, 400)
    job.write("a", "out/model.pt", "half", closes=False)
    job.idle(1)
    files = job.restart("cb", lost="a")[0]
    assert (files["out/model.pt"], files[note]) == ("300", "300"), job.log


@pytest.mark.parametrize(
    "form",
    ["out/shard{}.bin", "out/state_{}.pkl", "out/100/part{}.npz", "out/train_state_{}.msgpack", "out/shard{}.pt"],
)
def test_a_cut_first_save_is_set_aside(either, form):
    either.train(30)
    either.write("a", form.format(0), 100)
    either.idle(0.5)
    assert either.restart("ac", lost="b")[0] == {}, either.log


@pytest.mark.parametrize("form", ["out/shard{}_{step}.pt", "out/{step}/shard{}.pt"])
def test_a_cut_first_save_of_many_ranks_is_set_aside(either, form):
    either.train(30)
    for rank in range(72):
        either.write("a", form.format(rank, step=100), 100)
    either.idle(0.5)
    assert len(either.restart("ac", lost="b")[0]) == 0, either.log


@pytest.mark.parametrize("first", ["out/{}/config.json", "out/meta_{}.json", "out/checkpoint-{}/config.json"])
def test_a_save_cut_before_its_weights_leaves_no_newest_folder(either, first):
    weights = first.replace("config.json", "model.pt").replace("meta_{}.json", "model_{}.pt")
    for step in (100, 200):
        either.write("a", first.format(step), step)
        either.write("b", weights.format(step), step)
        either.train(20)
    either.write("a", first.format(300), 300)
    either.idle(0.5)
    assert first.format(300) not in either.restart("ac", lost="b")[0], either.log


@pytest.mark.parametrize("name", ["model.json", "model.txt", "index.faiss", "model.cbm", "model.h5"])
def test_weights_that_compiled_code_writes_go_back_with_their_step(either, name):
    """XGBoost, LightGBM, FAISS and CatBoost open the file in C++."""
    for step in (100, 200, 300):
        either.write("a", name, step, by="compiled")
        either.write("a", "progress.json", step)
        either.train(30, step=0.5)
    either.write("a", name, 400, by="compiled")
    either.idle(0.3)
    files = either.restart("cb", lost="a")[0]
    assert files[name] == files["progress.json"], either.log


def save_in_step(job, runs="", **pace):
    """Two runs save at the same moments, and this one's last save is cut."""
    for step in (100, 200, 300, 400):
        job.write("a", f"{runs}low/model.pt", step)
        job.write("a", f"{runs}high/model.pt", step, by_other=True)
        if step < 400:
            job.write("a", f"{runs}low/optim.pt", step)
        job.write("a", f"{runs}high/optim.pt", step, by_other=True)
        job.train(20 if step < 400 else 0.3, **pace)


@pytest.mark.parametrize("has_hook", [True, False])
def test_a_sweeps_other_run_on_this_host_keeps_its_save(job, has_hook):
    job.has_hook, job.other_job, job.commands = has_hook, "other", ["train.py low", "train.py high"]
    save_in_step(job)
    files = job.restart("ab")[0]
    assert [files.get(f"{run}/{name}.pt") for run in ("low", "high") for name in ("model", "optim")] == ["300"] * 2 + [
        "400"
    ] * 2, job.log


@pytest.mark.parametrize("name", ["best_model.pt", "data/tokenizer.model", "params.json", "cache/model_inputs.pkl"])
def test_a_common_file_with_a_save_word_brings_no_mixture(job, name):
    job.write("a", name, "mine")
    job.train(10)
    for step in (100, 200):
        job.write("a", "low/shard0.pt", step), job.write("b", "low/shard1.pt", step)
        job.train(40)
    job.write("a", "low/shard0.pt", 300)
    job.fail(lost="b")
    elsewhere(job, name, "theirs")
    files = job.start("ac")[0]
    assert files["low/shard0.pt"] == files["low/shard1.pt"], job.log


def test_a_sweep_over_epochs_keeps_the_other_runs_model(job):
    job.write("a", "runs/epoch10/model.pt", "mine")
    job.train(70)
    elsewhere(job, "runs/epoch20/model.pt", "theirs")
    elsewhere(job, "runs/epoch20/optim.pt", "half")
    job.train(0.5)
    assert job.restart("ab")[0].get("runs/epoch20/model.pt") == "theirs", job.log


@pytest.mark.parametrize("form", ["out/state_{}.pt", "out/ckpt_{}.pt", "out/slot{}/net.pt"])
def test_a_ring_of_saves(either, form):
    for step in range(2, 8):
        either.write("a", form.format(step), step), either.write("a", "out/current.txt", step)
        either.train(20)
    either.write("a", form.format(2), "half", closes=False)
    either.idle(1)
    files = either.restart("cb", lost="a")[0]
    assert "half" not in files.values() and files["out/current.txt"] == files[form.format(7)] == "7", either.log


@pytest.mark.parametrize("form", ["out/checkpoint-{}/", "out/{}/", "out/{}_"])
def test_numbered_saves_of_a_python_without_the_hook(job, form):
    job.has_hook = False
    for step in (100, 200, 300):
        job.write("a", form.format(step) + "model.pt", step)
        if step < 300:
            job.write("b", form.format(step) + "optim.pt", step)
        job.train(20 if step < 300 else 0.5)
    files = job.restart("cb", lost="a")[0]
    assert "300" not in files.values() and len(files) == 4, job.log


def test_a_run_whose_shell_saves_leaves_its_neighbour_alone(job):
    """`cp /tmp/model.pt low/`, with the hook in place."""
    job.other_job, job.commands = "other", ["train.sh low", "train.sh high"]
    for step in (100, 200, 300, 400):
        job.write("a", "low/model.pt", step, by="shell")
        job.write("a", "high/model.pt", step, by_other=True)
        if step < 400:
            job.write("a", "low/optim.pt", step, by="shell")
        job.train(20 if step < 400 else 0.3)
    assert job.restart("ab")[0]["high/model.pt"] == "400", job.log


def test_weights_that_may_be_either_runs_are_warned_of_and_not_loaded(job):
    job.has_hook, job.other_job = False, "other"
    for step in (100, 200):
        job.write("a", "low/model.pt", step)
        job.write("a", "high/model.pt", step, by_other=True)
        job.train(20)
    assert "may be either job's" in job.guard.warnings[0]
    with pytest.raises(CannotResume):
        job.restart("ab")
    assert job.read("a") == {"low/model.pt": "200", "high/model.pt": "200"}
