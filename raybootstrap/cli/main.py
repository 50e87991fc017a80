"""The entry point."""

import copy
import gc
import os
import signal
import sys

import typer

from raybootstrap import NEEDS_WSL
from raybootstrap.cli import cluster_commands, health_commands, job_commands  # noqa: F401
from raybootstrap.cli.app import app


def _app_with_only_this_command(args: list[str]) -> typer.Typer:
    """Returns a copy of the app with only the command that `args` names, or the whole app if it names none.

    typer would otherwise build every command's parser, which takes a tenth of a second.
    """
    narrowed = copy.copy(app)
    narrowed.registered_commands = [
        command
        for command in app.registered_commands
        if command.callback and [command.name or typer.main.get_command_name(command.callback.__name__)] == args[:1]
    ]
    return narrowed if narrowed.registered_commands else app


def main() -> None:
    # Imports create many objects, and none is garbage. A command's run turns it on again.
    gc.disable()
    args = sys.argv[1:]
    if args[:1] == ["help"]:
        args = [*args[1:2], "--help"]
    if sys.platform == "win32" and not {"-h", "--help", "--version"} & set(args):
        print(NEEDS_WSL, file=sys.stderr)
        sys.exit(2)
    end = args.index("--") if "--" in args else len(args)
    # The parser could not tell CMD's first word from FILE, HOST or JOB.
    args, command = (args[:end], args[end + 1 :]) if args[:1] in (["up"], ["shell"], ["resubmit"]) else (args, [])
    try:
        status = _app_with_only_this_command(args)(args, prog_name="raybootstrap", standalone_mode=False, obj=command)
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
        status = refuse(problem.format_message(), name, as_json="--json" in args[:end])
    # Skip the garbage collection at exit, which would only scan the imported modules.
    gc.freeze()
    sys.exit(status)
