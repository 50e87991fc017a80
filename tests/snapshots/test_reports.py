"""Logs, and small files that the job rewrites at their own pace, between saves of its weights."""

import pytest

from raybootstrap.onhost.checkpoints import freezing

REPORT = "out/progress.json"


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
