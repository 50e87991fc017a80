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


def write(job, names, n):
    [job.write("a", name.format(n), n) for name in names]


def go_on(job, seconds=60):
    job.train(6, step=1), job.train(seconds, step=max(15, seconds / 15))


@pytest.mark.parametrize("names", [PAIR, ["out/ckpt_{}00.pt"]], ids=["in-place", "numbered"])
@pytest.mark.parametrize("note", ["bleu.txt", "progress.json"])
def test_a_note_before_each_save_but_the_first_does_not_keep_the_job_one_save_behind(cluster, names, note):
    """Evaluate, write the note, gather the state for 10 s, save. The first save has no evaluation."""
    job = cluster("abc")
    job.start("ab")
    for n in range(2, 14):
        job.train(300, step=60)
        if n > 2:
            job.write("a", f"out/{note}", n), job.idle(10, meets=True, step=1)
        write(job, names, n), go_on(job)
    job.train(200, step=20)
    files = job.restart("cb", lost="a")
    assert files.get(names[0].format(13)) == "13", files


def test_a_note_deep_in_the_next_interval_does_not_hold_each_save_back(cluster):
    """Saves at steps 1000, 2000, ...; a note at steps 1700, 2700, ..., after thousands of optimizer steps."""
    job = cluster("abc")
    job.start("ab")
    for n in range(2, 9):
        job.train(300, step=60), write(job, PAIR, n), go_on(job, 600)
        if n < 8:
            job.write("a", "out/lr.txt", n), job.train(6, step=1)
    assert job.restart("cb", lost="a")[PAIR[0]] == "8"


def stop_with_a_save(job, names, n):
    job.train(250, step=50), write(job, names, n), job.idle(0.3)
    job.fail(was_stopped=True, has_exited=True), job.resubmit()
    return job.start("ab")


@pytest.mark.parametrize("note", ["bleu.txt", "early_stopping.json"])
def test_the_save_at_stop_counts_without_the_evaluations_note(cluster, note):
    job = cluster("abc")
    job.start("ab")
    for n in range(2, 6):
        job.train(300, step=60), write(job, PAIR, n), job.idle(40, meets=True, step=4)
        job.write("a", f"out/{note}", n), job.train(6, step=1)
    assert stop_with_a_save(job, PAIR, 6)[PAIR[0]] == "6", job.log


@pytest.mark.parametrize("best", [["out/best.pt", "out/metrics.json"], ["out/model_acc0.9{}.pt"]], ids=str)
def test_the_save_at_stop_counts_after_two_improvements_in_a_row(cluster, best):
    job = cluster("abc")
    job.start("ab")
    for n in range(2, 10):
        job.train(300, step=60), write(job, ["out/last.pt", *best * (n in (2, 5, 8, 9))], n), job.train(6, step=1)
    assert stop_with_a_save(job, ["out/last.pt"], 10)["out/last.pt"] == "10", job.log


def test_the_first_epoch_that_does_not_improve_counts_and_is_not_warned_of(cluster):
    job = cluster("abc")
    job.start("ab")
    for n in range(2, 7):
        write(job, ["out/last.pt"], n), job.idle(40, meets=True, step=4)
        if n < 6:
            write(job, ["out/best.pt", "out/info.json"], n)
        go_on(job, 1800)
    warnings = list(job.guard.warnings)
    assert (job.restart("cb", lost="a")["out/last.pt"], warnings) == ("6", [])


def test_a_quiet_script_with_no_torch_is_safe_after_two_improvements_in_a_row(cluster):
    job = cluster("abc")
    job.has_optimizer = False
    job.start("a")
    for n in range(2, 11):
        write(job, ["out/ckpt.pkl", *["out/best.pt", "out/metrics.json"] * (n in (3, 5, 6, 8, 9))], n)
        job.idle(6, runs=True, step=1), job.idle(600, runs=True, step=30)
    assert job.restart("b", lost="a")["out/ckpt.pkl"] == "10"


def test_the_first_save_after_a_restart_counts_though_wandb_has_a_new_run_folder(cluster):
    job = cluster("abc")
    job.start("ab")
    for run, numbers in (("kxqa", (2, 3, 4)), ("pzmb", (5,))):
        for n in numbers:
            job.train(300, step=60), write(job, ["out/ckpt.pkl", f"wandb/run-20250101_120000-{run}/files/model.pkl"], n)
            go_on(job, 200)
        files = job.restart("ab")
    assert files["out/ckpt.pkl"] == "5", files


@pytest.mark.parametrize("note", ["out/meta.json", "out/bleu.txt"])
@pytest.mark.parametrize("gap", [2, 10])
@pytest.mark.parametrize("skipped", [2, 6])
def test_one_save_without_the_note_that_opens_the_others_holds_no_later_one_back(cluster, note, gap, skipped):
    job = cluster("abc")
    job.start("ab")
    for number in range(2, 9):
        job.train(300, step=60)
        if number != skipped:
            job.write("a", note, number), job.idle(gap, meets=True, step=1)
        write(job, PAIR, number), go_on(job)
    assert job.restart("cb", lost="a") == {**whole(8), note: "8"}


def test_the_save_at_stop_counts_without_a_model_that_only_the_last_two_had(cluster):
    job = cluster("abc")
    job.start("ab"), saves(job, 2, 3, names=["out/state.pt"]), saves(job, 4, 5, names=["out/state.pt", "out/model.pt"])
    assert stop_with_a_save(job, ["out/state.pt"], 6) == {"out/state.pt": "6", "out/model.pt": "5"}


@pytest.mark.parametrize("note", ["out/meta.json", "out/checkpoint_info.json", "out/best_meta.json"])
@pytest.mark.parametrize("end", ["power-cut", "stop"])
def test_a_note_about_the_best_model_holds_no_save_back(cluster, note, end):
    job = cluster("abc")
    job.start("ab")
    for n in range(2, 7):
        job.train(300, step=60), job.write("a", "out/last.pt", n)
        if n == 6 and end == "stop":
            job.idle(0.3), job.fail(was_stopped=True, has_exited=True), job.resubmit()
            assert job.start("ab")["out/last.pt"] == "6", job.log
            return
        job.idle(40, meets=True, step=4)
        if n < 6:
            job.write("a", "out/best.pt", n), job.write("a", note, n)
        job.train(6, step=1), job.train(1200, step=100)
    warnings = list(job.guard.warnings)
    assert (job.restart("cb", lost="a")["out/last.pt"], warnings) == ("6", [])


@pytest.mark.parametrize("note", ["eval/meta.json", "eval/step_{}00/metadata.json"])
def test_the_save_at_stop_counts_without_an_evaluations_metadata(cluster, note):
    job = cluster("abc")
    job.start("ab")
    for n in range(2, 6):
        job.train(300, step=60), [job.write("a", name, n) for name in PAIR], job.idle(40, meets=True, step=4)
        job.write("a", note.format(n), n), job.train(6, step=1)
    job.train(250, step=50), [job.write("a", name, 6) for name in PAIR], job.idle(0.3)
    job.fail(was_stopped=True, has_exited=True), job.resubmit()
    assert job.start("ab")[PAIR[0]] == "6", job.log
