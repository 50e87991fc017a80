"""Packages to lay over the hosts' own, resolved and unpacked on this machine with uv."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from raybootstrap.core.debug import SECRET_IN_URL, ignoring
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.invalid_value import InvalidValue
from raybootstrap.onhost.packages.installed import Package
from raybootstrap.onhost.system.files import make_folder_once, state_root
from raybootstrap.onhost.transfer.trees import digest
from raybootstrap.sources import text_file, wheelhouse
from raybootstrap.sources.wheelhouse import Platform

# Another version of these would not fit the running cluster, or the driver.
KEPT = ("torch", "ray")
# uv would name this machine's Python. This reads as a string to Python, and as a command to sh.
SCRIPT_START = b"#!/bin/sh\n'''exec' \"${RAYBOOTSTRAP_PYTHON:-python3}\" \"$0\" \"$@\"\n' '''\n"
OLD_START = re.compile(rb"\A(#!/bin/sh\n'''exec'.*\n' '''|#!.*python.*)\n")
# uv builds despite `--no-build` for an editable package, after `--no-binary`, and for a project's own sources.
PROJECT_FILES = (".toml", ".py", ".cfg")
OPTION_THAT_BUILDS_NOTHING = re.compile(
    r"-[if].*|--(index-url|extra-index-url|find-links|no-index|trusted-host|hash|only-binary|pre)(=.*)?"
)
INCLUDED_FILE = re.compile(r"^[ \t]*(?:-[rc]|--requirement|--constraint)[ \t=]*(\S+)[ \t]*$", re.MULTILINE)


class Overlay:
    def __init__(self, platform: Platform, base: Mapping[str, Package], wheels: str | None, may_build: bool) -> None:
        """Building a package from its source runs its code on this machine."""
        self._platform, self._wheels, self._may_build = platform, wheels, may_build
        self._base = {
            name: package
            for name, package in base.items()
            if re.fullmatch(r"[\w.-]+", name) and _is_version(package["version"])
        }
        # Such as the indexes that a requirements file names.
        self._options: list[str] = []

    def resolve(self, requirements: Sequence[str], files: Sequence[Path]) -> list[str]:
        """Resolves what the hosts lack into the lines of a requirements file."""
        if not self._may_build:
            _refuse_what_builds("\n".join(requirements), Path(), files)
        with tempfile.TemporaryDirectory() as name:
            scratch, kept = Path(name), [package for package in KEPT if package in self._base]
            (stubs := scratch / "installed").mkdir()
            for package in self._base:
                self._write_stub(stubs, package)
            # uv prefers the versions that it finds in its output.
            (pinned := scratch / "pinned.txt").write_text("".join(f"{self._pin(package)}\n" for package in self._base))
            limits = [*map(self._pin, kept), *(line for package in kept for line in self._limits(package))]
            (scratch / "limits.txt").write_text("\n".join(limits))
            # What torch needs is there, whatever an index says of its own build.
            (scratch / "uv.toml").write_text('[[dependency-metadata]]\nname = "torch"\n' * ("torch" in kept))
            words = ["compile", "-", *map(str, files), f"--output-file={pinned}", f"--find-links={stubs}"]
            words += [f"--constraint={scratch}/limits.txt", f"--config-file={scratch}/uv.toml", "--no-header"]
            self._run([*words, "--no-annotate", "--emit-index-url", "--emit-find-links"], "\n".join(requirements))
            lines = [line.strip() for line in pinned.read_text().splitlines() if str(stubs) not in line]
        self._options = [line for line in lines if line.startswith("--")]
        have = {self._pin(package) for package in self._base}
        pins = [line for line in lines if line and not line.startswith(("--", "#")) and line not in have]
        for pin in pins:
            self._refuse_if_unfit(pin)
        return pins

    def install(self, pins: Sequence[str]) -> Path:
        """Installs the pinned packages, and returns their folder. It is named by all that it is made from."""
        contents = [digest(path) for path in map(_local_path, pins) if path]
        key = hashlib.sha256(json.dumps([self._platform, pins, contents]).encode()).hexdigest()[:16]

        def fill(draft: Path) -> None:
            words = ["install", "--requirement=-", "--no-deps", f"--target={draft}", "--link-mode=copy"]
            self._run(words, "\n".join([*self._options, *pins]))
            (draft / ".lock").unlink(missing_ok=True)
            for script in (path for path in draft.glob("bin/*") if path.is_file()):
                script.write_bytes(OLD_START.sub(lambda _: SCRIPT_START, script.read_bytes()))

        folder = state_root() / "packages" / key
        make_folder_once(folder, fill)
        os.utime(folder)
        return folder

    def in_words(self, pin: str) -> str:
        name = _name_of(pin)
        text = pin.replace("==", " ") if "==" in pin and "/" not in pin else name
        return f"{text} (over the hosts' {self._base[name]['version']})" if name in self._base else text

    def _pin(self, name: str) -> str:
        return f"{name}=={Version(self._base[name]['version'])}"

    def _requirements(self, name: str) -> list[Requirement]:
        found = []
        for line in self._base[name]["requires"]:
            with ignoring(InvalidRequirement, because="pip would not read it either"):
                found.append(Requirement(line))
        return [requirement for requirement in found if not requirement.url]

    def _limits(self, name: str) -> list[str]:
        """Returns a package's own bounds on other packages, where the hosts meet them."""
        needs = [
            requirement for requirement in self._requirements(name) if not requirement.marker and requirement.specifier
        ]
        met = (
            requirement
            for requirement in needs
            if (there := self._base.get(canonicalize_name(requirement.name)))
            and there["version"] in requirement.specifier
        )
        return [f"{requirement.name}{requirement.specifier}" for requirement in met]

    def _write_stub(self, folder: Path, name: str) -> None:
        """Writes a metadata-only wheel for an installed package, which may be on no index, like torch 2.5.0a0+nv."""
        version = Version(self._base[name]["version"])
        needs = [
            requirement
            for requirement in self._requirements(name)
            if name not in KEPT or "extra" in str(requirement.marker)
        ]
        stem = f"{name.replace('-', '_')}-{version}"
        with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
            lines += [f"Requires-Dist: {requirement}" for requirement in needs]
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))

    def _refuse_if_unfit(self, pin: str) -> None:
        path = _local_path(pin)
        if pin.startswith("-e") or (path and path.is_dir()):
            remedy = f"Build a wheel with `pip wheel --no-deps {shlex.quote(str(path or '.'))}`, and give that."
            raise Failure(error("packages-failed", [], f"{pin} is a folder on this machine.", remedy))
        if (name := _name_of(pin)) in KEPT and name in self._base:
            raise self._would_replace(name, "")

    def _would_replace(self, name: str, said: str) -> Failure:
        message = f"The job's packages need another {name} than the hosts' {self._base[name]['version']}.{said}"
        remedy = f"Ask for versions that fit, or change {name} for the whole cluster, as with `runtime`."
        return Failure(error("packages-failed", [], message, remedy))

    def _run(self, words: list[str], stdin: str) -> None:
        """Runs `uv pip`. It tries offline first, so that a second job needs no index."""
        options = [*self._platform.uv_flags, *wheelhouse.pips_sources(), "--quiet", "--color=never"]
        options += [f"--find-links={self._wheels}"] if self._wheels else []
        options += [] if self._may_build else ["--no-build"]
        complaints = []
        for reach in (["--offline"], []):
            try:
                argv = [wheelhouse.own_uv(), "pip", *words, *options, *reach]
                done = subprocess.run(
                    argv,
                    input=stdin,
                    capture_output=True,
                    text=True,
                    timeout=wheelhouse.SECONDS,
                    env=wheelhouse.uv_environment(),
                )
            except subprocess.TimeoutExpired:
                done = subprocess.CompletedProcess(argv, 1, "", f"It did not end in {wheelhouse.SECONDS} s.")
            if not done.returncode:
                return
            complaints.append("\n" + SECRET_IN_URL.sub("(hidden)@", "\n".join(done.stderr.strip().splitlines()[-12:])))
        for said in reversed(complaints):
            for name in (package for package in KEPT if package in self._base and self._pin(package) in said):
                raise self._would_replace(name, f" uv says:{said}")
        remedy = "Check the names and versions, and that pip reaches its index from this machine."
        raise Failure(
            error("packages-failed", [], f"The job's packages can't be had. uv says:{complaints[-1]}", remedy)
        )


def _is_version(text: str) -> bool:
    with ignoring(InvalidVersion, because="such a package counts as not installed"):
        return bool(Version(text))
    return False


def _refuse_what_builds(text: str, folder: Path, files: Sequence[Path] = (), seen: Sequence[Path] = ()) -> None:
    """Checks lines of requirements, these files, and the files that the lines include from `folder`."""

    def refusal(what: object) -> Failure:
        message = f"The job's stored requirements have {what}, which could run a package's code on this machine."
        return Failure(error("packages-failed", [], message, "If you trust them, use `submit`."))

    text = "\n".join(re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines())
    for word in INCLUDED_FILE.sub("", text).split():
        if word.startswith("-") and not OPTION_THAT_BUILDS_NOTHING.fullmatch(word):
            raise refusal(word)
    for file in [*files, *(folder / name for name in INCLUDED_FILE.findall(text))]:
        if file.suffix in PROJECT_FILES or file.resolve() in seen:
            raise refusal(file)
        try:
            content = text_file.read(file)
        except InvalidValue as invalid:
            raise Failure(error("packages-failed", [], f"{file}: {invalid.problem}.", invalid.remedy)) from None
        _refuse_what_builds(content, file.parent, seen=[*seen, file.resolve()])


def _local_path(pin: str) -> Path | None:
    place = pin.removeprefix("-e ").rpartition(" @ ")[2]
    path = Path(unquote(place.removeprefix("file://")) if place.startswith("file:") else place)
    return path if "==" not in pin and path.exists() else None


def _name_of(pin: str) -> str:
    path = _local_path(pin)
    return canonicalize_name(path.name.partition("-")[0] if path else re.split(r"[=@\s\[]", pin)[0])
