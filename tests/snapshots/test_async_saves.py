"""Threads save while training goes on, and each save begins before or just as the last is done."""

import contextlib
import os
import shutil

import pytest

from raybootstrap.core.checkpoints import resuming
from raybootstrap.onhost.checkpoints.restoring import CannotResume
from tests.snapshots.scripts import CUT, STORAGE

LAYOUTS = {
    "folder": [("a", "out/step-{}/model.pt"), ("a", "out/step-{}/optim.pt")],
    "dcp": [("a", "out/step-{}/__0_0.distcp"), ("b", "out/step-{}/__1_0.distcp"), ("a", "out/step-{}/.metadata")],
    "one file": [("a", "out/epoch=0-step={}.ckpt")],
    "loose shards": [("a", "out/step{}_rank0.pt"), ("b", "out/step{}_rank1.pt")],
}


STORAGES = pytest.mark.parametrize("storage", ["local", "shared-cwd"])


def begin(make_world, storage, has_optimizer=True):
    job = make_world(**STORAGE[storage])
    job.has_optimizer = has_optimizer
    job.start("ab"), job.train(20)
    return job


def delete(job, name):
    path = job.folder("a") / name
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def write_slowly(job, host, name, step, is_cut=False):
    """The optimizer steps five times meanwhile."""
    job.write(host, name.format(step), CUT, closes=False)
    job.train(10, step=2)
    if not is_cut:
        job.write(host, name.format(step), step)


@STORAGES
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("saves, cut_in", [(2, 0), (5, -1)])
def test_the_last_whole_save_comes_back(make_world, storage, layout, saves, cut_in):
    job, files = begin(make_world, storage, has_optimizer=False), LAYOUTS[layout]
    for step in range(100, 100 * saves + 1, 100):
        for host, name in files:
            write_slowly(job, host, name, step)
        delete(job, f"out/step-{step - 200}")
    for host, name in files[:cut_in]:
        write_slowly(job, host, name, step + 100)
    write_slowly(job, *files[cut_in], step + 100, is_cut=True)
    assert not job.guard.warnings
    for found in job.restart("cb", lost="a"):
        assert [found.get(name.format(step)) for _, name in files] == [str(step)] * len(files), job.log
        assert not any(name.format(step + 100) in found for _, name in files)


def save_until_cut(job, names, steps, keeps=None):
    """Returns the step of the last whole save."""
    for place, step in enumerate(steps[:-1]):
        for name in names:
            write_slowly(job, "a", name, step)
        for name in names if keeps and place >= keeps else ():
            delete(job, name.format(steps[place - keeps]))
    write_slowly(job, "a", names[0], steps[-1], is_cut=True)
    return steps[-2]


def assert_resumes_from(job, names, step):
    found = job.restart("ab", has_exited=True)[0]
    assert [found.get(name.format(step)) for name in names] == [str(step)] * len(names), job.log
    assert CUT not in found.values()


@STORAGES
@pytest.mark.parametrize(
    "names", [["out/ckpt_{}.pt"], ["G_{}.pth", "D_{}.pth"], ["{}/model.pt", "{}/optim.pt"]], ids=str
)
@pytest.mark.parametrize("keeps", [None, 1, 3])
def test_bare_numbers_are_steps_if_they_follow_the_optimizer_or_old_ones_go(make_world, storage, names, keeps):
    job, stride = begin(make_world, storage, has_optimizer=not keeps), 1 if keeps else 5 * len(names)
    last = save_until_cut(job, names, range(100, 100 + 9 * stride, stride), keeps)
    assert not job.guard.warnings
    assert_resumes_from(job, names, last)
    job.train(20)
    assert_resumes_from(job, names, save_until_cut(job, names, range(200, 200 + 2 * stride, stride)))


def test_numbers_that_may_count_pieces_are_never_split_and_never_pass_in_silence(make_world):
    job = begin(make_world, "local")
    save_until_cut(job, ["out/model_{}.pt"], range(2, 15))
    with pytest.raises(CannotResume, match="none of its saves could be proven whole"):
        job.restart("cb", lost="a")


@pytest.mark.parametrize("name", ["ckpt/{0}00/weights_{1}.pt", "ckpt/model_{0}00_layers_{1}.pt", "ckpt/weights_{1}.pt"])
def test_pieces_that_are_named_for_an_offset_are_one_save(make_world, name):
    job, offsets = begin(make_world, "local"), range(0, 6000, 1000)
    for number in (1, 2, 3):
        job.train(300, step=10)
        for offset in offsets[: 4 if number == 3 else None]:
            write_slowly(job, "a", name.format(number, offset), number)
    for found in job.restart("ab", has_exited=True):
        assert [found.get(name.format(2, offset)) for offset in offsets] == ["2"] * 6 and "3" not in found.values()


@STORAGES
@pytest.mark.parametrize("folder, mark", [("ck/step_{}", ".tmp"), ("ck/{}", ".orbax-checkpoint-tmp-0")])
def test_a_folder_that_is_renamed_when_it_is_done(make_world, storage, folder, mark):
    job = begin(make_world, storage, has_optimizer=False)
    for step in range(100, 900, 100):
        for name in ("model.pt", "optim.pt"):
            write_slowly(job, "a", f"{folder}{mark}/{name}", step)
        os.rename(job.folder("a") / (folder.format(step) + mark), job.folder("a") / folder.format(step))
        delete(job, folder.format(step - 200))
    write_slowly(job, "a", f"{folder}{mark}/model.pt", 900, is_cut=True)
    assert_resumes_from(job, [f"{folder}/model.pt", f"{folder}/optim.pt"], 800)


@pytest.mark.parametrize("other", ["last.ckpt", "best.ckpt", "optimizer.pt", "progress.json"])
def test_a_file_with_no_step_that_follows_each_save(make_world, other):
    job, names = begin(make_world, "local"), ["ck/epoch=0-step={}.ckpt", f"ck/{other}"]
    for step in range(100, 600, 100):
        write_slowly(job, "a", names[0], step), job.write("a", names[1], step)
    write_slowly(job, "a", names[0], 600, is_cut=True)
    assert_resumes_from(job, names, 500)


@pytest.mark.parametrize("other", ["optimizer.pt", "progress.json"])
def test_a_file_with_no_step_that_opens_each_save_is_never_mixed(make_world, other):
    job = begin(make_world, "local")
    for step in range(100, 900, 100):
        job.write("a", other, step), write_slowly(job, "a", "model_step{}.pt", step, is_cut=step == 800)
    with pytest.raises(CannotResume):
        job.restart("ab")


@STORAGES
@pytest.mark.parametrize("keeps", [1, 2])
@pytest.mark.parametrize("is_in_a_save", [False, True])
def test_a_pointer_that_moves_only_as_the_next_save_begins(make_world, storage, keeps, is_in_a_save):
    job, files = begin(make_world, storage), [(host, f"7b/{name}") for host, name in LAYOUTS["dcp"]]
    for step in range(100, 600, 100):
        for host, name in files:
            write_slowly(job, host, name, step)
        job.train(60, step=2)
        if step < 500 or is_in_a_save:
            job.write("a", "7b/out/latest", f"step-{step}"), delete(job, f"7b/out/step-{step - 100 * keeps}")
    if is_in_a_save:
        write_slowly(job, *files[0], 600, is_cut=True)
    step = 500 if is_in_a_save else 400
    for found in job.restart("cb", lost="a"):
        assert found["7b/out/latest"] == f"step-{step}" and all(name.format(step) in found for _, name in files)
    assert resuming.headline(job.restored.manifest) == f"7b/out/step-{step}"


def play(job, spans, until):
    """Each span has a host, a name, and the seconds at which that file is opened and closed."""
    for second in range(1, until + 1):
        for host, name, opened, closed in spans:
            if opened <= second <= closed:
                text = "1" if second == closed else CUT if second == opened else "x"
                job.write(host, name, text, closes=second == closed, appends=opened < second < closed)
        job.train(1, step=0.5)


def overlapping_threads(step):
    return [
        ("a", f"out/step-{step}00/model.pt", 20 * step, 20 * step + 6),
        ("a", f"out/step-{step}00/optim.pt", 20 * step + 8, 20 * step + 22),
    ]


def with_a_closing_note(step):
    return [*overlapping_threads(step), ("a", f"out/step-{step}00/progress.json", 20 * step + 24, 20 * step + 24)]


def a_slower_disk(step):
    return [
        ("b", f"out/step-{step}00/rank1.pt", 20 * step + 2, 20 * step + 4),
        ("a", f"out/step-{step}00/rank0.pt", 26 * step - 4, 26 * step + 20),
    ]


@STORAGES
@pytest.mark.parametrize("script", [overlapping_threads, with_a_closing_note, a_slower_disk])
@pytest.mark.parametrize("until", [114, 135, 170, 250])
def test_of_saves_that_overlap_the_last_whole_one_comes_back(make_world, storage, script, until):
    job, saves = begin(make_world, storage), [script(step) for step in range(1, 9)]
    play(job, [span for save in saves for span in save], until)
    whole = [save for save in saves if all(closed < until - 5 for *_, closed in save)][-1]
    for found in job.restart("ab"):
        assert [found.get(name) for _, name, *_ in whole] == ["1"] * len(whole), job.log
        assert max(found) == max(name for _, name, *_ in whole)


def test_a_pointer_that_is_ahead_of_the_slowest_host_is_never_restored(make_world):
    job = begin(make_world, "local")
    for step in range(1, 9):
        for host, name, is_closed in [
            ("b", f"{step}00/rank1", True),
            ("a", f"{step}00/rank0", False),
            ("a", f"{step - 1}00/rank0", True),
        ][: 2 + (step > 1)]:
            job.write(host, f"out/step-{name}.pt", step if is_closed else CUT, closes=is_closed), job.train(4, step=1)
        job.write("b", "out/latest", f"step-{step}00"), job.train(4, step=1)
    with contextlib.suppress(CannotResume):
        found = job.restart("ab")[0]
        assert "out/latest" not in found or f"out/{found['out/latest']}/rank0.pt" in found


@pytest.mark.parametrize("name, text", [("dpo/latest", "step={}-loss=0.4321.ckpt"), ("last_run_id.txt", "20270102")])
def test_no_other_number_in_a_pointer_holds_a_save_up(make_world, name, text):
    job, names = begin(make_world, "local"), ["dpo/step={}-loss=0.4321.ckpt"]
    for step in (4000, 5000):
        job.write("a", f"sft/step-{step}/model.pt", step), job.write("a", "sft/latest", f"step-{step}")
        job.train(100, step=2)
    for step in range(100, 600, 100):
        write_slowly(job, "a", names[0], step), job.write("a", name, text.format(step))
    write_slowly(job, "a", names[0], 600, is_cut=True)
    assert_resumes_from(job, names, 500)
