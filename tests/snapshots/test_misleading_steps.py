"""Scripts whose optimizers' steps do not mark their saves. Each file holds its save's number."""

import pytest

from tests.snapshots.test_epochs import world_of

pytestmark = pytest.mark.parametrize("is_recorded", [False, True])
FAIRSEQ = ["out/checkpoint{n}.pt", "out/checkpoint_last.pt"]
PAIR = ["out/model_{n}.pt", "out/optim_{n}.pt"]
SB3 = ["logs/rl_model_{n}000_steps.zip", "logs/rl_model_vecnormalize_{n}000_steps.pkl"]


def save(job, layout, n, pieces=None):
    for place, name in enumerate(layout[:pieces]):
        job.idle(2 * bool(place), runs=True, step=0.5)
        job.write("a", name.format(n=n), n)


def check(job, layout, n):
    job.idle(1, runs=True, step=0.25)
    files = job.restart("cb", lost="a")[0]
    assert [files.get(name.format(n=n)) for name in layout] == [str(n)] * len(layout), (files, job.log[-3:])
    assert max(map(int, files.values())) == n, files


@pytest.mark.parametrize("layout, pieces", [(FAIRSEQ, 0), (FAIRSEQ, 1), (PAIR, 1)])
def test_two_optimizers_warm_up_for_a_cuda_graph(make_world, is_recorded, layout, pieces):
    job = world_of(make_world, 2)
    job.has_optimizer = False
    for _ in range(2 * 11 * is_recorded):
        job.step_the_optimizer()
    for n in (1, 2, 3, 4):
        job.train(60, step=4)
        save(job, layout, n, pieces if n == 4 else None)
    check(job, layout, 3)


@pytest.mark.parametrize("layout, last, pieces", [(FAIRSEQ, 4, 0), (PAIR, 2, 1)])
def test_each_round_is_a_new_process_with_as_many_steps(make_world, is_recorded, layout, last, pieces):
    job = world_of(make_world, 2)
    job.has_optimizer = is_recorded
    for n in range(1, last + 2):
        job.steps = []
        job.train(60, step=3.75)
        save(job, layout, n, pieces if n > last else None)
    check(job, layout, last)


@pytest.mark.parametrize(
    "layout, last, pieces", [(SB3, 3, 1), (SB3, 5, 1), (SB3, 5, 0), (FAIRSEQ, 3, 1), (FAIRSEQ, 4, 0)]
)
def test_two_saves_in_each_rollout(make_world, is_recorded, layout, last, pieces):
    """PPO updates after 2,048 steps of its environment, and a callback saves after each 1,000."""
    job = world_of(make_world, 2)
    job.has_optimizer = is_recorded
    for n in range(1, last + 2):
        if n % 2:
            job.train(8, step=0.5)
        job.idle(40, meets=True, step=3)
        save(job, layout, n, pieces if n > last else None)
    check(job, layout, last)


SHARDS = [
    ["out/shard_0.pt", "out/shard_1.pt"],
    ["out/step_{n}/shard_0.pt", "out/step_{n}/shard_1.pt"],
]


@pytest.mark.parametrize("layout", SHARDS)
@pytest.mark.parametrize(
    "training, step, between, steps_between", [(200, 5, 8, 20), (30, 1, 12, 12)], ids=["probe", "thread"]
)
def test_an_optimizer_steps_between_two_pieces(make_world, is_recorded, layout, training, step, between, steps_between):
    """Either an evaluation fits a linear probe, or a slow thread saves while training goes on at its usual pace."""
    job = world_of(make_world, 2)
    job.has_optimizer = is_recorded
    for n in (1, 2, 3, 4):
        job.train(training, step=step)
        job.write("a", layout[0].format(n=n), n)
        job.train(between, step=between / steps_between)
        if n < 4:
            job.write("a", layout[1].format(n=n), n)
    check(job, layout, 3)


def test_a_crash_after_the_slots_were_renamed(make_world, is_recorded):
    job = world_of(make_world, 2)
    job.has_optimizer, folder = is_recorded, job.folder("a")
    for n in (1, 2, 3):
        job.train(40, step=2.5)
        for slot in reversed(range(n - 1)):
            (folder / f"ckpt_{slot}.pt").rename(folder / f"ckpt_{slot + 1}.pt")
        if n < 3:
            job.write("a", "ckpt_0.pt", n)
    job.idle(8, runs=True, step=1)
    assert job.restart("cb", lost="a")[0].get("ckpt_0.pt") == "2"


@pytest.mark.parametrize("layout", [["out/{n}/w2.pt", "out/{n}/w3.pt"], [*PAIR, "out/rng_{n}.pt"]])
def test_a_second_save_with_no_step_before_it_is_no_piece_of_the_first(make_world, is_recorded, layout):
    job = world_of(make_world, 2)
    job.has_optimizer = is_recorded
    job.train(40, step=2)
    save(job, layout, 1)
    job.idle(40, meets=True, step=3)
    save(job, layout, 2, pieces=len(layout) - 1)
    check(job, layout, 1)
