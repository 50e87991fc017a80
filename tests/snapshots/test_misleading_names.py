"""Saves whose names suggest results or pieces. Each file holds its save's number."""

import pytest

from tests.snapshots.test_epochs import world_of

LIKE_RESULTS = [
    "out/emb_{r}_{n}00.pt",
    "out/embedding_{n}00_rank{r}.pt",
    "data/state_{n}00_rank{r}.pt",
    "out/net_{n}00_rank{r}.th",
]


def saves_in(files):
    return sorted(map(int, files.values()))


@pytest.mark.parametrize(("seconds", "is_silent"), [(120, False), (310, False), (40, True), (120, True)])
@pytest.mark.parametrize("layout", LIKE_RESULTS)
def test_shards_that_are_named_like_a_ranks_results(make_world, layout, seconds, is_silent):
    job = world_of(make_world, 2)
    for n in range(1, 6):
        job.idle(seconds, trains=not is_silent, runs=True, step=2)
        job.write("a", layout.format(n=n, r=0), n)
        job.idle(2, runs=True, step=0.5)
        if n < 5:
            job.write("b", layout.format(n=n, r=1), n)
    job.idle(10, runs=True, step=1)
    for files in job.restart("cb", has_exited=True):
        assert saves_in(files)[-2:] == [4, 4], files


@pytest.mark.parametrize("has_optimizer", [False, True])
@pytest.mark.parametrize("saves", [1, 2, 4, 6])
@pytest.mark.parametrize("layout", ["out/ckpt_ep{n}_rank{r}.pt", "out/ep{n}/rank{r}.pt"])
def test_ep_counts_epochs(make_world, layout, saves, has_optimizer):
    job = world_of(make_world, 2)
    job.has_optimizer = has_optimizer
    for n in range(1, saves + 2):
        job.train(200, step=10)
        for rank, host in enumerate("ab" if n <= saves else "a"):
            job.write(host, layout.format(n=n, r=rank), n)
    job.idle(8, runs=True, step=1)
    for files in job.restart("cb", lost="a"):
        assert saves_in(files)[-2:] == [saves, saves], files


@pytest.mark.parametrize("layout", ["out/model_tp0_ep{}.pt", "out/ep{}-dp0/model.pt"])
def test_ep_counts_experts_beside_another_kind_of_parallelism(make_world, layout):
    job = world_of(make_world, 2)
    for n in (1, 2, 3):
        job.train(200, step=10)
        for expert in range(2, 5 if n < 3 else 3):
            job.write("a", layout.format(expert), n)
            job.idle(8, meets=True, step=1)
    assert saves_in(job.restart("cb", lost="a")[0]) == [2, 2, 2]


@pytest.mark.parametrize("saves", [1, 2, 4, 6])
@pytest.mark.parametrize("word", ["chunk", "stage", "part"])
def test_a_save_after_each_part_of_the_training(make_world, word, saves):
    job = world_of(make_world, 2)
    job.has_optimizer = True
    for n in range(1, saves + 2):
        job.train(200, step=10)
        for name in ("model", "optim") if n <= saves else ("model",):
            job.write("a", f"out/{name}_{word}{n}.pt", n)
    job.idle(8, runs=True, step=1)
    assert saves_in(job.restart("cb", lost="a")[0])[-2:] == [saves, saves]
