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
    code, claims = code_cache.install(bootstrap._sources()), Claims(SnapshotStore("lab", "job"), "gpu01")
    claims.add(())
    (tmp_path / "real").mkdir()
    (tmp_path / "real/given.yaml").write_text("")
    (tmp_path / "project").symlink_to("real")

    def run(script):
        env = {**os.environ, "PYTHONPATH": str(code), CLAIMS_VARIABLE: claims.for_the_hook(str(tmp_path / "project"))}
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
