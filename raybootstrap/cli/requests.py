"""Turns options into the requests that a Cluster takes."""

import dataclasses
import os

from raybootstrap.cli.options import CheckScope, Deadlines, JobOptions
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.model.jobs import JobRequest
from raybootstrap.sources import arguments
from raybootstrap.sources.variables import collect_variables


def job_request(options: JobOptions, command: list[str]) -> JobRequest:
    values = {**dataclasses.asdict(options), "launcher": options.launcher.value}
    files = values.pop("env_file") or []
    env = collect_variables(files, values.pop("env") or [], os.environ)
    return arguments.job_request(command, env, env_files=files, **values)


def check_options(deadlines: Deadlines, scope: CheckScope | None = None) -> CheckOptions:
    values = {**dataclasses.asdict(deadlines), "backend": deadlines.backend and deadlines.backend.value}
    if scope:
        values |= {**dataclasses.asdict(scope), "env": collect_variables([], scope.env or [], os.environ)}
    return arguments.check_options(CheckOptions(), values)
