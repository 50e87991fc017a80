"""Builds the inventory's `runtime` with uv. An environment gets its name only once it is whole."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import zipfile
from functools import partial
from pathlib import Path
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.facts.pythons import which
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system import timeouts
from raybootstrap.onhost.system.files import (
    DamagedRecord,
    list_dir,
    make_folder_once,
    make_private_dir,
    read_record,
    state_root,
    write_record,
)
from raybootstrap.onhost.system.refusal import Refusal

STEP_SECONDS = 3600
VERSION = "import platform; print(platform.python_version())"


class RuntimeFacts(TypedDict):
    """`model.facts.Runtime` explains the fields."""

    python: str | None
    versions: str | None
    has_uv: bool
    base_version: str
    machine: str
    glibc: str


class Built(TypedDict):
    """`SPEC.json`: the folder that a spec was built in, and what it was resolved to."""

    name: str
    versions: str


class UvSettings(TypedDict):
    env: dict[str, str]
    python: str | None
    offline: bool


def look(env: dict[str, str], spec: str) -> RuntimeFacts:
    """`spec` stands for what was asked for, and leads to what it was resolved to."""
    built = None
    with ignoring(DamagedRecord, because="the runtime is then resolved and built again"):
        built = read_record(_root() / f"{spec}.json", Built)
    python = _root() / built["name"] / "bin/python" if built else None
    is_built = bool(python and python.exists())
    version = "" if is_built else timeouts.run([_base_python(env), "-I", "-c", VERSION], env, 8)["stdout"].strip()
    return {
        "python": str(python) if is_built else None,
        "versions": built["versions"] if built else None,
        "has_uv": bool(_uv(env)),
        "base_version": version,
        "machine": os.uname().machine,
        "glibc": (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2],
    }


@operation()
def make_room(session: Session, *, spec: str) -> str:
    """Removes the drafts of an earlier run that was cut short, and returns the folder for the wheels."""
    for name in (name for name in list_dir(_root()) if name.startswith(_draft_mark(session))):
        shutil.rmtree(_root() / name)
    make_private_dir(_wheels(spec))
    return f"~/{_wheels(spec).relative_to(Path.home())}"


@operation(2 * STEP_SECONDS, is_long=True)
def resolve(session: Session, *, spec: str, packages: list[str], how: UvSettings) -> str:
    uv = _Uv(session, spec, **how)
    words = ["pip", "compile", "-", "--no-header", "--no-annotate", "--python", uv.python, *uv.sources]
    return uv.run(words, "\n".join(packages))


@operation(4 * STEP_SECONDS, is_long=True)
def build(session: Session, *, spec: str, versions: str, how: UvSettings) -> None:
    uv = _Uv(session, spec, **how)
    name = hashlib.sha256(f"{versions} {uv.python}".encode()).hexdigest()[:12]

    def fill(draft: Path) -> None:
        python = str(draft / "bin/python")
        uv.run(["venv", "--relocatable", "--allow-existing", "--python", uv.python, str(draft)])
        uv.run(["pip", "sync", "-", "--python", python, *uv.sources], versions)
        tried = timeouts.run([python, "-I", "-c", "import ray"], uv.env, STEP_SECONDS)
        if tried["status"] != 0:
            raise Refusal(f"Ray does not import in it: {tried['stderr'].strip()[-500:]}")

    folder = _root() / name
    # Its Python may have gone, with an upgrade of the system.
    if folder.exists() and not (folder / "bin/python").exists():
        shutil.rmtree(folder)
    make_folder_once(folder, fill, _draft_mark(session))
    write_record(_root() / f"{spec}.json", Built(name=name, versions=versions))


@operation()
def tidy(session: Session, *, spec: str) -> None:
    shutil.rmtree(_wheels(spec), ignore_errors=True)


class _Uv:
    def __init__(self, session: Session, spec: str, env: dict[str, str], python: str | None, offline: bool) -> None:
        self.env = {"UV_PYTHON_INSTALL_DIR": str(_root() / "pythons"), **session.login_env, **env}
        # The cache is beside the environment, so that files are linked and not copied, and goes with the wheels.
        self.env.update(TMPDIR=str(make_private_dir(_wheels(spec) / "tmp")), UV_NO_CACHE="1", NO_COLOR="1")
        self.python = python or _base_python(self.env)
        self.sources = ["--offline", "--no-index", "--find-links", str(_wheels(spec))] if offline else []
        for wheel in _wheels(spec).glob(f"uv-*{os.uname().machine}*.whl"):
            make_folder_once(_root() / "uv", partial(_unpack_uv, wheel))
        self._program = _uv(self.env)

    def run(self, words: list[str], stdin: str = "") -> str:
        if not self._program:
            raise Refusal(f"there is no uv for {os.uname().machine}")
        outcome = timeouts.run([self._program, *words], self.env, STEP_SECONDS, stdin, cwd=_root())
        if outcome["status"] != 0:
            said = "\n".join(outcome["stderr"].strip().splitlines()[-12:]) or "it took too long"
            raise Refusal(f"uv {' '.join(words[:2])} failed:\n{said}")
        return str(outcome["stdout"])


def _unpack_uv(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        (folder / "uv").write_bytes(archive.read(next(name for name in archive.namelist() if name.endswith("/uv"))))
        (folder / "uv").chmod(0o700)


def _root() -> Path:
    return state_root() / "runtimes"


def _wheels(spec: str) -> Path:
    return _root() / f"wheels-{spec}"


def _draft_mark(session: Session) -> str:
    """Hosts may share this folder."""
    return f".draft@{session.host}@"


def _uv(env: dict[str, str]) -> str | None:
    return which(str(_root() / "uv/uv"), env) or which("uv", env)


def _base_python(env: dict[str, str]) -> str:
    return which("python3", env) or sys.executable
