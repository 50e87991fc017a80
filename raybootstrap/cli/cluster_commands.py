"""The commands that set a cluster up, reach it and take it down."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from raybootstrap.cli.app import OPTIONS_END_AT_COMMAND, Command, Detach, Ignore, NoCheck, app, run
from raybootstrap.cli.options import (
    AsJson,
    Common,
    Deadlines,
    File,
    Force,
    Group,
    Hosts,
    JobOptions,
    ShellOptions,
    time_option,
    with_groups,
)


@app.command()
def init(
    sources: Annotated[list[str], Argument(metavar="HOSTS|FILE", help="Like 'gpu[01-04]', or a host list you have.")],
    output: Annotated[Path, Option("--output", "-o", help="The file to write. It must not exist.")] = Path(
        "inventory.yaml"
    ),
    group: Group = None,
    json: AsJson = False,
) -> int:
    """Write a short, commented inventory."""
    from raybootstrap.cli import handlers

    return run(Common(group=group, json=json), lambda invocation: handlers.init(invocation, sources, output))


@app.command()
@with_groups
def hosts(common: Common, file: File = None) -> int:
    """Print an inventory's hosts, without logging in."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.hosts(invocation), file)


@app.command()
@with_groups
def plan(
    common: Common,
    file: File = None,
    ignore: Ignore = None,
    save: Annotated[Path | None, Option(help="Record the raw facts in this file, without secrets.")] = None,
    replay: Annotated[Path | None, Option("--from", help="Plan from such a file, with no cluster.")] = None,
) -> int:
    """Probe the hosts, and show what `up` would do."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.plan(invocation, ignore, save, replay), file)


@app.command()
@with_groups
def up(
    context: typer.Context,
    common: Common,
    job: JobOptions,
    deadlines: Deadlines,
    file: File = None,
    no_check: NoCheck = False,
    force: Force = False,
    min_hosts: Annotated[int | None, Option(min=1, help="Go on without broken hosts, if N are left.")] = None,
    ignore: Ignore = None,
    detach: Detach = False,
) -> int:
    """Start Ray and check the cluster. With `-- CMD`, then submit it."""
    from raybootstrap.cli import handlers

    quick_check = None if no_check else deadlines
    command: list[str] = context.obj
    return run(
        common,
        lambda invocation: handlers.up(invocation, quick_check, force, min_hosts, ignore, job, command, detach),
        file,
    )


@app.command()
@with_groups
def supervise(common: Common, file: File = None) -> int:
    """Stay running, and keep the cluster up: take hosts back, and replace a lost head."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.supervise(invocation), file)


@app.command()
@with_groups
def down(common: Common, file: File = None, force: Force = False) -> int:
    """Stop what `up` started, and verify that it is gone."""
    return run(common, lambda invocation: invocation.cluster().down(force=force), file)


@app.command("exec", context_settings=OPTIONS_END_AT_COMMAND)
@with_groups
def execute(
    common: Common,
    command: Command = None,
    hosts: Hosts = None,
    timeout: Annotated[float, time_option("Kill it after so long.", 0.1)] = 300,
) -> int:
    """Run a command on every host, in the cluster's environment."""
    return run(common, lambda invocation: invocation.cluster().exec(command or [], hosts=hosts or (), timeout=timeout))


@app.command()
@with_groups
def shell(
    context: typer.Context,
    common: Common,
    options: ShellOptions,
    host: Annotated[str | None, Argument(help="Default: the head, or any host with the GPUs.")] = None,
) -> int:
    """Open a terminal on a host, in the jobs' environment. With `-- CMD`, run that."""
    from raybootstrap.cli import handlers

    command: list[str] = context.obj
    return run(common, lambda invocation: handlers.shell(invocation, host, command, options))


@app.command()
@with_groups
def forward(
    common: Common,
    target: Annotated[str, Argument(metavar="HOST:PORT", help="A port on that host's loopback.")],
    port: Annotated[int | None, Option(min=0, max=65535, help="The port here. Default: the same.")] = None,
) -> int:
    """Reach a host's port from this machine, for TensorBoard or Jupyter."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.forward(invocation, target, port))


@app.command()
@with_groups
def env(common: Common, file: File = None) -> int:
    """Print what a shell on the head needs for `ray status` and `ray.init()`."""
    return run(common, lambda invocation: invocation.cluster().env(), file)


@app.command()
@with_groups
def dashboard(
    common: Common,
    file: File = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="The port here. Default: 8265, or a free one.")] = None,
) -> int:
    """Open a tunnel to Ray's dashboard."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.dashboard(invocation, port), file)


@app.command()
@with_groups
def wheelhouse(
    common: Common,
    file: File = None,
    python: Annotated[str | None, Option(help="The hosts' Python version. Default: the head is asked.")] = None,
    machine: Annotated[str, Option(help="With --python: the hosts' `uname -m`.")] = "x86_64",
    glibc: Annotated[str, Option(help="With --python: the hosts' glibc.")] = "2.28",
) -> int:
    """Fill the inventory's wheelhouse, for hosts with no internet."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.wheelhouse(invocation, python, machine, glibc), file)


@app.command()
def schema(job: Annotated[bool, Option("--job", help="Print that of a job file.")] = False) -> int:
    """Print the JSON Schema of an inventory or a job file, for editors."""
    import json

    from raybootstrap.cli import job_file
    from raybootstrap.sources.schema import json_schema

    print(json.dumps(job_file.json_schema() if job else json_schema(), indent=1))
    return 0
