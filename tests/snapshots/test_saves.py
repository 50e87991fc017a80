"""What counts as a whole save."""

import os
import shutil
import zipfile

import pytest

from raybootstrap.core.checkpoints import names
from raybootstrap.onhost.checkpoints import signs


def shards(job, step, folder="runs", hosts=None):
    for rank, host in enumerate(hosts or job.ranks):
        job.write(host, f"{folder}/shard{rank}.pth.tar", step)


def both(step, folder="runs"):
    return {f"{folder}/shard{rank}.pth.tar": str(step) for rank in (0, 1)}


@pytest.mark.parametrize("trains", [False, True])
def test_shards_that_are_saved_in_place_go_back_together(job, trains):
    for step in (100, 200):
        shards(job, step)
        job.train(10)
    shards(job, 300, hosts="a")
    job.idle(600, trains=trains, step=5)
    assert job.restart("ac", lost="b") == [both(200), both(200)]
    assert job.set_aside("a") == {"runs/shard0.pth.tar": "300"}


def test_the_next_attempt_knows_which_files_belong_together(job):
    job.write("a", "model.pt", 1)
    job.write("a", "optimizer.pt", 1)
    job.train(10)
    job.restart("cb", lost="a")
    job.write("c", "model.pt", 2)
    job.train(120, step=1)
    assert job.restart("cb") == [{"model.pt": "1", "optimizer.pt": "1"}] * 2


def test_a_long_gathering_between_two_files_is_learnt_from_the_first_save(job):
    job.write("a", "model.pt", 1)
    job.train(20)
    job.write("a", "optimizer.pt", 1)
    job.train(100, step=1)
    job.write("a", "model.pt", 2)
    job.train(20)
    assert job.restart("cb", lost="a") == [{"model.pt": "1", "optimizer.pt": "1"}] * 2


def test_a_small_file_that_comes_first_is_part_of_the_save(job):
    for step in (1, 2):
        job.write("a", "step.json", step)
        job.write("a", "model.pt", step)
        job.train(10)
    job.write("a", "step.json", 3)
    job.train(100, step=1)
    assert job.restart("cb", lost="a")[0] == {"step.json": "2", "model.pt": "2"}


def test_a_sharded_save_over_one_folder_needs_its_own_metadata(job):
    def save(step, *files):
        for host, name in zip("aba", files, strict=False):
            job.write(host, f"ckpt/{name}", step)

    save(100, "__0_0.distcp", "__1_0.distcp")
    job.train(100, step=1)
    assert job.safe is None
    save(100, ".metadata")
    job.train(70, step=1)
    save(200, "__0_0.distcp", "__1_0.distcp")
    job.train(100, step=1)
    assert set(job.restart("ab")[1].values()) == {"100"}


@pytest.mark.parametrize("runs", [False, True])
def test_a_first_save_that_is_killed_between_two_files_is_set_aside(job, runs):
    job.train(5)
    job.write("a", "out/step-10/model.pt", 10)
    job.idle(50, runs=runs)
    assert job.restart("ab") == [{}, {}] and job.restored.has_set_aside
    assert not (job.folder("a") / "out/step-10").exists()


def test_collectives_inside_a_saving_function_prove_nothing(job):
    job.write("a", "model.pt", 1)
    job.is_saving = True
    job.train(100, step=1)
    assert job.safe is None
    job.is_saving = False
    job.train(5)
    assert job.safe


def test_a_file_that_is_open_or_torn_never_replaces_the_good_one(job):
    job.write("a", "ckpt.pt", "good")
    job.train(10)
    job.write("a", "ckpt.pt", "half", closes=False)
    job.train(100, step=1)
    job.write("a", "ckpt.pt", "PK\3\4 and no end")
    job.train(100, step=1)
    assert job.restart("ab", has_exited=True) == [{"ckpt.pt": "good"}] * 2


@pytest.mark.parametrize("kind", ["events", "appended", "rewritten", "open", "images"])
def test_logs_and_status_files_hold_no_snapshot_up(job, kind):
    def train(steps):
        for _ in range(steps):
            stamp = job.now_ns()
            if kind == "events":
                job.write("a", "logs/version_0/events.out.tfevents.1.a", "x", closes=False, appends=True)
            elif kind == "images":
                job.write("a", f"samples/{stamp}.png", "x")
            else:
                job.write("a", "progress.txt", f"{stamp}\n", closes=kind != "open", appends=kind != "rewritten")
            job.train(0.1)

    for epoch in (0, 1):
        train(60)
        job.write("a", f"logs/version_0/checkpoints/epoch={epoch}-step={epoch}0.ckpt", epoch)
    train(10)
    first, _ = job.restart("cb", lost="a")
    assert first["logs/version_0/checkpoints/epoch=1-step=10.ckpt"] == "1"


def test_a_file_that_only_gains_lines_is_not_taken_back(job):
    for attempt in "012":
        for host in "ab":
            job.write(host, "attempts", f"{attempt}\n", appends=True)
        folders = job.restart("ab", has_exited=True)
    assert folders == [{"attempts": "0\n1\n2\n"}] * 2


def test_a_save_with_one_file_fewer_agrees_with_its_pointer(job):
    def save(step, *files):
        for name in files:
            job.write("a", f"ds/global_step{step}/{name}", step)
        job.write("a", "ds/latest", f"global_step{step}")

    save(10, "model_states.pt", "extra.json")
    job.train(10)
    save(20, "model_states.pt")
    job.train(40)
    for files in job.restart("cb", lost="a"):
        assert files["ds/latest"] == "global_step20" and files["ds/global_step20/model_states.pt"] == "20"


def test_the_best_model_is_not_waited_for(job):
    for step in (1, 2):
        job.write("a", "last.pt", step)
        job.write("a", "best.pt", step)
        job.train(10)
    job.write("a", "last.pt", 3)
    job.train(1)
    assert job.restart("cb", lost="a")[0] == {"last.pt": "3", "best.pt": "2"}


def test_settings_from_the_start_do_not_hold_up_the_first_saves(job):
    job.write("a", "logs/hparams.yaml", "{}")
    job.idle(20)
    job.write("a", "logs/epoch=0.ckpt", 0)
    job.train(4)
    assert job.safe.name == "logs/epoch=0.ckpt"


def test_a_rank_that_is_stuck_counts_although_its_log_grows(job):
    job.write("a", "model.pt", 1)
    for _ in range(100):
        job.write("a", "train.log", "still here\n", appends=True)
        job.collectives["b"] += 1
        job.collectives["a"] = 1
        job.idle(0.1)
    assert job.safe is None


def test_a_silent_script_is_proven_by_its_next_save(job):
    for step in (1, 2):
        job.idle(2)
        job.write("a", "weights.npz", step)
    job.idle(1)
    assert job.restart("cb", lost="a")[0] == {"weights.npz": "1"}


def test_saves_at_every_step_are_never_mixed_by_a_slow_rank(job):
    for step in range(1, 40):
        job.write("a", "runs/shard0.pth.tar", step)
        job.idle(0.6)
        job.write("b", "runs/shard1.pth.tar", step)
        job.train(0.5)
    job.write("a", "runs/shard0.pth.tar", 40)
    job.idle(30)
    assert job.restart("ac", lost="b") == [both(39)] * 2


@pytest.mark.parametrize("earlier_saves", [0, 3])
def test_two_saves_between_two_samples_are_not_taken_for_one(job, earlier_saves):
    for step in range(earlier_saves):
        shards(job, step)
        job.train(10)
    shards(job, 10)
    job.write("a", "runs/shard0.pth.tar", 11)
    job.idle(15)
    job.write("b", "runs/shard1.pth.tar", 11)
    job.idle(1)
    job.fail()
    if earlier_saves:
        assert job.start("ab") == [both(2)] * 2
    else:
        assert job.safe is None


def test_a_script_that_writes_each_file_twice_in_a_save_still_gets_snapshots(job):
    for step in range(3):
        for host in "ab":
            for name in ("model.pt", "model.pt", "optimizer.pt", "optimizer.pt"):
                job.write(host, f"{host}/{name}", step)
        job.idle(8, runs=True)
    assert set(job.restart("ac", lost="b")[1].values()) == {"2"}


def test_a_save_that_is_deleted_to_make_room_for_the_next_comes_back(job):
    shards(job, 1)
    job.train(10)
    for host in "ab":
        shutil.rmtree(job.folder(host) / "runs")
    job.write("a", "notes.txt", "saving")
    job.train(100, step=1)
    assert job.restart("ab")[0] == both(1)


def test_a_save_that_is_renamed_to_make_way_for_the_next_comes_back(job):
    job.write("a", "ckpt.pt", 1)
    job.train(10)
    os.rename(job.folder("a") / "ckpt.pt", job.folder("a") / "ckpt_old.pt")
    job.train(20)
    assert job.restart("ab")[0] == {"ckpt.pt": "1"}


def test_a_temporary_folder_that_only_rank_0_renames_comes_back_whole(job):
    shards(job, 5, "tmp-checkpoint-5")
    job.train(8)
    assert job.safe is None
    os.rename(job.folder("a") / "tmp-checkpoint-5", job.folder("a") / "checkpoint-5")
    job.train(10)
    assert job.restart("cd", lost="a") == [both(5, "checkpoint-5")] * 2


def test_a_link_to_the_newest_save_goes_back_with_it(job):
    for step in (10, 20):
        shards(job, step, f"step-{step}")
        (job.folder("a") / "latest").unlink(missing_ok=True)
        (job.folder("a") / "latest").symlink_to(f"step-{step}")
        job.train(10 if step == 10 else 0)
    assert job.restart("ac", lost="b") == [{**both(10, "step-10"), "latest": "-> step-10"}] * 2


@pytest.mark.parametrize(
    ("name", "stays"), [("ckpt.pt", True), ("tried", True), ("model.pt", False), ("shard0.pt", False)]
)
def test_one_whole_file_just_before_an_exit_counts_unless_it_is_named_as_a_part(job, name, stays):
    job.write("a", name, 1)
    assert job.restart("ab", has_exited=True)[0] == ({name: "1"} if stays else {})


@pytest.mark.parametrize(("name", "stays"), [("checkpoint.pt", True), ("model.pt", False)])
def test_a_whole_archive_that_is_named_as_a_checkpoint_outlives_a_kill_just_after_it(job, name, stays):
    with zipfile.ZipFile(job.folder("a") / name, "w") as archive:
        archive.writestr("data", "1")
    job.fail()
    assert bool(job.guard.ledger.current) == stays


def test_what_ranks_save_as_they_fail_is_set_aside(job):
    for step in (1, 2):
        shards(job, step)
        job.train(10)
    job.write("a", "runs/shard0.pth.tar", 25)
    job.write("b", "runs/shard1.pth.tar", 26)
    assert job.restart("ab", has_exited=True) == [both(2)] * 2


def test_what_ranks_save_when_they_are_stopped_counts_and_is_frozen_before_the_next_save(job):
    shards(job, 7)
    assert job.restart("ab", was_stopped=True) == [both(7)] * 2
    shards(job, 8, hosts="a")
    assert job.restart("ab") == [both(7)] * 2


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("out/checkpoint-500/model-00001-of-00003.safetensors", "out/checkpoint-#/model-*-of-*.safetensors"),
        ("global_step10/bf16_zero_pp_rank_3_mp_rank_00_optim.pt", "global_step#/bf*_zero_pp_rank_*_mp_rank_*_optim.pt"),
        ("version_0/epoch=3-step=80-val_loss=0.12.ckpt", "version_#/epoch=#-step=#-val_loss=#.ckpt"),
        ("step-20/__3_0.distcp", "step-#/__*_*.distcp"),
        ("out/1/rank0.pt", "out/#/rank*.pt"),
        ("ckpt_3.pt", "ckpt_*.pt"),
        ("resnet50/500/model-00012-of-00030.safetensors", "resnet#/#/model-*-of-*.safetensors"),
        ("81234/ckpt_500_3.pt", "#/ckpt_#_*.pt"),
        ("resnet50/ema_0.999_500.pt", "resnet#/ema_*_#.pt"),
        ("unet256_step500.pt", "unet*_step#.pt"),
        ("ckpt500_12.pt", "ckpt#_#.pt"),
        ("500/w12.pt", "#/w*.pt"),
        ("ckpt_300_rank3.pt", "ckpt_#_rank*.pt"),
        ("iter_0000100/mp_rank_00/model_optim_rng.pt", "iter_#/mp_rank_*/model_optim_rng.pt"),
    ],
)
def test_steps_are_told_from_ranks(name, pattern):
    assert names.kind_of(name, ranks=8).pattern == pattern


def test_torch_and_safetensors_say_whether_they_were_written_to_the_end(tmp_path):
    import torch
    from safetensors.torch import save_file

    torch.save({"w": torch.ones(9000)}, tmp_path / "any name")
    save_file({"w": torch.ones(9000)}, tmp_path / "m.safetensors")
    for path in tmp_path.iterdir():
        whole = path.read_bytes()
        assert signs.is_whole(str(path)) is True
        for length in (3, 100, len(whole) - 30):
            path.write_bytes(whole[:length])
            assert signs.is_whole(str(path)) is False


def test_an_end_marker_does_not_vouch_for_a_shard_that_came_after_it(job):
    for host, name in (("a", "__0_0.distcp"), ("b", "__1_0.distcp"), ("a", ".metadata")):
        job.write(host, f"ckpt/{name}", 1)
    job.write("a", "ckpt/__0_0.distcp", 2)
    job.idle(2)
    job.write("b", "ckpt/__1_0.distcp", 2)
    job.idle(1)
    assert job.restart("ab") == [{}, {}]


@pytest.mark.parametrize("ahead", ["a", "b"])
def test_two_saves_that_ran_together_while_a_host_was_cut_off_are_not_mixed(job, ahead):
    def save_while_cut_off(step):
        job.unheard.add("b")
        job.idle(31)
        shards(job, step)
        job.idle(5)
        job.write(ahead, f"runs/shard{'ab'.index(ahead)}.pth.tar", step + 1)
        job.idle(4)
        job.unheard.clear()
        job.restart_helper("b")
        job.idle(15)

    def restored_steps():
        job.fail()
        return sorted(job.start("ab")[0].values())

    for step in range(3):
        shards(job, step)
        job.train(10)
    save_while_cut_off(10)
    assert restored_steps() == ["2", "2"]
    save_while_cut_off(20)
    shards(job, 22)
    job.train(10)
    assert restored_steps() == ["22", "22"]


@pytest.mark.parametrize(("last", "resumed"), [("2" * 3000, "2" * 3000), ("2" * 40, "1" * 3000)], ids=["whole", "cut"])
def test_a_save_that_an_error_breaks_off_is_known_by_its_size(job, last, resumed):
    job.write("a", "ckpt.pkl", "1" * 3000)
    job.train(10)
    job.write("a", "ckpt.pkl", last)
    assert job.restart("ab", has_exited=True) == [{"ckpt.pkl": resumed}] * 2
