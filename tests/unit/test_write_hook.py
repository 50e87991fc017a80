"""What a real Python says it writes in a `--cwd`."""

import os
import subprocess
import sys

import pytest

from raybootstrap.core.names import CLAIMS_VARIABLE
from raybootstrap.onhost.store.claims import Claims
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from raybootstrap.onhost.system import code_cache
from raybootstrap.transport import bootstrap


@pytest.fixture
def claims_of(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    code = code_cache.install(bootstrap._sources())
    claims = Claims(SnapshotStore("lab", "job"), "gpu01", str(tmp_path / "project"))
    claims.add(())
    (tmp_path / "real").mkdir()
    (tmp_path / "real/given.yaml").write_text("")
    (tmp_path / "project").symlink_to("real")

    def run(script, is_shared=False):
        if is_shared:
            claims.begin_journal()
        env = {**os.environ, "PYTHONPATH": str(code), CLAIMS_VARIABLE: claims.for_the_hook()}
        command = [sys.executable, "-c", f"import os, pathlib, shutil\n{script}"]
        subprocess.run(command, cwd=tmp_path / "project", env=env, check=True)
        return list(claims.read())

    return run


@pytest.mark.parametrize(
    ("script", "claimed"),
    [
        ("open('meta.yaml', 'w'); open('meta.yaml', 'a'); open('model.pt', 'w')", ["meta.yaml"]),
        ("open('given.yaml'); open('../outside.yaml', 'w'); open(1, 'w', closefd=False)", []),
        ("pathlib.Path('.step').write_text('1'); shutil.copy('given.yaml', 'copy.toml')", [".step", "copy.toml"]),
        ("os.mkdir('sub'); os.chdir('sub'); open(b'caf\\xe9\\n.py', 'x')", ["sub/caf\udce9\n.py"]),
        ("open('draft', 'w'); os.replace('draft', 'meta.yaml')", ["meta.yaml"]),
        ("os.makedirs('../d/e'); open('../d/e/m.yaml', 'w'); os.rename('../d', 'out')", ["out/e/m.yaml"]),
        ("os.symlink('given.yaml', 'latest.yaml')", ["latest.yaml"]),
        ("class A:\n def __del__(self, path=pathlib.Path('end.yaml')): path.write_text('')\na = A()", ["end.yaml"]),
    ],
)
def test_it_names_what_it_writes(claims_of, script, claimed):
    assert claims_of(script) == claimed


def test_a_script_goes_on_without_the_record(claims_of):
    lose_it = f"shutil.rmtree(os.path.dirname(os.environ['{CLAIMS_VARIABLE}'].split('::')[0]))"
    assert claims_of(f"{lose_it}; open('meta.yaml', 'w').close(); assert os.path.exists('meta.yaml')") == []


def test_in_a_shared_folder_it_names_all_that_it_writes_and_another_host_can_read_that(claims_of, tmp_path):
    script = """
import numpy, safetensors.numpy, safetensors.torch, torch
os.makedirs('out/step-1'); os.makedirs('out', exist_ok=True)
torch.save({}, pathlib.Path('out/step-1/model.pt'))
with open('out/optim.pt', 'wb') as file: torch.save({}, file)
safetensors.torch.save_file({'w': torch.ones(1)}, 'out/a.safetensors')
safetensors.numpy.save_file({'w': numpy.ones(1)}, 'out/b.safetensors')
os.rename('out/step-1', 'out/step-2')
assert torch.load('out/step-2/model.pt') == {}
"""
    expected = ["out/", "out/step-1/", "out/.", "out/step-1/model.pt", "out/optim.pt", "out/a.safetensors"]
    expected += ["out/b.safetensors", "out/step-2/", "out/step-2/model.pt"]
    assert claims_of(script, is_shared=True) == expected
    elsewhere = Claims(SnapshotStore("another-home", "job"), "gpu02", str(tmp_path / "project"))
    elsewhere.take_in_journals()
    assert list(elsewhere.read()) == expected


def test_it_names_what_ray_train_writes_through_pyarrow(claims_of):
    script = """
import pyarrow.fs
local = pyarrow.fs.LocalFileSystem()
os.makedirs('../staged/sub'); open('../staged/sub/model.pt', 'w')
local.create_dir(os.path.abspath('run/checkpoint_1')); local.open_output_stream('run/.validate_storage_marker')
pyarrow.fs.copy_files(os.path.abspath('../staged'), os.path.abspath('run/checkpoint_1'), destination_filesystem=local)
"""
    files = [name for name in claims_of(script, is_shared=True) if not name.endswith(("/", "/."))]
    assert files == ["run/checkpoint_1/sub/model.pt", "run/checkpoint_manager_snapshot.json"]
