"""Turns a Ray runtime_env, as `ray job submit` takes it, into a job's own options."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from raybootstrap.core.findings import UsageFailure, bad_usage
from raybootstrap.core.invalid_value import InvalidValue
from raybootstrap.core.jobs.folders import FOLDER_VARIABLE, MODULES_FOLDER
from raybootstrap.sources import text_file
from raybootstrap.sources.mistakes import suggestion

OURS = ("working_dir", "excludes", "env_vars", "pip", "uv", "py_modules")
# These concern only Ray's workers, so Ray gets them as they are.
RAYS = ("config", "py_executable", "worker_process_setup_hook", "nsight", "rocprof_sys", "java_jars")
# The driver would run outside of these.
OF_THE_CLUSTER = {"conda": "setup: conda activate NAME", "image_uri": "image: NAME", "container": "image: NAME"}
# They say how Ray should run pip, which it does not here.
UNUSED_BY_US = ("pip_check", "pip_version", "uv_check", "uv_version")


def read(path: Path) -> dict[str, Any]:
    try:
        return _mapping(yaml.safe_load(text_file.read(path.expanduser())) or {})
    except InvalidValue as invalid:
        raise bad_usage(f"--runtime-env {path}: {invalid.problem}.", invalid.remedy) from None
    except yaml.MarkedYAMLError as problem:
        # Its own text would quote the line, which may hold a secret.
        line = problem.problem_mark.line + 1 if problem.problem_mark else 1
        raise bad_usage(f"{path}:{line}: this is not valid YAML.", "Check the indentation and quotes.") from None
    except yaml.reader.ReaderError:
        raise bad_usage(f"{path} has a control character.", "Remove it.") from None


def parse(text: str) -> dict[str, Any]:
    try:
        return _mapping(json.loads(text))
    except json.JSONDecodeError as problem:
        raise bad_usage(f"--runtime-env-json is not valid JSON: {problem}.", "Check its quotes and commas.") from None


def applied(runtime_env: Mapping[str, Any], options: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Returns `options` with what the runtime_env adds. Options win, and relative paths start from `base`."""
    given = {key: value for key, value in runtime_env.items() if value is not None}
    _check_keys(given)
    merged = {**options, "unshipped": _texts(given, "excludes")}
    if "working_dir" in given and not options["cwd"] and not options["working_dir"]:
        folder = _local(base, "working_dir", _texts(given, "working_dir")[0])
        # Recipes for a container name a folder in its image.
        is_on_hosts = not folder.exists() and os.path.isabs(given["working_dir"])
        merged |= {"cwd": str(folder)} if is_on_hosts else {"working_dir": folder}
    packages, requirements = _packages(given, base)
    modules = [_local(base, "py_modules", name) for name in _texts(given, "py_modules")]
    merged["packages"] = [*packages, *(path for path in modules if path.suffix == ".whl"), *options["packages"]]
    merged["requirements"] = [*requirements, *options["requirements"]]
    merged["modules"] = [path for path in modules if path.suffix != ".whl"]
    env = _variables(given)
    if merged["modules"]:
        if merged["cwd"] or not all(path.exists() for path in merged["modules"]):
            raise _refusal("py_modules", "each must be on this machine, and is shipped with the working directory")
        env["PYTHONPATH"] = f"${{{FOLDER_VARIABLE}}}/{MODULES_FOLDER}:{env.get('PYTHONPATH', '${PYTHONPATH}')}"
    merged["env"] = {**env, **options["env"]}
    merged["expanded"] = [name for name, value in env.items() if "$" in value and name not in options["env"]]
    if rays := {key: given[key] for key in RAYS if key in given}:
        merged["ray_runtime_env"] = json.dumps(rays, default=str)
    return merged


def _check_keys(given: Mapping[str, Any]) -> None:
    for key in given:
        if key in OF_THE_CLUSTER:
            raise _refusal(key, "this is set for the whole cluster", f"Write `{OF_THE_CLUSTER[key]}` in the inventory.")
        if key not in (*OURS, *RAYS):
            keys = (*OURS, *RAYS)
            raise _refusal(key, "there is no such key", suggestion(str(key), keys) or f"Use: {', '.join(keys)}.")


def _packages(given: Mapping[str, Any], base: Path) -> tuple[list[str], list[Path]]:
    """Returns requirements, and files of them."""
    packages, files = [], []
    for key in (key for key in ("pip", "uv") if key in given):
        listed = given[key]
        if isinstance(listed, dict):
            if other := [name for name in listed if name not in ("packages", *UNUSED_BY_US) and listed[name]]:
                raise _refusal(f"{key}.{other[0]}", "it can't be used", "Put such options in a requirements file.")
            listed = listed.get("packages", [])
        if isinstance(listed, str):
            files.append(base / listed)
            continue
        for line in _texts({key: listed}, key):
            line = line.replace(f"${{{FOLDER_VARIABLE}}}", str((base / given.get("working_dir", "")).absolute()))
            if line.startswith("-r "):
                files.append(base / line[3:].strip())
            else:
                packages.append(line)
    return packages, files


def _variables(given: Mapping[str, Any]) -> dict[str, str]:
    variables = given.get("env_vars", {})
    if not isinstance(variables, dict):
        raise _refusal("env_vars", "expected names with values")
    for name, value in variables.items():
        if not isinstance(value, str):
            raise _refusal(f"env_vars.{name}", "its value must be text, as for Ray", "Put it in quotes.")
    return dict(variables)


def _local(base: Path, key: str, name: str) -> Path:
    if "://" in name or name.endswith(".zip"):
        raise _refusal(key, "an archive or an address can't be shipped", "Unpack it here, and name the folder.")
    return base / os.path.expanduser(name)


def _texts(given: Mapping[str, Any], key: str) -> list[str]:
    texts = [given.get(key)] if key == "working_dir" else given.get(key, [])
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise _refusal(key, "expected a path" if key == "working_dir" else "expected a list of texts")
    return texts


def _mapping(loaded: object) -> dict[str, Any]:
    if not isinstance(loaded, dict):
        raise bad_usage("The runtime env is not a mapping.", "Write keys such as working_dir and env_vars.")
    return loaded


def _refusal(key: str, problem: str, remedy: str = "Fix it there.") -> UsageFailure:
    return bad_usage(f"In the runtime env, {key}: {problem}.", remedy)
