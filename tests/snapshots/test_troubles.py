"""Faults in the middle of a restore or a copy, and races between the controller's threads."""

import pytest

from raybootstrap.core.findings import Failure
from raybootstrap.onhost.checkpoints import copies, freezing, placing, sending, surveying
from tests.snapshots.test_saves import both, shards


def just_before(job, operation, event):
    """Lets something happen once, as that operation is on its way to a host."""
    call = job.call

    def call_late(host, called, **arguments):
        if called is operation:
            job.call = call
            event()
        return call(host, called, **arguments)

    job.call = call_late


def save_and_stop(job, step):
    shards(job, step, f"step-{step}")
    job.guard.finish(has_exited=False, was_stopped=True, lost=[])


def test_a_slow_commit_does_not_outrank_what_was_saved_at_a_stop(job):
    shards(job, 10, "step-10")
    for _ in range(20):
        job.now += 0.25
        job.collectives = {host: count + 1 for host, count in job.collectives.items()}
        job.work = dict(job.collectives)
        job.guard.watch_step()
    assert job.guard.committer.uncommitted
    just_before(job, freezing.freeze, lambda: save_and_stop(job, 20))
    job.guard.committer.step()
    assert both(20, "step-20").items() <= job.start("ab")[0].items()


def test_a_slow_tidying_does_not_delete_what_was_saved_at_a_stop(job):
    shards(job, 10, "step-10")
    job.train(10)
    job.guard.ledger.must_tidy = True
    just_before(job, copies.tidy, lambda: save_and_stop(job, 20))
    job.guard.committer.step()
    assert both(20, "step-20").items() <= job.start("ab")[0].items()


@pytest.mark.parametrize(
    "operation", [placing.gather_own, placing.clear, placing.put_in_place, surveying.begin, sending.offer]
)
def test_a_host_that_is_lost_in_a_restore_costs_no_save(job, operation):
    for step in (1, 2):
        shards(job, step)
        job.train(10)
    shards(job, 3, hosts="a")
    job.fail(lost="b")
    just_before(job, operation, lambda: job.up.remove("c"))
    with pytest.raises(Failure):
        job.start("ac")
    assert job.start("ad") == [both(2)] * 2
