"""A job with `--cwd`, in whose folder another job runs."""

import os
import random
import subprocess
import sys

import pytest

from raybootstrap.core.findings import Failure
from raybootstrap.core.names import JOB_VARIABLE
from raybootstrap.onhost.checkpoints import scanning
from raybootstrap.onhost.checkpoints.job_processes import JobProcesses, write_counter
from raybootstrap.onhost.checkpoints.restoring import CannotResume
from tests.snapshots.test_saves import both, shards


@pytest.fixture
def job(make_world):
    world = make_world(cwd="/project")
    world.start("ab")
    return world


def save(job, step, where="runs/mine"):
    shards(job, step, f"{where}/step-{step}")
    job.train(10)


def test_what_the_user_edits_is_not_copied(job):
    save(job, 10)
    job.write("a", "train.py", "edited", by="user")
    job.train(10)
    assert "train.py" not in job.restart("ab")[1]


def test_a_job_that_writes_nothing_costs_no_snapshot(job):
    save(job, 10)
    job.other_job = "shell-2"
    save(job, 20)
    assert not job.guard.warnings
    assert job.restart("ac", lost="b")[1] == {**both(20, "runs/mine/step-20"), "runs/mine/step-10/shard1.pth.tar": "10"}


@pytest.mark.parametrize("is_still_there", [True, False])
@pytest.mark.parametrize("name", ["theirs.pt", "runs/theirs/step-5/shard0.pth.tar", "results.json"])
def test_the_other_jobs_files_are_neither_copied_nor_taken_back_in_time(job, name, is_still_there):
    job.other_job = "job-2"
    job.write("a", name, 1, by_other=True)
    job.train(10)
    save(job, 10)
    job.write("a", name, 2, by_other=True)
    job.train(10)
    job.other_job = "job-2" if is_still_there else None
    job.train(5)
    shards(job, 20, "runs/mine/step-20", hosts="a")
    assert job.restart("ac", lost="b") == [{**both(10, "runs/mine/step-10"), name: "2"}, both(10, "runs/mine/step-10")]
    assert list(job.set_aside("a")) == ["runs/mine/step-20/shard0.pth.tar"]


def test_weights_that_may_be_either_jobs_are_warned_of_and_never_put_back(job):
    job.other_job = "job-2"
    for step in (10, 20):
        job.write("a", "runs/theirs/ckpt.pt", step, by_other=True)
        shards(job, step, f"runs/mine/step-{step}", hosts="ab" if step == 10 else "a")
        job.train(10)
    assert "job-2 has run in the same folder" in job.guard.warnings[0]
    before = job.read("a")
    with pytest.raises(CannotResume, match="--checkpoints"):
        job.restart("ac", lost="b")
    assert job.read("a") == before


def test_a_later_save_settles_the_doubt(job):
    job.other_job = "job-2"
    job.write("a", "runs/theirs/ckpt.pt", 10, by_other=True)
    for step in (10, 20, 30, 40, 50, 60):
        save(job, step)
    assert not job.guard.warnings
    first, second = job.restart("ac", lost="b")
    assert first["runs/theirs/ckpt.pt"] == "10"
    assert both(60, "runs/mine/step-60").items() <= second.items()


@pytest.mark.parametrize("closes", [True, False])
def test_two_jobs_that_save_to_one_file_are_never_resumed_from_it(job, closes):
    job.write("a", "ckpt.pt", 10)
    job.train(10)
    job.other_job = "job-2"
    job.write("a", "ckpt.pt", 99, by_other=True, closes=closes)
    job.train(2)
    with pytest.raises(CannotResume, match=r"ckpt\.pt may be either job's"):
        job.restart("ab")


def theirs_in_doubt(job, name, text):
    """Both jobs write in one moment, and so much that the file could be either's."""
    job.write("a", "train.log", "step 1 loss 0.123456\n", appends=True)
    job.write("a", name, text, by_other=True)


@pytest.mark.parametrize("lost", ["", "b"])
def test_a_small_file_in_doubt_that_changes_before_the_restart_voids_no_snapshot(job, lost):
    job.other_job = "eval-2"
    theirs_in_doubt(job, "eval/results.json", "old")
    job.train(10)
    for step in (10, 20):
        save(job, step)
    shards(job, 30, "runs/mine/step-30", hosts="a")
    job.fail(lost)
    job.write("a", "eval/results.json", "new", by_other=True)
    first, second = job.start("ac" if lost else "ab")
    assert first["eval/results.json"] == "new" and "runs/mine/step-30/shard0.pth.tar" not in first
    assert both(20, "runs/mine/step-20").items() <= second.items()


def test_small_files_in_doubt_stay_as_they_are_unless_they_come_with_a_save(job):
    job.other_job = "eval-2"
    theirs_in_doubt(job, "eval/results.json", "old")
    job.train(10)
    for step in (10, 20):
        job.write("a", "eval.log", "0123456789\n", appends=True, by_other=True)
        job.write("a", "meta.json", step)
        job.write("b", "model.pt", str(step) * 50)
        job.write("a", "optimizer.pt", str(step) * 50)
        job.train(10)
    theirs_in_doubt(job, "eval/results.json", "new")
    theirs_in_doubt(job, "eval/scores.json", "1")
    job.write("a", "meta.json", 30)
    job.train(0.3)
    first = job.restart("ac", lost="b")[0]
    assert [first[name] for name in ("eval/results.json", "eval/scores.json", "meta.json")] == ["new", "1", "20"]


def test_own_weights_in_doubt_beside_the_other_jobs_are_still_protected(job):
    job.other_job = "sweep-2"
    job.write("a", "checkpoints/run1.pt", 1, by_other=True)
    job.train(10)
    for step in (10, 20):
        job.write("a", "checkpoints/run1.pt", 1000 + step, by_other=True)
        job.write("a", "checkpoints/run2.pt", step)
        job.train(40)
    assert job.restart("cb", lost="a")[0] == {"checkpoints/run2.pt": "20"}


@pytest.mark.parametrize("has_come_before", [True, False])
def test_what_the_other_job_makes_while_this_one_waits_stays(job, has_come_before):
    job.other_job = "sweep-2" if has_come_before else None
    for step in (10, 20):
        save(job, step)
    job.fail("b")
    job.other_job, name = "sweep-2", "runs/theirs/checkpoint-5/model.safetensors"
    job.write("a", name, 5, by_other=True)
    (made_for_its_next_save := job.folder("a") / "runs/theirs/checkpoint-10").mkdir()
    first, second = job.start("ac")
    assert first[name] == "5" and made_for_its_next_save.exists()
    assert both(20, "runs/mine/step-20").items() <= second.items()


@pytest.mark.parametrize("is_before_the_failure", [True, False])
def test_the_other_jobs_pointer_to_its_latest_save_is_its_own(job, is_before_the_failure):
    job.other_job = "job-2"
    for step in (10, 20):
        shards(job, step, f"mine/step-{step}")
        job.train(2)
        job.write("a", f"theirs/global_step{step}/model_states.pt", "x" * 5000, by_other=True)
        theirs_in_doubt(job, "theirs/latest", step)
        job.train(20)
    if not is_before_the_failure:
        job.fail("b")
    theirs_in_doubt(job, "theirs/latest", 30)
    first, second = job.restart("ac", lost="b") if is_before_the_failure else job.start("ac")
    assert first["theirs/latest"] == "30" and both(20, "mine/step-20").items() <= second.items()


def test_its_link_its_notes_and_its_unlabelled_steps_go_back_with_its_save(job):
    def begin_a_save(step):
        job.write("a", "eval.log", "0123456789\n", appends=True, by_other=True)
        job.write("a", "mine/meta.json", step)
        job.idle(7)
        job.write("a", f"mine/ckpt_{step}_rank0.pt", step)
        (job.folder("a") / "mine/latest").unlink(missing_ok=True)
        (job.folder("a") / "mine/latest").symlink_to(f"ckpt_{step}_rank0.pt")

    job.other_job = "eval-2"
    for step in (100, 200, 300):
        begin_a_save(step)
        job.write("b", f"mine/ckpt_{step}_rank1.pt", step)
        job.train(40)
    begin_a_save(400)
    for files in job.restart("ac", lost="b"):
        assert (files["mine/meta.json"], files["mine/latest"]) == ("300", "-> ckpt_300_rank0.pt")
        assert "mine/ckpt_400_rank0.pt" not in files


def test_weights_in_doubt_never_replace_the_other_jobs_on_another_host(job):
    job.other_job = "job-2"
    job.write("a", "theirs/ckpt.pt", 10, by_other=True)
    job.write("a", "mine/model.pt", 10)
    job.train(10)
    job.write("b", "theirs/ckpt.pt", "newer", by_other=True)
    job.train(10)
    with pytest.raises(CannotResume):
        job.restart("ab")
    assert job.read("b")["theirs/ckpt.pt"] == "newer"


@pytest.mark.parametrize("seed", range(12))
def test_two_runs_of_one_script_side_by_side(make_world, seed):
    """Either the job gets one of its own saves and the other's files stay, or nothing is touched."""
    dice, job = random.Random(seed), make_world(cwd="/project")
    layout = dice.choice(["{run}/step-{step}", "runs/{run}", "runs/{run}/checkpoint-{step}"])
    job.other_job, theirs, steps = "job-2", {}, []
    job.start("ab")
    for step in range(10, dice.randrange(30, 90), 10):
        name = f"{layout.format(run='theirs', step=step)}/shard0.pth.tar"
        theirs[name] = str(1000 + step)
        job.write("a", name, theirs[name], by_other=True)
        job.train(dice.choice([0, 0.1, 4, 7]))
        shards(job, step, layout.format(run="mine", step=step))
        steps.append(step)
        job.train(12)
    was_warned = bool(job.guard.warnings)
    try:
        first, second = job.restart("ac", lost="b")
    except CannotResume:
        assert was_warned and theirs.items() <= job.read("a").items()
        return
    assert theirs.items() <= first.items()
    newest = both(steps[-1], layout.format(run="mine", step=steps[-1]))
    assert newest.items() <= first.items() and newest.items() <= second.items()


def test_a_folder_that_is_too_large_to_watch_is_refused(make_world, monkeypatch):
    monkeypatch.setattr(scanning, "MOST_BORROWED_FILES", 3)
    job = make_world(cwd="/project")
    for number in range(5):
        job.write("a", f"data/{number}/sample", "")
    with pytest.raises(Failure) as refused:
        job.start("ab")
    assert refused.value.findings[0].code == scanning.TOO_MANY_FILES


def test_linux_shows_which_job_has_written_and_how_much(tmp_path):
    script = "import sys; file = open(sys.argv[1], 'wb'); file.write(bytes(int(sys.argv[2]))); print(); input()"

    def start(job, size):
        command, env = [sys.executable, "-uBc", script, job, str(size)], {**os.environ, JOB_VARIABLE: job}
        process = subprocess.Popen(command, env=env, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    with start("mine", 0) as mine, start("theirs", 1 << 20) as theirs:
        processes = JobProcesses("mine", "host")
        processes.refresh()
        counter = write_counter(str(tmp_path))
        others = processes.other_jobs_in(str(tmp_path))
        written = {**processes.bytes_written(counter), **processes.bytes_written(counter, others)}
        opened = processes.open_for_writing(others)
        for process in (mine, theirs):
            process.communicate(b"\n")
    assert others == {"theirs"} and written[mine.pid] < 1 << 20 <= written[theirs.pid]
    assert str(tmp_path / "theirs") in opened and str(tmp_path / "mine") not in opened
