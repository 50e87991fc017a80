"""The commands that do more than make one call to `Cluster`."""

import contextlib
import os
import re
import shlex
import signal
import sys
from functools import partial
from pathlib import Path

from raybootstrap.actions.cluster import Cluster
from raybootstrap.actions.lifecycle.plan import decide
from raybootstrap.cli import requests
from raybootstrap.cli.invocation import Interrupted, Invocation
from raybootstrap.cli.options import CheckScope, Deadlines, JobOptions, ShellOptions
from raybootstrap.core.findings import Failure, bad_usage, error, merged, overridden
from raybootstrap.core.gpu_test.outcomes import Device
from raybootstrap.model import results
from raybootstrap.model.events import Note, Output
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.jobs import JobRequest
from raybootstrap.model.results import Result
from raybootstrap.sources import arguments, saved_facts
from raybootstrap.sources.variables import collect_variables
from raybootstrap.sources.wheelhouse import Platform
from raybootstrap.sources.writing import write_inventory


def hosts(run: Invocation) -> Result:
    return _hosts_result(run.cluster().inventory(advise=True))


def init(run: Invocation, sources: list[str], output: Path) -> Result:
    result = _hosts_result(write_inventory(sources, run.common.group, output))
    run.emit(Note(f"Wrote {output}. Next: raybootstrap plan {shlex.quote(str(output))}"))
    return result


def plan(run: Invocation, ignore: list[str] | None, save: Path | None, replay: Path | None) -> Result:
    if not replay:
        result = run.cluster(ignore).plan(save)
    else:
        observation = saved_facts.replay(replay)
        observation = observation._replace(
            inventory=observation.inventory.ignoring(arguments.ignorable_codes(ignore or ()))
        )
        result = decide(observation)
        if save:
            saved_facts.save(observation, save)
    if save:
        run.emit(Note(f"Saved the facts in {save}."))
    return result


def up(
    run: Invocation,
    deadlines: Deadlines | None,
    force: bool,
    min_hosts: int | None,
    ignore: list[str] | None,
    options: JobOptions,
    command: list[str],
    detach: bool,
) -> Result:
    has_job = bool(command or options.job_file)
    if not has_job and (options != JobOptions() or detach):
        raise bad_usage("Options for a job were given, but no command.", "Put it last, after `--`.")
    request = requests.job_request(options, command) if has_job else None
    cluster = run.cluster(ignore)
    result = cluster.up(
        check=requests.check_options(deadlines) if deadlines else False, force=force, min_hosts=min_hosts
    )
    if not request or result.exit_status:
        return result
    run.screen.show(result)
    try:
        job = _run_job(run, cluster, request, detach)
    except Failure as failure:
        raise type(failure)(*result.findings, *failure.findings) from None
    return job.model_copy(update={"earlier": result, "findings": (*result.findings, *job.findings)})


def check_nccl(run: Invocation, deadlines: Deadlines, scope: CheckScope) -> Result:
    options = requests.check_options(deadlines, scope)
    return run.cluster().check(options)


def submit(run: Invocation, options: JobOptions, command: list[str], detach: bool) -> Result:
    request = requests.job_request(options, command)
    return _run_job(run, run.cluster(), request, detach)


def sagemaker(
    run: Invocation,
    options: JobOptions,
    deadlines: Deadlines | None,
    command: list[str],
    wait: float,
    port: int,
    ignore: list[str] | None,
) -> Result:
    from raybootstrap.actions import sagemaker as container

    request = partial(requests.job_request, options, command, in_place=True)
    quick_check = requests.check_options(deadlines) if deadlines else None
    codes = arguments.ignorable_codes(ignore or ())
    return container.run(
        request, container.Options(quick_check, wait, port, lambda inventory: inventory.ignoring(codes)), run.emit
    )


def slurm(
    run: Invocation,
    options: JobOptions,
    deadlines: Deadlines | None,
    command: list[str],
    ignore: list[str] | None,
    srun_args: list[str],
    grace: float | None,
) -> Result:
    from raybootstrap.actions.slurm import allocation

    has_job = bool(command or options.job_file)
    if not has_job and options != JobOptions():
        raise bad_usage("Options for a job were given, but no command.", "Put it last, after `--`.")
    request = requests.job_request(options, command, in_place=True) if has_job else None
    quick_check = requests.check_options(deadlines) if deadlines else None
    codes = arguments.ignorable_codes(ignore or ())
    return allocation.run(
        request, allocation.Options(quick_check, run.common.inventory, codes, tuple(srun_args), grace), run.emit
    )


def resubmit(
    run: Invocation, job: str | None, in_place: bool, args: list[str], options: JobOptions, detach: bool
) -> Result:
    changes, cluster = requests.job_changes(options), run.cluster()
    return _follow(run, cluster, cluster.resubmit(job, in_place=in_place, args=args, detach=True, **changes), detach)


def supervise(run: Invocation) -> Result:
    # Treat systemd's SIGTERM like Ctrl-C, so that an `up` in progress undoes what it has begun.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        run.cluster().supervise()
    return Result()


def logs(
    run: Invocation,
    job: str | None,
    follow: bool,
    rank: int | None,
    tail: int | None,
    since: str | None,
    attempt: int | None,
    timestamps: bool,
) -> Result:
    run.screen.shows_times = timestamps
    receive = None if run.common.json else lambda lines: run.emit(Output(lines))
    start = arguments.moment(since)
    result = run.cluster().logs(job, follow=follow, rank=rank, tail=tail, since=start, attempt=attempt, receive=receive)
    if result.details.state == "lost":
        run.emit(Note(f"{result.job} is lost: {result.details.message}"))
    if advice := result.details.advice():
        run.emit(Note(advice))
    return result


def stop(run: Invocation, jobs: list[str], grace: float) -> Result:
    if jobs[1:]:
        return run.cluster().stop_all(jobs, grace=grace)
    result = run.cluster().stop(*jobs, grace=grace)
    state = result.details.state
    run.emit(Note(f"{result.job} is stopped." if state == "stopped" else f"{result.job} had ended: {state}."))
    return result


def report(run: Invocation, output: Path, check: bool | None, backend: results.Backend | None) -> Result:
    from raybootstrap.render.report import html

    _require_a_writable_file(output)
    result = run.cluster().report(check=check, backend=backend)
    output.write_text(html(result), encoding="utf-8", errors="replace")
    return result.model_copy(update={"file": str(output)})


def profile(run: Invocation, job: str | None, seconds: float, output: Path | None) -> Result:
    from raybootstrap.render.profile_view import html

    if not output:
        return run.cluster().profile(job, seconds=seconds)
    _require_a_writable_file(output)
    result = run.cluster().profile(job, seconds=seconds)
    output.write_text(html(result), encoding="utf-8", errors="replace")
    return result.model_copy(update={"file": str(output)})


def _require_a_writable_file(output: Path) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise bad_usage(f"--output: {output} can't be written.", "Name a file in a folder that exists.")


def status(run: Invocation, watch: bool) -> Result:
    if watch:
        run.screen.watch(run.cluster().watch())
    return run.cluster().status()


def check_gpus(
    run: Invocation, seconds: float, device: Device | None, hosts: str | None, env: list[str] | None
) -> Result:
    variables = collect_variables([], env or [], os.environ)
    return run.cluster().check_gpus(seconds=seconds, device=device, hosts=hosts or (), env=variables)


def dashboard(run: Invocation, port: int | None) -> Result:
    # Treat these like Ctrl-C, so that the token's file is removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with run.cluster().dashboard(port) as opened:
        token = shlex.quote(str(opened.token_file))
        lines = [
            f"Ray's dashboard is at {opened.url}",
            f"When it asks for a token, paste what this prints: cat {token}",
            "For `ray job submit` on this machine, run these in another shell:",
            "  unset RAY_AUTH_TOKEN",
            f"  export RAY_API_SERVER_ADDRESS={opened.url} RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH={token}",
        ]
        run.emit(Note("\n".join([*lines, "Ctrl-C closes the tunnel, and removes that file."])))
        if run.common.json:
            run.screen.finish(results.DashboardResult(url=opened.url, token_file=str(opened.token_file)))
            run.screen.as_json = False
        opened.wait()
    return Result()


def shell(run: Invocation, host: str | None, command: list[str], options: ShellOptions) -> Result:
    env = collect_variables([], options.env or [], os.environ)
    output = sys.stderr if run.common.json else sys.stdout
    return run.cluster().shell(
        host,
        command,
        gpus=options.gpus,
        working_dir=options.working_dir,
        cwd=options.cwd,
        env=env,
        packages=options.packages,
        requirements=options.requirements,
        output=output.fileno(),
    )


def forward(run: Invocation, target: str, port: int | None) -> Result:
    with run.cluster().forward(target, port) as opened:
        run.emit(Note(f"{opened.host}:{opened.remote_port} is at http://127.0.0.1:{opened.port}, until Ctrl-C."))
        if run.common.json:
            run.screen.finish(results.ForwardResult(host=opened.host, remote_port=opened.remote_port, port=opened.port))
            run.screen.as_json = False
        opened.wait()
    return Result()


def wheelhouse(run: Invocation, python: str | None, machine: str, glibc: str) -> Result:
    if not all(re.fullmatch(r"\d+\.\d+(\.\d+)?", version) for version in (python or "3.11", glibc)):
        raise bad_usage("--python and --glibc take versions.", "Write them like 3.11 and 2.28.")
    return run.cluster().fill_wheelhouse(Platform(python, machine, glibc) if python else None)


def _hosts_result(inventory: Inventory) -> Result:
    addresses = tuple(results.Address.model_validate(dict(host)) for host in inventory.hosts)
    return results.HostsResult(
        head=inventory.head, hosts=addresses, findings=merged(overridden(inventory.findings, inventory.ignore))
    )


def _run_job(run: Invocation, cluster: Cluster, request: JobRequest, detach: bool) -> results.JobResult:
    return _follow(run, cluster, cluster.submit(request, detach=True), detach)


def _follow(run: Invocation, cluster: Cluster, submitted: results.JobResult, detach: bool) -> results.JobResult:
    """Follows a submitted job to its end. With `detach`, only prints its id and how to follow it."""
    inventory = f" -i {shlex.quote(str(run.common.inventory))}" if run.common.inventory else ""
    job = submitted.job + inventory + (f" --group {shlex.quote(run.common.group)}" if run.common.group else "")
    advice = f"Follow it: raybootstrap logs -f {job}\n  Stop it: raybootstrap stop {job}"
    if detach:
        if not run.common.json:
            print(submitted.job)
        run.emit(Note(f"  {advice}"))
        return submitted
    try:
        return cluster.wait(submitted)
    except KeyboardInterrupt:
        raise Interrupted(error("interrupted", [], f"Detached. {submitted.job} is still running.", advice)) from None
