"""Finds the error behind a failure in what one process printed, which may be the output of many.

A user's own launcher and a Ray driver print their workers' errors, and then fail with one of their own.
"""

from __future__ import annotations

import re
import signal
from collections import deque
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple, Sequence

from raybootstrap.core.jobs.log_lines import without_escapes
from raybootstrap.core.nccl import messages

# A C++ stack trace or a launcher's summary would push the error itself out of the last lines, so more are kept.
LAST_LINES, KEPT_LINES, LINE_CHARACTERS = 20, 400, 1000
# NCCL and CUDA give the details below the error's own line.
LINES_BELOW = 6
MOST_ORIGINS, ERRORS_OF_EACH = 256, 4
# Errors that one process prints this close together are one failure, and its clean-up.
TOGETHER_SECONDS = 10
# A process that has lost its peer exits, or aborts. It does not get these.
OWN_SIGNALS = ("SIGKILL", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
CRASHES = {getattr(signal, name).value: name for name in (*OWN_SIGNALS, "SIGABRT")}
CRASH_WORDS = {"Killed": "SIGKILL", "Segmentation fault": "SIGSEGV", "Bus error": "SIGBUS", "Aborted": "SIGABRT"}

# What Ray, torchrun's --tee and torch put before a worker's lines.
ORIGIN = re.compile(
    r"(?P<actor>\(.{0,200}?pid=\d+(, ip=(?P<address>[^)]+))?\) ?)?"
    r"(\[(?!rank)[a-z_]+\d+\]: ?)?(\[rank(?P<rank>\d+)\]: ?)?"
)
MAY_BE_AN_ERROR = re.compile(r"Error|Exception|Interrupt|what\(\):|Fatal Python|\*\*\* SIG")
FATAL = re.compile(
    rf"\s*what\(\):|Fatal Python error: ({'|'.join(CRASH_WORDS)})|\*\*\* (SIG(?:ABRT|SEGV|BUS|FPE|ILL)) "
)
# These only say that another process has failed.
RELAYED = re.compile(
    r"[\w.]*(ChildFailedError|ProcessExitedException|CalledProcessError|ActorDiedError|RayActorError"
    r"|WorkerCrashedError|WorkerGroupError|TrainingFailedError|SignalException)\b"
)
LAUNCHERS_OWN = re.compile(r"torch/distributed/elastic/.*\] |torch/multiprocessing/spawn\.py:\d+\] |\[launch\.py:\d+:")
TORCHRUNS_WORKER = re.compile(r"rank\s+: (\d+) \(local_rank: \d+\)\n\s*exitcode\s+: (-?\d+)")
OTHER_WORKER = re.compile(
    r"terminated with signal (SIG[A-Z]+)|died with <Signals\.(SIG[A-Z]+)|with return code = -(\d+)"
)
RAYS_WORKER = re.compile(r"\(pid=\d+, ip=([^,)]+)|^\s*ip: (\S+)$")
# The error of a task whose process has died names no host. Only the raylet does.
DEAD_TASKS_ERROR, DEAD_WORKER = "ray.exceptions.WorkerCrashedError", re.compile(r"Worker IP address: (\S+)")
DEAD_ACTORS_PID = re.compile(r"\s+pid: (\d+)$")


@dataclass
class PrintedError:
    # Without Ray's prefix: what came before it, the error's own line, and what came below.
    lines: list[str]
    line: str
    at: float
    # The prefix of its lines, which is empty for the process's own.
    origin: str
    rank: int | None
    address: str | None
    room_below: int = LINES_BELOW

    @property
    def is_fatal(self) -> bool:
        return bool(FATAL.match(self.line))

    @property
    def is_own(self) -> bool:
        """Whether it is no mere result of another process's failure."""
        return not RELAYED.match(self.line) and not messages.blames_a_peer(self.lines)


class DeadActor(NamedTuple):
    address: str
    pid: str | None

    def has_printed(self, error: PrintedError) -> bool:
        # Ray leaves out the address of an actor on the driver's own host.
        is_on_its_host = "pid=" in error.origin and error.address in (None, self.address)
        return is_on_its_host and (not self.pid or bool(re.search(rf"pid={self.pid}\b", error.origin)))


class Ending(NamedTuple):
    """How the process ended that failed first: the one that we started, or one of its workers."""

    lines: Sequence[str]
    signal: str | None = None
    # A worker's rank in the user's own group, and the address of its host if it is Ray's.
    worker: int | None = None
    address: str | None = None
    is_relayed: bool = False


class PrintedErrors:
    def __init__(self) -> None:
        self._tail: deque[str] = deque(maxlen=KEPT_LINES)
        self._errors: dict[str, deque[PrintedError]] = {}
        self._unfinished: dict[str, PrintedError] = {}

    def feed(self, text: str, now: float) -> None:
        text = text if len(text) <= LINE_CHARACTERS else f"{text[:LINE_CHARACTERS]}..."
        text = without_escapes(text) if "\x1b" in text else text
        self._tail.append(text)
        if not self._unfinished and not MAY_BE_AN_ERROR.search(text):
            return
        origin = _origin(text)
        body = text[origin.end() :]
        if messages.ERROR_LINE.match(body) or FATAL.match(body):
            self._add(origin, body, now)
        elif error := self._unfinished.get(origin[0].strip()):
            error.room_below = 0 if body.startswith("Traceback") or LAUNCHERS_OWN.search(body) else error.room_below - 1
            if not error.room_below:
                del self._unfinished[error.origin]
            elif not messages.is_harmless(body):
                error.lines.append(text[len(origin["actor"] or "") :])

    def last_lines(self) -> list[str]:
        return _telling(self._tail)

    def first_own(self, since: float, dead_actor: DeadActor | None = None) -> PrintedError | None:
        """Returns the earliest error that a process did not get over, and that no other process caused."""
        errors = [error for errors in self._errors.values() if (error := _not_got_over(errors)) and error.at >= since]
        if dead_actor:
            # Ray hands an actor's uncaught error to its caller, so one that a live actor printed was caught.
            errors = [error for error in errors if error.is_fatal or dead_actor.has_printed(error)]
        # Once torch marks each rank's uncaught errors, one with no mark was caught and logged.
        if any(self._errors.keys() - {""}):
            errors = [error for error in errors if error.origin or error.is_fatal]
        return min(errors, key=lambda error: error.at, default=None)

    def ending(self, status: int, since: float) -> Ending:
        """Works out which process failed first, and how.

        `status` is negative for a signal. The job went on after any error from before `since`.
        """
        own, tail = self._errors.get("", ()), list(self._tail)
        # A shell passes on its child's signal in this way.
        crash = signal_name(-status) if status < 0 else CRASHES.get(status - 128)
        is_launchers = any(LAUNCHERS_OWN.search(line) for line in tail[-LAST_LINES:])
        if not crash and (is_launchers or (own and own[-1].at >= since and RELAYED.match(own[-1].line))):
            return self._workers_ending(tail, since)
        lines = self.last_lines()
        # Other threads, or the frames of a crash, may have printed a lot since.
        if not messages.last_error(lines) and (error := self.first_own(since)) and (error.is_fatal or not crash):
            lines = error.lines
        is_rays = any(line.startswith("ray.exceptions.") for line in tail)
        return Ending(lines, crash, address=_rays_address(tail) if is_rays and not crash else None)

    def _workers_ending(self, tail: list[str], since: float) -> Ending:
        worker, crash = _failed_worker(tail)
        # A script may print a line like Ray's "ip: 10.0.0.5" too.
        is_rays = any(error.line.startswith("ray.") for error in self._errors.get("", ()))
        address = _rays_address(tail) if is_rays else None
        error = self.first_own(since, DeadActor(address, _rays_pid(tail)) if address else None)
        if error and crash and not error.is_fatal and error.rank != worker:
            # The others' errors came of an abort only if they say so, which this one does not.
            error = None if crash in OWN_SIGNALS or error.rank is None else error
        if error:
            is_same_worker = error.rank in (None, worker)
            crash = (crash if is_same_worker else None) or _crash_in(error.lines)
            return Ending(error.lines, crash, worker if is_same_worker else error.rank, error.address or address, True)
        latest = [errors[-1] for errors in self._errors.values() if errors[-1].at >= since]
        victims = [error for error in latest if messages.blames_a_peer(error.lines)]
        if crash not in OWN_SIGNALS and not address:
            for victim in victims:
                if victim.rank == worker or worker is None or (victim.rank is None and (victim.is_fatal or not crash)):
                    return Ending(victim.lines, crash, worker, is_relayed=True)
        if address:
            return Ending(self._errors[""][-1].lines[-LINES_BELOW - 1 :], address=address, is_relayed=True)
        before = takewhile(lambda line: not LAUNCHERS_OWN.search(line), tail)
        own = [line for line in before if _origin(line)["rank"] in (None, str(worker))]
        return Ending([] if crash else _telling(own), crash, worker, is_relayed=True)

    def _add(self, origin: re.Match[str], body: str, now: float) -> None:
        name, actor = origin[0].strip(), origin["actor"] or ""
        if name not in self._errors and len(self._errors) >= MOST_ORIGINS:
            self._unfinished.pop(oldest := next(iter(self._errors)), None)
            del self._errors[oldest]
        # NCCL's own warnings have no rank's mark.
        recent = [line for line in islice(reversed(self._tail), 3 * LAST_LINES) if _is_from(line, name, actor)]
        lines = _telling([line[len(actor) :] for line in reversed(recent)])
        rank = int(origin["rank"]) if origin["rank"] else None
        error = self._unfinished[name] = PrintedError(lines, body, now, name, rank, origin["address"])
        self._errors.setdefault(name, deque(maxlen=ERRORS_OF_EACH)).append(error)


def _origin(line: str) -> re.Match[str]:
    found = ORIGIN.match(line)
    assert found, "every part of the pattern is optional"
    return found


def _is_from(line: str, name: str, actor: str) -> bool:
    return _origin(line)[0].strip() in (name, actor.strip())


def _telling(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if not messages.is_harmless(line)][-LAST_LINES:]


def _not_got_over(errors: Sequence[PrintedError]) -> PrintedError | None:
    """Picks the error that ended one origin. Relayed ones do not count, since a launcher may report late."""
    ending = [error for error in errors if not RELAYED.match(error.line)]
    together = [error for error in ending if ending[-1].at - error.at <= TOGETHER_SECONDS]
    return next((error for error in reversed(together) if error.is_own), None)


def _failed_worker(tail: Sequence[str]) -> tuple[int | None, str | None]:
    """Reads from a launcher's report which worker failed, and the signal that killed it."""
    text = "\n".join(tail)
    # torchrun lists its guess at the root cause last, which may be a worker that only lost its peer.
    workers = [(int(rank), CRASHES.get(-int(status))) for rank, status in TORCHRUNS_WORKER.findall(text)]
    if workers:
        return max(reversed(workers), key=lambda worker: (worker[1] in OWN_SIGNALS, bool(worker[1])))
    found = OTHER_WORKER.search(text)
    name = found and (found[1] or found[2] or CRASHES.get(int(found[3])))
    return None, name if name in CRASHES.values() else None


def _crash_in(lines: Sequence[str]) -> str | None:
    names = (CRASH_WORDS.get(found[1]) or found[2] for line in lines if (found := FATAL.match(line)))
    return next(filter(None, names), None)


def _rays_address(tail: Sequence[str]) -> str | None:
    """Returns the address of the innermost worker that the driver's last error came from."""
    for line in reversed(tail):
        if not _origin(line)["actor"] and (found := RAYS_WORKER.search(line)):
            return found[1] or found[2]
    if any(line.startswith(DEAD_TASKS_ERROR) for line in tail):
        return next((found[1] for line in reversed(tail) if (found := DEAD_WORKER.search(line))), None)
    return None


def _rays_pid(tail: Sequence[str]) -> str | None:
    return next((found[1] for line in reversed(tail) if (found := DEAD_ACTORS_PID.match(line))), None)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
