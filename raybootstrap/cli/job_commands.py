"""The commands that run jobs."""

import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from raybootstrap.cli.app import OPTIONS_END_AT_COMMAND, Command, Detach, Ignore, NoCheck, app, run
from raybootstrap.cli.options import (
    AsJson,
    Common,
    Deadlines,
    JobId,
    JobOptions,
    Verbose,
    time_option,
    with_groups,
)
from raybootstrap.core.findings import bad_usage
from raybootstrap.core.jobs.records import GRACE_SECONDS

if TYPE_CHECKING:
    from raybootstrap.cli.invocation import Invocation
    from raybootstrap.model.results import Result


@app.command(context_settings=OPTIONS_END_AT_COMMAND)
@with_groups
def submit(common: Common, job: JobOptions, command: Command = None, detach: Detach = False) -> int:
    """Run a job, and exit with its status."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.submit(invocation, job, command or [], detach))


@app.command()
@with_groups
def resubmit(
    context: Context,
    common: Common,
    changes: JobOptions,
    job: JobId = None,
    in_place: Annotated[bool, Option("--in-place", help="Run in its old folder, with what it wrote there.")] = False,
    detach: Detach = False,
) -> int:
    """Run a job again. Options replace its own, and `-- ARGS` are added to its command."""
    from raybootstrap.cli import handlers

    args: list[str] = context.obj
    return run(common, lambda invocation: handlers.resubmit(invocation, job, in_place, args, changes, detach))


@app.command()
@with_groups
def jobs(
    common: Common,
    job: Annotated[str | None, Argument(help="Show this job's attempts.")] = None,
    every_one: Annotated[bool, Option("--all", help="Show old jobs too.")] = False,
    since: Annotated[str | None, Option(metavar="T", help="All that ran since then, like 3d, 18:00 or a date.")] = None,
) -> int:
    """List the cluster's jobs."""
    return run(common, lambda invocation: invocation.cluster().jobs(job, all=every_one or common.json, since=since))


@app.command()
@with_groups
def logs(
    common: Common,
    job: JobId = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Follow the log until the job ends.")] = False,
    rank: Annotated[int | None, Option(min=0, help="Only this rank's lines.")] = None,
    tail: Annotated[int | None, Option(min=0, metavar="N", help="Only the last N lines.")] = None,
    since: Annotated[str | None, Option(metavar="T", help="Only from then, like 10m, 14:05 or a date.")] = None,
    attempt: Annotated[int | None, Option(min=0, metavar="N", help="Only this attempt's lines, from 0.")] = None,
    timestamps: Annotated[bool, Option("--timestamps", help="Put its time before each line.")] = False,
) -> int:
    """Print a job's log."""
    from raybootstrap.cli import handlers

    return run(
        common, lambda invocation: handlers.logs(invocation, job, follow, rank, tail, since, attempt, timestamps)
    )


@app.command()
@with_groups
def stop(
    common: Common,
    job: Annotated[
        list[str] | None, Argument(help="One or more ids or names. Default: your newest.", show_default=False)
    ] = None,
    grace: Annotated[float, time_option("Time between SIGTERM and the kill.")] = GRACE_SECONDS,
) -> int:
    """Stop jobs, giving each time for a checkpoint."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.stop(invocation, job or [], grace))


@app.command()
@with_groups
def diagnose(common: Common, job: JobId = None) -> int:
    """Explain a stuck job, without disturbing it."""
    return run(common, lambda invocation: invocation.cluster().diagnose(job))


@app.command()
@with_groups
def profile(
    common: Common,
    job: JobId = None,
    seconds: Annotated[float, time_option("How long to sample it.", 1)] = 15,
    output: Annotated[Path | None, Option("--output", "-o", help="Write an HTML page with flame graphs.")] = None,
) -> int:
    """Show where each rank's time goes, and name the slow one."""
    from raybootstrap.cli import handlers

    return run(common, lambda invocation: handlers.profile(invocation, job, seconds, output))


@app.command()
@with_groups
def fetch(
    common: Common,
    job: Annotated[str, Argument(help="The job.")],
    path: Annotated[str | None, Argument(help="A file or folder in the job's folder, or a quoted glob.")] = None,
    to: Annotated[Path, Option(help="The folder to put it in.")] = Path("."),
    force: Annotated[bool, Option("--force", help="Overwrite files that differ.")] = False,
    list_only: Annotated[bool, Option("--list", help="List the files, and fetch none.")] = False,
) -> int:
    """Bring a job's outputs back from its hosts."""

    def task(invocation: "Invocation") -> "Result":
        if list_only:
            return invocation.cluster().list_files(job, path or ".")
        if path is None:
            raise bad_usage("No path was given.", f"Use `.` for all, or see `raybootstrap fetch {job} --list`.")
        return invocation.cluster().fetch(job, path, to, force=force)

    return run(common, task)


@app.command()
@with_groups
def push(
    common: Common,
    path: Annotated[Path, Argument(help="A file or folder on this machine.")],
    dest: Annotated[str, Argument(help="Its path on the hosts, from the home. With a final / it goes inside.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Replace newer files, or mix versions, without asking.")] = False,
) -> int:
    """Copy a file or folder to every host."""
    return run(common, lambda invocation: invocation.cluster().push(path, dest, yes=yes))


@app.command()
@with_groups
def clean(
    common: Common,
    older_than: Annotated[
        float, time_option("Free what has been unused so long. A bare number is days.", unit="d")
    ] = 7,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking.")] = False,
    outputs: Annotated[bool, Option("--outputs", help="Also delete outputs that were never fetched.")] = False,
) -> int:
    """Show what raybootstrap stores on the hosts, and free what is old."""
    return run(common, lambda invocation: invocation.cluster().clean(older_than=older_than, yes=yes, outputs=outputs))


@app.command(context_settings=OPTIONS_END_AT_COMMAND)
@with_groups
def sagemaker(
    job: JobOptions,
    deadlines: Deadlines,
    command: Command = None,
    wait: Annotated[float, time_option("Time to wait for the job's other containers.")] = 1200,
    port: Annotated[int, Option(min=1, max=65535, help="The port on which workers wait for the head.")] = 6378,
    no_check: NoCheck = False,
    ignore: Ignore = None,
    json: AsJson = False,
) -> int:
    """Be the entry point of a SageMaker job's containers."""
    from raybootstrap.cli import handlers

    quick_check = None if no_check else deadlines
    return run(
        Common(json=json),
        lambda invocation: handlers.sagemaker(invocation, job, quick_check, command or [], wait, port, ignore),
    )


@app.command(context_settings=OPTIONS_END_AT_COMMAND)
@with_groups
def slurm(
    job: JobOptions,
    deadlines: Deadlines,
    command: Command = None,
    no_check: NoCheck = False,
    ignore: Ignore = None,
    inventory: Annotated[
        Path | None, Option("--inventory", "-i", help="Take settings from this file. The hosts are Slurm's.")
    ] = None,
    srun_args: Annotated[
        list[str] | None, Option("--srun-arg", metavar="ARG", help="An argument for srun. It may be repeated.")
    ] = None,
    grace: Annotated[
        float | None, time_option("The time that ranks get after SIGTERM. Default: all that Slurm allows.")
    ] = None,
    json: AsJson = False,
    verbose: Verbose = False,
) -> int:
    """Start, check and run inside a Slurm allocation. With no command, hold the cluster up."""
    # Slurm may send these while the rest is imported, before there is a handler for them.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    common = Common(inventory=inventory, json=json, verbose=verbose)
    from raybootstrap.cli import handlers

    quick_check = None if no_check else deadlines
    return run(
        common,
        lambda invocation: handlers.slurm(invocation, job, quick_check, command or [], ignore, srun_args or [], grace),
    )
