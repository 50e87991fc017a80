"""An evaluation between a save's weights and its note looks like training. Any note may be one that a script reads."""

import json

import pytest

from tests.snapshots.histories import EVERYWHERE, PAIR, whole

NOTES = ["history.json", "out/early_stopping.yaml", "out/bleu.txt", "out/position"]


def train(job, seconds=300):
    job.train(6, step=1), job.train(seconds, step=seconds / 6)


def evaluate(job, seconds):
    job.idle(seconds, meets=True, step=seconds / 10)


def save(job, number, names=PAIR):
    [job.write(job.ranks[0], name.format(number), number) for name in names]


def save_and_evaluate(job, note, *numbers, seconds=45, names=PAIR, trains=300):
    for number in numbers:
        train(job, trains), save(job, number, names), evaluate(job, seconds), save(job, number, [note])


@pytest.mark.parametrize("note", NOTES)
@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("saves", [1, 4])
def test_weights_do_not_come_back_with_the_note_of_the_save_before(cluster, note, has_optimizer, saves):
    job = cluster("abc")
    job.has_optimizer = has_optimizer
    job.start("ab"), save_and_evaluate(job, note, *range(1, saves + 1))
    train(job), save(job, 9), evaluate(job, 40)
    assert job.restart("cb", lost="a") == {**whole(saves), note: str(saves)}


@EVERYWHERE
@pytest.mark.parametrize("end", [{"lost": "a"}, {"has_exited": True}], ids=["power-cut", "crash"])
def test_the_first_save_after_a_restart_waits_too(cluster, options, end):
    job, note = cluster("abc", **options), "out/history.json"
    job.start("ab"), save_and_evaluate(job, note, 1, 2), train(job), job.restart("ab")
    train(job), save(job, 3), evaluate(job, 40)
    assert job.restart("cb", **end) == {**whole(2), note: "2"}


@pytest.mark.parametrize("seconds", [0.2, 0.6, 1.5, 4, 10])
@pytest.mark.parametrize("steps_at_once", [False, True])
def test_the_weights_and_the_note_become_safe_at_once(cluster, seconds, steps_at_once):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, NOTES[0], 1, 2), steps_at_once and job.step_the_optimizer()
    job.train(seconds)
    saves = set(job.restart("cb", lost="a").values())
    assert saves == {"2"} if seconds > 4 else len(saves) == 1


@pytest.mark.parametrize("trains", [1, 2, 5])
@pytest.mark.parametrize("steps_at_once", [False, True])
def test_quick_epochs_keep_their_notes(cluster, trains, steps_at_once):
    job = cluster("abc")
    job.start("ab"), job.train(3, step=0.1)
    for number in (1, 2, 3, 4):
        job.train(trains, step=0.1), save(job, number), job.idle(4, meets=True, step=0.1)
        if number < 4:
            save(job, number, NOTES[:1]), steps_at_once and job.step_the_optimizer()
    job.idle(10, meets=True, step=0.1)
    assert len(set(job.restart("cb", lost="a").values())) == 1


def test_a_long_evaluation_is_waited_for_without_a_warning(cluster):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, NOTES[0], 1, 2, 3, seconds=1500, trains=100)
    train(job, 100), save(job, 4), evaluate(job, 1400)
    assert not job.guard.warnings
    assert job.restart("cb", lost="a") == {**whole(3), NOTES[0]: "3"}


def test_a_note_in_a_numbered_folder_is_waited_for(cluster):
    job, names = cluster("abc"), ["out/step_{}00/model.pt"]
    job.start("ab"), save_and_evaluate(job, "out/step_{}00/history.json", 2, 3, names=names)
    train(job), save(job, 4, names), evaluate(job, 40)
    assert names[0].format(4) not in job.restart("cb", lost="a")


@pytest.mark.parametrize("note", ["eval/scores_{}00.json", "out/predictions_{}00.json", "eval/step_{}00/meta.json"])
def test_no_save_waits_for_numbered_results(cluster, note):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, note, 2, 3)
    train(job), save(job, 4), evaluate(job, 20)
    assert job.restart("cb", lost="a")[PAIR[0]] == "4"


def test_a_save_counts_once_the_optimizer_steps_without_its_note(cluster):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, NOTES[0], 1, 2, 3)
    train(job), save(job, 4), evaluate(job, 40), job.train(3, step=0.5)
    assert job.restart("cb", lost="a") == {**whole(4), NOTES[0]: "3"}


@pytest.mark.parametrize(("has_optimizer", "seconds"), [(True, 330), (False, 110)])
def test_the_last_save_counts_if_no_note_follows_it(cluster, has_optimizer, seconds):
    job = cluster("abc")
    job.has_optimizer = has_optimizer
    job.start("ab"), save_and_evaluate(job, NOTES[0], 1, 2, 3)
    train(job), save(job, 4), evaluate(job, seconds)
    assert job.restart("cb", lost="a")[PAIR[0]] == "4"


@pytest.mark.parametrize(("seconds", "resumed"), [(20, 3), (0.3, 4)], ids=["evaluating", "saves-at-stop"])
def test_at_stop_only_a_save_that_is_made_for_it_counts_without_its_note(cluster, seconds, resumed):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, NOTES[0], 1, 2, 3)
    train(job), save(job, 4), job.idle(seconds, meets=seconds > 1, step=0.2)
    job.fail(was_stopped=True, has_exited=True), job.resubmit()
    assert job.start("ab") == {**whole(resumed), NOTES[0]: "3"}


KNOWN_OR_NOT = pytest.mark.parametrize("note", ["out/progress.json", "history.json"])


def assert_one_save(files, note):
    assert max(files.values()) == files[note], files


@KNOWN_OR_NOT
@pytest.mark.parametrize("lag", [5, 60])
@pytest.mark.parametrize("names", [PAIR, ["out/ckpt_{}00.pt"]], ids=["in-place", "numbered"])
def test_a_thread_writes_the_note_while_training_goes_on(cluster, note, lag, names):
    job = cluster("abc")
    job.has_a_second_thread = True
    job.start("ab")
    for number in (2, 3, 4):
        train(job), save(job, number, names), job.train(lag, step=lag / 8), save(job, number, [note])
    train(job), save(job, 5, names), job.train(0.8 * lag, step=lag / 8)
    assert_one_save(job.restart("cb", lost="a"), note)


@KNOWN_OR_NOT
def test_every_third_evaluation_is_a_long_one(cluster, note):
    job = cluster("abc")
    job.start("ab")
    for number in range(1, 6):
        save_and_evaluate(job, note, number, seconds=30 if number % 3 else 600)
    train(job), save(job, 6), evaluate(job, 400)
    assert_one_save(job.restart("cb", lost="a"), note)


@KNOWN_OR_NOT
@pytest.mark.parametrize("name", ["out/ckpt_{slot}.pt", "out/model_loss0.{loss}.pt", "out/best_model.pt"])
def test_the_newest_weights_do_not_have_the_highest_number(cluster, note, name):
    job = cluster("abc")
    job.start("ab")
    for number in range(1, 6):
        save_and_evaluate(job, note, number, names=[name.format(slot=number % 2, loss=90 - number)])
    train(job), save(job, 6, [name.format(slot=0, loss=84)]), evaluate(job, 30)
    assert_one_save(job.restart("cb", lost="a"), note)


@pytest.mark.parametrize("names", [PAIR, ["out/last.ckpt"]], ids=["pair", "last"])
def test_a_save_that_is_made_in_order_to_exit_does_not_wait(cluster, names):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, NOTES[0], 1, 2, 3, names=names)
    train(job, 250), save(job, 4, names), job.idle(8, step=0.2)
    assert job.restart("ab", has_exited=True)[names[0]] == "4"


def test_the_final_save_does_not_wait_once_a_marker_follows_it(cluster):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, NOTES[0], 1, 2, 3, seconds=900)
    train(job), save(job, 4), job.write("a", "train.done", ""), evaluate(job, 200)
    assert job.restart("cb", lost="a")[PAIR[0]] == "4"


@pytest.mark.parametrize(("grows", "resumed"), [(False, "4"), (True, "3")])
def test_a_report_is_waited_for_only_if_it_grows(cluster, grows, resumed):
    job = cluster("abc")
    job.start("ab")
    for number in (1, 2, 3):
        scores = [{"epoch": epoch, "loss": 0.5} for epoch in range(0 if grows else number - 1, number)]
        train(job), save(job, number), evaluate(job, 45), job.write("a", "out/eval_results.json", json.dumps(scores))
    train(job), save(job, 4), evaluate(job, 40)
    assert job.restart("cb", lost="a")[PAIR[0]] == resumed


@pytest.mark.parametrize("last", [["model.pt"], ["model.pt", "result.json"]], ids=["unmarked", "marked"])
def test_a_drivers_list_of_finished_trials_is_not_ahead_of_a_save_that_waits(cluster, last):
    job = cluster("abc", launcher="ray")
    job.start("abc")
    for number in (1, 2, 3):
        for host, trial in (("a", "seed_1"), ("b", "seed_2")):
            train(job, 1000 + 200 * number), job.write(host, f"{trial}/model.pt", number)
            evaluate(job, 500), job.write(host, f"{trial}/history.json", number)
    train(job, 1500), [job.write("b", f"seed_2/{name}", 4) for name in last]
    job.idle(1), job.write("a", "done.json", "seed_2"), job.idle(700, meets=True, step=10)
    files = job.restart("ac", lost="b")
    assert (files["seed_2/model.pt"], "done.json" in files) == (("4", True) if "result.json" in last else ("3", False))


def test_no_save_waits_for_samples(cluster):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, "out/samples.txt", 1), train(job), save(job, 2), evaluate(job, 30)
    assert job.restart("ab", has_exited=True)[PAIR[0]] == "2"


def test_scores_are_waited_for_after_a_restart_until_they_are_seen_not_to_grow(cluster):
    job, note = cluster("abc"), "out/metrics.json"
    job.start("ab"), save_and_evaluate(job, note, 1, 2, 3), train(job), job.restart("ab")
    train(job), save(job, 4), evaluate(job, 40)
    assert_one_save(job.restart("cb", lost="a"), note)


def test_a_last_note_does_not_hold_back_the_marker_of_the_end(cluster):
    job = cluster("abc")
    job.start("ab"), train(job), save(job, 1), train(job), save(job, 2, ["status.json"])
    job.write("a", "train.done", ""), evaluate(job, 100)
    assert job.restart("cb", lost="a") == {**whole(1), "status.json": "2", "train.done": ""}


@KNOWN_OR_NOT
def test_a_step_that_ties_with_the_note_after_a_long_evaluation(cluster, note):
    job = cluster("abc")
    job.start("ab")
    for number in range(1, 7):
        save_and_evaluate(job, note, number, seconds=100, trains=30), job.step_the_optimizer()
    job.train(10, step=1)
    assert job.restart("cb", lost="a") == {**whole(6), note: "6"}


def test_no_save_waits_for_a_note_of_the_best_score(cluster):
    job = cluster("abc")
    job.has_optimizer = False
    job.start("ab"), save_and_evaluate(job, "out/best_metrics.json", 1, 2, 3, seconds=600, trains=3000)
    train(job, 3000), save(job, 4), evaluate(job, 600), train(job, 500)
    assert job.restart("cb", lost="a")[PAIR[0]] == "4"


@KNOWN_OR_NOT
@pytest.mark.parametrize(("trains", "seconds"), [(60, 100), (20, 100), (600, 200)])
@pytest.mark.parametrize("first", [1, 2, 7])
def test_a_note_before_an_evaluation_is_not_ahead_of_the_weights(cluster, note, trains, seconds, first):
    job = cluster("abc")
    job.start("ab")
    for number in range(1, 7):
        train(job, trains), save(job, number, [note] * (number >= first)), evaluate(job, seconds), save(job, number)
    train(job, trains), save(job, 7, [note]), evaluate(job, 0.8 * seconds)
    assert job.restart("cb", lost="a") == {**whole(6), **({note: "6"} if first < 7 else {})}


@KNOWN_OR_NOT
@pytest.mark.parametrize("saves_since", [0, 1, 3])
def test_a_note_that_moves_from_after_the_weights_to_before_them(cluster, note, saves_since):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, note, 1, 2, 3)
    for number in range(4, 4 + saves_since):
        train(job), save(job, number, [note]), evaluate(job, 45), save(job, number)
    train(job), save(job, 9, [note]), evaluate(job, 40)
    # The job's habits demand a note of that name after the weights, until a second save has done without.
    last = 3 if (note, saves_since) == ("out/progress.json", 1) else 3 + saves_since
    assert job.restart("cb", lost="a") == {**whole(last), note: str(last)}


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("seconds", [30, 300])
def test_each_of_a_drivers_trials_waits_for_its_own_note(cluster, has_optimizer, seconds):
    job = cluster("abc", launcher="ray")
    job.has_optimizer = has_optimizer
    job.start("abc")
    for number in (1, 2, 3):
        for host, trial in (("a", "seed_1"), ("b", "seed_2")):
            train(job, 150 + 40 * number), job.write(host, f"{trial}/model.pt", number), evaluate(job, seconds)
            if (number, host) != (3, "b"):
                job.write(host, f"{trial}/history.json", number)
    files = job.restart("ac", lost="b")
    assert [files[f"seed_{seed}/{name}"] for seed in (1, 2) for name in ("model.pt", "history.json")] == list("3322")


@pytest.mark.parametrize(
    "logged", ["mlruns/0/3f2a9c1b/artifacts/model.pkl", "wandb/run-20250101_120000-k3x9/files/model.h5"]
)
@pytest.mark.parametrize("name", ["out/ckpt_{}00.pt", "out/last.pt"])
@pytest.mark.parametrize("seconds", [0, 40])
def test_a_model_that_is_logged_to_a_tracker_on_improvement_holds_no_save_back(cluster, logged, name, seconds):
    job = cluster("abc")
    job.start("ab"), save_and_evaluate(job, logged, 2, 3, 4, 5, seconds=seconds, names=[name])
    train(job), save(job, 6, [name]), evaluate(job, seconds), train(job, 1200)
    assert not job.guard.warnings
    assert job.restart("cb", lost="a")[name.format(6)] == "6"
