"""A first save that pauses between two files while the ranks train on."""

from dataclasses import replace

import pytest

from raybootstrap.onhost.controller.resumption import announce

WHOLE = {"model.pt": "1", "optimizer.pt": "1"}
MISSING = "FileNotFoundError: [Errno 2] No such file or directory: '{}'"


def told(job):
    """What goes to the log and to --notify."""
    return announce(job.restored, is_restart=True, was_warned=False, say=job.log.append).setback


@pytest.fixture
def paused(job):
    job.write("a", "model.pt", 1)
    job.train(10)
    assert job.safe
    return job


@pytest.mark.parametrize("lost", ["", "a"])
def test_a_part_is_withdrawn_when_the_next_file_comes(paused, lost):
    paused.write("a", "optimizer.pt", "half", closes=False)
    paused.idle(1)
    assert paused.safe is None
    assert paused.restart("cb", lost=lost) == [{}, {}]
    assert told(paused).startswith("starts from nothing, since model.pt was only a part")


def test_a_part_is_withdrawn_by_a_file_that_came_just_before_the_failure(paused):
    paused.write("b", "optimizer.pt", "half", closes=False)
    assert paused.restart("ab") == [{}, {}]
    assert paused.set_aside("a") == {"model.pt": "1"}


def test_a_late_ranks_shard_withdraws_the_others(job):
    job.write("a", "shard0.pt", 1)
    job.train(10)
    job.write("b", "shard1.pt", "half", closes=False)
    assert job.restart("ab") == [{}, {}]


def test_the_whole_save_takes_the_place_of_its_part(paused):
    paused.write("a", "optimizer.pt", 1)
    paused.train(10)
    assert paused.restart("cb", lost="a") == [WHOLE] * 2


@pytest.mark.parametrize("name", ["best_model.pt", "model.pt", "notes.txt"])
def test_other_writes_leave_a_first_save_standing(paused, name):
    paused.write("a", name, "half", closes=False)
    paused.idle(1)
    assert paused.restart("cb", lost="a") == [{"model.pt": "1"}] * 2


def test_a_scratch_file_withdraws_it_only_while_it_is_there(paused):
    paused.write("a", "scratch.npy", 1)
    paused.train(1)
    (paused.folder("a") / "scratch.npy").unlink()
    paused.train(1)
    assert paused.restart("cb", lost="a") == [{"model.pt": "1"}] * 2


def test_a_resume_from_a_first_save_says_so_until_the_next_has_begun(paused):
    paused.restart("ab")
    assert "its first save" in told(paused)
    paused.write("a", "model.pt", 2)
    paused.train(10)
    paused.restart("ab")
    assert not told(paused)


def test_a_file_that_is_named_as_a_checkpoint_is_not_doubted(job):
    job.write("a", "checkpoint.pt", 1)
    job.train(10)
    job.restart("ab")
    assert job.restart("ab", has_exited=True)[0] == {"checkpoint.pt": "1"} and not told(job)


def restart_after(job, *last_lines):
    job.fail(has_exited=True)
    last = job.attempts[-1]
    job.attempts[-1] = replace(last, failure=replace(last.failure, last_lines=last_lines))
    return job.start("ab")


def test_a_first_save_that_the_script_cannot_load_is_left_out_once(paused):
    paused.restart("ab")
    assert restart_after(paused, MISSING.format("optimizer.pt")) == [{}, {}]
    assert told(paused).startswith("starts from nothing, since it failed as soon as it had resumed")
    paused.idle(1)
    assert restart_after(paused, MISSING.format("optimizer.pt")) == [{"model.pt": "1"}] * 2


@pytest.mark.parametrize("error", ["RuntimeError: Connection reset by peer", MISSING.format("data/train.bin")])
def test_a_failure_that_is_not_about_its_first_save_does_not_cost_the_job_that_save(paused, error):
    paused.restart("ab")
    assert restart_after(paused, 'torch.load("model.pt")', error) == [{"model.pt": "1"}] * 2


def test_a_part_does_not_teach_the_next_attempt_that_one_file_is_a_save(paused):
    paused.restart("ab")
    for name in ("model.pt", "optimizer.pt"):
        paused.write("a", name, 2)
        paused.train(10)
    paused.write("a", "model.pt", 3)
    paused.train(10)
    assert paused.restart("ab")[0] == {"model.pt": "2", "optimizer.pt": "2"}


@pytest.mark.parametrize("name", ["val_logits.npy", "metrics.pkl", "eval/embeddings.pt", "export/net.onnx"])
def test_results_that_follow_a_first_save_leave_it_standing(paused, name):
    paused.write("a", name, "half", closes=False)
    paused.idle(1)
    assert paused.restart("cb", lost="a") == [{"model.pt": "1"}] * 2


@pytest.mark.parametrize(
    ("first", "second"), [("g.pt", "d.pt"), ("actor/net.pt", "critic/net.pt"), ("step-5/net.pt", "step-5/adam.pkl")]
)
def test_a_file_of_its_kind_or_in_its_own_folder_withdraws_a_first_save(job, first, second):
    job.write("a", first, 1)
    job.train(5, step=0.5)
    job.write("a", second, "half", closes=False)
    assert job.restart("ab") == [{}, {}]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("model_init.pt", "model_100.pt"),
        ("model_100.pt", "model_final.pt"),
        ("epoch=0-step=10.ckpt", "epoch=0-step=20-v1.ckpt"),
    ],
)
def test_a_second_save_under_another_name_leaves_the_first_standing(job, first, second):
    job.write("a", first, 1)
    job.train(5, step=0.5)
    job.write("a", second, "half", closes=False)
    assert job.restart("ab") == [{first: "1"}] * 2


@pytest.mark.parametrize("cut", [2, 3, 5])
@pytest.mark.parametrize("seconds", [0.3, 4])
def test_a_status_between_two_files_of_a_save_does_not_end_it(job, cut, seconds):
    for step in range(1, cut + 1):
        job.write("a", "status.txt", "saving the model")
        job.write("a", "model.pt", step)
        job.idle(2)
        job.write("a", "status.txt", "saving the optimizer")
        job.idle(seconds)
        if step < cut:
            job.write("a", "optimizer.pt", step)
            job.train(10, step=0.5)
    files = job.restart("cb", lost="a")[0]
    assert (files["model.pt"], files["optimizer.pt"]) == (str(cut - 1),) * 2


@pytest.mark.parametrize("trains", [True, False])
def test_a_slow_first_save_is_proven_by_the_start_of_the_second(job, trains):
    for name in WHOLE:
        job.write("a", name, "half", closes=False)
        job.idle(30, runs=True, step=2)
        job.write("a", name, 1)
    job.idle(20, trains=trains, runs=True, step=2)
    job.write("a", "model.pt", "half", closes=False)
    job.idle(5, runs=True, step=1)
    assert job.restart("cb", lost="a") == [WHOLE] * 2
