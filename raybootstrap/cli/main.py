"""The commands and their options. What they do is in `handlers`, which is imported only when one runs."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from raybootstrap import NEEDS_WSL, __version__
from raybootstrap.cli.options import (
    AsJson,
    Backend,
    Common,
    Deadlines,
    Extent,
    File,
    Force,
    Group,
    Hosts,
    JobId,
    JobOptions,
    Verbose,
    with_groups,
)
from raybootstrap.core.jobs.records import GRACE_SECONDS

app = typer.Typer(
    help="Turn GPU machines into a Ray cluster that is proven able to train.",
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
Command = Annotated[list[str] | None, Argument(metavar="-- CMD...", help="What to run.", show_default=False)]
Detach = Annotated[bool, Option("--detach", "-d", help="Return once Ray has accepted the job.")]
Ignore = Annotated[list[str] | None, Option(metavar="CODE", help="Go on in spite of this finding.")]
NoCheck = Annotated[bool, Option("--no-check", help="Skip the quick collective check.")]
OPTIONS_END_AT_COMMAND = {"allow_interspersed_args": False}


def _run(handler: str, common: Common, *arguments: Any, **more: Any) -> int:
    from raybootstrap.cli import handlers, invocation

    return invocation.run(getattr(handlers, handler), common, *arguments, **more)


@app.callback(invoke_without_command=True)
def _root(context: typer.Context, version: Annotated[bool, Option("--version", help="Print it.")] = False) -> None:
    if version or not context.invoked_subcommand:
        print(f"raybootstrap {__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else 2)


@app.command()
def init(
    sources: Annotated[list[str], Argument(metavar="HOSTS|FILE", help="Like 'gpu[01-04]', or a host list you have.")],
    output: Annotated[Path, Option("--output", "-o", help="Never overwritten.")] = Path("inventory.yaml"),
    group: Group = None,
    json: AsJson = False,
) -> int:
    """Write a short, commented inventory."""
    return _run("init", Common(group=group, json=json), sources, output)


@app.command()
def findings() -> int:
    """List every finding's code, cause and remedy."""
    from raybootstrap.model.catalogue import as_markdown

    print(as_markdown())
    return 0


@app.command()
def schema() -> int:
    """Print the inventory's JSON Schema, for editors."""
    import json

    from raybootstrap.sources.schema import json_schema

    print(json.dumps(json_schema(), indent=1))
    return 0


@app.command()
@with_groups
def hosts(common: Common, file: File = None) -> int:
    """Print the hosts that an inventory resolves to. No SSH."""
    return _run("hosts", common, file=file)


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
    return _run("plan", common, ignore, save, replay, file=file)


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
    min_hosts: Annotated[int | None, Option(min=1, help="Go on without broken hosts, if so many are left.")] = None,
    ignore: Ignore = None,
    detach: Detach = False,
) -> int:
    """Start Ray and check the cluster. With `-- CMD`, then submit it."""
    return _run(
        "up", common, None if no_check else deadlines, force, min_hosts, ignore, job, context.obj, detach, file=file
    )


@app.command()
@with_groups
def check_nccl(common: Common, deadlines: Deadlines, extent: Extent) -> int:
    """Run five collectives on every GPU; name what fails or is slow."""
    return _run("check_nccl", common, deadlines, extent)


@app.command(context_settings=OPTIONS_END_AT_COMMAND)
@with_groups
def submit(common: Common, job: JobOptions, command: Command = None, detach: Detach = False) -> int:
    """Run a job, and exit with its status."""
    return _run("submit", common, job, command or [], detach)


@app.command()
@with_groups
def jobs(common: Common) -> int:
    """List the cluster's jobs."""
    return _run("list_jobs", common)


@app.command()
@with_groups
def logs(
    common: Common,
    job: JobId = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
    rank: Annotated[int | None, Option(min=0, help="Only this rank's lines.")] = None,
) -> int:
    """Print a job's log."""
    return _run("logs", common, job, follow, rank)


@app.command()
@with_groups
def stop(
    common: Common,
    job: JobId = None,
    grace: Annotated[float, Option(min=0, help="Seconds between SIGTERM and the kill.")] = GRACE_SECONDS,
) -> int:
    """Stop a job, giving it time for a checkpoint."""
    return _run("stop", common, job, grace)


@app.command()
@with_groups
def diagnose(common: Common, job: JobId = None) -> int:
    """Explain a stuck job, without disturbing it."""
    return _run("diagnose", common, job)


@app.command()
@with_groups
def fetch(
    common: Common,
    job: Annotated[str, Argument(help="The job.")],
    path: Annotated[str, Argument(help="A file or folder in the job's folder.")],
    to: Annotated[Path, Option(help="The folder to put it in.")] = Path("."),
    force: Annotated[bool, Option("--force", help="Overwrite files that differ.")] = False,
) -> int:
    """Bring a job's outputs back from its hosts."""
    return _run("fetch", common, job, path, to, force)


@app.command()
@with_groups
def status(common: Common, file: File = None) -> int:
    """Show each host's state, and the running jobs."""
    return _run("status", common, file=file)


@app.command()
@with_groups
def report(
    common: Common,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("raybootstrap-report.html"),
    check: Annotated[
        bool | None, Option("--check/--no-check", help="Run `check-nccl --pairs` first. Default: if none is on record.")
    ] = None,
    backend: Annotated[Backend | None, Option(help="For that check.")] = None,
) -> int:
    """Write one HTML file about the cluster, to send to an administrator."""
    return _run("report", common, output, check, backend and backend.value)


@app.command("exec", context_settings=OPTIONS_END_AT_COMMAND)
@with_groups
def execute(
    common: Common,
    command: Command = None,
    hosts: Hosts = None,
    timeout: Annotated[float, Option(min=0.1, help="Kill it after so many seconds.")] = 300,
) -> int:
    """Run a command on every host, in the cluster's environment."""
    return _run("execute", common, command or [], hosts, timeout)


@app.command()
@with_groups
def env(common: Common, file: File = None) -> int:
    """Print what a shell on the head needs for `ray status` and `ray.init()`."""
    return _run("env", common, file=file)


@app.command()
@with_groups
def dashboard(
    common: Common,
    file: File = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="The port here. Default: 8265, or a free one.")] = None,
) -> int:
    """Open a tunnel to Ray's dashboard."""
    return _run("dashboard", common, port, file=file)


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
    return _run("wheelhouse", common, python, machine, glibc, file=file)


@app.command()
@with_groups
def down(common: Common, file: File = None, force: Force = False) -> int:
    """Stop what `up` started, and verify that it is gone."""
    return _run("down", common, force, file=file)


@app.command(context_settings=OPTIONS_END_AT_COMMAND)
@with_groups
def sagemaker(
    job: JobOptions,
    deadlines: Deadlines,
    command: Command = None,
    wait: Annotated[float, Option(min=0, help="Seconds to wait for the job's other containers.")] = 1200,
    port: Annotated[int, Option(min=1, max=65535, help="The port on which workers wait for the head.")] = 6378,
    no_check: NoCheck = False,
    ignore: Ignore = None,
    json: AsJson = False,
) -> int:
    """Be the entry point of a SageMaker job's containers."""
    return _run("sagemaker", Common(json=json), job, None if no_check else deadlines, command or [], wait, port, ignore)


@app.command(context_settings=OPTIONS_END_AT_COMMAND)
@with_groups
def slurm(
    job: JobOptions,
    deadlines: Deadlines,
    command: Command = None,
    no_check: NoCheck = False,
    ignore: Ignore = None,
    inventory: Annotated[
        Path | None, Option("--inventory", "-i", help="For its settings. The hosts are Slurm's.")
    ] = None,
    json: AsJson = False,
    verbose: Verbose = False,
) -> int:
    """Start, check and run inside a Slurm allocation. With no command, hold the cluster up."""
    common = Common(inventory=inventory, json=json, verbose=verbose)
    return _run("slurm", common, job, None if no_check else deadlines, command or [], ignore)


def main() -> None:
    # Imports make many objects and no garbage.
    gc.set_threshold(100_000)
    words = sys.argv[1:]
    if sys.platform == "win32" and not {"-h", "--help", "--version"} & set(words):
        print(NEEDS_WSL, file=sys.stderr)
        sys.exit(2)
    end = words.index("--") if "--" in words else len(words)
    # After `up`, the parser could not tell CMD's first word from FILE.
    words, command = (words[:end], words[end + 1 :]) if words[:1] == ["up"] else (words, [])
    try:
        status = app(words, prog_name="raybootstrap", standalone_mode=False, obj=command)
        sys.stdout.flush()
    except (BrokenPipeError, SystemExit) as ending:
        # typer and rich turn a closed pipe into status 1, which would mean a failed cluster.
        if not isinstance(ending.__context__ or ending, BrokenPipeError):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 128 + signal.SIGPIPE
    except typer.TyperException as problem:
        from raybootstrap.cli.invocation import refuse

        context = getattr(problem, "ctx", None)
        name = context.command_path if context else "raybootstrap"
        status = refuse(problem.format_message(), name, as_json="--json" in words[:end])
    sys.exit(status)
