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


@pytest.mark.parametrize(("order", "gathers"), [([5, 4, 3, 2], False), ([8, 16, 24], False), ([0, 1, 2, 3, 4], True)])
@pytest.mark.parametrize("cut", [0, 2])
def test_pieces_that_are_written_over_are_one_save_in_any_order_and_after_a_restart(job, order, gathers, cut):
    def save(number, count=None):
        job.train(10, step=0.5)
        for piece in order[:count]:
            job.write("a", f"w_{piece}.pt", number)
            job.idle(0.5, runs=True, trains=gathers)

    for first in (1, 3):
        save(first), save(first + 1), save("cut", cut)
        assert job.restart("ab") == [{f"w_{piece}.pt": str(first + 1) for piece in order}] * 2


def test_slots_that_are_saved_in_turn_are_each_safe_at_once(job):
    for save in range(7):
        job.write("a", f"ckpt_{2 + save % 3}.pt", save)
        job.train(10, step=0.5)
        assert job.safe.name == f"ckpt_{2 + save % 3}.pt"


def test_a_save_whose_step_and_pieces_have_no_label_is_not_whole_with_too_few(job):
    for step, count in ((100, 4), (200, 4), (300, 4), (400, 2)):
        job.train(10, step=0.5)
        for piece in range(2, 2 + count):
            job.write("a", f"ckpt_{step}_{piece}.pt", step)
    job.train(5, step=0.5)
    assert set(job.restart("ab")[1].values()) == {"300"}


@pytest.mark.parametrize("is_saving", [False, True], ids=["in main", "in train_and_save"])
@pytest.mark.parametrize("trains", [False, True])
def test_epochs_that_count_up_by_one_are_saves_of_their_own(job, trains, is_saving):
    job.is_saving = is_saving
    job.train(0.05)
    for epoch in range(2, 8):
        job.write("a", f"model_{epoch}.pt", epoch)
        job.idle(8, trains=trains, runs=True, step=0.5)
    assert job.restart("cb", lost="a")[1] == {"model_7.pt": "7"}


def test_two_saves_between_two_samples_do_not_make_pieces_of_all_later_ones(job):
    job.write("a", "model_2.pt", 2)
    for epoch in range(3, 12):
        job.write("a", f"model_{epoch}.pt", epoch)
        job.train(1)
    assert job.restart("cb", lost="a")[1]["model_10.pt"] == "10"


@pytest.mark.parametrize(("seconds", "again"), [(10, 4), (1, 4), (1, 2), (10, 2)])
def test_an_epoch_that_is_saved_again_after_a_restart_makes_no_pieces_of_the_rest(job, seconds, again):
    def save(epochs):
        for epoch in epochs:
            job.write("a", f"model_{epoch}.pt", epoch)
            job.write("a", f"optim_{epoch}.pt", epoch)
            job.train(seconds, step=seconds / 10)

    save(range(2, 5))
    job.fail()
    job.now += 600
    job.start("ab")
    save(range(again, 8))
    job.write("a", "model_8.pt", 8)
    job.train(4, step=0.5)
    files = job.restart("ab")[0]
    assert "model_8.pt" not in files and files["model_7.pt"] == files["optim_7.pt"] == "7"


@pytest.mark.parametrize("saves", [4, 5, 6])
def test_a_slot_of_two_files_that_is_cut_between_them_is_put_back(job, saves):
    for save in range(saves + 1):
        job.write("a", f"model_{2 + save % 3}.pt", save)
        if save < saves:
            job.write("a", f"optim_{2 + save % 3}.pt", save)
            job.train(10, step=0.5)
    job.idle(1)
    files = job.restart("ab")[0]
    assert all(files[f"model_{slot}.pt"] == files[f"optim_{slot}.pt"] for slot in (2, 3, 4))
    assert max(map(int, files.values())) == saves - 1
