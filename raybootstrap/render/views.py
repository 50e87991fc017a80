"""Each command's result, for a person."""

import shlex
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from rich.console import RenderableType

from raybootstrap.checks.compare import grouped
from raybootstrap.model import results
from raybootstrap.model.host_ranges import fold
from raybootstrap.model.jobs import Job
from raybootstrap.render import words
from raybootstrap.render.plan_view import plan_view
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
            yield from _check(result)
        case results.StatusResult():
            yield from _status(result)
        case results.JobsResult():
            yield _jobs(result.jobs) if result.jobs else "No jobs yet."
        case results.DownResult() if not result.exit_status:
            yield success(f"Cluster {result.cluster} is down.")
        case results.FetchResult():
            only = f": {result.files[0]}" if len(result.files) == 1 else ""
            yield success(f"Fetched {counted(len(result.files), 'file')}, {words.size(result.bytes)}{only}")


def _up(result: results.UpResult) -> Iterator[RenderableType]:
    if result.plan and (result.check or not result.exit_status):
        gpus = sum(len(host.gpus) for host in result.plan.hosts)
        size = f"{counted(len(result.plan.hosts), 'host')}, {counted(gpus, 'GPU')}"
        yield success(f"Cluster {result.cluster} is up: {size}.{'' if result.check else ' No collective was tested.'}")
    if result.check and result.check.passed:
        yield from _verdict(result.check)


def _check(result: results.CheckResult) -> Iterator[RenderableType]:
    if result.results:
        order = list(dict.fromkeys(one.collective for one in result.results))
        rows = [
            (one.collective, words.size(one.bytes), f"{one.seconds * 1e3:.2f}", f"{one.algbw:.3f}", f"{one.busbw:.3f}")
            for one in sorted(result.results, key=lambda one: order.index(one.collective))
        ]
        headers = ["Collective", "Size", "ms", "algbw GB/s", "busbw GB/s"]
        yield words.table(headers, rows, right=headers[1:])
    if result.passed:
        yield from _verdict(result)


def _verdict(result: results.CheckResult) -> Iterator[RenderableType]:
    largest = max((one for one in result.results if one.collective == "all_reduce"), key=lambda one: one.bytes)
    name = "NCCL" if result.nccl_verified else result.backend
    speed = f"all-reduce busbw {largest.busbw:.3g} GB/s at {words.size(largest.bytes)}"
    yield success(f"{name} gave the right values on {counted(result.world_size, 'rank')}; {speed}.")
    used = {host.name: ", ".join(host.nccl_interfaces + host.nccl_transports) for host in result.hosts}
    for what, hosts in grouped(used).items():
        if what:
            yield plain(f"  {fold(hosts)}: NCCL used {what}")


def _status(result: results.StatusResult) -> Iterator[RenderableType]:
    rows = [
        (
            host.name + " (head)" * host.is_head,
            host.state,
            host.interface,
            host.address,
            host.address and words.gpus(host.gpus),
        )
        for host in result.hosts
    ]
    yield words.table(["Host", "State", "Interface", "Address", "GPUs"], rows)
    if result.jobs:
        yield ""
        yield _jobs(result.jobs)


def _jobs(jobs: Sequence[Job]) -> RenderableType:
    def duration(job: Job) -> timedelta | None:
        end = time.time() if job.exit_status is None else job.ended
        return timedelta(seconds=max(0, round(end - job.submitted))) if end else None

    def command(job: Job) -> str:
        text = " ".join(shlex.join(job.command).split())
        return "the collective test" if job.id.startswith("check-") else text if len(text) < 60 else f"{text[:57]}..."

    rows = [(job.id, job.state, job.exit_status, duration(job), command(job)) for job in jobs]
    table = words.table(["Job", "State", "Exit", "Time", "Command"], rows)
    table.columns[0].no_wrap = True
    return table
