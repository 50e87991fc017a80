"""Turns options into the requests that actions take."""

import dataclasses
import os
from pathlib import Path

from raybootstrap.cli.options import Deadlines, Extent, JobOptions
from raybootstrap.model import host_ranges
from raybootstrap.model.checking import CheckOptions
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
        exclude=host_names(",".join(options.exclude or []), "--exclude"),
        working_dir=None if options.cwd else options.working_dir or Path("."),
        cwd=options.cwd,
        env=collect_variables(options.env_file or [], options.env or [], os.environ),
        max_restarts=options.max_restarts,
        timeout=options.timeout,
        diagnose_after=options.diagnose_after,
        hang_timeout=options.hang_timeout,
    )
    check_request(request)
    return request


def check_options(deadlines: Deadlines, extent: Extent | None = None) -> CheckOptions:
    values = {**dataclasses.asdict(deadlines), "backend": deadlines.backend and deadlines.backend.value}
    if extent:
        values |= dataclasses.asdict(extent)
        values |= {"hosts": host_names(extent.hosts), "env": collect_variables([], extent.env or [], os.environ)}
    return CheckOptions(**values)


def host_names(text: str | None, option: str = "--hosts") -> tuple[str, ...]:
    try:
        return tuple(name for word in host_ranges.split_list(text or "") for name in host_ranges.expand(word))
    except ValueError as problem:
        raise bad_usage(f"{option}: {problem}", "") from None
