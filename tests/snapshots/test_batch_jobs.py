"""Jobs that write results and no checkpoint, in their own folder and in a shared one."""

import io
import tarfile

import pytest

from raybootstrap.onhost.checkpoints import signs
from tests.snapshots.test_endless_series import HALF, write_results, write_slowly


@pytest.fixture(params=["own folder", "shared folder"])
def job(make_world, request):
    world = make_world(**({"cwd": "/project", "shares_cwd": True} if request.param == "shared folder" else {}))
    world.start("ab")
    return world


@pytest.mark.parametrize(
    "form",
    [
        "out/shard-{:05}.parquet",
        "out/shard_{}.npy",
        "out/shard-{:06}.tar",
        "out/hidden_states_{}.pt",
        "out/checkpoint-500/part-{}.parquet",
        "out/{:03}/emb.npy",
        "out/part-{}.parquet",
    ],
)
def test_finished_results_outlive_a_restart(job, form):
    # What is named like weights gets five minutes to end as a save.
    numbers = range(18 if form.endswith(".pt") else 12)
    write_results(job, form, numbers, has_progress=False)
    files = job.restart("ab")[0]
    assert set(map(form.format, numbers)) <= set(files), job.log
    assert HALF not in files.values()


def test_results_named_by_their_inputs_outlive_a_restart(job):
    words = [first + second for first in "bcdfg" for second in "bcdfgh"]
    for word in words:
        write_slowly(job, f"features/{word}.npy", seconds=60)
    job.write("a", "features/zz.npy", HALF, closes=False)
    job.train(5)
    assert len(job.restart("ab")[0]) >= len(words) - 1, job.log


@pytest.mark.parametrize("seconds", [300, 900])
def test_one_array_that_is_filled_in_place_stays_with_its_progress(job, seconds):
    for number in range(seconds // 10):
        job.write("a", "out/emb.npy", number, closes=False)
        job.write("a", "progress.json", number)
        job.train(10, step=1)
    files = job.restart("ab")[0]
    assert "out/emb.npy" in files or "progress.json" not in files, (files, job.log)


def test_a_result_comes_back_with_its_companion(job):
    """The script skips a batch whose array exists."""
    for number in range(10):
        write_slowly(job, f"out/emb_{number}.npy")
        job.write("a", f"out/ids_{number}.json", "ids")
    job.write("a", "out/emb_10.npy", HALF, closes=False)
    job.train(10, step=1)
    files = job.restart("cb", lost="a")[0]
    assert len([name for name in files if "emb" in name]) == len([name for name in files if "ids" in name]) > 5


def test_results_beside_a_download_outlive_a_restart(job):
    """It has converted or downloaded a model once, and then writes results."""
    job.write("a", "models/model.bin", "weights")
    job.train(10)
    write_results(job, "out/part-{}.tar", range(12), has_progress=False)
    files = job.restart("cb", lost="a")[0]
    assert len([name for name in files if "part" in name]) == 12, (job.log, job.guard.warnings)


def test_progress_does_not_outrun_results_beside_a_download(job):
    job.write("a", "models/model.bin", "weights")
    job.train(10)
    write_results(job, "out/part-{}.tar", range(12))
    files = job.restart("cb", lost="a")[0]
    assert len([name for name in files if "part" in name]) > int(files.get("progress.json", -1)), (files, job.log)


def test_results_in_a_second_folder_outlive_a_restart(job):
    """One folder for each year, language or split."""
    for number in range(8):
        write_slowly(job, f"out/2019/part-{number}.tar")
    write_results(job, "out/2020/part-{}.tar", range(40), has_progress=False)
    warnings = job.guard.warnings
    files = job.restart("cb", lost="a")[0]
    assert len(files) == 48, (job.log, warnings)


def as_tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("empty"))
        (member := tarfile.TarInfo("rows")).size = 20_000
        archive.addfile(member, io.BytesIO(b"x" * member.size))
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.tar", as_tar()), ("a.parquet", b"PAR1" + b"rows" * 9 + b"PAR1"), ("a.json", b'{"rows": [1, 22]}')],
    ids=["tar", "parquet", "json"],
)
def test_a_result_that_was_cut_short_is_known_by_its_format(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    assert signs.is_whole(str(path)) is not False
    path.write_bytes(content[: len(content) // 2])
    assert signs.is_whole(str(path)) is False


@pytest.mark.parametrize("form", ["out/part-{:05}.parquet", "out/chunk_{}.pkl", "out/{word}.npy"])
@pytest.mark.parametrize("trains", [False, True], ids=["silent", "printing"])
@pytest.mark.parametrize("seconds", [5, 20])
def test_results_that_are_computed_and_then_written_at_once(job, form, trains, seconds):
    written = [form.format(number, word="w" * number) for number in range(1, 21)]
    for name in written:
        job.idle(seconds, runs=True, trains=trains, step=seconds / 5)
        job.write("a", name, "result")
        job.write("a", "out/done.txt", f"{name}\n", appends=True)
    job.idle(1.5, runs=True, step=0.5)
    files = job.restart("cb", lost="a")[0]
    assert set(written[:-2]) <= set(files), job.log
    assert set(files["out/done.txt"].split()) <= set(files)


def test_pieces_that_are_saved_again_after_a_pause_are_no_results(job):
    for step in (1, 2, 3):
        job.idle(45, runs=True, step=3)
        for piece in range(4 if step < 3 else 2):
            job.write("a", f"out/part_{piece}.pkl", step)
            job.idle(1, runs=True, step=0.25)
    job.idle(8, runs=True, step=1)
    assert set(job.restart("cb", lost="a")[0].values()) == {"2"}


@pytest.mark.parametrize("name", ["data/shard_{}_{}.bin", "out/emb_rank{}_{}.npy", "out/{}/part-{}.json"])
def test_silent_ranks_that_write_results_in_turn_keep_them(job, name):
    for count in range(20):
        for rank, host in enumerate("ab"):
            job.idle(10, runs=True, step=2)
            job.write(host, name.format(rank, count), count)
    job.idle(1, runs=True)
    assert len(job.restart("cb", lost="a")[0]) >= 39
