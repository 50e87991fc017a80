"""Turns options into the requests that actions take."""

import dataclasses
import os
from pathlib import Path

from raybootstrap.actions.check import CheckOptions
from raybootstrap.cli.options import Deadlines, JobOptions
from raybootstrap.model import host_ranges
from raybootstrap.model.findings import bad_usage
from raybootstrap.model.jobs import JobRequest
from raybootstrap.planning.placement import check_request
from raybootstrap.sources.variables import collect_variables


def job_request(options: JobOptions, command: list[str]) -> JobRequest:
    if options.cwd and options.working_dir:
        raise bad_usage("--working-dir ships a folder, and --cwd uses one on the hosts.", "Give only one.")
    request = JobRequest(
        command=tuple(command),
        launcher=options.launcher.value,
        nproc_per_node=options.nproc_per_node,
        nodes=options.nodes,
        hosts=host_names(options.hosts),
        working_dir=None if options.cwd else options.working_dir or Path("."),
        cwd=options.cwd,
        env=collect_variables(options.env_file or [], options.env or [], os.environ),
        max_restarts=options.max_restarts,
        timeout=options.timeout,
    )
    check_request(request)
    return request


def check_options(deadlines: Deadlines) -> CheckOptions:
    return CheckOptions(**{**dataclasses.asdict(deadlines), "backend": deadlines.backend and deadlines.backend.value})


def host_names(text: str | None) -> tuple[str, ...]:
    try:
        return tuple(name for word in host_ranges.split_list(text or "") for name in host_ranges.expand(word))
    except ValueError as problem:
        raise bad_usage(f"--hosts: {problem}", "") from None
