"""A snapshot of the settings that a job wrote as it started is no save to fall back to."""

import pytest

from raybootstrap.onhost.checkpoints.restoring import CannotResume, HoldersAway
from tests.snapshots.test_copies import spoil


@pytest.fixture
def started(job):
    job.write("a", "config.json", "{}")
    job.train(5, step=0.5)
    job.write("a", "checkpoint.pt", "weights")
    return job


def test_a_job_that_keeps_failing_keeps_its_only_save(started):
    started.train(5, step=0.5)
    for _ in range(3):
        assert started.restart("ab", has_exited=True)[0].get("checkpoint.pt") == "weights"


def test_a_job_waits_for_the_host_that_has_its_only_save(started):
    started.train(5, step=0.5, copies=False)
    with pytest.raises(HoldersAway):
        started.restart("cb", lost="a")


def test_a_job_whose_only_save_is_damaged_fails(started):
    started.train(5, step=0.5)
    started.write("a", "checkpoint.pt", "half", closes=False)
    started.idle(1)
    started.fail(lost="b")
    started.reboot("b")
    for path in started.root.rglob("snapshots/files/*"):
        if path.read_text() == "weights":
            spoil(path)
    with pytest.raises(CannotResume):
        started.start("ab")


def test_a_job_that_saves_elsewhere_is_not_said_to_resume_from_its_settings(cluster):
    job = cluster("abc")
    job.start("ab")
    for ranks, lost in (("cb", "a"), ("cb", "")):
        job.write(job.ranks[0], "config.json", "{}"), job.train(300, step=5)
        assert not job.safe and not job.log
        assert job.restart(ranks, lost) == {"config.json": "{}"}
        assert not job.log and not job.resumption.relies_on_snapshots and job.resumption.saved is None


@pytest.mark.parametrize("name", ["results/config_{}.json", "digits_{}.json"])
def test_results_that_are_named_like_settings_are_a_snapshot(cluster, name):
    job = cluster("abc")
    job.start("ab")
    for number in range(6):
        job.write("a", name.format(number), "{}"), job.train(100, step=5)
    assert job.safe and len(job.restart("cb", lost="a")) == 6
    assert job.resumption.relies_on_snapshots
