"""Finds the host's Pythons, and what each has installed."""

from __future__ import annotations

import glob
import importlib.util
import json
import os
from functools import lru_cache, partial
from typing import Any, TypedDict

from raybootstrap.onhost.ray_adapter import daemons
from raybootstrap.onhost.system import timeouts

SECONDS = 8
MOST_ON_PATH, MOST_OFF_PATH = 8, 24
USUAL_PLACES = (
    "~/.venv",
    "~/venv",
    "/opt/venv",
    "/opt/pytorch",
    "/opt/conda",
    "/opt/conda/envs/*",
    "~/.conda/envs/*",
    "~/*conda*",
    "~/*conda*/envs/*",
    "~/m*forge*",
    "~/m*forge*/envs/*",
)
IMPORT_SECONDS = 30


class PythonFacts(TypedDict):
    path: str
    on_path: bool
    failure: str | None
    version: str | None
    ray: str | None
    torch: str | None
    torch_cuda: str | None
    nccl_library: str | None
    missing_ray_extras: list[str]
    ray_conflicts: list[list[str]]
    ray_failure: str | None


def search(env: dict[str, str], wanted: str | None, own_python: str | None, in_home: bool = True) -> list[PythonFacts]:
    """Stops at the first Python on PATH that has Ray; failing that, reports all the usual places."""
    found: list[PythonFacts] = []
    candidates = [which(os.path.expanduser(wanted), env)] if wanted else _on_path(env, own_python)
    for path in list(dict.fromkeys(filter(None, candidates)))[:MOST_ON_PATH]:
        found.append(inspect(path, env))
        if found[-1]["ray"]:
            return [*found[:-1], _with_ray_tried(found[-1], env)]
    if not wanted:
        patterns = [os.path.expanduser(f"{place}/bin/python") for place in USUAL_PLACES if in_home or place[0] != "~"]
        paths = sorted({path for pattern in patterns for path in glob.glob(pattern)})[:MOST_OFF_PATH]
        answers = timeouts.in_parallel([partial(inspect, path, env) for path in paths], SECONDS * timeouts.BUSY_FACTOR)
        found += [_with_ray_tried({**python, "on_path": False}, env) for python in answers if python]
    return found


def _on_path(env: dict[str, str], own_python: str | None) -> list[str | None]:
    """Lists the Pythons on PATH: the first, those that it hides, and that of a `ray` which pipx or uv installed."""
    folders = list(dict.fromkeys(map(os.path.realpath, filter(None, env.get("PATH", os.defpath).split(":")))))
    folders += [os.path.dirname(os.path.realpath(ray)) for ray in filter(None, [which("ray", env)])]
    first = [which("python", env), which("python3", env), own_python]
    seen = {os.path.realpath(os.path.dirname(path)) for path in filter(None, first)}
    hidden = ({"PATH": folder} for folder in folders if folder not in seen)
    return [*first, *(which("python", only) or which("python3", only) for only in hidden)]


def _with_ray_tried(python: PythonFacts, env: dict[str, str]) -> PythonFacts:
    """Versions that do not agree often work all the same, so only a failed import counts."""
    if python["ray_conflicts"] and not python["missing_ray_extras"]:
        command = [python["path"], "-c", f"import sys; del sys.path[0]; import {', '.join(daemons.MODULES)}"]
        outcome = timeouts.run(command, daemons.marked(env), IMPORT_SECONDS)
        if outcome["status"]:
            python["ray_failure"] = outcome["stderr"].strip().rpartition("\n")[2][:300] or "it crashed"
    return python


def which(name: str, env: dict[str, str]) -> str | None:
    folders = [""] if "/" in name else env.get("PATH", os.defpath).split(":")
    paths = (os.path.join(folder, name) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


@lru_cache(maxsize=None)
def _script() -> str:
    name = f"{__package__}.inspect_python"
    loader: Any = getattr(importlib.util.find_spec(name), "loader", None)
    return str(loader.get_source(name))


def inspect(path: str, env: dict[str, str]) -> PythonFacts:
    facts = PythonFacts(
        path=path,
        on_path=True,
        failure=None,
        version=None,
        ray=None,
        torch=None,
        torch_cuda=None,
        nccl_library=None,
        missing_ray_extras=[],
        ray_conflicts=[],
        ray_failure=None,
    )
    outcome = timeouts.run([path, "-c", _script()], env, SECONDS, longer_if_busy=True)
    if outcome["status"] == 0:
        facts.update(json.loads(outcome["stdout"].splitlines()[-1]))
    else:
        facts["failure"] = outcome["stderr"].strip().rpartition("\n")[2] or f"no answer in {SECONDS} s"
    return facts
