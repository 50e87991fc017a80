"""Logs, and small files that the job rewrites at their own pace, between saves of its weights."""

import pytest

from raybootstrap.onhost.checkpoints import freezing

REPORT = "out/progress.json"


def train_with_a_note(job, steps, note, weights, saver="a"):
    """Writes the note at every step, and the weights at every fifth."""
    for step in steps:
        job.train(40, step=8)
        job.write("a", note, step)
        if step % 5 == 0:
            job.write(saver, weights, step)


def run(job, weights, saves):
    """Reports five times for each save, and then twice more."""
    for step in range(1, 5 * saves + 3):
        job.train(40, step=8)
        job.write("a", REPORT, step)
        job.write("a", "out/train.log", f"{step}\n", appends=True)
        if step % 5 == 0:
            job.write("a", weights, step)
    job.train(8, step=1)


@pytest.mark.parametrize(("ranks", "lost", "shared"), [("ab", "", False), ("cb", "a", False), ("ab", "", True)])
def test_a_report_goes_back_with_the_weights(make_world, ranks, lost, shared):
    job = make_world(shared=shared)
    job.start("ab")
    run(job, "out/model.pt", saves=4)
    files = job.restart(ranks, lost=lost)[0]
    assert (files["out/model.pt"], files[REPORT]) == ("20", "20")
    if not lost:
        assert job.set_aside("a") == {REPORT: "22"}
        assert files["out/train.log"].endswith("22\n")


def test_a_report_stays_in_a_shared_cwd(make_world):
    job = make_world(shared=True, shares_cwd=True, cwd="/project")
    job.start("ab")
    run(job, "out/model.pt", saves=4)
    assert job.restart("ab")[0][REPORT] == "22"


def test_a_log_outlives_a_host_that_is_lost_as_its_next_version_is_due(job):
    run(job, "out/unet.h5", saves=4)
    job.write("a", REPORT, 23)
    job.train(6, step=1)
    files = job.restart("cb", lost="a")[0]
    assert int(files[REPORT]) >= 20
    assert "\n20\n" in files["out/train.log"]


def test_a_log_outlives_a_host_that_is_lost_before_its_last_version_is_copied(job):
    for step in (1, 2):
        job.train(40, step=8)
        job.write("a", "out/train.log", f"{step}\n", appends=True)
        job.write("b", "out/model.pt", step)
        job.train(40, step=2, copies=step == 1)
    files = job.restart("cb", lost="a")[0]
    assert (files["out/model.pt"], files["out/train.log"]) == ("2", "1\n")


def test_a_report_is_not_copied_between_two_versions(job, monkeypatch):
    run(job, "out/model.pt", saves=3)
    job.train(40, step=8)
    job.write("a", REPORT, '{"step": ')
    job.write("a", "out/model.pt", 20)
    monkeypatch.setattr(freezing, "sleep", lambda seconds: job.write("a", REPORT, '{"step": 20}'))
    job.train(8, step=1)
    assert job.restart("cb", lost="a")[0][REPORT] == '{"step": 20}'


@pytest.mark.parametrize("reached", [17, 19])
@pytest.mark.parametrize(("ranks", "lost", "shared"), [("ab", "", False), ("cb", "a", False), ("ab", "", True)])
def test_a_second_failure_before_the_next_save(make_world, ranks, lost, shared, reached):
    job = make_world(shared=shared)
    job.start("ab")

    def run(first, last):
        for step in range(first, last + 1):
            job.train(80, step=16)
            job.write("a", "out/progress.json", step)
            if step % 5 == 0:
                job.write("a", "out/model.pt", step)
        job.train(8, step=1)

    run(1, 17)
    assert job.restart("ab")[0]["out/model.pt"] == "15"
    run(16, reached)
    files = job.restart(ranks, lost=lost)[0]
    assert (files["out/model.pt"], files["out/progress.json"]) == ("15", "15")


@pytest.mark.parametrize("index", ["done.txt", "done.jsonl"])
@pytest.mark.parametrize(("pace", "count"), [(2, 44), (20, 11)])
def test_a_list_of_finished_work_names_no_result_that_was_set_aside(job, index, pace, count):
    for item in range(1, count + 1):
        job.idle(pace, runs=True, step=pace / 2)
        job.write("a", f"out/emb_{item}.pkl", item)
        job.write("a", f"out/{index}", f"{item}\n", appends=True)
    job.idle(1.5, runs=True, step=0.5)
    files = job.restart("ac", lost="b")[0]
    assert [item for item in files[f"out/{index}"].split() if f"out/emb_{item}.pkl" not in files] == []


@pytest.mark.parametrize("suffix", ["npy", "pkl"])
def test_a_progress_file_in_a_shared_cwd_names_no_result_that_was_set_aside(make_world, suffix):
    job = make_world(shared=True, shares_cwd=True, cwd="/project")
    job.start("ab")
    for item in range(1, 78):
        job.idle(4, runs=True, step=2)
        job.write("a", f"out/emb_{item}.{suffix}", item)
        job.write("a", "out/progress.json", item)
    job.idle(0.3, runs=True, step=0.1)
    files = job.restart("ab")[0]
    assert f"out/emb_{files['out/progress.json']}.{suffix}" in files, job.log[-1:]


@pytest.mark.parametrize(
    ("name", "entry", "closes"),
    [
        ("output.txt", "\r{}%", False),
        ("results.txt", "\n{}", True),
        ("losses.txt", "{},", True),
    ],
)
def test_an_appended_log_keeps_its_newer_lines_on_a_surviving_host(job, name, entry, closes):
    for step in range(1, 20):
        job.train(40, step=8)
        job.write("a", f"out/{name}", entry.format(step), appends=True, closes=closes)
        if step % 5 == 0:
            job.write("a", "out/model.pt", step)
    job.train(8, step=1)
    assert "19" in job.restart("ab")[0][f"out/{name}"]


@pytest.mark.parametrize("name", ["losses.dat", "metrics.ndjson", "stdout"])
def test_a_log_outlives_a_restart_on_shared_storage(make_world, name):
    job = make_world(shared=True)
    job.start("ab")
    for step in range(1, 20):
        job.train(40, step=8)
        job.write("a", f"out/{name}", f"{step}\n", appends=True, closes=False)
        if step % 5 == 0:
            job.write("a", "out/model.pt", step)
    job.train(8, step=1)
    assert f"out/{name}" in job.restart("ab")[0], job.log[-1:]


def test_weights_do_not_come_back_with_the_progress_file_of_the_save_before(job):
    train_with_a_note(job, range(1, 21), REPORT, "out/model.pt", saver="b")
    job.train(8, step=1, copies=False)
    files = job.restart("cb", lost="a")[0]
    assert files["out/model.pt"] == files.get("out/progress.json"), job.log[-1:]


def test_a_result_that_a_failure_cut_short_does_not_come_back_with_a_note(job):
    for item in range(1, 30):
        job.idle(4, runs=True, step=2)
        job.write("a", f"out/emb_{item}.pkl", item)
        job.write("a", "out/progress.json", item)
    job.write("a", "out/emb_30.pkl", "half", closes=False)
    files = job.restart("ab")[0]
    assert "out/emb_30.pkl" not in files
    assert f"out/emb_{files['out/progress.json']}.pkl" in files


def test_metrics_keep_the_line_of_a_save_that_was_cut(job):
    for step in (100, 200, 300):
        job.train(100, step=20)
        for name in ("G", "D")[: 1 if step == 300 else 2]:
            job.write("a", f"out/{name}_{step}.pth", step)
        job.write("a", "out/metrics.csv", f"{step},0.5\n", appends=True)
    files = job.restart("ab")[0]
    assert "out/G_300.pth" not in files
    assert files["out/metrics.csv"].endswith("300,0.5\n")


def test_samples_outlive_a_restart_on_shared_storage(make_world):
    job = make_world(shared=True)
    job.start("ab")
    for step in range(1, 41):
        job.train(4, step=1)
        job.write("a", f"out/samples/{step}.json", step)
        if step % 20 == 0:
            job.write("a", "out/model.pt", step)
    job.train(8, step=1)
    assert {f"out/samples/{step}.json" for step in range(1, 41)} <= job.restart("ab")[0].keys()


@pytest.mark.parametrize("note", ["out/progress.yaml", "out/step"])
def test_a_progress_file_that_is_not_json_or_txt(job, note):
    train_with_a_note(job, range(1, 18), note, "out/model.pt")
    job.train(8, step=1)
    files = job.restart("ab")[0]
    assert (files["out/model.pt"], files[note]) == ("15", "15")


@pytest.mark.parametrize("weights", ["out/epoch_{}.pth", "out/unet_{}.pt"])
def test_metrics_of_a_training_job_keep_their_lines(job, weights):
    for epoch in range(1, 5):
        job.train(60, step=12)
        job.write("a", weights.format(epoch), epoch)
        job.write("a", "out/metrics.csv", f"{epoch},0.5\n", appends=True)
    assert job.restart("ac", lost="b")[0]["out/metrics.csv"].count("\n") == 4


def test_a_report_is_copied_before_the_weights(job, monkeypatch):
    run(job, "out/model.pt", saves=3)
    copy_file = freezing.copy_file

    def copy_while_the_job_goes_on(source, *rest):
        if str(source).endswith("model.pt"):
            job.write("a", REPORT, 21)
        return copy_file(source, *rest)

    job.train(40, step=8)
    monkeypatch.setattr(freezing, "copy_file", copy_while_the_job_goes_on)
    job.write("a", REPORT, 20)
    job.write("a", "out/model.pt", 20)
    job.train(8, step=1)
    assert job.restart("cb", lost="a")[0][REPORT] == "20"


def test_a_save_becomes_safe_though_its_report_is_deleted_as_it_is_copied(job, monkeypatch):
    run(job, "out/model.pt", saves=3)
    real_path = freezing.real_path

    def delete_the_report(folder, name):
        (job.folder("a") / REPORT).unlink(missing_ok=True)
        return real_path(folder, name)

    job.train(40, step=8)
    monkeypatch.setattr(freezing, "real_path", delete_the_report)
    job.write("a", "out/model.pt", 20)
    job.train(8, step=1)
    assert job.restart("cb", lost="a")[0]["out/model.pt"] == "20"


def test_a_driver_saves_on_after_the_host_of_a_report_is_lost(make_world):
    job = make_world(launcher="ray")
    job.start("ab")
    for step in range(1, 26):
        job.train(40, step=8)
        if step < 18:
            job.write("b", REPORT, step)
        elif "b" in job.up:
            job.up.remove("b")
        if step % 5 == 0:
            job.write("a", "out/model.pt", step)
    job.train(8, step=1)
    assert job.restart("cd", lost="ab")[0]["out/model.pt"] == "25"


def test_a_note_in_a_text_file_goes_back_with_weights_of_any_name(job):
    train_with_a_note(job, range(11, 28), "out/progress.txt", "out/net.pt")
    job.train(80, step=4)
    assert job.restart("ab")[0] == {"out/net.pt": "25", "out/progress.txt": "25"}
