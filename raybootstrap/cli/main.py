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


def _narrowed(words: list[str]) -> typer.Typer:
    """typer would build every command's parser, which takes a tenth of a second."""
    narrow = copy.copy(app)
    narrow.registered_commands = [
        one
        for one in app.registered_commands
        if one.callback and [one.name or typer.main.get_command_name(one.callback.__name__)] == words[:1]
    ]
    return narrow if narrow.registered_commands else app


def main() -> None:
    # Imports make many objects and no garbage.
    gc.set_threshold(100_000)
    words = sys.argv[1:]
    if sys.platform == "win32" and not {"-h", "--help", "--version"} & set(words):
        print(NEEDS_WSL, file=sys.stderr)
        sys.exit(2)
    end = words.index("--") if "--" in words else len(words)
    # The parser could not tell CMD's first word from FILE or HOST.
    words, command = (words[:end], words[end + 1 :]) if words[:1] in (["up"], ["shell"]) else (words, [])
    try:
        status = _narrowed(words)(words, prog_name="raybootstrap", standalone_mode=False, obj=command)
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
    # Python's last collection would only look through the imports.
    gc.freeze()
    sys.exit(status)
