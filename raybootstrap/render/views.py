"""Formats each command's result for the terminal."""

import shlex
from collections.abc import Iterator, Sequence
from typing import cast

from rich.console import RenderableType

from raybootstrap.core.compare import grouped
from raybootstrap.core.diagnosis.report import StackGroup, stack_lines
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.records import RECENT
from raybootstrap.model import results
from raybootstrap.model.profiles import Profile
from raybootstrap.model.transfers import CleanResult, FilesResult, PushResult
from raybootstrap.render import words
from raybootstrap.render.check_view import check_view, verdict
from raybootstrap.render.gpu_view import gpu_view
from raybootstrap.render.jobs_view import JobsTable, attempts_view
from raybootstrap.render.plan_view import plan_view
from raybootstrap.render.profile_view import profile_view
from raybootstrap.render.storage_view import clean_view, files_view, push_view
from raybootstrap.render.words import counted, plain, success


def view(result: results.Result) -> Iterator[RenderableType]:
    match result:
        case results.HostsResult():
            rows = [
                (host.name, host.hostname, host.user, host.port, "head" * (host.name == result.head))
                for host in result.hosts
            ]
            yield words.table(["Host", "Address", "User", "Port", ""], rows)
        case results.UpResult():
            yield from _up(result)
        case results.PlanResult():
            yield from plan_view(result, in_full=True)
        case results.CheckResult():
            yield from check_view(result)
        case results.GpuCheckResult():
            yield from gpu_view(result)
        case results.CordonResult():
            names = fold(host.name for host in result.hosts)
            is_set = result.hosts[0].cordoned is not None
            yield success(f"Cordoned {names}. Work that runs there goes on." if is_set else f"{names} can take work.")
        case results.Diagnosis():
            yield from (
                plain(line) for stack in result.stacks for line in stack_lines(cast(StackGroup, stack.model_dump()))
            )
        case Profile():
            yield from profile_view(result)
        case results.ReportResult():
            yield success(f"Wrote {result.file}.")
        case results.ExecResult():
            for output, hosts in grouped({host.name: host.output for host in result.hosts}).items():
                yield plain(f"== {fold(hosts)}", "bold")
                yield from [plain(output.removesuffix("\n"))] if output else []
        case results.EnvResult():
            yield plain(f"# For a shell on {result.head}\nunset {' '.join(result.unset)}")
            yield from (plain(f"export {name}={_quoted(value)}") for name, value in result.env.items())
            yield plain(f'export PATH={shlex.quote(result.bin)}:"$PATH"')
        case results.WheelhouseResult():
            yield success(f"{result.folder} has {counted(len(result.wheels), 'wheel')}.")
        case results.StatusResult():
            yield from _status(result)
        case results.JobsResult():
            yield JobsTable(result.jobs, says_why=not result.in_detail) if result.jobs else result.if_none
            yield from (
                ["Older jobs are left out; --all lists them."]
                if result.is_partial and len(result.jobs) >= RECENT
                else ()
            )
            yield from attempts_view(result.jobs[0]) if result.in_detail else ()
        case results.DownResult() if not result.exit_status:
            was_up = any(host.processes_stopped for host in result.hosts)
            yield success(
                f"Cluster {result.cluster} is down." if was_up else f"No cluster named {result.cluster} was running."
            )
        case PushResult():
            yield from push_view(result)
        case FilesResult():
            yield from files_view(result)
        case CleanResult():
            yield from clean_view(result)
        case results.FetchResult():
            only = f": {result.files[0]}" if len(result.files) == 1 else ""
            files = f"{counted(len(result.files), 'file')}, {words.size(result.bytes)}"
            if result.files and result.unchanged == len(result.files) and not result.exit_status:
                yield success(f"Up to date: {files}{only}")
            else:
                kept = f" ({result.unchanged:,} up to date already)" if result.unchanged else ""
                yield (plain if result.exit_status else success)(f"Fetched {files}{kept}{only}")


def _up(result: results.UpResult) -> Iterator[RenderableType]:
    if result.plan and (result.check or not result.exit_status):
        gpus = sum(len(host.gpus) for host in result.plan.hosts)
        size = f"{counted(len(result.plan.hosts), 'host')}, {counted(gpus, 'GPU')}"
        size += f", without {fold(result.left_out)}" if result.left_out else ""
        yield success(f"Cluster {result.cluster} is up: {size}.{'' if result.check else ' No collective was tested.'}")
    if result.check and result.check.passed:
        yield from verdict(result.check)
    if result.plan and not result.exit_status:
        yield plain(f"For Ray's own commands on any host: source ~/.raybootstrap/clusters/{result.cluster}/env.sh")


def _status(result: results.StatusResult) -> Iterator[RenderableType]:
    rows = [
        (
            host.name + " (head)" * host.is_head,
            host.state + ", cordoned" * (host.cordoned is not None),
            host.address and f"{host.interface} {host.address}",
            host.address and "\n".join(filter(None, [words.gpus(host.gpus), _gpu_use(host.gpus)])),
            "\n".join(host.jobs) or None,
        )
        for host in result.hosts
    ]
    yield words.table(["Host", "State", "Network", "GPUs", "Jobs"], rows)
    if result.jobs:
        yield ""
        yield JobsTable(result.jobs)


def _gpu_use(gpus: Sequence[results.GpuUse]) -> str:
    busy = [gpu.utilization for gpu in gpus if gpu.utilization is not None]
    sized = [(gpu.used_mib, gpu.memory_mib) for gpu in gpus if gpu.used_mib is not None and gpu.memory_mib]
    parts = [f"{sum(busy) / len(busy):.0f}% busy"] if busy else []
    parts += ["{:.0f}/{:.0f} GiB".format(*(sum(column) / 1024 for column in zip(*sized, strict=True)))] if sized else []
    temperatures = [gpu.celsius for gpu in gpus if gpu.celsius is not None]
    return ", ".join([*parts, f"{max(temperatures)} C"] if temperatures else parts)


def _quoted(value: str) -> str:
    """Quotes a value for a shell. A leading `=` is quoted too, since zsh would expand `=ens5` to a command's path."""
    word = shlex.quote(value)
    return f"'{word}'" if word.startswith("=") else word
