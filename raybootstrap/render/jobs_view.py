"""Formats the table of jobs, and one job's attempts."""

import shlex
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from rich.console import Console, ConsoleOptions, RenderableType

from raybootstrap.core.host_ranges import fold
from raybootstrap.core.names import CHECK_PREFIX, SHELL_PREFIX
from raybootstrap.core.wording import and_more
from raybootstrap.model.jobs import Job
from raybootstrap.render import words
from raybootstrap.render.words import plain

HEADERS = (
    "Job",
    "Name",
    "Owner",
    "State",
    "Hosts",
    "GPUs",
    "Restarts",
    "Waited",
    "Ran",
    "Ended",
    "Progress",
    "Safe save",
    "Command",
)
# A narrow terminal loses the empty columns and then these, in this order.
OPTIONAL_COLUMNS = ("Waited", "Command", "Restarts", "GPUs", "Hosts", "Owner", "Ended")
INTERNAL_JOB_LABELS = {CHECK_PREFIX: "the collective test", SHELL_PREFIX: "a shell"}


class JobsTable:
    def __init__(self, jobs: Sequence[Job], says_why: bool = True) -> None:
        self._jobs, self._says_why = jobs, says_why

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        columns = dict(zip(HEADERS, zip(*map(_row, self._jobs), strict=True), strict=True))
        for header in (header for header in ("Ended", "Progress", "Safe save") if not any(columns[header])):
            del columns[header]
        empty = [header for header in columns if not any(columns[header])]
        for header in dict.fromkeys([*empty, *OPTIONAL_COLUMNS]):
            widths = (max(len(str(cell or "")) for cell in (name, *cells)) + 2 for name, cells in columns.items())
            if sum(widths) - 2 > options.max_width:
                del columns[header]
        table = words.table(columns, zip(*columns.values(), strict=True))
        table.columns[0].no_wrap = True
        yield table
        for job in self._jobs:
            if why := _why(job, self._jobs) if self._says_why or job.unplaced else "":
                yield plain(f"{job.name or job.id}: {why}")
        for job in (job for job in self._jobs if job.exit_status is None):
            yield from (plain(f"(!) {job.id}: {warning}.", "yellow") for warning in job.warnings)


def _why(job: Job, jobs: Sequence[Job]) -> str:
    """Says what a job waits for, or why it has not succeeded."""
    if job.unplaced:
        return f"waiting for Ray to place {job.unplaced[0]}{and_more(len(job.unplaced) - 1, ', ')}"
    if job.state in ("pending", "running", "succeeded") or not job.message:
        return ""
    holders = [other.name or other.id for other in jobs if other.state == "running" and other.gpus]
    held = f". GPUs are held by {', '.join(holders)}" if job.waits_for == "gpus" and holders else ""
    return job.message.partition("\n")[0] + held


def _row(job: Job) -> tuple[object, ...]:
    end = time.time() if job.exit_status is None else job.ended
    ran = job.seconds_run(end or 0)
    times = (_duration(end - job.submitted - ran), _duration(ran)) if end else (None, None)
    state = f"waiting, #{job.position}" if job.position else job.state
    state += f" ({job.exit_status})" * (job.state == "failed")
    command = INTERNAL_JOB_LABELS.get(job.id.partition("-")[0] + "-") or " ".join(shlex.join(job.command).split())
    shown = command if len(command) < 40 else f"{command[:37]}..."
    return (
        job.id,
        job.name,
        job.owner,
        state,
        fold(job.hosts) or None,
        job.gpus or None,
        job.attempt,
        *times,
        job.ended and time.strftime("%b %d %H:%M", time.localtime(job.ended)),
        progress_cell(job),
        _safe_save_cell(job),
        shown,
    )


def progress_cell(job: Job) -> str | None:
    """Has its collectives a second, and how long ago it last advanced."""
    if not job.progress:
        return None
    rate, ago = job.progress.collectives_per_second, _duration(time.time() - job.progress.last_advanced)
    short = f"{ago.seconds} s ago" if ago < timedelta(minutes=1) else f"{ago} ago"
    return short if rate is None else f"{words.rate(rate)}/s, {short}"


def _safe_save_cell(job: Job) -> str | None:
    if job.state == "succeeded":
        return None
    age = f"{_duration(time.time() - job.checkpoint.saved)} ago" if job.checkpoint else None
    return f"{age or 'none'} (!)" if job.warnings else age


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=max(0, round(seconds)))


def attempts_view(job: Job) -> Iterator[RenderableType]:
    end = job.ended or time.time()
    if job.message not in ("", *(attempt.failure.summary for attempt in job.attempts if attempt.failure)):
        yield plain(f"\n{job.message}")
    for attempt in job.attempts:
        length = _duration((attempt.ended or end) - attempt.started)
        yield plain(
            f"\nAttempt {attempt.number} on {fold(attempt.hosts)}: {_date(attempt.started)}, for {length}", "bold"
        )
        if attempt.resumed_from:
            yield plain(f"  Resumed from the save of {_date(attempt.resumed_from)}.")
        elif attempt.number and job.attempts[attempt.number - 1].seconds_lost:
            yield plain("  Started from nothing.")
        if attempt.failure:
            evidence = "" if attempt.evidence == f"{attempt.failure.summary}." else attempt.evidence
            yield plain(f"  Failed: {attempt.failure.summary}\n  Cause: {attempt.cause}. {evidence}".rstrip())
        if attempt.seconds_lost:
            yield plain(f"  Lost: the last {_duration(attempt.seconds_lost)} of its work.")
    if progress := job.progress:
        rate = progress.collectives_per_second
        runs = "" if rate is None else f" Each rank runs {words.rate(rate)} collectives a second."
        yield plain(f"\nIt last advanced {_duration(time.time() - progress.last_advanced)} ago.{runs}")
    if advice := job.advice():
        yield plain(f"\n{advice}")
    if (safe := job.checkpoint) and job.state != "succeeded":
        age, size = _duration(time.time() - safe.saved), words.size(safe.bytes)
        yield plain(f"\nNewest safe save: {safe.name}, {age} ago ({size}, on {fold(safe.hosts)}).")
    if job.exit_status is not None:
        yield from (plain(f"\n(!) {warning}.", "yellow") for warning in job.warnings)
    if job.attempts:
        share = min(1, job.seconds_trained(end) / (end - job.submitted)) if end > job.submitted else 0
        lost = ", not counting work that was lost" * any(attempt.seconds_lost for attempt in job.attempts)
        yield f"\nIt ran for {share:.0%} of the time since it was submitted{lost}."


def _date(moment: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(moment))
