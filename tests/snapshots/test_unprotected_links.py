"""Chains of `resubmit --in-place` in which a job takes no snapshots."""

from dataclasses import replace

import pytest

from raybootstrap.onhost.controller.ports import Unresumable
from tests.snapshots.histories import PAIR, TRAINER, saves, stop, succeed
from tests.snapshots.test_left_saves import CUT
from tests.snapshots.test_taking_over import go_on_unprotected


def then_recover(job, state="failed"):
    job.now += 600
    job.resubmit(state)
    job.spec = replace(job.spec, recover=True)


@pytest.mark.parametrize("first", [stop, succeed])
def test_deleting_the_cut_save_as_told_does_not_destroy_the_last_whole_one(cluster, first):
    job = cluster("abc")
    job.start("ab"), saves(job, 1, 2, names=["out/ckpt.pt"]), first(job), go_on_unprotected(job)
    job.now += 400
    job.write("a", "out/ckpt.pt", CUT), then_recover(job)
    with pytest.raises(Unresumable, match="cut short"):
        job.start("ab")
    (job.folder("a") / "out/ckpt.pt").unlink(), then_recover(job), job.start("ab")
    assert job.set_aside("b") == {"out/ckpt.pt": "2"}


@pytest.mark.parametrize("kind", ["eval-between", "final-model", "final-numbered"])
def test_an_unprotected_job_that_wrote_nothing_does_not_spoil_a_whole_save(cluster, kind):
    job = cluster("abc")
    job.start("ab")
    if kind == "eval-between":
        for n in (2, 3, 4, 5):
            job.train(1200, step=100), job.write("a", PAIR[1], n), job.idle(150, meets=True, step=10)
            job.write("a", PAIR[0], n), job.train(6, step=1), job.train(60, step=10)
        stop(job)
    elif kind == "final-model":
        saves(job, 2, 3, 4), job.train(200, step=20), job.write("a", PAIR[0], 5), succeed(job)
    else:
        saves(job, 2, 3, 4, names=TRAINER), saves(job, 5, names=TRAINER[:1]), succeed(job)
    go_on_unprotected(job)
    before = job.read("a")
    then_recover(job)
    assert job.start("ab") == before, job.log


@pytest.mark.parametrize("state", ["failed", "succeeded"])
@pytest.mark.parametrize("name", ["runs/seed_1/ckpt.pt", "ckpt.pt"])
def test_an_unprotected_drivers_checkpoint_that_moved_reaches_every_host(cluster, state, name):
    job = cluster("abc", launcher="ray")
    job.start("abc")
    for n in (1, 2, 3):
        job.train(100, step=30), job.write("b", name, n), job.train(6, step=1)
        if "seed" in name:
            job.train(100, step=30), job.write("c", "runs/seed_2/ckpt.pt", n), job.train(6, step=1)
    job.train(100, step=10), stop(job), go_on_unprotected(job, "abc")
    for n in (4, 5, 6):
        job.now += 400
        job.write("a", name, n)
    if state == "succeeded":
        job.controller.delete()
    then_recover(job, state), job.start("abc")
    assert [job.read(host).get(name) for host in "abc"] == ["6"] * 3, job.log
