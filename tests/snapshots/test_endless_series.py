"""Numbered results and downloads that never pause, and long saves that look like them."""

import shutil

import pytest

# How an archive begins, whatever its name.
HALF = "PK\3\4"
FORMS = ["out/part-{:06}.tar", "out/part-{}.parquet", "{:05}.tar", "emb/batch_{}.npy"]


def write_slowly(job, name, text="whole", seconds=20, host="a", trains=True):
    job.write(host, name, "half", closes=False)
    job.idle(seconds, trains=trains, runs=True, step=1)
    job.write(host, name, text)


def write_results(job, form, numbers, has_progress=True, **how):
    for number in numbers:
        write_slowly(job, form.format(number), **how)
        if has_progress:
            job.write("a", "progress.json", number)
    job.write("a", form.format(numbers[-1] + 1), HALF, closes=False)
    job.idle(10, trains=how.get("trains", True), runs=True, step=1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("has_progress", "trains"), [(True, True), (True, False), (False, True)])
def test_a_job_that_always_has_a_result_open_resumes_after_the_last_finished(job, form, has_progress, trains):
    for numbers, hosts, lost in ((range(8), "ab", ""), (range(8, 16), "cb", "a")):
        write_results(job, form, numbers, has_progress, trains=trains)
        assert not job.guard.warnings
        expected = {form.format(number): "whole" for number in range(numbers[-1] + 1)}
        expected.update({"progress.json": str(numbers[-1])} if has_progress else {})
        assert job.restart(hosts, lost=lost)[0] == expected


def test_every_rank_gets_its_results_back(job):
    for number in range(8):
        job.write("b", f"out/rank1-part-{number}.tar", "half", closes=False)
        write_slowly(job, f"out/rank0-part-{number}.tar")
        job.write("b", f"out/rank1-part-{number}.tar", "whole")
    job.write("b", "out/rank1-part-8.tar", "half", closes=False)
    job.train(10, step=1)
    expected = {f"out/rank{rank}-part-{number}.tar": "whole" for rank in (0, 1) for number in range(8)}
    assert job.restart("ac", lost="b") == [expected] * 2


def test_progress_never_comes_back_without_the_results_that_it_counts(job):
    write_results(job, FORMS[0], range(8))
    job.write("a", FORMS[0].format(8), "whole")
    job.write("a", "progress.json", 8)
    job.train(10, step=1, copies=False)
    files = job.restart("cb", lost="a")[0]
    assert files["progress.json"] == "7" and len(files) == 9


@pytest.mark.parametrize("form", ["data/chunk{:05}.bin", "tokens/{:05}.npy"])
@pytest.mark.parametrize(("evicts", "files_a_save"), [(False, 40), pytest.param(True, 160, marks=pytest.mark.long)])
def test_endless_downloads_hold_up_no_checkpoint(job, form, evicts, files_a_save):
    for step in range(1, 4):
        job.write("a", "out/model.pt", step)
        job.write("b", "out/optim.pt", step)
        for number in range(step * files_a_save, (step + 1) * files_a_save):
            job.write("a", form.format(number), "downloaded")
            if evicts:
                (job.folder("a") / form.format(number - 5)).unlink(missing_ok=True)
            job.train(0.25)
    job.write("a", "out/model.pt", 4)
    job.train(1)
    for files in job.restart("cb", lost="a"):
        assert (files["out/model.pt"], files["out/optim.pt"]) == ("3", "3")


def test_a_result_that_is_always_open_holds_up_no_checkpoint(job):
    for number in range(12):
        write_slowly(job, FORMS[0].format(number))
        if number % 4 == 2:
            job.write("a", "model.pt", number)
    assert job.restart("cb", lost="a")[1]["model.pt"] == "10"


@pytest.mark.parametrize("form", ["out/part-{piece}.bin", "out/w{piece}.npy", "out/{step}/part-{piece}.bin"])
@pytest.mark.parametrize(("weights", "deletes"), [("", False), ("", True), ("first", False), ("last", True)])
def test_the_pieces_of_a_long_save_are_never_mixed(job, form, weights, deletes):
    def save(step, pieces):
        if deletes:
            shutil.rmtree(job.folder("a") / "out", ignore_errors=True)
            job.idle(1)
        if weights == "first":
            job.write("a", "model.pt", step)
        for piece in range(pieces):
            write_slowly(job, form.format(step=step, piece=piece), step, seconds=12, trains=False)
        if weights == "last" and pieces == 6:
            job.write("a", "model.pt", step)

    save(100, pieces=6)
    job.train(120, step=1)
    save(200, pieces=5)
    job.write("a", form.format(step=200, piece=5), "half", closes=False)
    job.idle(10, runs=True, step=1)
    expected = {form.format(step=100, piece=piece): "100" for piece in range(6)}
    assert job.restart("cb", lost="a") == [{**expected, **({"model.pt": "100"} if weights else {})}] * 2


@pytest.mark.parametrize(("form", "seconds"), [("out/w{}.npy", 12), ("out/part-{}.bin", 70)])
def test_a_cut_first_save_of_a_silent_script_is_not_taken_for_results(job, form, seconds):
    job.idle(900, runs=True, step=30)
    for piece in range(2, 8):
        write_slowly(job, form.format(piece), seconds=seconds, trains=False)
    job.write("a", form.format(8), HALF, closes=False)
    job.idle(10, runs=True, step=1)
    assert job.restart("cb", lost="a") == [{}, {}]


def test_results_after_a_slow_start_get_snapshots_once_they_have_come_for_as_long(job):
    job.idle(120, runs=True, step=30)
    write_results(job, FORMS[0], range(8), trains=False)
    assert len(job.restart("cb", lost="a")[0]) == 9
