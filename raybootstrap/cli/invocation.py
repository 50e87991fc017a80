"""One run of a command: its inventory, its screen, and how every ending becomes an exit status."""

import contextlib
import functools
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raybootstrap.actions.running import find_head
from raybootstrap.cli.options import Common
from raybootstrap.model.findings import Failure, bad_usage, error
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.inventory_file import ignorable
from raybootstrap.model.results import Result
from raybootstrap.render.screen import ROW_EACH_UP_TO, Screen
from raybootstrap.sources import last_used
from raybootstrap.sources.load import load_inventory
from raybootstrap.transport.fleet import Fleet

INTERRUPTED, PIPE_CLOSED = 128 + signal.SIGINT, 128 + signal.SIGPIPE


class Interrupted(Failure):
    exit_status = INTERRUPTED


class Invocation(contextlib.ExitStack):
    def __init__(self, common: Common, file: Path | None) -> None:
        super().__init__()
        self.common, self._file = common, file
        self.screen = Screen(common.json)
        self.emit = self.screen.emit

    @functools.cached_property
    def source(self) -> tuple[Path, str | None]:
        """The inventory's path, and the group to take from it."""
        if self._file and self.common.inventory and self._file != self.common.inventory:
            raise bad_usage(f"Two inventories were given: {self._file} and {self.common.inventory}.", "Give one.")
        given = self._file or self.common.inventory
        path, group = (given, None) if given else last_used.recall()
        return path, self.common.group or group

    def load(self, advise: bool = False) -> Inventory:
        return load_inventory(*self.source, advise)

    def connect(self, advise: bool = False, ignore: list[str] | None = None) -> Fleet:
        inventory = ignoring(self.load(advise), ignore)
        self.screen.is_crowded = len(inventory.hosts) > ROW_EACH_UP_TO
        fleet = self.enter_context(Fleet(inventory, self.common.accept_new_host_keys))
        if fleet.inventory.head_may_move:
            find_head(fleet)
        return fleet


def ignoring(inventory: Inventory, codes: list[str] | None) -> Inventory:
    try:
        more = [ignorable(code) for text in codes or [] for code in text.split(",")]
    except ValueError as problem:
        message, _, remedy = str(problem).rpartition(". ")
        raise bad_usage(f"--ignore: {message}.", remedy) from None
    return inventory.model_copy(update={"ignore": (*inventory.ignore, *more)})


def run(handler: Callable[..., Result], common: Common, *arguments: Any, file: Path | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    with Invocation(common, file) as invocation:
        try:
            result, status = _outcome(lambda: handler(invocation, *arguments), common.verbose)
            invocation.screen.finish(result)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return PIPE_CLOSED
    return status


def refuse(message: str, command: str, as_json: bool) -> int:
    failure = bad_usage(message, f"See `{command} --help`.")
    Screen(as_json).finish(Result(findings=failure.findings))
    return failure.exit_status


def _outcome(task: Callable[[], Result], verbose: bool) -> tuple[Result, int]:
    try:
        result = task()
        return result, result.exit_status
    except Failure as failure:
        return Result(findings=failure.findings), failure.exit_status
    except KeyboardInterrupt:
        return Result(findings=(error("interrupted", [], "Interrupted.", ""),)), INTERRUPTED
    except BrokenPipeError:
        raise
    except OSError as problem:
        return Result(findings=(error("local-error", [], f"On this machine: {problem}.", "Mend that, and retry."),)), 1
    except Exception as problem:
        message = traceback.format_exc() if verbose else f"{type(problem).__name__}: {problem}"
        remedy = "This is a bug in raybootstrap. Please report it, with the output of --verbose."
        return Result(findings=(error("internal-error", [], message, remedy),)), 1
