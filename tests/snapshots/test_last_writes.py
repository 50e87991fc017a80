"""The end of training may be unlike any save, and hours of other work may follow it."""

import pytest

from tests.snapshots.histories import PLACES, TRAINER, cut, saves, sharded, stop, whole

RESULTS = {f"out/eval/{task}.json": "score" for task in ("mmlu", "arc", "piqa")}


@pytest.fixture(params=["own", "shared-cwd"])
def job(cluster, request):
    job = cluster("abc", **PLACES[request.param])
    job.start("ab")
    return job


def run(job, seconds):
    job.idle(seconds, runs=True, step=seconds / 30)


def evaluate(job):
    for name, text in RESULTS.items():
        run(job, 900), job.write("a", name, text)
    run(job, 600)


@pytest.mark.parametrize("marker", [{}, {"out/train.done": ""}], ids=["results", "marker"])
def test_best_weights_with_no_optimizer_count_once_other_work_follows(job, marker):
    saves(job, 1, 2, 3), job.write("a", "out/model.pt", "best")
    job.write("a", *marker, "") if marker else evaluate(job)
    run(job, 90)
    assert job.restart("cb", lost="a") == {**whole(3), "out/model.pt": "best", **(marker or RESULTS)}


def test_the_last_writes_do_not_teach_that_a_save_needs_no_optimizer(job):
    saves(job, 1, 2, 3), job.write("a", "out/model.pt", "best"), job.write("a", "out/train.done", ""), run(job, 90)
    for _ in range(2):
        cut(job, 4), job.train(40, step=2)
        assert job.restart("ab")["out/model.pt"] == "best"


def test_a_last_update_of_a_note_holds_no_results_back(job):
    saves(job, 1, 2, 3, names=["out/ckpt.pt", "out/metrics.json"]), job.write("a", "out/metrics.json", "final")
    evaluate(job)
    assert job.restart("cb", lost="a") == {"out/ckpt.pt": "3", "out/metrics.json": "final", **RESULTS}


@pytest.mark.parametrize(("name", "after"), [("preds.json", 5), ("nccl_trace_rank_0", 600), ("error.json", 600)])
def test_a_job_that_hangs_between_two_files_has_not_ended(job, name, after):
    saves(job, 1, 2, 3), cut(job, 4), run(job, after), job.write("a", name, 1), run(job, 1800)
    assert whole(3).items() <= job.restart("ab").items()


def test_a_job_that_trains_on_after_a_failed_save_has_not_ended(job):
    saves(job, 1, 2, 3), cut(job, 4), job.train(900, step=30), job.write("a", "plot.json", 1), job.train(300, step=10)
    assert whole(3).items() <= job.restart("ab").items()


def test_a_marker_does_not_vouch_for_a_shard_that_has_not_come(job):
    sharded(job, "out/shard{rank}.pt", 1, 2, 3)
    cut(job, 4, "out/shard0.pt"), job.write("a", "train.done", ""), run(job, 600)
    assert job.restart("ab") == {"out/shard0.pt": "3", "out/shard1.pt": "3"}


def test_the_trainers_first_save_of_a_stage_with_other_files_counts(job):
    saves(job, 1, 2, 3, names=[name.replace("out/", "stage1/") for name in TRAINER])
    saves(job, 1, names=[name.replace("out/", "stage2/").replace("model.", "adapter_model.") for name in TRAINER])
    assert "stage2/checkpoint-100/adapter_model.bin" in job.restart("cb", lost="a")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["interrupted.pt", "ckpt_preempt.pt"])
def test_a_save_at_a_stop_may_have_a_name_of_its_own(job, name, count):
    for step in range(1, count + 1):
        job.train(6, step=0.25), job.write("a", f"step_{24 * step}.pt", step)
    job.train(2, step=0.25), job.write("a", name, "last"), stop(job)
    assert job.start("ab")[name] == "last"


def test_a_stop_that_breaks_off_the_last_file_of_a_save_is_no_save(job):
    for size in (1000, 1000, 1000, 500):
        job.train(60, step=5), job.write("a", "model.pkl", "x" * size + "."), job.idle(0.1)
    stop(job)
    assert len(job.start("ab")["model.pkl"]) == 1001
