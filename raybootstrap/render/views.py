"""Each command's result, for a person."""

import shlex
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import cast

from rich.console import RenderableType

from raybootstrap.core.compare import grouped
from raybootstrap.core.diagnosis.report import StackGroup, stack_lines
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.records import RECENT
from raybootstrap.core.jobs.recovery import running_share
from raybootstrap.core.names import CHECK_PREFIX, SHELL_PREFIX
from raybootstrap.model import results
from raybootstrap.model.jobs import Job
from raybootstrap.model.transfers import CleanResult, PushResult
from raybootstrap.render import words
from raybootstrap.render.check_view import check_view, verdict
from raybootstrap.render.gpu_view import gpu_view
from raybootstrap.render.plan_view import plan_view
from raybootstrap.render.storage_view import clean_view, push_view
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
            yield _jobs(result.jobs) if result.jobs else "No jobs yet."
            yield from (
                ["Older jobs are left out; --all lists them."]
                if result.is_partial and len(result.jobs) >= RECENT
                else ()
            )
            yield from _attempts(result.jobs[0]) if result.in_detail else ()
        case results.DownResult() if not result.exit_status:
            was_up = any(host.processes_stopped for host in result.hosts)
            yield success(
                f"Cluster {result.cluster} is down." if was_up else f"No cluster named {result.cluster} was running."
            )
        case PushResult():
            yield from push_view(result)
        case CleanResult():
            yield from clean_view(result)
        case results.FetchResult():
            only = f": {result.files[0]}" if len(result.files) == 1 else ""
            yield (plain if result.exit_status else success)(
                f"Fetched {counted(len(result.files), 'file')}, {words.size(result.bytes)}{only}"
            )


def _up(result: results.UpResult) -> Iterator[RenderableType]:
    if result.plan and (result.check or not result.exit_status):
        gpus = sum(len(host.gpus) for host in result.plan.hosts)
        size = f"{counted(len(result.plan.hosts), 'host')}, {counted(gpus, 'GPU')}"
        size += f", without {fold(result.left_out)}" if result.left_out else ""
        yield success(f"Cluster {result.cluster} is up: {size}.{'' if result.check else ' No collective was tested.'}")
    if result.check and result.check.passed:
        yield from verdict(result.check)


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
        yield _jobs(result.jobs)


def _gpu_use(gpus: Sequence[results.GpuUse]) -> str:
    busy = [gpu.utilization for gpu in gpus if gpu.utilization is not None]
    sized = [(gpu.used_mib, gpu.memory_mib) for gpu in gpus if gpu.used_mib is not None and gpu.memory_mib]
    parts = [f"{sum(busy) / len(busy):.0f}% busy"] if busy else []
    parts += ["{:.0f}/{:.0f} GiB".format(*(sum(column) / 1024 for column in zip(*sized, strict=True)))] if sized else []
    heat = [gpu.celsius for gpu in gpus if gpu.celsius is not None]
    return ", ".join([*parts, f"{max(heat)} C"] if heat else parts)


def _jobs(jobs: Sequence[Job]) -> RenderableType:
    now = time.time()

    def times(job: Job) -> tuple[timedelta | None, timedelta | None]:
        if not (end := now if job.exit_status is None else job.ended):
            return None, None
        ran = job.seconds_run(now)
        return timedelta(seconds=max(0, round(end - job.submitted - ran))), timedelta(seconds=round(ran))

    def state(job: Job) -> str:
        place = f", #{job.position}" if job.position else ""
        return job.state + place + (f" ({job.exit_status})" if job.state == "failed" else "")

    def command(job: Job) -> str:
        text = " ".join(shlex.join(job.command).split())
        text = {CHECK_PREFIX: "the collective test", SHELL_PREFIX: "a shell"}.get(job.id.partition("-")[0] + "-", text)
        return text if len(text) < 40 else f"{text[:37]}..."

    headers = ["Job", "Name", "Owner", "State", "Hosts", "GPUs", "Restarts", "Waited", "Ran", "Command"]
    rows = [
        (
            job.id,
            job.name,
            job.owner,
            state(job),
            fold(job.hosts) or None,
            job.gpus or None,
            job.attempt,
            *times(job),
            command(job),
        )
        for job in jobs
    ]
    table = words.table(headers, rows)
    table.columns[0].no_wrap = True
    return table


def _attempts(job: Job) -> Iterator[RenderableType]:
    end = job.ended or time.time()
    yield from [plain(job.message)] if job.message else []
    for one in job.attempts:
        began = time.strftime("%b %d %H:%M:%S", time.localtime(one.started))
        length = timedelta(seconds=max(0, round((one.ended or end) - one.started)))
        yield plain(f"\nAttempt {one.number} on {fold(one.hosts)}: {began}, for {length}", "bold")
        if one.failure:
            yield plain(f"  Failed: {one.failure.summary}\n  Cause: {one.cause}. {one.evidence}")
    if job.attempts:
        share = running_share([(one.started, one.ended) for one in job.attempts], job.submitted, end)
        yield f"\nIt ran for {share:.0%} of the time since it was submitted."


def _quoted(value: str) -> str:
    """zsh would take a bare `=ens5` for the path of a command."""
    word = shlex.quote(value)
    return f"'{word}'" if word.startswith("=") else word
