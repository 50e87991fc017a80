"""Checks what a caller passes, from Python or from the command line."""

import os
import posixpath
import re
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from raybootstrap.core import durations, host_ranges
from raybootstrap.core.findings import UsageFailure, bad_usage
from raybootstrap.core.invalid_value import InvalidValue
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.core.shell_text import with_arguments
from raybootstrap.model.inventory_file import ignorable
from raybootstrap.model.jobs import JobRequest
from raybootstrap.planning.placement import check_request
from raybootstrap.sources import runtime_env as runtime_envs
from raybootstrap.sources.variables import collect_variables


def job_request(
    command: str | Sequence[str],
    env: Mapping[str, object],
    *,
    runtime_env: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    base: Path = Path(),
    **options: Any,
) -> JobRequest:
    """`base` is the folder that is shipped by default, and from which a runtime env's paths start."""
    if options["cwd"] and options["working_dir"]:
        raise bad_usage("--working-dir ships a folder, and --cwd uses one on the hosts.", "Give only one.")
    options |= {"env": env, **{key: _several(options.get(key)) for key in ("packages", "requirements")}}
    if runtime_env:
        given = runtime_env if isinstance(runtime_env, Mapping) else runtime_envs.read(Path(runtime_env))
        options = runtime_envs.applied(given, options, base)
    options["working_dir"] = None if options["cwd"] else options["working_dir"] or base
    return _checked({"command": words(command), **job_options(options)})


def changed_request(request: JobRequest, args: Sequence[str], changes: Mapping[str, Any]) -> JobRequest:
    """Adds arguments, packages and variables to a request, and replaces its other options."""
    values = {**dict(request), **changes, "command": with_arguments(request.command, args)}
    added = changes.get("packages", ())
    replaced = set(filter(None, map(_package_name, added)))
    values["packages"] = (*(text for text in request.packages if _package_name(text) not in replaced), *added)
    values["requirements"] = (*request.requirements, *changes.get("requirements", ()))
    env = changes.get("env", {})
    values |= {"env": {**request.env, **env}, "expanded": [name for name in request.expanded if name not in env]}
    return _checked(values)


def job_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those that are given, in the forms that a request has."""
    readers: dict[str, Callable[[Any], Any]] = {
        "hosts": lambda hosts: host_names(hosts or ()),
        "exclude": lambda hosts: host_names(hosts or (), "--exclude"),
        "packages": lambda packages: [_requirement(text) for text in _several(packages)],
        "requirements": lambda files: [_file(Path(path)) for path in _several(files)],
        "checkpoints": lambda path: None if path is None else _checkpoint_folder(os.fspath(path)),
        "env": lambda env: variables(env or {}),
    }
    return {key: readers[key](value) if key in readers else value for key, value in given.items()}


def _checked(values: Mapping[str, Any]) -> JobRequest:
    try:
        request = JobRequest(**values)
    except ValidationError as problem:
        raise _refusal(problem) from None
    check_request(request)
    return request


def check_options(options: CheckOptions, changes: Mapping[str, Any]) -> CheckOptions:
    values = {**options._asdict(), **changes}
    values |= {"hosts": host_names(values["hosts"] or ()), "env": variables(values["env"] or {})}
    try:
        return TypeAdapter(CheckOptions).validate_python(values)
    except ValidationError as problem:
        raise _refusal(problem) from None


def words(command: str | Sequence[str]) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(command) if isinstance(command, str) else map(str, command))
    except ValueError as problem:
        raise bad_usage(f"The command can't be split into words: {problem}.", "Give it as a list.") from None


def host_names(hosts: str | Iterable[str], option: str = "--hosts") -> tuple[str, ...]:
    text = hosts if isinstance(hosts, str) else ",".join(hosts)
    try:
        return tuple(name for word in host_ranges.split_list(text) for name in host_ranges.expand(word))
    except InvalidValue as invalid:
        raise bad_usage(f"{option}: {invalid.problem}.", invalid.remedy) from None


def ignorable_codes(codes: Iterable[str]) -> tuple[str, ...]:
    try:
        return tuple(
            ignorable(code) for text in ([codes] if isinstance(codes, str) else codes) for code in text.split(",")
        )
    except InvalidValue as invalid:
        raise bad_usage(f"--ignore: {invalid.problem}.", invalid.remedy) from None


def variables(env: Mapping[str, object]) -> dict[str, str]:
    return collect_variables([], [f"{name}={value}" for name, value in env.items()], {})


def moment(given: str | float | None) -> float | None:
    """Parses a time ago, like 90s or 1h30m, or a time of day or date on this machine's clock, into a Unix time."""
    if not isinstance(given, str):
        return given
    # Eight digits are a date, like 20261224.
    if not re.fullmatch(r"\d{8}", given) and (ago := durations.parse(given)) is not None:
        return time.time() - ago
    try:
        if re.fullmatch(r"\d\d?:[\d:]+", given):
            today = datetime.fromisoformat(f"{date.today()} {given.zfill(len(given) + (given[1] == ':'))}")
            return (today if today <= datetime.now() else today - timedelta(days=1)).timestamp()
        return datetime.fromisoformat(given.replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise bad_usage(
            f"--since {given} is not a time.", "Write it like 10m, 1h30m, 14:05 or 2026-12-24T14:05."
        ) from None


def _several(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def _requirement(given: str | Path) -> str:
    if not (text := os.fspath(given).strip()) or text.startswith("-") or "\n" in text:
        raise bad_usage(f"--with takes one requirement, not {text!r}.", "For a file of them, use --requirements.")
    is_file = text.endswith(".whl") and "://" not in text and " @ " not in text
    return _file(Path(text)).as_uri() if is_file else text


def _package_name(requirement: str) -> str:
    """Empty for one that is only an address."""
    found = re.match(r"[\w.-]+(?=$|[\s\[<>=!~;@])", requirement)
    return re.sub(r"[-_.]+", "-", found[0]).lower() if found else ""


def _file(path: Path) -> Path:
    if not path.expanduser().is_file():
        raise bad_usage(f"There is no file {path}.", "Check the path.")
    return path.expanduser().absolute()


def _checkpoint_folder(text: str) -> str:
    folder = posixpath.normpath(text)
    if folder.strip("/") in ("", ".", "~") or folder.split("/")[0] == "..":
        raise bad_usage(
            f"--checkpoints {text} is not a folder of its own.", "Name one in the job's folder, like `out`."
        )
    return folder


def _refusal(problem: ValidationError) -> UsageFailure:
    first = problem.errors()[0]
    return bad_usage(f"{first['loc'][0]}: {first['msg']}.", "")
