"""Turns options into the requests that a Cluster takes."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from raybootstrap.cli.options import CheckScope, Deadlines, JobOptions
from raybootstrap.core.findings import bad_usage
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.core.shell_text import with_arguments
from raybootstrap.model.jobs import JobRequest
from raybootstrap.sources import arguments, runtime_env
from raybootstrap.sources.variables import collect_variables

# What these bring is part of the job as it was first submitted.
NOT_FOR_RESUBMIT = ("job_file", "runtime_env", "runtime_env_json", "working_dir", "cwd")


def job_request(options: JobOptions, command: list[str], *, in_place: bool = False) -> JobRequest:
    """With `in_place`, for a scheduler's hosts that share the folder, nothing is shipped unless that is asked for."""
    folder = options.job_file.parent if options.job_file else Path()
    if options.job_file:
        options, command = _over_job_file(options, command, options.job_file)
    if in_place and not options.working_dir:
        options = dataclasses.replace(options, cwd=options.cwd or os.path.abspath(folder))
    values = _as_arguments(dataclasses.asdict(options))
    file, text = values.pop("runtime_env"), values.pop("runtime_env_json")
    if file and text:
        raise bad_usage("Both --runtime-env and --runtime-env-json were given.", "Give only one.")
    given = runtime_env.parse(text) if text else file
    return arguments.job_request(command, runtime_env=given, base=folder, **values)


def job_changes(options: JobOptions) -> dict[str, Any]:
    """Returns the options that were typed, as `Cluster.resubmit` takes them."""
    typed = _typed(options)
    if fixed := [name for name in NOT_FOR_RESUBMIT if name in typed]:
        flag = "--file" if fixed[0] == "job_file" else f"--{fixed[0].replace('_', '-')}"
        raise bad_usage(f"`resubmit` keeps a job's files, so it takes no {flag}.", "Use `submit`.")
    return {name: value for name, value in _as_arguments(typed).items() if name != "env_files"}


def check_options(deadlines: Deadlines, scope: CheckScope | None = None) -> CheckOptions:
    values = {**dataclasses.asdict(deadlines), "backend": deadlines.backend and deadlines.backend.value}
    if scope:
        values |= {**dataclasses.asdict(scope), "env": collect_variables([], scope.env or [], os.environ)}
    return arguments.check_options(CheckOptions(), values)


def _over_job_file(options: JobOptions, command: list[str], path: Path) -> tuple[JobOptions, list[str]]:
    """What is typed replaces what the file says, but variables and packages add to it."""
    from raybootstrap.cli import job_file

    file, typed = job_file.read(path), _typed(options)
    merged = {**file.options, **typed}
    for name in ("env", "env_file", "packages", "requirements"):
        merged[name] = [*file.options.get(name, ()), *typed.get(name, ())]
    # A typed file of variables beats the job file's single ones.
    overridden = collect_variables(typed.get("env_file", []), [], os.environ)
    kept = [entry for entry in file.options.get("env", ()) if entry.partition("=")[0] not in overridden]
    merged["env"] = [*kept, *typed.get("env", ())]
    for name, rival in (("cwd", "working_dir"), ("working_dir", "cwd"), ("runtime_env_json", "runtime_env")):
        if name in typed and rival not in typed:
            merged.pop(rival, None)
    return JobOptions(**merged), with_arguments(file.command, command)


def _typed(options: JobOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in options.typed}


def _as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in options.items() if name not in ("job_file", "address", "env_file")}
    files = options.get("env_file") or []
    if "launcher" in values:
        values["launcher"] = values["launcher"].value
    return {**values, "env": collect_variables(files, options.get("env") or [], os.environ), "env_files": files}
