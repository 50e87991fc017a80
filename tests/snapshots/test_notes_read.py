"""A script may find its epoch in any note or log. Which one shows only as it reads that file to resume.

SEEDS=N tries more.
"""

import os
import random
from dataclasses import replace

import pytest

from raybootstrap.core.findings import Failure, error
from raybootstrap.onhost.checkpoints import positions
from raybootstrap.onhost.checkpoints.committing import Committer
from raybootstrap.onhost.checkpoints.read_hook import ReadHook
from raybootstrap.onhost.store import job_files
from tests.snapshots.histories import EVERYWHERE, PLACES, stop, succeed

TABLE, WEIGHTS = "out/history.csv", "out/model.pt"


class Script:
    """Each epoch trains (T), and then saves its weights (W), evaluates (E) and notes the epoch (N) in some order."""

    def __init__(self, job, order="WEN", note=TABLE, weights=WEIGHTS, trains=300, evaluates=45, has_heading=False):
        self.job, self.order, self.note, self.weights = job, order, note, weights
        self.seconds, self.has_heading = {"T": trains, "E": evaluates}, has_heading
        self.is_a_table = not note.endswith(".json")
        # How many epochs its weights have had, and how many it believes them to have had.
        self.trained = self.noted = self.restarts = 0

    def epochs(self, count, until=""):
        """Ends in the middle of that part of a further epoch."""
        job, parts = self.job, f"T{self.order}" * count
        if self.has_heading and self.note not in job.read(job.ranks[0]):
            job.idle(5, runs=True), job.write(job.ranks[0], self.note, "epoch\n" if self.is_a_table else "[]")
        for part in parts + f"T{self.order}".partition(until)[0] if until else parts:
            self._do(part, 1)
        if until:
            self._do(until, 0.7)

    def _do(self, part, share):
        job, host = self.job, self.job.ranks[0]
        seconds = self.seconds.get(part, 0) * share
        if part == "T":
            for _ in range(round(40 * share)):
                job.step_the_optimizer() if job.has_optimizer else None
                job.idle(self.seconds["T"] / 40, meets=True, step=self.seconds["T"] / 40)
        elif part == "E":
            job.idle(seconds, meets=True, step=seconds / 10)
        elif part == "W":
            self.trained += 1
            job.write(host, self.weights.format(self.trained), self.trained)
        else:
            self.noted += 1
            job.write(host, self.note, f"{self.noted}\n" if self.is_a_table else self.noted, appends=self.is_a_table)

    def resume(self, ranks="ab", reads=True, **how):
        """Restarts until the script gets past its start. Returns the epochs in its weights and in its note."""
        job = self.job
        job.restart(ranks, **how)
        while reads and self._read():
            assert self.restart_if_told()
        files = job.read(ranks[0])
        self.trained = max([int(text) for name, text in files.items() if name.endswith(".pt")], default=0)
        self.noted = self.epochs_on(ranks[0])
        return self.trained, self.noted

    def epochs_on(self, host):
        text = self.job.read(host).get(self.note, "")
        return len(text.replace("epoch", "").split()) if self.is_a_table else int(text.strip("[]") or 0)

    def restart_if_told(self):
        job = self.job
        job.idle(1.1)
        if failure := job.controller.lost_save():
            self.restarts += 1
            job.fail()
            job.attempts[-1] = replace(job.attempts[-1], failure=failure)
            job.start(job.ranks)
        return bool(failure)

    def _read(self):
        job, must_wait = self.job, False
        for host in job.ranks:
            path, hook = (
                job.folder(host) / self.note,
                ReadHook(str(job_files.watched_notes(job.node(host), job.spec.id))),
            )
            must_wait |= (path.exists() or hook.needs_lookups) and hook.note(os.path.realpath(path), path.exists())
        return must_wait


@pytest.fixture
def script(cluster, monkeypatch):
    def start(options=None, has_optimizer=True, has_a_position=False, **how):
        # These hosts' weights are text.
        monkeypatch.setattr(positions, "has_a_position", lambda path: has_a_position)
        job = cluster("abc", **options or {})
        job.has_optimizer = has_optimizer
        job.start("ab")
        return Script(job, **how)

    return start


ENDS = pytest.mark.parametrize("end", [{"ranks": "cb", "lost": "a"}, {"has_exited": True}], ids=["power-cut", "crash"])


@EVERYWHERE
@ENDS
def test_a_script_that_counts_its_rows_goes_back_with_its_weights_after_a_cut_evaluation(script, options, end):
    run = script(options)
    run.epochs(3, until="E")
    assert run.resume(**end) == (3, 3)
    assert run.epochs_on("b") == 3
    assert f"since its newest save lacks {TABLE}, which it reads" in run.job.resumption.setback


@EVERYWHERE
@ENDS
def test_a_script_that_does_not_read_its_rows_loses_nothing_by_them(script, options, end):
    run = script(options)
    run.epochs(3, until="E")
    assert run.resume(reads=False, **end) == (4, 3)
    assert not run.restart_if_told()


@EVERYWHERE
@ENDS
def test_a_row_that_has_followed_the_save_comes_back_with_it(script, options, end):
    run = script(options)
    run.epochs(3, until="T")
    assert run.resume(**end) == (3, 3)
    assert run.epochs_on("b") == 3 and not run.job.resumption.setback


@EVERYWHERE
@pytest.mark.parametrize("epochs", [0, 1, 3])
def test_a_row_that_is_ahead_of_the_weights_is_taken_back(script, options, epochs):
    run = script(options, order="NEW")
    run.epochs(epochs, until="E")
    if not epochs:
        run.job.write("a", WEIGHTS, "PK\3\4")
    assert run.resume(has_exited=True) == (epochs, epochs)


@pytest.mark.parametrize("how", [{"was_stopped": True}, {"has_exited": True}], ids=["stop", "exit"])
@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("has_restarted", [True, False])
def test_a_save_in_the_middle_of_an_epoch_needs_no_row(script, how, has_optimizer, has_restarted):
    run = script(has_optimizer=has_optimizer)
    run.epochs(3, until="T")
    if has_restarted:
        run.resume(), run.epochs(0, until="T")
    run.job.write("a", WEIGHTS, 4), run.job.idle(0.5 if "was_stopped" in how else 8)
    assert run.resume(**how) == (4, 3)


def test_the_same_note_costs_only_one_restart_however_often_the_job_falls_back(script):
    run = script()
    run.epochs(2, until="E")
    for _ in range(3):
        assert run.resume(has_exited=True) == (2, 2)
        run.epochs(0, until="E")
    assert run.restarts == 1


def test_a_table_that_every_host_has_as_it_was_costs_no_restart(script):
    run = script(PLACES["shared-cwd"])
    run.epochs(3, until="T")
    assert run.resume() == (3, 3) and not run.restarts


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_read_after_training_has_gone_on_restarts_nothing(script, has_optimizer):
    run = script(has_optimizer=has_optimizer)
    run.epochs(3, until="E"), run.resume(reads=False), run.epochs(0, until="E")
    assert not run._read() and not run.restart_if_told()


@pytest.mark.parametrize("note", [TABLE, "out/history.json"])
@pytest.mark.parametrize("has_heading", [True, False])
@EVERYWHERE
def test_a_first_save_that_lacked_its_note_is_given_up_once_that_shows(script, options, note, has_heading):
    run = script(options, note=note, has_heading=has_heading)
    run.epochs(0, until="E")
    assert run.resume(has_exited=True) == (1, 0)
    run.epochs(1, until="T")
    assert run.restart_if_told()
    assert "starts from nothing, since its first save was cut short before" in run.job.resumption.setback
    assert WEIGHTS not in run.job.read("a") and not run.epochs_on("a")
    assert run.resume() == (0, 0)


@pytest.mark.parametrize("how", [{"reads": False}, {"weights": "out/ckpt_{}00.pt"}], ids=["unread", "counts-on"])
def test_a_first_save_stands_if_the_script_has_found_its_place_without_the_note(script, how):
    run = script(weights=how.get("weights", WEIGHTS))
    run.epochs(0, until="E"), run.resume(reads=how.get("reads", True)), run.epochs(1, until="T")
    assert not run.restart_if_told()


@pytest.mark.parametrize("epochs", [0, 3])
@pytest.mark.parametrize("place", ["in-the-weights", "out/epoch.txt"])
def test_a_save_that_says_how_far_it_is_never_goes_back_for_a_log(script, epochs, place):
    run = script(has_a_position=place == "in-the-weights")
    if not place.endswith("weights"):
        write = run.job.write
        run.job.write = lambda host, name, text, **how: [
            write(host, one, text, **how) for one in [place] * (name == WEIGHTS) + [name]
        ]
    run.epochs(epochs, until="E")
    assert run.resume() == (epochs + 1, epochs)
    run.epochs(1, until="T")
    assert not run.restart_if_told() and not run.restarts


@pytest.mark.parametrize("why", ["trained-on", "prepared", "has-started-over"])
def test_a_first_save_stands_where_giving_it_up_would_cost_more(script, why):
    run = script()
    job = run.job
    if why == "prepared":
        (
            job.idle(100, meets=True, step=10),
            job.write("a", "data/part-1.parquet", "x"),
            job.idle(100, meets=True, step=10),
        )
    elif why == "has-started-over":
        run.epochs(0, until="E"), run.resume(), run.epochs(1, until="T")
        assert run.restart_if_told() and run.resume() == (0, 0)
    run.epochs(0, until="E")
    if why == "trained-on":
        run.epochs(0, until="T")
    run.resume(), run.epochs(1, until="T")
    assert not run.restart_if_told()


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_save_before_a_preemption_needs_no_row(script, has_optimizer):
    run = script(has_optimizer=has_optimizer)
    run.epochs(3, until="T"), run.job.write("a", WEIGHTS, 4), run.job.idle(25)
    assert run.resume("cb", lost="a") == (4, 3)


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_results_that_follow_the_last_save_stay(script, has_optimizer):
    run = script(has_optimizer=has_optimizer)
    job = run.job
    run.epochs(3, until="E")
    for part in range(10, 20):
        job.idle(300, meets=True, step=30), job.write("a", f"preds/part-{part}.parquet", "x")
    job.idle(100, meets=True, step=10)
    assert run.resume() == (4, 3) and len(job.read("a")) == 12


def test_a_finished_folds_table_is_not_due_for_the_next_folds_save(script):
    run = script(has_optimizer=False, note="fold3/history.csv", weights="fold3/model.pt")
    run.epochs(3), (later := Script(run.job, note="fold4/history.csv", weights="fold4/model.pt")).epochs(1, until="T")
    run.resume()
    assert run.job.read("a")[later.weights] == "1" and not run.job.resumption.setback


def test_prepared_data_is_no_log_of_a_cut_first_save(script):
    run = script(PLACES["shared-cwd"], order="NEW", note="data/train.csv")
    run.epochs(0, until="E"), run.job.write("a", WEIGHTS, "PK\3\4")
    assert run.resume(has_exited=True) == (0, 1) and not run.restarts


@EVERYWHERE
def test_a_row_that_the_user_has_added_counts(script, options):
    run = script(options)
    job = run.job
    run.epochs(3, until="E"), stop(job), job.write("a", TABLE, "4\n", appends=True, by="user")
    job.now += 60
    assert job.start("ab")[WEIGHTS] == "4" and not run._read()


@pytest.mark.parametrize("how", [{}, {"has_exited": True}])
def test_what_a_script_saves_as_it_is_ended_over_a_note_does_not_count(script, how):
    run = script()
    job = run.job
    run.epochs(3, until="E"), job.restart("ab")
    assert run._read()
    job.idle(1.1), job.write("a", WEIGHTS, "untrained"), job.idle(8, meets=True)
    assert job.restart("ab", **how)[WEIGHTS] == "4"


@pytest.mark.parametrize("seconds", [0.5, 1, 3, 7])
def test_a_row_joins_a_save_that_is_proven_only_after_it(script, seconds):
    run = script()
    job = run.job
    for _ in range(3):
        run._do("T", 1), run._do("W", 1), job.idle(seconds), run._do("N", 1)
    run._do("T", 0.5)
    assert run.resume("cb", lost="a") == (3, 3)


def test_a_greeting_does_not_hide_the_read_of_a_log(script):
    run = script(note="out/train.log")
    run.epochs(3, until="E"), run.job.restart("ab")
    run.job.write("a", run.note, "\n", appends=True), run.job.idle(2)
    assert run._read() and run.restart_if_told() and run.job.read("a")[WEIGHTS] == "3"


def test_a_table_of_results_in_a_shared_folder_counts_too(script):
    run = script(PLACES["shared-cwd"], note="results.csv")
    run.epochs(3, until="E")
    assert run.resume() == (3, 3)


def test_every_host_gets_the_table_to_train_on_after_a_success(script):
    run = script()
    run.epochs(3), run.job.idle(10), succeed(run.job), run.job.start("ab")
    assert run._read() and run.restart_if_told()
    assert run.epochs_on("b") == 3 and not run._read()


@pytest.mark.parametrize("note", ["out/metrics.json", "out/train.log"])
@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_final_score_comes_back_with_the_marker_that_followed_it(script, note, has_optimizer):
    run = script(order="ENW", note=note, has_optimizer=has_optimizer)
    job = run.job
    run.epochs(4), run._do("T", 1), run._do("E", 1), run._do("N", 1), job.write("a", "out/test.done", "ok")
    job.idle(400, meets=True, step=10)
    assert run.resume("cb", reads=False, lost="a") == (4, 5) and "out/test.done" in job.read("c")


def test_a_row_joins_its_save_after_a_call_that_failed(script, monkeypatch):
    run = script()
    run.epochs(3, until="E"), run._do("N", 1)
    freeze, failures = Committer._freeze, [Failure(error("host-unreachable", ["a"], "It is silent.", "Wait."))]

    def fail_once(*arguments, **options):
        if failures:
            raise failures.pop()
        return freeze(*arguments, **options)

    run.job.step_the_optimizer(), run.job.step_the_optimizer(), monkeypatch.setattr(Committer, "_freeze", fail_once)
    run.job.idle(200, step=10)
    assert not failures and run.resume("cb", lost="a") == (4, 4)


def test_a_pickle_that_each_start_writes_does_not_end_the_watch(script):
    run = script()
    run.epochs(3, until="E"), run.job.restart("ab"), run.job.write("a", "checkpoints/vocab.pkl", "x"), run.job.idle(3)
    assert run._read() and run.restart_if_told()


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_crash_just_after_an_attempts_first_saves_is_no_planned_exit(script, epochs):
    run = script(has_optimizer=False)
    run.epochs(3, until="T"), run.resume(), run.epochs(epochs, until="E")
    assert run.resume(has_exited=True) == (3 + epochs, 3 + epochs)


def test_a_note_is_safe_at_the_first_steps_after_it(script):
    run = script(note="out/history.json", has_heading=True, trains=120, evaluates=10)
    run.epochs(2), run._do("T", 0.1)
    assert run.resume(reads=False, has_exited=True) == (2, 2)


def test_a_first_evaluation_that_is_cut_twice_still_shows(script):
    run = script()
    for _ in range(2):
        run.epochs(0, until="E"), run.resume(has_exited=True)
    run.epochs(1, until="T")
    assert run.restart_if_told() and run.resume() == (0, 0)


def test_results_that_follow_a_download_are_no_notes_of_it(script):
    name = "results/item_{}.json"
    run = script(has_optimizer=False, note=name.format(159))
    job = run.job
    job.idle(30, runs=True, step=5), job.write("a", "pytorch_model.bin", 1), job.idle(90, meets=True, step=5)
    for item in range(100, 160):
        job.idle(3, meets=True, step=1), job.write("a", name.format(item), item)
    assert len(job.restart("cb", lost="a")) > 45 and not run._read()


def test_answers_that_follow_a_download_are_protected_after_a_restart_too(script):
    job = script(has_optimizer=False).job
    job.idle(30, runs=True, step=5), job.write("a", "pytorch_model.bin", 1), job.idle(90, meets=True, step=5)
    for end in ({"ranks": "ab", "has_exited": True}, {"ranks": "cb", "lost": "a"}):
        for _ in range(50):
            job.idle(3, meets=True, step=1), job.write("a", "answers.jsonl", "{}\n", appends=True)
        files = job.restart(**end)
    assert len(files["answers.jsonl"].split()) > 85


def test_a_marker_that_each_save_deletes_again_is_not_missed(script):
    run = script(order="NW", note="out/saving.txt")
    for _ in range(4):
        run.epochs(1), (run.job.folder("a") / run.note).unlink()
    run.epochs(0, until="T")
    assert run.resume()[0] == 4 and not run.restarts


@EVERYWHERE
def test_a_list_of_stages_is_not_ahead_of_a_final_score_that_goes_back(script, options):
    run = script(options, order="ENW", note="out/metrics.json")
    job = run.job
    job.write("a", "out/stages.txt", "prepared\n"), run.epochs(4), job.idle(200, meets=True, step=5), run._do("N", 1)
    job.write("a", "out/stages.txt", "tested\n", appends=True), job.idle(400, meets=True, step=10)
    files = job.restart("ab", has_exited=True)
    assert ("tested" in files["out/stages.txt"]) == (files[run.note] == "5")


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_job_that_saves_only_once_is_not_started_over_at_its_end(script, has_optimizer):
    run = script(has_optimizer=has_optimizer)
    run.epochs(0, until="E"), run.resume(), run.epochs(1), run.job.idle(100, meets=True, step=5)
    assert not run.restart_if_told()


@pytest.mark.parametrize("earlier_saves", [1, 3])
def test_a_later_stages_first_save_is_not_the_jobs_first(script, earlier_saves):
    first = script(order="W", weights="out/pretrained.pt", trains=600)
    first.epochs(earlier_saves)
    run = Script(first.job, trains=600)
    run.epochs(0, until="E"), run.resume(), run.epochs(1, until="T")
    assert not run.restart_if_told()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "30"))))
def test_weights_and_what_the_script_reads_are_of_one_epoch(script, seed):
    chance = random.Random(seed)
    how = {
        "options": chance.choice(list(PLACES.values())),
        "has_optimizer": chance.random() < 0.5,
        "order": chance.choice(["WEN", "WEN", "EWN", "ENW", "NEW", "WNE"]),
        "note": chance.choice([TABLE, "out/history.json", "out/log.txt", "out/scores.jsonl"]),
        "weights": chance.choice([WEIGHTS, "out/ckpt_{}00.pt", "out/{}00/model.pt"]),
        "trains": chance.choice([40, 300, 1500]),
        "evaluates": chance.choice([2, 20, 100, 400]),
        "has_heading": chance.random() < 0.3,
    }
    if not how["has_optimizer"]:
        # A far longer evaluation would pass for the training.
        how["evaluates"] = min(how["evaluates"], 2 * how["trains"])
    print(how)
    run = script(**how)
    for end in ({"has_exited": True}, chance.choice([{}, {"ranks": "cb", "lost": "a"}])):
        until = chance.choice("TE")
        run.epochs(chance.randint(0 if run.trained else 3, 4), until=until)
        whole = min(run.trained, run.noted)
        trained, noted = run.resume(**end)
        assert trained == noted and trained >= whole - 1, until
