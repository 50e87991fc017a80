"""Ray drivers, whose tasks and actors save on whichever hosts they land."""

import pytest


@pytest.fixture
def job(cluster):
    job = cluster("abc", launcher="ray")
    job.start("abc")
    return job


@pytest.mark.parametrize(("hosts", "seconds"), [("aabbcc", 8), ("ab", 300), ("abcab", 300)])
def test_a_checkpoint_that_moves_from_host_to_host_comes_back_in_its_latest_version(job, hosts, seconds):
    for step, host in enumerate(hosts, 1):
        job.train(seconds, step=seconds / 10), job.write(host, "ckpt.pt", step), job.train(6, step=1)
    job.restart("abc", has_exited=True)
    assert [job.read(host) for host in "abc"] == [{"ckpt.pt": str(len(hosts))}] * 3


@pytest.mark.parametrize("saves", [1, 3])
def test_actors_that_save_one_name_together_each_get_their_own(job, saves):
    for step in range(1, saves + 1):
        job.train(300, step=30)
        job.write("a", "ckpt.pt", f"a{step}"), job.train(10, step=1), job.write("b", "ckpt.pt", f"b{step}")
        job.train(40, step=1)
    job.restart("abc", has_exited=True)
    assert [job.read(host)["ckpt.pt"] for host in "ab"] == [f"a{saves}", f"b{saves}"]


@pytest.mark.parametrize(
    ("name", "lost", "restarts"),
    [("ckpt/model.pt", "b", True), ("ckpt/model.pt", "c", False), ("part-1.npy", "b", False)],
)
def test_it_restarts_when_it_loses_the_host_of_its_checkpoint(job, name, lost, restarts):
    job.train(30, step=1), job.write("b", name, 1), job.train(30, step=1)
    assert not job.controller.lost_save()
    job.up.remove(lost)
    failure = job.controller.lost_save()
    assert (failure.kind, failure.host) == ("host-lost", "b") if restarts else not failure


@pytest.mark.parametrize(("lost", "stays"), [("b", True), ("", False)])
def test_its_success_deletes_no_copies_of_a_lost_hosts_results(job, lost, stays):
    job.train(30, step=1), job.write("b", "part-1.npy", "result"), job.train(30, step=1)
    job.up = [host for host in job.up if host != lost]
    job.controller.delete()
    assert ("result" in job.copies("a") + job.copies("c")) == stays
