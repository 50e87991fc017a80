"""Outputs that grow line by line, and the tables of metrics that look like them."""

import pytest

from raybootstrap.core.jobs.recovery import with_lost_time
from raybootstrap.onhost.checkpoints.restoring import HoldersAway
from tests.snapshots.test_lists import wait

ANSWERS = "out/answers.jsonl"


def answers(job, host, first, last, name=ANSWERS, pad=0):
    for n in range(first, last + 1):
        wait(job, 30)
        job.write(host, name, f'{{"id": {n}{" " * pad}}}\n', appends=True)


def lines(files, name=ANSWERS):
    return files.get(name, "").count("\n")


def test_a_host_that_comes_back_gets_the_newest_list(job):
    answers(job, "a", 1, 5)
    done = lines(job.restart("cb", lost="a")[0])
    job.reboot("a")
    answers(job, "c", done + 1, 30)
    assert lines(job.restart("ab", lost="c")[0]) >= 27, job.log[-1:]


def test_a_table_that_was_cut_as_it_was_rewritten_comes_back(job):
    for n in range(1, 21):
        wait(job, 30)
        job.write("a", "out/results.csv", "".join(f"{k},ok\n" for k in range(n)))
    wait(job, 30)
    job.write("a", "out/results.csv", "", closes=False)
    assert lines(job.restart("ac", lost="b")[0], "out/results.csv") >= 17, job.log[-1:]


def test_a_list_whose_tail_a_power_cut_zeroed_comes_back(job):
    answers(job, "a", 1, 20)
    job.fail(lost="a")
    job.reboot("a")
    path = job.folder("a") / ANSWERS
    path.write_text(path.read_text()[:-11] + "\0" * 11)
    zeros = job.start("ab")[0][ANSWERS].count("\0")
    assert zeros == 0


def test_a_table_of_metrics_does_not_make_training_safe(job):
    """It trains for 20 minutes and has not saved yet, so all of that is lost."""
    job.write("a", "out/config.json", "{}")
    for n in range(20):
        job.train(60, step=12)
        job.write("a", "out/progress.csv", f"{n},0.5\n", appends=True)
    age = job.now - job.safe.saved
    job.restart("cb", lost="a")
    lost = with_lost_time(job.attempts[:-1], job.attempts[-1].resumed_from)[0].seconds_lost
    assert age > 1100 and lost > 1100, (age, lost)


@pytest.mark.parametrize("weights", ["out/ppo_cartpole.zip", "out/unet.h5"])
def test_a_job_that_has_saved_does_not_start_from_its_metrics_alone(job, weights):
    for n in range(4):
        job.train(60, step=12)
        job.write("a", "out/progress.csv", f"{n}\n", appends=True)
    job.write("a", weights, "weights")
    job.train(20, step=1, copies=False)
    with pytest.raises(HoldersAway):
        job.restart("cb", lost="a")


@pytest.mark.parametrize("weights", ["out/net.pt", "out/G_{}00.pth"])
def test_a_training_log_keeps_its_newer_lines(job, weights):
    job.write("a", "out/config.json", "{}")
    job.write("a", "out/args.json", "{}")
    for n in range(1, 20):
        job.train(40, step=8)
        job.write("a", "out/progress.csv", f"{n},0.5\n", appends=True)
        job.write("a", "out/status.json", n)
        if n % 5 == 0:
            job.write("a", weights.format(n), n)
    job.train(8, step=1)
    assert lines(job.restart("ac", lost="b")[0], "out/progress.csv") == 19, job.log[-1:]


def test_a_list_with_no_room_for_its_copy_keeps_its_last_copy(job):
    job.write("a", "out/config.json", "{}")
    answers(job, "a", 1, 10, pad=200_000)
    job.disk_bytes["a"] = job.used("a") + 3_000_000
    answers(job, "a", 11, 18, pad=200_000)
    assert lines(job.restart("cb", lost="a")[0]) >= 8


@pytest.mark.parametrize("download", ["models/llama/pytorch_model.bin", "weights/sam_vit_h.pth"])
def test_answers_beside_a_downloaded_model(job, download):
    job.write("a", download, "weights")
    wait(job, 90)
    answers(job, "a", 1, 20)
    assert lines(job.restart("cb", lost="a")[0]) >= 17


@pytest.mark.parametrize("name", ["data/train.jsonl", "out/chat_history.jsonl", "out/glossary.jsonl"])
def test_generated_data_of_any_name(job, name):
    answers(job, "a", 1, 20, name)
    assert lines(job.restart("cb", lost="a")[0], name) >= 17


@pytest.mark.parametrize("form", ["out/images/{:05}.png", "out/part-{:05}.jsonl"])
def test_a_list_names_no_image_or_part_that_is_gone(job, form):
    for n in range(1, 41):
        wait(job, 3)
        job.write("ab"[n % 2], form.format(n), f"{n}\n")
        job.write("a", "out/done.txt", form.format(n) + "\n", appends=True)
    wait(job, 1)
    hosts = job.restart("ac", lost="b")
    assert set(hosts[0]["out/done.txt"].split()) - set().union(*hosts) == set()
