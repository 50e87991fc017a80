"""Files that come late in a save, or only with the later saves of a run."""

import pytest

from tests.snapshots.histories import PAIR, saves, whole


@pytest.mark.parametrize("note", ["meta.json", "resume.json", "training_info.json", "checkpoint.json"])
def test_a_save_waits_for_the_note_that_follows_each_evaluation(cluster, note):
    job = cluster("abc")
    job.start("ab")
    for number in (1, 2, 3, 4, 5):
        job.train(300, step=30), [job.write("a", name, number) for name in PAIR]
        job.idle(45 if number < 5 else 20, meets=True, step=2)
        if number < 5:
            job.write("a", f"out/{note}", number), job.train(6, step=1)
    assert job.restart("cb", lost="a") == {**whole(4), f"out/{note}": "4"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["out/optimizer.pt", "out/model.pt"], ["out/optimizer.pt", "out/adapter.pt"]),
        (["out/model.pt", "out/optimizer_warmup.pt"], ["out/model.pt", "out/optimizer_finetune.pt"]),
    ],
    ids=["adapter", "optimizer"],
)
def test_a_second_phase_that_renames_one_file_is_not_mixed(cluster, before, after):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2, 3, names=before), saves(job, *range(4, 15), names=after)
    job.train(400, step=40), job.write("a", after[0], 15), job.idle(8, step=1)
    files = job.restart("cb", lost="a")
    assert [files[name] for name in after] == ["14", "14"]


LATE = {
    "ema": [*PAIR, "out/ema.pt"],
    "discriminator": ["out/generator.pt", "out/discriminator.pt"],
    "numbered": ["out/G_{}00.pth", "out/D_{}00.pth"],
}


def cut_before_the_last_file(job, names, pause):
    job.train(400, step=40), [job.write("a", name.format(15), 15) for name in names[:-1]]
    job.idle(8, step=1, runs=True) if pause == "8s" else job.idle(2, step=0.2, meets=True)
    return job.restart("cb", lost="a")


@pytest.mark.parametrize("pause", ["8s", "2s-of-collectives"])
@pytest.mark.parametrize("names", LATE.values(), ids=LATE)
def test_weights_that_joined_after_a_warm_up_are_waited_for(cluster, names, pause):
    job = cluster("abc")
    job.start("ab"), saves(job, 2, 3, names=names[:-1]), saves(job, *range(4, 15), names=names)
    assert "15" not in cut_before_the_last_file(job, names, pause).values()


def test_a_numbered_save_waits_for_the_note_that_follows_each_evaluation(cluster):
    job = cluster("abc")
    job.start("ab")
    for number in (2, 3, 4, 5):
        job.train(300, step=30), job.write("a", f"out/step_{number}00/model.pt", number)
        job.idle(45 if number < 5 else 20, meets=True, step=2)
        if number < 5:
            job.write("a", f"out/step_{number}00/meta.json", number), job.train(6, step=1)
    assert "out/step_500/model.pt" not in job.restart("cb", lost="a")


@pytest.mark.parametrize("base", ["model.h5", "checkpoint.pkl"])
def test_a_model_that_is_saved_among_a_trackers_logs_is_restored(cluster, base):
    job, name = cluster("abc"), f"wandb/run-20250101_120000-k3x9/files/{base}"
    job.start("ab"), saves(job, 1, 2, 3, names=[name])
    assert job.restart("cb", lost="a") == {name: "3"}
