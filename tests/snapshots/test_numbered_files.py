"""Files whose numbers have no label, and may count the pieces of one save or the saves themselves."""

import pytest

PIECES = 6


def write_pieces(job, name, save, pause, count=PIECES, trains=False):
    for piece in range(count):
        job.write("a", name.format(piece), save)
        job.idle(pause, trains=trains, runs=True)


def pieces(name, save):
    return {name.format(piece): str(save) for piece in range(PIECES)}


@pytest.mark.parametrize(("name", "pause", "saves"), [("w{}.pt", 0.3, 1), ("ckpt/{}.pt", 1.5, 2), ("m_{}.bin", 0.3, 3)])
def test_pieces_with_pauses_between_them_reach_every_host(job, name, pause, saves):
    for save in range(1, saves + 1):
        job.train(1)
        write_pieces(job, name, save, pause)
        job.train(10, step=0.5)
    assert job.restart("cb", lost="a") == [pieces(name, saves)] * 2


@pytest.mark.parametrize("written", range(1, PIECES))
def test_a_cut_between_two_pieces_gives_the_save_before(job, written):
    job.train(1)
    write_pieces(job, "w{}.pt", 1, 0.5)
    job.train(10, step=0.5)
    write_pieces(job, "w{}.pt", 2, 0.5, count=written)
    assert job.restart("cb", lost="a") == [pieces("w{}.pt", 1)] * 2


@pytest.mark.parametrize("gathers", [False, True])
def test_pieces_of_one_call_that_saves_are_one_save(job, gathers):
    job.is_saving = True
    write_pieces(job, "w{}.pt", 1, 0.5, trains=gathers)
    job.is_saving = False
    job.train(10, step=0.5)
    assert job.restart("cb", lost="a") == [pieces("w{}.pt", 1)] * 2


@pytest.mark.parametrize(("seconds", "trains"), [(0.5, True), (1, True), (1, False), (4, True)])
def test_epochs_that_count_up_by_one_are_saves_of_their_own(job, seconds, trains):
    # These two come between two samples, and so look like pieces.
    job.write("a", "model_2.pt", 2)
    job.idle(seconds * (not trains), runs=True)
    job.write("a", "model_3.pt", 3)
    for epoch in range(4, 14):
        job.idle(seconds, trains=trains, runs=True)
        job.write("a", f"model_{epoch}.pt", epoch)
    job.idle(seconds, trains=trains, runs=True)
    _, given = job.restart("cb", lost="a")
    assert 0 < len(given) <= 2 and max(map(int, given.values())) >= 11
