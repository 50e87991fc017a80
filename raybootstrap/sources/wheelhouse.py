"""Wheels on the control machine, for hosts that can't fetch their own."""

import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from raybootstrap.core.debug import SECRET_IN_URL
from raybootstrap.core.findings import Failure, bad_usage, error
from raybootstrap.model.inventory_file import RuntimeSettings
from raybootstrap.onhost.system.files import state_root
from raybootstrap.onhost.transfer.trees import digest_of_ends

UV = "uv>=0.5"
SECONDS = 3600
OLDEST_GLIBC = 5
UV_KNOWS_GLIBC = (17, 28, *range(31, 41))
# pip's settings, as uv's flags.
SOURCES = {"index-url": "--index-url", "extra-index-url": "--extra-index-url", "find-links": "--find-links"}


class Platform(NamedTuple):
    python: str
    machine: str
    glibc: str

    @property
    def glibc_minor(self) -> int:
        return int(self.glibc.split(".")[1])

    @property
    def uv_flags(self) -> list[str]:
        glibc = max(minor for minor in UV_KNOWS_GLIBC if minor <= max(17, self.glibc_minor))
        target = [f"--python-version={self.python}", f"--python-platform={self.machine}-manylinux_2_{glibc}"]
        return [*target, "--index-strategy=unsafe-best-match", f"--python={sys.executable}"]

    @property
    def pip_flags(self) -> list[str]:
        tags = [f"manylinux_2_{minor}" for minor in range(self.glibc_minor, OLDEST_GLIBC - 1, -1)] + ["manylinux2014"]
        return [f"--python-version={self.python}", *(f"--platform={tag}_{self.machine}" for tag in [*tags, "linux"])]


def wheels(runtime: RuntimeSettings) -> list[Path]:
    return sorted(Path(runtime.wheelhouse).glob("*.whl")) if runtime.wheelhouse else []


def spec_of(runtime: RuntimeSettings) -> str:
    """Changes with anything that could change what is installed."""
    if runtime.wheelhouse and not wheels(runtime):
        raise bad_usage(f"There are no wheels in {runtime.wheelhouse}.", "Fill it: raybootstrap wheelhouse FILE")
    asked = [sorted(runtime.packages), runtime.python, [_identity(wheel) for wheel in wheels(runtime)]]
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:12]


def _identity(wheel: Path) -> str:
    """Tells a wheel from one that was built again under its name. A zip file ends with its members' checksums."""
    return f"{wheel.name} {digest_of_ends(wheel)}"


def uv_wheel(platform: Platform) -> Path:
    folder = state_root() / "uv" / platform.machine
    if not any(folder.glob("uv-*.whl")):
        _download(folder, [UV, *platform.pip_flags])
    return max(folder.glob("uv-*.whl"))


def own_uv() -> str:
    try:
        from uv import find_uv_bin
    except ModuleNotFoundError:
        # A SageMaker bundle leaves it out, for its size.
        raise bad_usage("Resolving packages needs uv, which is not installed here.", "Run: pip install uv") from None
    return find_uv_bin()


def uv_environment() -> dict[str, str]:
    """Has uv trust this machine's certificates. Its releases share no flag for that, and each reads one of these."""
    return {"UV_NATIVE_TLS": "1", "UV_SYSTEM_CERTS": "1", **os.environ}


def fill(folder: Path, requirements: list[str], platform: Platform) -> list[str]:
    if not folder.exists():
        folder.mkdir(parents=True)
        # Or `submit` would ship it with the code beside it.
        (folder / ".rayignore").write_text("*\n")
    download(folder, requirements, platform)
    shutil.copy(uv_wheel(platform), folder)
    return sorted(wheel.name for wheel in folder.glob("*.whl"))


def download(folder: Path, requirements: list[str], platform: Platform) -> None:
    """Downloads the wheels that the hosts need into the folder.

    uv resolves, because pip would judge markers by this machine. Wheels that are there already are kept.
    """
    with tempfile.TemporaryDirectory() as scratch:
        pinned = Path(scratch, "versions.txt")
        options = [
            "--only-binary=:all:",
            "--no-annotate",
            *platform.uv_flags,
            *pips_sources(),
            f"--find-links={folder}",
        ]
        _run([own_uv(), "pip", "compile", "-", "-q", "-o", str(pinned), *options], "\n".join(requirements))
        _download(folder, ["--requirement", str(pinned), f"--find-links={folder}", *platform.pip_flags])


def _download(folder: Path, words: list[str]) -> None:
    _run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", f"--dest={folder}", *words]
    )


@functools.cache
def pips_sources() -> list[str]:
    """Returns pip's configured indexes as flags for uv. The environment comes last in pip's list, and wins."""
    settings = dict(
        re.findall(r"(?m)^[^.]*\.([\w-]+)='(.*)'$", "\n".join(sorted(_pip_settings(), key=lambda line: line[0] == ":")))
    )
    flags = [
        f"{flag}={value}"
        for key, flag in SOURCES.items()
        for value in settings.get(key, "").replace("\\n", " ").split()
    ]
    return flags + ["--no-index"] * (settings.get("no-index", "0").lower() in ("1", "true", "yes"))


def _pip_settings() -> list[str]:
    return _run([sys.executable, "-m", "pip", "config", "list"]).splitlines()


def _run(argv: list[str], stdin: str = "") -> str:
    try:
        done = subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=SECONDS, env=uv_environment())
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(argv, 1, "", f"It did not end in {SECONDS} s.")
    if done.returncode:
        said = SECRET_IN_URL.sub("(hidden)@", "\n".join(done.stderr.strip().splitlines()[-8:]))
        remedy = "Check `runtime.packages`, and that pip reaches its index from here. Only wheels are taken."
        raise Failure(error("runtime-failed", [], f"Fetching wheels on this machine failed:\n{said}", remedy))
    return done.stdout
