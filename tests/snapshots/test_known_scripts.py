"""The saving code of well-known training scripts, as a sequence of writes. Each file holds its save's number."""

import os

import pytest

from tests.snapshots.scripts import save, train


@pytest.fixture
def job(job):
    job.has_optimizer = True
    return job


def evaluate(job, seconds=40):
    job.idle(seconds, meets=True, step=seconds / 8)


def restart(job, how):
    job.idle(0.6, runs=True, step=0.3)
    return job.restart("cb", **({"lost": "a"} if how == "lost" else {"has_exited": True}))[0]


both = pytest.mark.parametrize("how", ["lost", "crash"])


@both
@pytest.mark.parametrize("tmp", ["tmp.pth.tar", "last.pth.tar.tmp"])
def test_timm_once_its_ten_best_stop_changing(job, tmp, how):
    out = job.folder("a") / "out"
    for n in range(1, 16):
        train(job), evaluate(job)
        save(job, f"out/{tmp}", n)
        os.replace(out / tmp, out / "last.pth.tar")
        if n <= 10:
            os.link(out / "last.pth.tar", out / f"checkpoint-{n - 1}.pth.tar")
            (out / "model_best.pth.tar").unlink(missing_ok=True)
            os.link(out / "last.pth.tar", out / "model_best.pth.tar")
    train(job, 200)
    assert restart(job, how)["out/last.pth.tar"] == "15"


@both
@pytest.mark.parametrize("tmp", ["checkpoint.tmp", "tmp.pt", "last.pt.tmp", "ckpt.new", ".saving.pt"])
def test_one_temporary_name_and_a_pause_between_the_files(job, tmp, how):
    """The pause stands for gathering the optimizer's state."""
    out = job.folder("a") / "out"
    for n in (1, 2, 3):
        train(job)
        save(job, f"out/{tmp}", n), os.replace(out / tmp, out / "last.pt")
        job.idle(1, runs=True, step=0.3)
        if n < 3:
            save(job, f"out/{tmp}", n), os.replace(out / tmp, out / "optim.pt")
    job.write("a", f"out/{tmp}", "PK\3\4", closes=False)
    job.idle(1, runs=True, step=0.3)
    files = restart(job, how)
    assert (files.get("out/last.pt"), files.get("out/optim.pt")) == ("2", "2")


@both
def test_dino_keeps_a_copy_of_epoch_0(job, how):
    for n in (1, 2):
        train(job)
        save(job, "out/checkpoint.pth", n)
        if n == 1:
            save(job, "out/checkpoint0000.pth", n)
    train(job, 1200)
    assert restart(job, how)["out/checkpoint.pth"] == "2"


@both
def test_detr_keeps_the_evaluation_of_epoch_0(job, how):
    for n in (1, 2):
        train(job)
        save(job, "out/checkpoint.pth", n)
        evaluate(job, 120)
        for name in ("latest", "000") if n == 1 else ("latest",):
            save(job, f"out/eval/{name}.pth", n)
    train(job, 1200)
    assert restart(job, how)["out/checkpoint.pth"] == "2"


@both
def test_a_json_log_that_gets_one_line_after_each_evaluation(job, how):
    for n in (1, 2, 3):
        train(job)
        job.is_saving = True
        save(job, f"out/model_{n * 5000 - 1:07}.pth", n), job.write("a", "out/last_checkpoint", n)
        job.is_saving = False
        evaluate(job, 90)
        save(job, "out/inference/instances_predictions.pth", n)
        job.write("a", "out/inference/coco_instances_results.json", n)
        job.idle(20, runs=True, step=5)
        job.write("a", "out/metrics.json", "x\n", appends=True)
    train(job, 1200)
    assert restart(job, how)["out/last_checkpoint"] == "3"


@both
def test_lightning_save_last_in_the_first_epoch_that_does_not_improve(job, how):
    best = "c/epoch={0}-step={0}500.ckpt".format
    for n in (1, 2, 3, 4):
        train(job), evaluate(job)
        if n < 4:
            save(job, best(n), n)
            (job.folder("a") / best(n - 1)).unlink(missing_ok=True)
        save(job, "c/last.ckpt", n)
    train(job, 1200)
    assert restart(job, how)["c/last.ckpt"] == "4"


def test_pix2pix_crashes_between_its_first_two_networks(job):
    train(job)
    job.is_saving = True
    save(job, "c/latest_net_G.pth", 1)
    assert restart(job, "crash") == {}


@both
def test_keras_double_checkpoint(job, how):
    job.has_optimizer = False
    train(job)
    job.write("a", "b/latest.weights.h5", 1), job.write("a", "b/training_metadata.json", 1)
    train(job)
    job.write("a", "b/latest.weights.h5.bkp", 1), job.write("a", "b/training_metadata.json.bkp", 1)
    job.idle(1, runs=True, step=0.3)
    assert restart(job, how).get("b/latest.weights.h5") == "1"


@both
@pytest.mark.parametrize("run", ["run_dp0.1", "run"])
def test_ep_in_a_run_that_is_named_for_its_dropout(job, run, how):
    job.has_optimizer = False
    for n in (1, 2, 3, 4):
        train(job)
        save(job, f"{run}/ckpt_ep{n}_rank0.pt", n)
        if n < 4:
            job.idle(1, runs=True, step=0.3)
            save(job, f"{run}/ckpt_ep{n}_rank1.pt", n, "b")
    files = restart(job, how)
    assert (files.get(f"{run}/ckpt_ep3_rank1.pt"), files.get(f"{run}/ckpt_ep4_rank0.pt")) == ("3", None)


@both
def test_an_early_first_save_that_a_thread_writes(job, how):
    job.train(20, step=0.5)
    save(job, "out/model.pt", 1)
    job.train(20, step=0.5)
    job.write("a", "out/optim.pt", "PK\3\4", closes=False)
    job.train(2, step=0.5)
    assert restart(job, how) == {}


@both
def test_detectron2_with_its_metrics_written_all_the_time(job, how):
    def train_and_log(seconds):
        for _ in range(seconds // 20):
            job.train(20, step=4)
            job.write("a", "out/metrics.json", "{}\n", appends=True, closes=False)

    for n in (1, 2, 3):
        train_and_log(300)
        save(job, f"out/model_{n * 5000 - 1:07}.pth", n), job.write("a", "out/last_checkpoint", n)
        evaluate(job, 90)
        save(job, "out/inference/instances_predictions.pth", n)
        job.write("a", "out/inference/coco_instances_results.json", n)
        job.idle(20, runs=True, step=5)
    train_and_log(200)
    assert restart(job, how)["out/last_checkpoint"] == "3"


@both
def test_detectron2_evaluates_only_in_the_first_save_after_a_resume(job, how):
    for n in (1, 2, 3):
        train(job)
        save(job, f"out/model_{n * 5000 - 1:07}.pth", n), job.write("a", "out/last_checkpoint", n)
        if n == 1:
            train(job, 60), job.restart("ab", has_exited=True)
        if n == 2:
            evaluate(job, 90), save(job, "out/inference/instances_predictions.pth", n)
    train(job, 200)
    assert restart(job, how)["out/last_checkpoint"] == "3"


@pytest.mark.parametrize("lacking", ["optim.pt", "ema.pt", "rng_rank0.pt"])
def test_a_save_waits_for_what_goes_with_its_last_checkpoint(job, lacking):
    for n in (1, 2, 3):
        train(job)
        for name in ("last.pt", lacking) if n < 3 else ("last.pt",):
            save(job, name, n)
    train(job, 200)
    assert restart(job, "lost") == {"last.pt": "2", lacking: "2"}


def test_a_model_that_is_saved_beside_the_checkpoint_only_while_it_improves(job):
    for n in (1, 2, 3):
        train(job), evaluate(job), save(job, "checkpoint.pt", n)
        if n < 3:
            save(job, "model.pt", n)
    train(job, 60)
    assert restart(job, "lost") == {"checkpoint.pt": "3", "model.pt": "2"}


def test_a_crash_between_two_uses_of_the_first_files_draft(job):
    out = job.folder("a")
    for n in (1, 2):
        train(job)
        for name in ("last.pt", "optim.pt") if n == 1 else ("last.pt",):
            save(job, "last.pt.tmp", n), os.replace(out / "last.pt.tmp", out / name)
            job.idle(1, runs=True, step=0.3)
    assert restart(job, "crash") == {"last.pt": "1", "optim.pt": "1"}
