"""Shards under an epoch's number that could be a rank. Each file holds its save's number."""

import pytest

from tests.snapshots.test_epochs import world_of

SHARDS = "out/{e}/shard{r}.pt"


def start(make_world, ranks):
    job = world_of(make_world, ranks)
    job.has_optimizer, job.size = True, ranks
    return job


def epoch(job, number, layout=SHARDS, written=None, trains=True):
    job.train(200, step=10) if trains else job.idle(5, meets=True, step=1)
    for rank in range(written or job.size):
        job.write(job.ranks[2 * rank // job.size], layout.format(e=number, r=rank), number)


def newest(files):
    return max(map(int, files[0].values()), default=None)


@pytest.mark.parametrize("ranks, saves", [(16, 2), (16, 4)])
@pytest.mark.parametrize(
    "layout", [SHARDS, "out/{e}/part{r}.pt", "out/ckpt_{e}_shard{r}.pt", "out/model_{e}-{r:05}-of-00016.bin"]
)
def test_a_cut_save_does_not_withdraw_the_epochs_before_it(make_world, layout, ranks, saves):
    job = start(make_world, ranks)
    for number in range(1, saves + 1):
        epoch(job, number, layout)
    epoch(job, saves + 1, layout, written=ranks // 2)
    job.idle(8, runs=True, step=1)
    assert newest(job.restart("cb", lost="a")) == saves


@pytest.mark.parametrize("ranks", [2, 16])
def test_the_first_whole_save_after_a_resume_is_kept(make_world, ranks):
    job = start(make_world, ranks)
    epoch(job, 0), epoch(job, 1), job.train(200, step=10)
    assert newest(job.restart("cb", lost="a")) == 1
    epoch(job, 2), job.train(200, step=10)
    assert newest(job.restart("db", lost="c")) == 2


@pytest.mark.parametrize("written", [1, 8])
def test_a_part_is_not_restored_after_an_epoch_was_saved_twice(make_world, written):
    job = start(make_world, 16)
    epoch(job, 1), epoch(job, 2), epoch(job, 2, trains=False), epoch(job, 3), epoch(job, 4, written=written)
    job.idle(8, runs=True, step=0.5)
    assert newest(job.restart("cb", has_exited=True)) == 3
