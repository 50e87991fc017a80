"""Saves that could be taken for something else: slow pieces, broken JSON, and a note from step 0."""

import pytest

from raybootstrap.onhost.checkpoints.restoring import CannotResume

# What `json.dump(vars(args), file)` leaves when a value is a `torch.device`, and the script catches the TypeError.
BROKEN_JSON = '{"lr": 0.1, "device": '


def test_a_json_that_a_caught_error_broke_off_holds_up_no_save(job):
    job.write("a", "out/args.json", BROKEN_JSON)
    job.train(20)
    for step in (100, 200, 300, 400):
        job.write("a", "out/model.pt", step)
        job.write("a", "out/optim.pt", step)
        job.train(60, step=0.5)
    assert job.restart("ab")[0].get("out/model.pt") == "400", job.log


def slowly(job, name, text, seconds, trains, host="a"):
    job.write(host, name, "half", closes=False)
    job.idle(seconds, trains=False, runs=True, step=1)
    job.write(host, name, text)
    # A gather before the next piece, or a line such as "saved table 3".
    job.idle(0.1, trains=trains)


PIECES = ["out/table_{piece}.pt", "out/{step}/part-{piece}.npz"]


@pytest.mark.parametrize("form", PIECES)
@pytest.mark.parametrize("weights", ["", "first", "last"])
@pytest.mark.parametrize(("cut", "trains"), [(1, False), (1, True), (2, True)])
def test_a_long_save_with_a_gather_for_each_piece(job, form, weights, cut, trains):
    def save(step, pieces):
        if weights == "first":
            job.write("a", "out/dense.pt", step)
        for piece in range(pieces):
            slowly(job, form.format(step=step, piece=piece), step, 12, trains)
        if weights == "last" and pieces == 8:
            job.write("a", "out/dense.pt", step)

    job.train(20)
    for number in range(1, cut):
        save(number * 100, 8)
        job.train(100, step=2)
    save(cut * 100, 6)
    job.write("a", form.format(step=cut * 100, piece=6), "half", closes=False)
    job.idle(10, runs=True, step=1)
    files = job.restart("cb", lost="a")[0]
    assert str(cut * 100) not in files.values(), (files, job.log)
    assert cut == 1 or list(files.values()).count(str(cut * 100 - 100)) == 8 + bool(weights), (files, job.log)


@pytest.mark.parametrize(
    "forms", [("G_{}.pth", "D_{}.pth"), ("out/net_{}.pt", "out/opt_{}.pt"), ("out/{}.pt", "out/{}.json")]
)
@pytest.mark.parametrize(("gap", "trains"), [(1, True), (5, False)])
def test_frequent_numbered_saves_are_no_series(job, forms, gap, trains):
    last = int(max(6, 50 / (gap + 1)))
    for step in range(100, 100 * last + 1, 100):
        slowly(job, forms[0].format(step), step, 0.5, False)
        slowly(job, forms[1].format(step), step, 0.5, False)
        job.idle(gap, trains=trains, runs=True)
    slowly(job, forms[0].format(step + 100), step + 100, 0.5, False)
    job.write("a", forms[1].format(step + 100), "half", closes=False)
    job.idle(8, runs=True)
    files = job.restart("cb", lost="a")[0]
    assert forms[0].format(step + 100) not in files and forms[1].format(step - 100) in files, job.log


@pytest.mark.parametrize("forms", [("G_{}.pth", "D_{}.pth"), ("out/net_{}.pt", "out/opt_{}.pt")])
def test_background_saves_back_to_back(job, forms):
    """A thread writes the newest weights whenever it is free, while training goes on."""
    for step in range(100, 900, 100):
        for form in forms:
            job.write("a", form.format(step), "half", closes=False)
            job.train(10, step=1)
            job.write("a", form.format(step), step)
    job.write("a", forms[0].format(900), 900)
    job.write("a", forms[1].format(900), "half", closes=False)
    job.train(8)
    files = job.restart("cb", lost="a")[0]
    assert forms[0].format(900) not in files, job.log


def test_a_rollout_buffer_beside_weights_keeps_the_save(job):
    for number in range(40):
        slowly(job, f"buffer/chunk_{number}.npz", number, 5, True)
        if number % 10 == 9:
            job.write("a", "net.pt", number)
            job.write("a", "progress.json", number)
    job.write("a", "progress.json", 50)
    job.write("a", "buffer/chunk_40.npz", 40)
    job.idle(1)
    files = job.restart("cb", lost="a")[0]
    assert files["net.pt"] == files["progress.json"], files


@pytest.mark.parametrize("form", ["out/model.pt", "out/model_{}.pt", "out/step-{}/model.pt"])
@pytest.mark.parametrize("weights", [1, 2])
def test_a_note_written_at_the_start_and_after_each_save(job, form, weights):
    job.write("a", "out/progress.json", 0)
    job.train(20)
    for step in range(100, 900, 100):
        for name in (form, form.replace("model", "optim"))[:weights]:
            job.write("a", name.format(step), step)
        job.write("a", "out/progress.json", step)
        job.train(60, step=1)
    assert job.restart("ab")[0].get(form.format(800)) == "800", job.log


def test_a_broken_json_in_every_save(job):
    for step in (100, 200, 300, 400):
        job.write("a", "out/model.pt", step)
        job.write("a", "out/args.json", BROKEN_JSON)
        job.train(60, step=1)
    assert job.restart("ab")[0].get("out/model.pt") == "400", job.log


def test_pairs_of_weights_that_never_pause_are_never_split(job):
    for step in range(100, 7100, 100):
        for name in ("G_{}.pth", "D_{}.pth"):
            slowly(job, name.format(step), step, 0.3, False)
    slowly(job, "G_7100.pth", 7100, 0.3, False)
    job.write("a", "D_7100.pth", "half", closes=False)
    job.idle(8, runs=True, step=1)
    with pytest.raises(CannotResume, match="none of its saves could be proven whole"):
        job.restart("ab")
    assert job.read("a")["G_7100.pth"] == "7100"


def test_a_folder_that_is_called_tilde_is_protected_like_any_other(job):
    (job.root / "checkpoints").mkdir(), (job.root / "checkpoints/model.pt").write_text("the user's")
    for step in (1, 2):
        job.write("a", "~/checkpoints/model.pt", step), job.train(10, step=0.5)
    job.write("a", "~/checkpoints/model.pt", "half", closes=False)
    assert job.restart("ab") == [{"~/checkpoints/model.pt": "2"}] * 2
    assert (job.root / "checkpoints/model.pt").read_text() == "the user's"
