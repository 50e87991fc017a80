"""Jobs with several runs one after another, and scripts that write into their older saves."""

import pytest

from raybootstrap.core.checkpoints import resuming
from tests.snapshots.histories import stop
from tests.snapshots.scripts import CUT, save, train
from tests.snapshots.test_async_saves import STORAGES, begin, delete


def deepspeed(job, run, step, is_cut=False):
    """Rank 0 moves the pointer while rank 1 still writes."""
    train(job, 400)
    shard = f"{run}/global_step{step}/zero_pp_rank_{{}}_optim_states.pt"
    job.write("b", shard.format(1), CUT, closes=False), save(job, shard.format(0), step)
    job.write("a", f"{run}/latest", f"global_step{step}"), job.idle(3, runs=True, step=0.5)
    if not is_cut:
        job.write("b", shard.format(1), step)


def trainer(job, run, step):
    train(job, 400)
    for name in ("model.bin", "optimizer.pt"):
        save(job, f"{run}/checkpoint-{step}/{name}", step)
    job.write("a", f"{run}/checkpoint-{step}/trainer_state.json", step)


@STORAGES
@pytest.mark.parametrize("runs", [("sft", "dpo"), ("out/lr1", "out/lr5")], ids=str)
def test_each_runs_pointer_names_a_save_of_that_run(make_world, storage, runs):
    job = begin(make_world, storage)
    for step in (100, 200, 300, 400):
        deepspeed(job, runs[0], step)
    for step in (100, 200, 300, 400, 500, 600):
        deepspeed(job, runs[1], step, is_cut=step == 600)
    assert job.restart("ab")[0][f"{runs[1]}/latest"] == "global_step500"
    assert resuming.headline(job.restored.manifest) == f"{runs[1]}/global_step500"


def test_a_cut_save_leaves_no_pointer_though_an_earlier_run_has_its_step(make_world):
    job = begin(make_world, "local")
    for run, step in [("sft", 100), ("sft", 200), ("sft", 300), ("dpo", 100), ("dpo", 200), ("dpo", 300)]:
        deepspeed(job, run, step, is_cut=(run, step) == ("dpo", 300))
    assert job.restart("ab")[0]["dpo/latest"] == "global_step200"


@pytest.mark.parametrize("last", [500, 1500])
def test_a_conversion_of_old_saves_does_not_hold_up_the_next_run(make_world, last):
    job, steps = begin(make_world, "local"), range(500, 3001, 500)
    for step in steps:
        trainer(job, "sft", step)
    job.idle(20, runs=True, step=2)
    for step in sorted(steps, key=str):
        save(job, f"sft/checkpoint-{step}/fp32_model.bin", step)
    for step in range(500, last + 1, 500):
        trainer(job, "dpo", step)
    train(job)
    assert f"dpo/checkpoint-{last}/trainer_state.json" in job.restart("ab")[0], job.log


def test_slimming_old_saves_makes_no_cut_one_whole(make_world):
    job = begin(make_world, "local")
    for epoch in range(2, 13):
        train(job, 400)
        save(job, f"epoch_{epoch}/model.pt", epoch), save(job, f"epoch_{epoch}/optimizer.pt", epoch)
        job.idle(20, meets=True, step=2)
        if epoch < 12:
            job.write("a", f"epoch_{epoch}/trainer_state.json", epoch)
        if 6 < epoch < 12:
            save(job, f"epoch_{epoch - 5}/model.pt", "half"), delete(job, f"epoch_{epoch - 5}/optimizer.pt")
    found = job.restart("ab")[0]
    assert "epoch_11/trainer_state.json" in found and "epoch_12/model.pt" not in found


@pytest.mark.parametrize("extra", ["best/step-700/model.pt", "out/step-700/predictions.npy"])
def test_after_one_overlap_an_occasional_file_holds_up_no_save(make_world, extra):
    job = begin(make_world, "local")
    for step in range(100, 1001, 100):
        train(job), save(job, f"out/step-{step}/model.pt", step)
        if step == 400:
            job.write("a", "out/step-300/optim.pt", 300)
        save(job, f"out/step-{step}/optim.pt", step, is_cut=step == 300)
        if step == 700:
            save(job, extra, step)
    train(job)
    assert "out/step-1000/optim.pt" in job.restart("ab")[0]


@pytest.mark.parametrize("name, pointer", [("rank{rank}.pt", "{n}"), ("slot{slot}/rank{rank}.pt", "slot{slot}")])
def test_a_pointer_to_files_that_are_being_written_over_is_not_restored(make_world, name, pointer):
    job = begin(make_world, "local")
    for n in range(1, 7):
        train(job, 400)
        for rank in range(8 if n < 6 else 1):
            job.write("ab"[rank // 4], name.format(rank=rank, slot=n % 2), n)
        job.write("a", "latest", pointer.format(n=n, slot=n % 2)), job.idle(2, runs=True, step=0.5)
    assert job.restart("ab")[0]["latest"] == pointer.format(n=5, slot=1)


def test_a_cut_rewrite_of_a_save_from_before_a_rollback_does_not_bring_that_back(cluster):
    job = cluster("ab")
    job.start("ab")
    for step in range(100, 600, 100):
        deepspeed(job, "out", step)
    train(job), stop(job), job.write("a", "out/latest", "global_step200", by="user"), job.start("ab")
    deepspeed(job, "out", 300), deepspeed(job, "out", 400, is_cut=True), job.fail()
    assert job.start("ab")["out/latest"] == "global_step300", job.log
