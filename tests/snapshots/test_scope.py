"""Settings and hidden files, which may be the user's, a tool's or part of a save."""

import re

import pytest

from raybootstrap.onhost.checkpoints import elsewhere
from raybootstrap.onhost.checkpoints.folder import protected_by


@pytest.fixture
def in_cwd(make_world):
    world = make_world(cwd="/project")
    world.write("a", "configs/base.yaml", "as it was")
    world.write("a", "out/given.yaml", "as it was")
    world.start("ab")
    return world


def save(job, files, steps=(100, 200, 300, 400)):
    for step in steps:
        for name in files:
            job.write("a", name.format(step), step)
        job.train(120, step=1)


@pytest.mark.parametrize(
    ("note", "weights"),
    [
        ("out/meta.yaml", "out/model.pt"),
        ("out/meta.toml", "out/actor/model.pt"),
        ("meta.yaml", "model.pt"),
        ("state.yaml", "out/model.pt"),
    ],
)
@pytest.mark.parametrize("cuts_weights", [False, True])
def test_settings_in_a_save_go_back_with_its_weights(in_cwd, note, weights, cuts_weights):
    save(in_cwd, [note, weights])
    in_cwd.write("a", note, 500)
    if cuts_weights:
        in_cwd.write("a", weights, "5", closes=False)
    in_cwd.idle(0.1)
    for files in in_cwd.restart("ab"):
        assert (files[note], files[weights]) == ("400", "400")


@pytest.mark.parametrize("note", ["save/CKPT+{}/CKPT.yaml", "checkpoint-{}/modeling.py"])
def test_a_spare_gets_all_of_a_saves_folder(in_cwd, note):
    save(in_cwd, [note.rpartition("/")[0] + "/model.ckpt", note])
    assert in_cwd.restart("cb", lost="a")[0][note.format(400)] == "400"


def test_settings_from_the_start_of_a_run_hold_back_no_later_save(in_cwd):
    in_cwd.write("a", "logs/version_0/hparams.yaml", "lr: 1")
    in_cwd.train(120, step=1)
    save(in_cwd, ["logs/version_0/checkpoints/last.ckpt"], steps=(100, 200))
    assert in_cwd.restart("cb", lost="a")[0] == {
        "logs/version_0/hparams.yaml": "lr: 1",
        "logs/version_0/checkpoints/last.ckpt": "200",
    }


def test_what_the_user_edits_meanwhile_is_left_alone(in_cwd):
    edited = ["configs/base.yaml", "configs/model/new.yaml", "next.yaml", "train.py", ".env"]
    for text in ("first", "second"):
        save(in_cwd, ["out/model.pt"])
        for name in edited:
            in_cwd.write("a", name, text)
    on_a, on_b = in_cwd.restart("ab")
    assert on_a == {"out/model.pt": "400", "out/given.yaml": "as it was", **dict.fromkeys(edited, "second")}
    assert on_b == {"out/model.pt": "400"}


@pytest.mark.parametrize(("name", "cwd"), [(".cache/run/ckpt.pt", None), (".checkpoints/ckpt.pt", "/project")])
def test_a_save_in_a_hidden_folder_is_protected(make_world, name, cwd):
    job = make_world(cwd=cwd)
    job.start("ab")
    job.write("a", ".cache/huggingface/hub/model.safetensors", "downloaded")
    save(job, [name])
    assert job.restart("cb", lost="a") == [{name: "400"}] * 2


def test_weights_in_a_hidden_folder_that_is_not_watched_are_found_for_the_warning(in_cwd, monkeypatch):
    # The test's own folder may lie in /dev/shm.
    monkeypatch.setattr(elsewhere, "NO_CHECKPOINTS", re.compile("^/proc/"))
    for name in (".runs/ckpt.pt", "out/model.pt"):
        in_cwd.write("a", name, 1)
    found = in_cwd.call("a", elsewhere.find, protected=protected_by(in_cwd.spec), mentioned=[], since_seconds=1e10)
    assert list(found) == [str(in_cwd.folder("a") / ".runs/ckpt.pt")]
