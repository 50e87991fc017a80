"""Saves that a script rewrites, or finishes after an evaluation. Each file holds its save's number."""

import os

import pytest

from tests.snapshots.scripts import STORAGE, save, train


@pytest.fixture
def start(make_world):
    def begin(has_optimizer=True, **options):
        job = make_world(**options)
        job.has_optimizer = has_optimizer
        job.start("ab")
        return job

    return begin


@pytest.mark.parametrize("lost", ["", "a"])
@pytest.mark.parametrize("storage", STORAGE)
def test_a_second_save_in_one_epochs_folder_is_cut(start, storage, lost):
    job = start(**STORAGE[storage])
    train(job), save(job, "out/epoch_0/model.pt", 1)
    train(job), save(job, "out/epoch_0/model.pt", 2, is_cut=True)
    assert job.restart("cb", lost=lost, has_exited=not lost)[0] == {"out/epoch_0/model.pt": "1"}


@pytest.mark.parametrize("keeps_one", [False, True])
@pytest.mark.parametrize("storage", STORAGE)
def test_mmengine_writes_its_epoch_again_after_a_new_best(start, storage, keeps_one):
    job = start(**STORAGE[storage])
    for n in (1, 2, 3):
        train(job)
        if keeps_one and n > 1:
            (job.folder("a") / f"w/epoch_{n - 1}.pth").unlink()
        save(job, f"w/epoch_{n}.pth", n), job.write("a", "w/last_checkpoint", n)
        job.idle(90, meets=True, step=2)
        if n != 2:
            save(job, f"w/best_mAP_epoch_{n}.pth", n), save(job, f"w/epoch_{n}.pth", n, is_cut=n == 3)
    assert job.restart("cb", lost="a")[0].get("w/epoch_3.pth") == "3", job.log


@pytest.mark.parametrize(("has_optimizer", "evaluation"), [(False, 45), (True, 400)])
@pytest.mark.parametrize(
    ("first", "second"),
    [("latest.pt", "training_state.pt"), ("checkpoint.pt", "opt.pt"), ("policy.pkl", "reward_model.pkl")],
)
def test_a_part_that_follows_the_evaluation_is_no_extra(start, first, second, has_optimizer, evaluation):
    job = start(has_optimizer)
    for n in (1, 2, 3, 4):
        train(job, 1800), save(job, f"out/{first}", n)
        job.idle(evaluation, meets=True, step=2)
        if n < 4:
            save(job, f"out/{second}", n)
    assert job.restart("cb", lost="a")[0] == {f"out/{first}": "3", f"out/{second}": "3"}


@pytest.mark.parametrize("draft", ["tmp.pt", "ckpt.tmp", ".tmp_ckpt.pt"])
def test_one_draft_name_with_an_evaluation_between(start, draft):
    job = start(has_optimizer=False)
    out = job.folder("a") / "out"
    for n in (1, 2, 3, 4):
        train(job, 120), save(job, f"out/{draft}", n), os.replace(out / draft, out / "model.pt")
        job.idle(45, meets=True, step=2)
        if n < 4:
            save(job, f"out/{draft}", n), os.replace(out / draft, out / "optim.pt")
    assert job.restart("cb", lost="a")[0] == {"out/model.pt": "3", "out/optim.pt": "3"}


@pytest.mark.parametrize("saves", [1, 2, 5])
@pytest.mark.parametrize("folder", ["out/round_{}", "out/ckpt{}", "out/{}", "out/ep{}", "out/save_{}", "out/{}00"])
def test_a_folder_for_each_save_whose_settings_come_first(start, folder, saves):
    job = start()
    for n in range(1, saves + 2):
        train(job), job.write("a", f"{folder.format(n)}/config.json", n)
        job.idle(4, runs=True, step=0.3)
        save(job, f"{folder.format(n)}/model.pt", n, is_cut=n > saves)
    files = job.restart("cb", lost="a")[0]
    assert max(map(int, files.values())) == saves, files


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("note", ["progress.json", "epoch.txt"])
def test_the_epochs_note_follows_the_validation(start, note, storage):
    job = start(**STORAGE[storage])
    for n in (1, 2, 3, 4):
        train(job), save(job, "out/model.pt", n)
        job.idle(20, meets=True, step=1)
        if n < 4:
            job.write("a", f"out/{note}", n)
    assert job.restart("cb", lost="a")[0] == {"out/model.pt": "3", f"out/{note}": "3"}


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("left", ["", '{"population": [1,'])
def test_numbered_json_is_cut(start, storage, left):
    job = start(False, **STORAGE[storage])
    for n in (1, 2, 3):
        train(job), job.write("a", f"out/gen_{n}.json", f'{{"population": [{n}, 2, 3, 4, 5]}}')
    train(job), job.write("a", "out/gen_4.json", left, closes=False)
    job.idle(1, runs=True, step=0.3)
    assert "out/gen_4.json" not in job.restart("cb", lost="a")[0]


@pytest.mark.parametrize("draft", ["tmp.pt", "ckpt.new"])
def test_the_draft_of_a_second_save_is_no_part_of_the_first(start, draft):
    job = start(has_optimizer=False)
    train(job), save(job, draft, 1), os.replace(job.folder("a") / draft, job.folder("a") / "model.pt")
    train(job), save(job, draft, 2, is_cut=True)
    assert job.restart("cb", lost="a")[0] == {"model.pt": "1"}


@pytest.mark.parametrize("saves", [2, 3, 4])
@pytest.mark.parametrize("has_optimizer", [False, True])
@pytest.mark.parametrize("name", ["out/ckpt_{}/{}.pt", "out/{1}_{0}.pt"])
@pytest.mark.parametrize("has_a_pointer", [False, True])
def test_two_slots_that_are_used_in_turn(start, has_a_pointer, name, has_optimizer, saves):
    job = start(has_optimizer)
    for n in range(1, saves + 2):
        train(job, 600)
        for part in ("model", "optim"):
            save(job, name.format("ab"[n % 2], part), n, is_cut=(n, part) == (saves + 1, "optim"))
        if has_a_pointer and n <= saves:
            job.write("a", "out/latest.txt", n)
    files = job.restart("cb", lost="a")[0]
    assert files.pop("out/latest.txt", None) == (str(saves) if has_a_pointer else None)
    assert sorted(files.values()) == [str(saves - 1)] * 2 + [str(saves)] * 2


@pytest.mark.parametrize(("has_optimizer", "evaluation"), [(False, 45), (True, 400)])
def test_two_models_named_a_and_b_are_no_slots(start, has_optimizer, evaluation):
    job = start(has_optimizer)
    for n in (1, 2, 3, 4):
        train(job, 600), save(job, "out/net_G_A.pth", n)
        job.idle(evaluation, meets=True, step=4)
        if n < 4:
            save(job, "out/net_G_B.pth", n)
    assert list(job.restart("cb", lost="a")[0].values()) == ["3", "3"]
