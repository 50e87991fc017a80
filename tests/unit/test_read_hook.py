"""What a real Python says it reads as it resumes."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy
import pytest
import torch

from raybootstrap.core.checkpoints.samples import Stamp
from raybootstrap.core.names import READS_VARIABLE, STEPS_VARIABLE
from raybootstrap.onhost.checkpoints import note_contents, positions, read_watch
from raybootstrap.onhost.system import code_cache
from raybootstrap.transport import bootstrap
from tests.bed.site import eventually


@pytest.fixture
def resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    code, watch, project = code_cache.install(bootstrap._sources()), tmp_path / "watch.json", tmp_path / "project"
    (tmp_path / "real").mkdir()
    project.symlink_to("real")
    (project / "history.csv").write_text("1\n")
    folder = SimpleNamespace(top=".", path=lambda name: str(project / name))
    monkeypatch.setattr(read_watch, "ProtectedFolder", lambda session, protected: folder)
    monkeypatch.setattr(read_watch, "_path", lambda session, protected: watch)
    started = []

    def start(script, notes=("history.csv",), notes_lookups=False):
        read_watch.begin(None, protected={}, notes=notes, notes_lookups=notes_lookups)
        env = {**os.environ, "PYTHONPATH": str(code), STEPS_VARIABLE: "1", READS_VARIABLE: str(watch)}
        command = [sys.executable, "-c", f"import os, pathlib\n{script}\nopen('went-on', 'w')"]
        started.append(subprocess.Popen(command, cwd=project, env=env))
        return started[-1], read_watch.ReadWatch(None, {}, folder)

    yield start
    for process in started:
        process.kill(), process.wait()


READS = [
    "open('history.csv').read()",
    "open(b'./history.csv', 'r+')",
    "pathlib.Path('../real/history.csv').read_text()",
    "import numpy; numpy.loadtxt('history.csv')",
]


@pytest.mark.parametrize("script", READS)
def test_a_script_that_reads_a_watched_note_goes_no_further(resumed, tmp_path, script):
    process, watch = resumed(script)
    eventually(lambda: watch.reads({}, list, False)["read"] == ["history.csv"], 60)
    assert process.poll() is None and not (tmp_path / "real/went-on").exists()


@pytest.mark.parametrize("script", ["os.path.exists('log.txt')", "pathlib.Path('log.txt').is_file()"])
def test_so_does_one_that_looks_for_a_note_that_was_lost(resumed, script):
    _, watch = resumed(script, notes=["log.txt"])
    eventually(lambda: watch.reads({}, list, False)["read"] == ["log.txt"], 60)


@pytest.mark.parametrize("script", ["open('history.csv', 'a+')", "open('history.csv', 'w+')", "os.stat('history.csv')"])
def test_writing_is_no_read(resumed, script):
    process, watch = resumed(script)
    assert process.wait(60) == 0 and watch.reads({}, list, False) == {"read": [], "looked_for": []}


@pytest.mark.parametrize(
    ("changed", "steps", "has_trained"),
    [({"history.csv": Stamp(4)}, [], False), ({}, [], True), ({}, [(1, 50)], False)],
)
def test_a_read_after_training_goes_on(resumed, tmp_path, changed, steps, has_trained):
    process, watch = resumed(READS[0])
    eventually((tmp_path / "watch.json.seen").exists, 60)
    assert watch.reads(changed, lambda: steps, has_trained)["read"] == []
    assert process.wait(60) == 0


def test_after_a_first_save_lookups_are_noted_and_answered_as_ever(resumed):
    script = """
import pickle, shutil
assert not os.path.exists('a.json') and not pathlib.Path('out/b.csv').exists() and not os.path.isfile('/c.json')
assert os.path.exists('history.csv') and os.path.exists(1) and not os.path.exists('\\0') and not os.path.exists('d.pt')
assert pickle.loads(pickle.dumps(os.path.exists)) is os.path.exists
"""
    process, watch = resumed(script, notes=[], notes_lookups=True)
    assert process.wait(60) == 0
    assert watch.reads({}, list, False) == {"read": [], "looked_for": ["a.json", "out/b.csv"]}


@pytest.mark.parametrize(
    ("key", "counts"), [("epoch", True), ("step", True), ("EPOCHS_RUN", True), ("max_steps", None), ("seed", False)]
)
def test_a_checkpoint_that_has_its_epoch_needs_no_note(tmp_path, key, counts):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward(), optimizer.step()
    torch.save({"optimizer": optimizer.state_dict(), key: 3}, tmp_path / "last.pt")
    numpy.savez(tmp_path / "last.npz", **{"weights": [1], key: 3})
    (tmp_path / "last.pkl").write_bytes(pickle.dumps({"a": [key], "weights": [1], key: 3}))
    (tmp_path / "last.h5").write_bytes(b"\x89HDF epoch")
    found = [positions.has_a_position(str(tmp_path / f"last.{suffix}")) for suffix in ("pt", "npz", "pkl", "h5")]
    assert found == [counts, counts, counts or None, None]


@pytest.mark.parametrize(
    ("saved", "counts"),
    [
        ({"epoch": 1}, True),
        ({"args": {"start_epoch": 0}, "w": 1}, None),
        ({"a": {"b": 1, "step": 2}, "w": 1}, None),
        ({"a": {}, "epoch": 1}, True),
    ],
)
def test_only_a_key_at_the_top_is_surely_the_scripts_own(tmp_path, saved, counts):
    torch.save(saved, tmp_path / "last.pt")
    assert positions.has_a_position(str(tmp_path / "last.pt")) is counts


@pytest.mark.parametrize(
    ("text", "is_blank"),
    [("", True), ("[]", True), ('{"epoch": 0}', False), ("epoch,top1,mAP@50,top-5\n", True), ("0,0.25\n", False)],
)
def test_a_heading_is_no_epochs_row(tmp_path, text, is_blank):
    (tmp_path / "note").write_text(text)
    assert note_contents.is_blank(str(tmp_path / "note")) == is_blank
