"""Names with several numbers, and a model that is saved untrained. Each file holds the number of its save."""

import pytest

from tests.snapshots.test_epochs import world_of

HYDRA = "outputs/2026-03-14/10-22-31/"


def save(job, names, number):
    job.train(150, step=30)
    for at, name in enumerate(names):
        if at:
            job.idle(2, runs=True, step=0.5)
        job.write("a", name.format(step=500 * number, epoch=number, minute=10 + 3 * number), number)


def cut_and_check(job, names, last, written=1, hang=8):
    for number in range(1, last):
        save(job, names, number)
    save(job, names[:written], last)
    job.idle(hang, runs=True, step=1)
    files = job.restart("cb", lost="a")[0]
    newest = max(map(int, files.values()))
    assert newest == last - 1, ({name: n for name, n in files.items() if int(n) >= last - 1}, job.log[-1:])


@pytest.mark.parametrize("last", [3, 12])
@pytest.mark.parametrize(
    "names",
    [
        [HYDRA + "unet64_{step}.pt", HYDRA + "unet256_{step}.pt"],
        ["out/unet64_{step}.pt", "out/unet256_{step}.pt"],
        ["runs/resnet50/model_{step}_fp32.pt", "runs/resnet50/model_{step}_fp16.pt"],
        [HYDRA + "model_{step}.pt", HYDRA + "ema_0.999_{step}.pt", HYDRA + "ema_0.9999_{step}.pt"],
        ["ckpts/20260314_10{minute}00/unet_64.pt", "ckpts/20260314_10{minute}00/unet_256.pt"],
    ],
    ids=["cascade", "cascade in a plain folder", "precisions", "two emas", "a dated folder for each save"],
)
def test_files_that_differ_by_a_fixed_number(make_world, names, last):
    cut_and_check(world_of(make_world, 8), names, last, written=len(names) - 1)


@pytest.mark.parametrize("last", [2, 5, 12])
@pytest.mark.parametrize(
    "names", [["model_{step}.pt", "optim.pt"], ["model_{epoch}.pt", "optim.pt"]], ids=["step", "epoch"]
)
def test_a_cut_save_after_initial_weights_were_saved_alone(make_world, names, last):
    job = world_of(make_world, 8)
    job.idle(20, runs=True, step=5)
    job.write("a", "out/model_0.pt", 0)
    cut_and_check(job, ["out/" + name for name in names], last)


@pytest.mark.parametrize("folder", [HYDRA, "out/"])
def test_guided_diffusions_names_with_two_ema_rates(make_world, folder):
    names = ["model{step:06d}.pt", "ema_0.999_{step:06d}.pt", "ema_0.9999_{step:06d}.pt", "opt{step:06d}.pt"]
    cut_and_check(world_of(make_world, 8), [folder + name for name in names], 4)


@pytest.mark.parametrize("step", ["{step}", "step{step}"])
@pytest.mark.parametrize("pair", [("ema_0.999_", "ema_0.9999_"), ("unet64_", "unet256_")], ids=["rates", "sizes"])
def test_slow_files_that_differ_by_a_number_before_their_step(make_world, pair, step):
    job = world_of(make_world, 8)
    for number in (1, 2, 3):
        job.train(150, step=30)
        for name in [*pair, "opt_"][: 2 if number == 3 else 3]:
            job.write("a", f"out/{name}{step.format(step=500 * number)}.pt", number)
            job.idle(12, runs=True, step=2)
    found = newest_after_a_loss(job)
    assert found[0] == 2, found


@pytest.mark.parametrize("folder", ["out/", "runs/resnet50/", "runs/run_42/", HYDRA])
@pytest.mark.parametrize("first", [0, 1])
def test_a_silent_script_that_saves_every_few_seconds(make_world, folder, first):
    job = world_of(make_world, 8)
    for number in range(first, 6):
        job.idle(8, runs=True, step=1)
        job.write("a", f"{folder}G_{500 * number}.pth", number)
        job.idle(2, runs=True, step=0.5)
        if number < 5:
            job.write("a", f"{folder}D_{500 * number}.pth", number)
    found = newest_after_a_loss(job)
    assert found[0] == 4, found


def test_the_second_save_after_a_slow_start_and_initial_weights(make_world):
    job = world_of(make_world, 8)
    job.idle(920, runs=True, step=100)
    job.write("a", "out/model_0.pt", 0)
    for number in (1, 2):
        save(job, ["out/model_{epoch}.pt", "out/optim.pt"], number)
    job.train(100, step=20)
    assert job.restart("cb", lost="a")[0].get("out/optim.pt") == "2", job.log


def test_the_save_after_a_first_milestone_becomes_safe(make_world):
    job = world_of(make_world, 16)
    for number in (1, 2, 3):
        save(job, ["latest_net_G.pth", *["{epoch}_net_G.pth"] * (number == 2)], number)
    job.train(100, step=20)
    assert job.restart("cb", lost="a")[0]["latest_net_G.pth"] == "3", job.log


def newest_after_a_loss(job):
    files = job.restart("cb", lost="a")[0]
    newest = max(map(int, files.values()), default=0)
    return newest, sorted(name[-22:] for name, number in files.items() if int(number) == newest), job.log[-1:]


@pytest.mark.parametrize("kept", ["model_epoch{}.pt", "model.pt"])
def test_the_first_epoch_that_does_not_improve_becomes_safe(make_world, kept):
    """`last.pt` is saved before training and after each epoch, and the model too if its score improved."""
    job = world_of(make_world, 8)
    job.train(20, step=5)
    job.write("a", "out/last.pt", 0)
    for epoch in (1, 2, 3, 4):
        job.train(3600, step=400)
        job.write("a", "out/last.pt", epoch)
        if epoch < 4:
            job.idle(1, runs=True, step=0.5)
            job.write("a", "out/" + kept.format(epoch), epoch)
    job.train(3000, step=200)
    warnings = list(job.guard.warnings)
    assert job.restart("cb", lost="a")[0]["out/last.pt"] == "4", (warnings, job.log[-1:])


@pytest.mark.parametrize("folder", ["runs/resnet50/", HYDRA, "runs/81234/"])
@pytest.mark.parametrize("last", [3])
def test_a_cut_save_whose_step_is_a_folder_in_a_numbered_run(make_world, folder, last):
    """Saves come every 400 s, and the last comes 80 s after the one before, as when an epoch ends."""
    job = world_of(make_world, 8)
    for number in range(1, last + 1):
        job.train(80 if number == last else 400, step=20)
        job.write("a", f"{folder}{500 * number}/model.pt", number)
        job.idle(2, runs=True, step=0.5)
        if number < last:
            job.write("a", f"{folder}{500 * number}/optim.pt", number)
    job.idle(8, runs=True, step=1)
    found = newest_after_a_loss(job)
    assert found[0] == last - 1, found


@pytest.mark.parametrize("folder", ["runs/resnet50/", HYDRA, "runs/81234/"])
@pytest.mark.parametrize("written", [8, 7], ids=["whole", "cut"])
def test_step_and_rank_in_a_numbered_run(make_world, folder, written):
    job = world_of(make_world, 8)
    for number in (1, 2, 3, 4):
        job.train(150, step=30)
        for rank in range(written if number == 4 else 8):
            job.write("ab"[rank // 4], f"{folder}ckpt_{500 * number}_rank{rank}.pt", number)
    job.train(100, step=20) if written == 8 else job.idle(8, runs=True, step=1)
    files = job.restart("cb", lost="a")
    wanted = 4 if written == 8 else 3
    names = {f"{folder}ckpt_{500 * wanted}_rank{rank}.pt" for rank in range(8)}
    seen = [sorted(set(host.values())) for host in files], job.log
    assert all(names <= host.keys() for host in files), seen
    assert max(int(number) for host in files for number in host.values()) == wanted, seen


LAYOUTS = {
    "ema rates": ["model_{step}.pt", "model_{step}_ema999.pt", "model_{step}_ema9999.pt"],
    "ema rates apart": ["model_{step}_ema_999.pt", "model_{step}_ema_9999.pt"],
    "sizes after the step": ["{step}_unet_128.pt", "{step}_unet_256.pt"],
    "dated folders": ["20260314_10{minute}00/unet_64.pt", "20260314_10{minute}00/unet_256.pt"],
    "step joined to a word": ["update{step}/unet_64.pt", "update{step}/unet_256.pt"],
}


@pytest.mark.parametrize("last", [2, 12])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cut_save_whose_files_take_six_seconds_each(make_world, layout, last):
    job, names = world_of(make_world, 8), LAYOUTS[layout]
    for number in range(1, last + 1):
        job.train(300, step=50)
        for at, name in enumerate(names[:-1] if number == last else names):
            if at:
                job.idle(6, runs=True, step=1)
            job.write("a", "out/" + name.format(step=500 * number, minute=10 + 3 * number), number)
    job.idle(8, runs=True, step=1)
    files = job.restart("cb", lost="a")[0]
    assert max(map(int, files.values())) == last - 1, [name for name in files if files[name] == str(last)]


@pytest.mark.parametrize("last", [2, 3])
def test_slow_numbered_pieces_in_folders_that_count_saves_from_one(make_world, last):
    job = world_of(make_world, 2)
    for number in range(1, last + 1):
        job.train(30, step=2)
        for piece in (2, 3, 4)[: 2 if number == last else 3]:
            job.write("a", f"out/save_{number}/net_{piece}.pt", number)
            job.idle(9, runs=True, step=3)
    assert newest_after_a_loss(job)[0] == last - 1
