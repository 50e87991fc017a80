"""The commands that test and watch a cluster."""

from pathlib import Path
from typing import Annotated

from typer import Option

from raybootstrap.cli.app import app, run
from raybootstrap.cli.options import (
    Backend,
    CheckScope,
    Common,
    Deadlines,
    Device,
    Env,
    File,
    HostList,
    Hosts,
    time_option,
    with_groups,
)


@app.command()
@with_groups
def status(
    common: Common,
    file: File = None,
    watch: Annotated[bool, Option("--watch", "-w", help="Keep a live view on the screen, until Ctrl-C.")] = False,
) -> int:
    """Show each host's state and health, and the running jobs."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.status(invocation, watch), file)


@app.command()
@with_groups
def check_nccl(common: Common, deadlines: Deadlines, scope: CheckScope) -> int:
    """Run five collectives on every GPU; name what fails or is slow."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.check_nccl(invocation, deadlines, scope))


@app.command()
@with_groups
def check_gpus(
    common: Common,
    seconds: Annotated[float, time_option("How long to load each GPU. Hours make a burn-in.", 0.1)] = 12,
    device: Annotated[Device | None, Option(help="cpu runs the same code, and tests no GPU. Default: cuda.")] = None,
    hosts: Hosts = None,
    env: Env = None,
) -> int:
    """Test each GPU by itself; name one that is slow or computes wrongly."""
    from raybootstrap.cli import handlers

    chosen = device.as_literal() if device else None
    return run(common, lambda invocation: handlers.check_gpus(invocation, seconds, chosen, hosts, env))


@app.command()
@with_groups
def cordon(
    common: Common, hosts: HostList, reason: Annotated[str | None, Option(help="Why, for `status` to show.")] = None
) -> int:
    """Keep new work off hosts. Running work goes on."""
    return run(common, lambda invocation: invocation.cluster().cordon(hosts, reason=reason))


@app.command()
@with_groups
def uncordon(common: Common, hosts: HostList) -> int:
    """Let new work onto hosts again."""
    return run(common, lambda invocation: invocation.cluster().uncordon(hosts))


@app.command()
@with_groups
def report(
    common: Common,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("raybootstrap-report.html"),
    check: Annotated[
        bool | None, Option("--check/--no-check", help="Run `check-nccl --pairs` first. Default: if none is on record.")
    ] = None,
    backend: Annotated[Backend | None, Option(help="The backend of that check.")] = None,
) -> int:
    """Write one HTML file about the cluster, to send to an administrator."""
    from raybootstrap.cli import handlers

    chosen = backend.as_literal() if backend else None
    return run(common, lambda invocation: handlers.report(invocation, output, check, chosen))


@app.command()
def findings() -> int:
    """List every finding's code, cause and remedy."""
    from raybootstrap.model.catalogue import as_markdown

    print(as_markdown())
    return 0
