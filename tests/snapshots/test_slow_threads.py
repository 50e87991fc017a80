"""A thread that writes numbered pieces while training goes on, which looks just like slots that are saved in turn."""

import pytest

from tests.snapshots.scripts import CUT

OPTIMIZER = pytest.mark.parametrize("has_optimizer", [False, True])


def save_slowly(job, save, pieces, pause, gap, name="out/w{}.pt"):
    job.has_a_second_thread = False
    job.train(gap, step=0.5)
    job.has_a_second_thread = True
    for place, piece in enumerate(pieces):
        job.train(pause * bool(place), step=0.5)
        job.write("a", name.format(piece), save)
        if name.endswith(".tmp"):
            draft = job.folder("a") / name.format(piece)
            job.idle(0.3), draft.rename(draft.with_suffix(""))


@OPTIMIZER
@pytest.mark.parametrize("name", ["out/w{}.pt", "out/model_{}.pt", "out/w{}.pt.tmp"])
@pytest.mark.parametrize(("pause", "gap"), [(12, 18), (15, 15), (20, 8)])
@pytest.mark.parametrize(("saves", "count", "written"), [(1, 2, 1), (1, 3, 2), (2, 2, 1), (4, 3, 1)])
def test_a_cut_between_two_pieces_gives_the_save_before(job, has_optimizer, name, pause, gap, saves, count, written):
    job.has_optimizer, pieces = has_optimizer, range(2, 2 + count)
    for save in range(1, saves + 1):
        save_slowly(job, save, pieces, pause, gap, name)
    save_slowly(job, saves + 1, pieces[:written], pause, gap, name)
    job.train(pause - 1, step=0.5)
    assert job.restart("cb", lost="a")[0] == {name.format(piece).replace(".tmp", ""): str(saves) for piece in pieces}


@OPTIMIZER
@pytest.mark.parametrize("saves", [1, 2, 3])
def test_a_finished_save_reaches_every_host(job, has_optimizer, saves):
    job.has_optimizer = has_optimizer
    for save in range(1, saves + 1):
        save_slowly(job, save, (2, 3), 12, 18)
    job.train(10, step=0.5)
    assert job.restart("cb", lost="a") == [{"out/w2.pt": str(saves), "out/w3.pt": str(saves)}] * 2


@OPTIMIZER
def test_a_process_that_saves_in_the_background_is_waited_for_like_a_thread(job, has_optimizer):
    job.has_optimizer = has_optimizer
    for save, pieces in ((1, (2, 3)), (2, (2, 3)), (3, (2,))):
        job.is_saving = False
        job.train(18, step=0.5)
        job.is_saving = True
        for piece in pieces:
            job.write("a", f"out/w{piece}.pt", save), job.train(12 * (piece == 2), step=0.5)
    assert job.restart("cb", lost="a")[0] == {"out/w2.pt": "2", "out/w3.pt": "2"}


@OPTIMIZER
def test_the_next_attempt_knows_them_for_pieces(job, has_optimizer):
    job.has_optimizer = has_optimizer
    for save in (1, 2):
        save_slowly(job, save, (2, 3), 12, 18)
    job.train(10, step=0.5), job.restart("ab")
    save_slowly(job, 3, [2], 12, 18), job.train(11, step=0.5)
    assert job.restart("ab") == [{"out/w2.pt": "2", "out/w3.pt": "2"}] * 2


@OPTIMIZER
def test_a_slow_run_over_a_quick_ones_epochs_is_not_taken_for_one_save(job, has_optimizer):
    job.has_optimizer = has_optimizer
    save_slowly(job, "quick", range(2, 12), 10, 10, "net_{}.pt")
    for epoch in range(2, 7):
        job.train(400, step=10), job.write("a", f"net_{epoch}.pt", "slow")
    job.train(60, step=2)
    assert job.restart("cb", lost="a")[0]["net_6.pt"] == "slow"


@OPTIMIZER
def test_slots_that_are_minutes_apart_are_each_safe_at_once(job, has_optimizer):
    job.has_optimizer = has_optimizer
    for save in range(7):
        job.write("a", f"net_{2 + save % 3}.pt", save)
        job.train(6, step=1), job.train(400, step=20)
        assert job.safe.name == f"net_{2 + save % 3}.pt"


@OPTIMIZER
def test_epochs_that_are_saved_with_no_pause_count_after_a_minute(job, has_optimizer):
    job.has_optimizer = has_optimizer
    for epoch in range(2, 10):
        job.write("a", f"out/ckpt_{epoch}.pt", CUT, closes=False), job.train(20, step=2)
        job.write("a", f"out/ckpt_{epoch}.pt", epoch)
    job.write("a", "out/ckpt_10.pt", CUT, closes=False), job.train(2)
    files = job.restart("cb", lost="a")[1]
    assert files["out/ckpt_9.pt"] == "9" and "out/ckpt_10.pt" not in files


@OPTIMIZER
@pytest.mark.parametrize("first", [3, 4])
def test_a_pool_of_threads_may_begin_with_any_piece(job, has_optimizer, first):
    job.has_optimizer = has_optimizer
    for save in (1, 2):
        save_slowly(job, save, (2, 3, 4), 12, 18)
    save_slowly(job, 3, [first], 12, 18), job.train(11, step=0.5)
    assert set(job.restart("cb", lost="a")[0].values()) == {"2"}


@pytest.mark.parametrize("has_a_second_thread", [False, True])
@pytest.mark.parametrize("ring", ["out/model_{}.pt", "out/samples_{}.npy"])
@pytest.mark.parametrize("every", [1, 2])
def test_a_ring_of_files_does_not_hold_a_checkpoint_back(job, ring, has_a_second_thread, every):
    job.has_optimizer, job.has_a_second_thread = True, has_a_second_thread
    for number in range(1, 35):
        job.train(30, step=2.5), job.write("a", ring.format(number % 10), number)
        if number % every == 0:
            job.write("a", "out/ckpt.pt", number)
    job.train(10, step=1)
    assert not job.guard.warnings and job.restart("cb", lost="a")[0]["out/ckpt.pt"] == "34"


@OPTIMIZER
@pytest.mark.parametrize("has_a_second_thread", [False, True])
def test_a_second_fold_over_the_first_ones_epochs_loses_none(job, has_optimizer, has_a_second_thread):
    job.has_optimizer, job.has_a_second_thread = has_optimizer, has_a_second_thread
    for fold, epochs in ((1, 12), (2, 9)):
        for epoch in range(2, epochs + 1):
            job.train(45, step=2.5)
            job.write("a", f"model_{epoch}.pt", f"{fold}.{epoch}"), job.write("a", "last.pt", f"{fold}.{epoch}")
    job.train(10, step=1)
    assert job.restart("cb", lost="a")[0]["last.pt"] == "2.9"


def test_a_long_save_that_blocks_the_training_is_no_series_of_epochs(job):
    job.train(20, step=2)
    for piece in range(8):
        job.write("a", f"out/ckpt_{piece}.pt", CUT, closes=False), job.idle(20, runs=True, step=2)
        if piece < 7:
            job.write("a", f"out/ckpt_{piece}.pt", 1)
    assert job.restart("ab") == [{}, {}]
