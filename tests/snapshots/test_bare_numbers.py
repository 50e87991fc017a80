"""Ranks and networks with bare numbers, which are saved far enough apart to look like epochs."""

import pytest

from tests.snapshots.test_epochs import wait, world_of


@pytest.mark.parametrize("cut", ["actor.pt", "critic_1.pt"])
@pytest.mark.parametrize("last", [3, 6])
def test_twin_critics_that_are_saved_some_seconds_apart(make_world, cut, last):
    job = world_of(make_world, 16)
    for epoch in range(1, last + 1):
        job.train(200, step=20)
        for name, seconds in (("actor.pt", 1), ("critic_1.pt", 12), ("critic_2.pt", 0)):
            job.write("a", f"out/{name}", epoch)
            if (epoch, name) == (last, cut):
                wait(job, 8)
                break
            wait(job, seconds)
    files = job.restart("cb", lost="a")[0]
    assert files == {f"out/{name}.pt": str(last - 1) for name in ("actor", "critic_1", "critic_2")}, job.log


@pytest.mark.parametrize("ranks", [2, 16])
def test_a_healthy_job_with_twin_critics_becomes_safe(make_world, ranks):
    job, names = world_of(make_world, ranks), ("actor.pt", "critic_1.pt", "critic_2.pt")
    for epoch in range(1, 6):
        job.train(200, step=20)
        for name in names:
            job.write("a", name, epoch)
            wait(job, 15)
    job.train(100, step=10)
    assert not job.guard.warnings
    assert job.restart("cb", lost="a") == [dict.fromkeys(names, "5")] * 2, job.log


@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize("names", [("net1.pt", "net2.pt"), ("model_0.pt", "model_1.pt", "model_2.pt")])
def test_networks_that_are_evaluated_and_saved_in_turn(make_world, ranks, names):
    job = world_of(make_world, ranks)
    for epoch in range(1, 6):
        job.train(200, step=20)
        for name in names:
            job.write("a", name, epoch)
            job.train(15, step=1)
    job.train(100, step=10)
    assert job.restart("cb", lost="a") == [dict.fromkeys(names, "5")] * 2, job.log


@pytest.mark.parametrize("ranks", [4, 16])
@pytest.mark.parametrize("rank_0_is_last", [False, True])
def test_shards_with_bare_ranks_around_an_evaluation(make_world, ranks, rank_0_is_last):
    job = world_of(make_world, ranks)
    for epoch in range(1, 6):
        job.train(600, step=40)
        job.write("a", "model.pt", epoch)
        for at, group in enumerate([[0], range(1, ranks)][:: -1 if rank_0_is_last else 1]):
            job.idle(20 * at, meets=True, step=2)
            for rank in group:
                job.write("ab"[2 * rank // ranks], f"optim_{rank}.pt", epoch)
                job.idle(0.3, runs=True)
    job.train(100, step=10)
    warnings, names = job.guard.warnings, ["model.pt", *(f"optim_{rank}.pt" for rank in range(ranks))]
    assert job.restart("cb", lost="a") == [dict.fromkeys(names, "5")] * 2, f"warnings={warnings}"


def test_background_saves_of_which_one_rank_is_early(make_world):
    job = world_of(make_world, 16)
    for epoch in range(1, 6):
        job.train(200, step=20)
        for rank in range(16):
            job.write("ab"[rank // 8], f"state_{rank}.pt", epoch)
            job.train(12 if rank == 0 else 1, step=0.5)
    job.train(100, step=10)
    warnings = job.guard.warnings
    assert set(job.restart("cb", lost="a")[0].values()) == {"5"}, f"warnings={warnings}"


@pytest.mark.parametrize("seconds", [20, 200])
def test_a_first_save_whose_other_ranks_wait_for_rank_0(make_world, seconds):
    job = world_of(make_world, 16)
    job.train(600, step=40)
    job.write("a", "model.pt", 1)
    for rank in range(16):
        job.write("ab"[rank // 8], f"optim_{rank}.pt", 1)
        job.idle(0.3, runs=True)
        wait(job, seconds * (rank == 0))
    job.train(100, step=10)
    names = ["model.pt", *(f"optim_{rank}.pt" for rank in range(16))]
    assert [sorted(set(names) - set(files)) for files in job.restart("cb", lost="a")] == [[], []]
