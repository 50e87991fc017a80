"""Tells the failure that came first from those that it caused, and puts it in words."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, NamedTuple, Sequence

from raybootstrap.core.findings import Finding, error, internal_error
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs import known_errors
from raybootstrap.core.jobs.printed_errors import OWN_SIGNALS, Ending, signal_name
from raybootstrap.core.jobs.records import FailureRecord
from raybootstrap.core.nccl import messages

BREAKPOINT = "It reached a breakpoint, and a job has no input"
BREAKPOINT_REMEDY = "To debug it, run the same command with a terminal: raybootstrap shell --gpus 1 -- python ..."


class Raised(NamedTuple):
    """An error of a process that has not exited."""

    name: str
    host: str
    # As in the log.
    rank: int | None
    lines: Sequence[str]


def process_name(source: str, rank: int | None, worker: int | None = None, is_workers: bool = False) -> str:
    """`worker` is the rank of a process below the one that we started, if it has one."""
    if worker is not None:
        return f"rank {worker}" if worker == rank or source != "rank" else f"worker rank {worker}"
    return "a worker" if is_workers else f"rank {rank}" if source == "rank" else f"the {source}"


def of_process(host: str, source: str, rank: int | None, status: int, last_lines: Sequence[str]) -> FailureRecord:
    """Describes the exit of a process that has no workers. `status` is negative for a signal."""
    ending = Ending(last_lines, signal_name(-status) if status < 0 else None)
    return of_ending(host, source, rank, status, ending)


def of_ending(
    host: str, source: str, rank: int | None, status: int, ending: Ending, out_of_memory: bool = False
) -> FailureRecord:
    """`host` is that of the process which `ending` is about, and the rest is of the one that we started."""
    is_workers = ending.is_relayed or bool(ending.address)
    what = "failed" if is_workers else f"exited with status {status}"
    what = f"was killed by {ending.signal}" if ending.signal else what
    if out_of_memory:
        what += ": the kernel's memory killer ended a process there while it ran"
    return FailureRecord(
        summary=f"{process_name(source, rank, ending.worker, is_workers)} on {host} {what}",
        kind="out-of-memory" if out_of_memory else "exit",
        host=host,
        rank=rank,
        exit_status=128 - status if status < 0 else status,
        signal=ending.signal,
        last_lines=tuple(ending.lines),
    )


def led_by(raised: Raised, failure: FailureRecord) -> FailureRecord:
    """Puts the error first that a hang, or a peer's complaint, came from."""
    summary = f"{raised.name} on {raised.host} failed without exiting, and then {failure.summary}"
    lines = tuple(raised.lines)
    return replace(failure, summary=summary, host=raised.host, rank=raised.rank, signal=None, last_lines=lines)


def in_words(raised: Raised) -> str:
    """Words to add to why a job was ended from outside."""
    sign = known_errors.explain(raised.lines)
    said = messages.distinct(messages.last_error(raised.lines))
    why = f"{sign.meaning.sentence} {sign.meaning.remedy}" if sign else " ".join(said)
    return f". Before that, {raised.name} on {raised.host} had failed without exiting. {why}".rstrip(". ")


def of_host(host: str, reason: str) -> FailureRecord:
    return FailureRecord(f"{host} was lost: {reason}", "host-lost", host)


def of_expired_leases(silences: Mapping[str, float]) -> FailureRecord:
    """`silences` has the hosts that ended their own ranks, each with how long it had not heard from the head."""
    hosts, seconds = sorted(silences), max(silences.values())
    summary = f"{fold(hosts)} had no word from a head with a quorum for {seconds:.0f} s, and so ended the job there"
    return FailureRecord(summary, "lease-expired", hosts[0] if len(hosts) == 1 else None)


def of_bug(where: str, traceback: str) -> FailureRecord:
    return FailureRecord(f"raybootstrap's own code failed on {where}", "bug", last_lines=tuple(traceback.splitlines()))


def head_is_cut_off(reached: Mapping[str, bool]) -> bool:
    """Whether the head reaches none of several other hosts. One link fails more often than they all do."""
    return len(reached) > 1 and not any(reached.values())


def seen_from_the_head(failure: FailureRecord, head: str, reached: Mapping[str, bool]) -> FailureRecord:
    """Rewords the loss of a host where the head's own link may be what has failed."""
    if head_is_cut_off(reached):
        summary = f"the head, {head}, reaches none of the other {len(reached)} hosts: suspect its own link"
        return replace(failure, summary=summary, host=head)
    if list(reached.values()) == [False]:
        summary = f"{failure.summary.rstrip('.')}. With no third host to ask, it may be the link of {head} instead"
        return replace(failure, summary=summary)
    return failure


def is_victims(failure: FailureRecord) -> bool:
    """Whether the process merely complains of a peer that vanished, or never came."""
    return failure.signal not in OWN_SIGNALS and messages.blames_a_peer(failure.last_lines)


def culprit(failures: Sequence[FailureRecord]) -> FailureRecord | None:
    """Returns the earliest failure that does not merely complain of a vanished peer."""
    for failure in failures:
        if failure.signal in OWN_SIGNALS or not messages.lost_a_peer(failure.last_lines):
            return failure
    return None


def as_finding(failure: FailureRecord, job: str | None) -> Finding:
    """Leads with the cause, where the last lines tell it. With a job, it also says how to read that job's log."""
    summary, lines = failure.summary.rstrip("."), failure.last_lines
    if failure.kind == "bug":
        return internal_error(messages.quoting(f"{summary}:", lines))
    only = "" if failure.rank is None else f" --rank {failure.rank}"
    hosts = [failure.host] if failure.host else []
    if _met_a_breakpoint(lines):
        return error("job-failed", hosts, f"{BREAKPOINT}: {summary}.", BREAKPOINT_REMEDY)
    if sign := known_errors.explain(lines):
        message = messages.quoting(f"{sign.meaning.sentence} {summary[0].upper()}{summary[1:]}:", sign.quotes)
    else:
        # What came before a traceback is mostly warnings.
        lines = lines[next((at for at, line in enumerate(lines) if "Traceback (most recent" in line), 0) :]
        message = messages.quoting(f"{summary}. Its last lines:", lines) if lines else f"{summary}."
    message = "\n".join([message, *troubles_in_words(failure)])
    remedies = [*_remedies(failure, sign), *[f"Its log: raybootstrap logs {job}{only}"] * bool(job)]
    return error("job-failed", hosts, message, " ".join(remedies))


def advice(failure: FailureRecord) -> str:
    """The cause and the remedy, for a reader who has the lines already. Empty if nothing tells of one."""
    if _met_a_breakpoint(failure.last_lines):
        return f"{BREAKPOINT}. {BREAKPOINT_REMEDY}"
    sign = known_errors.explain(failure.last_lines)
    return " ".join(
        [*([sign.meaning.sentence] if sign else []), *troubles_in_words(failure), *_remedies(failure, sign)]
    )


def troubles_in_words(failure: FailureRecord) -> list[str]:
    return [f"Found on {trouble.host}: {trouble.message}" for trouble in failure.troubles]


def _remedies(failure: FailureRecord, sign: messages.Sign | None) -> list[str]:
    """Lists the remedies. What was seen on the failure's own host replaces what its text suggests for that host."""
    is_seen = any(trouble.host == failure.host for trouble in failure.troubles)
    suggested = [sign.meaning.remedy] if sign and not (is_seen and sign.meaning.scope == "host") else []
    return list(dict.fromkeys([*suggested, *(trouble.remedy for trouble in failure.troubles)]))


def _met_a_breakpoint(lines: Sequence[str]) -> bool:
    return any("BdbQuit" in line or line.startswith("(Pdb)") for line in lines)
