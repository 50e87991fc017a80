"""Ray drivers, whose tasks and actors save on whichever hosts they land."""

import pytest

from raybootstrap.onhost.controller.ports import Unresumable
from tests.snapshots.histories import SHARED_CWD


@pytest.fixture
def job(cluster):
    job = cluster("abc", launcher="ray")
    job.start("abc")
    return job


@pytest.mark.parametrize(("hosts", "seconds"), [("aabbcc", 8), ("aab", 300), ("aabb", 300)])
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


@pytest.mark.parametrize("restarts", [1, 2])
def test_an_actor_that_has_finished_early_keeps_its_own_checkpoint(job, restarts):
    for step, hosts in enumerate(["ab", "ab", *"bbbbbbbb"], 1):
        job.train(300, step=30), [job.write(host, "model.pt", f"{host}{step}") for host in hosts], job.train(6, step=1)
    for _ in range(restarts):
        job.train(300, step=30), job.write("b", "model.pt", "last"), job.train(60, step=2)
        job.restart("abc")
    assert [job.read(host)["model.pt"] for host in "ab"] == ["a2", "last"]


def test_a_base_model_that_was_put_on_every_host_gives_way_to_the_trained_one(job):
    [job.write(host, "model.pt", "base") for host in "abc"]
    for step in range(1, 6):
        job.train(300, step=30), job.write("b", "model.pt", step), job.train(6, step=1)
    job.restart("abc", has_exited=True)
    assert [job.read(host)["model.pt"] for host in "abc"] == ["5"] * 3


@pytest.mark.parametrize(
    ("name", "lost", "restarts"),
    [
        ("ckpt/model.pt", "b", True),
        ("ckpt/model.pt", "c", False),
        ("ppo_cartpole.zip", "b", True),
        ("wds/shard-000010.tar", "b", False),
        ("out/model_a/part-00010.npy", "b", False),
        ("embeddings/batch_0010.pt", "b", False),
        ("part-1.npy", "b", False),
    ],
)
def test_it_restarts_when_it_loses_the_host_of_its_checkpoint(job, name, lost, restarts):
    job.train(30, step=1), job.write("b", name, 1), job.train(30, step=1)
    assert not job.controller.lost_save()
    job.up.remove(lost)
    failure = job.controller.lost_save()
    assert (failure.kind, failure.host) == ("host-lost", "b") if restarts else not failure


@pytest.mark.parametrize(("name", "restarts"), [("model.pt", True), ("part-1.npy", False)])
def test_on_shared_storage_it_restarts_when_it_loses_a_process_that_saves(cluster, name, restarts):
    job = cluster("abc", launcher="ray", **SHARED_CWD)
    job.start("abc"), job.train(30, step=1), job.write("b", name, 1), job.train(30, step=1)
    job.controller._losses.note_reports(), job.up.remove("c")
    assert not job.controller.lost_save()
    job.up.remove("b")
    assert bool(job.controller.lost_save()) == restarts


@pytest.mark.parametrize(("lost", "stays"), [("b", True), ("", False)])
def test_its_success_deletes_no_copies_of_a_lost_hosts_results(job, lost, stays):
    job.train(30, step=1), job.write("b", "part-1.npy", "result"), job.train(30, step=1)
    job.up = [host for host in job.up if host != lost]
    job.controller.delete()
    assert ("result" in job.copies("a") + job.copies("c")) == stays


TRIALS = {
    "seeds": ["seed_42/ckpt.pt", "seed_43/ckpt.pt", "seed_44/ckpt.pt"],
    "rates": [f"runs/lr_{rate}/epoch_{{}}.pt" for rate in (0.1, 0.01, 0.001)],
    "trials": [f"trial_{trial}/checkpoint_{{}}/model.pt" for trial in (2, 3, 4)],
}


@pytest.mark.parametrize("lost", ["b", "c"])
@pytest.mark.parametrize("trials", TRIALS.values(), ids=TRIALS)
def test_every_host_gets_each_trials_newest_save(job, trials, lost):
    for epoch in (5, 6, 7):
        for host, name in zip("abc", trials, strict=True):
            job.write(host, name.format(epoch), epoch), job.train(60, step=2)
    job.up.remove(lost)
    assert job.controller.lost_save().host == lost
    left = "abc".replace(lost, "")
    job.restart(left, lost=lost)
    assert all(job.read(host).get(name.format(7)) == "7" for host in left for name in trials)


def test_it_fails_rather_than_give_an_actor_another_hosts_shard_of_one_name(job):
    for step in (1, 2):
        job.write("a", "shard_0.pt", f"a{step}"), job.write("b", "shard_0.pt", f"b{step}"), job.train(60, step=2)
    with pytest.raises(Unresumable, match=r"b is away, and its shard_0\.pt differs"):
        job.restart("ac", lost="b")


@pytest.mark.parametrize("other", ["meta.json", "replay_buffer.pkl"])
def test_all_of_a_save_moves_with_its_weights(job, other):
    for step, host in enumerate("aaabbb", 1):
        job.train(300, step=30), job.write(host, "model.pt", step), job.write(host, other, step), job.train(6, step=1)
    assert job.restart("abc", has_exited=True) == {"model.pt": "6", other: "6"}


def test_a_checkpoint_that_moves_quickly_is_no_reason_to_fail(job):
    for step, host in enumerate("bcbcbc", 1):
        job.train(50, step=5), job.write(host, "ckpt.pt", step), job.train(6, step=1)
    job.restart("ac", lost="b")
    assert job.read("c")["ckpt.pt"] == "6"


def test_actors_that_save_one_name_at_their_own_pace_each_get_their_own(job):
    for step, host in enumerate("ababab", 1):
        job.train(150, step=15), job.write(host, "model.pt", step), job.train(6, step=1)
    job.restart("abc", has_exited=True)
    assert [job.read(host)["model.pt"] for host in "ab"] == ["5", "6"]


@pytest.mark.parametrize("name", ["out/checkpoint_{}/worker_0/model.pt", "out/lr0.001_epoch{}/model.pt"])
def test_a_trials_older_saves_are_not_spread(job, name):
    for step in range(5, 9):
        job.train(60, step=6), job.write("b", name.format(step), step), job.train(6, step=1)
    assert job.restart("abc", has_exited=True) == {name.format(8): "8"}


def test_shares_that_hosts_finish_at_different_times_stay_their_own(job):
    for host in "ab":
        job.train(200, step=20), job.write(host, "hidden_states.npy", host), job.train(40, step=2)
    job.restart("abc", has_exited=True)
    assert [job.read(host)["hidden_states.npy"] for host in "ab"] == ["a", "b"]
