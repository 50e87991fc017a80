"""Lists of finished work, and outputs that are written line by line."""

import pytest


def wait(job, seconds, **how):
    job.idle(seconds, runs=True, step=max(0.5, seconds / 2), **how)


def answer(job, n):
    wait(job, 30)
    job.write("a", "out/answers.jsonl", f'{{"id": {n}}}\n', appends=True)


def test_answers_on_a_healthy_host_outlive_a_few_error_dumps(job):
    for n in range(101, 121):
        answer(job, n)
        if n in (103, 107, 111):
            job.write("a", f"out/failed/{n}.json", "{}")
    wait(job, 5)
    assert job.restart("ac", lost="b")[0]["out/answers.jsonl"].count("\n") == 20


def test_a_job_whose_only_output_is_jsonl_outlives_its_host(job):
    for n in range(101, 141):
        answer(job, n)
    assert job.restart("cb", lost="a")[0]["out/answers.jsonl"].count("\n") >= 38


def test_a_job_whose_only_output_is_jsonl_keeps_every_line_on_a_healthy_host(job):
    for n in range(101, 141):
        answer(job, n)
    assert not job.guard.ledger.current.digest, "Or a job that fails in the same way would seem to get further."
    assert job.restart("ac", lost="b")[0]["out/answers.jsonl"].count("\n") == 40


def test_a_training_log_keeps_its_newer_lines(job):
    for n in range(1, 15):
        wait(job, 20, trains=True)
        job.write("a", "out/train.csv", f"{n}00,0.5\n", appends=True)
        if n % 3 == 0:
            job.write("a", f"out/epoch_{n // 3}.pth", n)
    assert job.restart("ac", lost="b")[0]["out/train.csv"].count("\n") == 14


PART = ["out/part-{:05}.parquet"]
CASES = {
    "control": (PART, "done.txt", ""),
    "log in its name": (PART, "processed_log.csv", ""),
    "dot log": (PART, "processed.log", ""),
    "downloaded model": (PART, "done.txt", "encoder/pytorch_model.bin"),
    "two tensors": (["out/feats_{}.pt", "out/labels_{}.pt"], "done.txt", ""),
    "checkpoint folder": (["out/checkpoint-500/pred_{}.pkl"], "done.txt", ""),
}


@pytest.mark.parametrize("case", CASES)
def test_a_list_names_no_result_that_is_gone(job, case):
    forms, done, download = CASES[case]
    if download:
        job.write("a", download, "weights")
        wait(job, 90)
    for n in range(1, 31):
        wait(job, 8 if len(forms) > 1 else 2)
        for form in forms:
            job.write("a", form.format(n), n)
        job.write("a", f"out/{done}", forms[0].format(n) + "\n", appends=True)
    wait(job, 1)
    files = job.restart("ac", lost="b")[0]
    gone = sorted(set(files.get(f"out/{done}", "").split()) - set(files))
    assert not gone, (len(gone), gone[-3:])


def test_a_rewritten_table_of_statuses(job):
    for n in range(1, 31):
        wait(job, 2)
        job.write("a", PART[0].format(n), n)
        job.write("a", "out/manifest.csv", "".join(f"{PART[0].format(k)},{int(k <= n)}\n" for k in range(1, 51)))
    wait(job, 1)
    files = job.restart("ac", lost="b")[0]
    done = [line[:-2] for line in files.get("out/manifest.csv", "").split() if line.endswith(",1")]
    assert [name for name in done if name not in files] == []


@pytest.mark.parametrize(("ranks", "lost"), [("cb", "a"), ("ac", "b")])
def test_copies_lag(job, ranks, lost):
    for n in range(1, 41):
        wait(job, 3, copies=n < 33)
        job.write("ab"[n % 2], PART[0].format(n), n)
        job.write("a", "out/done.txt", PART[0].format(n) + "\n", appends=True)
    hosts = job.restart(ranks, lost=lost)
    assert set(hosts[0]["out/done.txt"].split()) - set().union(*hosts) == set()
