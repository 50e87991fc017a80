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


@pytest.mark.parametrize(("saves", "has_optimizer"), [(2, True), (4, False)])
@pytest.mark.parametrize(
    "layout",
    [
        SHARDS,
        "out/{e}/part{r}.pt",
        "out/{e}/shard{r}.pkl",
        "out/{e}/chunk{r}.pt",
        "out/{e}/state_shard{r}.npz",
        "out/ckpt_{e}_shard{r}.pt",
        "out/model_{e}-{r:05}-of-00016.bin",
    ],
)
def test_a_cut_save_does_not_withdraw_the_epochs_before_it(make_world, layout, saves, has_optimizer):
    job = start(make_world, 16)
    job.has_optimizer = has_optimizer
    for number in range(1, saves + 1):
        epoch(job, number, layout)
    epoch(job, saves + 1, layout, written=8)
    job.idle(8, runs=True, step=1)
    assert newest(job.restart("cb", lost="a")) == saves


@pytest.mark.parametrize("layout", [SHARDS, "out/{e}/shard{r}.npz"])
@pytest.mark.parametrize("ranks", [2, 16])
def test_the_first_whole_save_after_a_resume_is_kept(make_world, ranks, layout):
    job = start(make_world, ranks)
    epoch(job, 0, layout), epoch(job, 1, layout), job.train(200, step=10)
    assert newest(job.restart("cb", lost="a")) == 1
    epoch(job, 2, layout), job.train(200, step=10)
    assert newest(job.restart("db", lost="c")) == 2


@pytest.mark.parametrize("layout", [SHARDS, "out/{e}/shard{r}.npz"])
@pytest.mark.parametrize("written", [1, 8])
def test_a_part_is_not_restored_after_an_epoch_was_saved_twice(make_world, written, layout):
    job = start(make_world, 16)
    for number, trains in [(1, True), (2, True), (2, False), (3, True)]:
        epoch(job, number, layout, trains=trains)
    epoch(job, 4, layout, written)
    job.idle(8, runs=True, step=0.5)
    assert newest(job.restart("cb", has_exited=True)) == 3


@pytest.mark.parametrize("cut", [True, False])
@pytest.mark.parametrize(
    ("layout", "lag"),
    [
        ("out/ckpt_stage1_epoch{e}_{r}.pt", 0.1),
        ("out/model_stage2_{r}.pt", 8),
        ("out/sae_layer12_{r}.pt", 8),
        ("out/{r}/model-00001-of-00001.bin", 8),
        ("out/ckpt/layer_01-model_{r:02}-model_states.pt", 8),
    ],
)
def test_a_bare_rank_beside_a_stage_layer_or_shard(make_world, layout, lag, cut):
    job = start(make_world, 2)
    for number in (1, 2, 3, 4):
        job.train(100, step=5)
        for rank in range(2 if number < 4 else cut):
            job.idle(lag * rank, runs=True, step=0.5)
            job.write("ab"[rank], layout.format(e=number, r=rank), number)
    job.idle(10, runs=True, step=1)
    for files in job.restart("cb", lost="a"):
        assert [files.get(layout.format(e=3, r=rank)) for rank in (0, 1)] == ["3", "3"], files
        assert "4" not in files.values(), files
