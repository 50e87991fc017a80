"""Why an attempt failed, from what was seen of its ranks and hosts."""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple, Sequence

from raybootstrap.core.cluster.messages import AttemptEnd
from raybootstrap.core.health import triage
from raybootstrap.core.health.records import HealthEvent
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs import known_errors, root_cause
from raybootstrap.core.jobs.records import Cause, FailureRecord
from raybootstrap.core.nccl import messages
from raybootstrap.core.nccl_test.verdict import Verdict

# The search's answers that name hardware.
HARDWARE_CODES = ("bad-gpu", "bad-host", "host-lost", "processes-left", "bad-link")


class Judgement(NamedTuple):
    cause: Cause
    evidence: str
    # Maps each host to cordon to the reason.
    culprits: Mapping[str, str] = {}
    is_ours: bool = False
    # Whether the culprits were only away, so that they are tested as soon as they answer.
    were_lost: bool = False


LOST_HEAD = Judgement("hardware", "The cluster was started again while it ran.")
LOST_CONTROLLER = Judgement("unknown", "The process that ran it from the head was killed, or failed.", is_ours=True)


def expired_leases(end: AttemptEnd, attempt_seconds: float) -> dict[str, float]:
    """Maps each host that ended this attempt's processes by itself to how long it had not heard from the head."""
    return {
        host: after.silent_for
        for host, after in end.hosts.items()
        if after.expired_ago is not None and after.expired_ago <= attempt_seconds
    }


def of_hosts(
    end: AttemptEnd, expired: Collection[str], gone: Collection[str], head: str, others: Collection[str], seconds: float
) -> Judgement | None:
    """Judges the hosts that are `gone`, or were cut off. `others` are all of the cluster's hosts but the head."""
    if head in end.hosts and end.hosts[head].is_ray_dead:
        return Judgement("hardware", f"Ray died on the head, {head}.")
    away = {*gone, *end.lost, *(host for host, after in end.hosts.items() if after.is_ray_dead)} - {head}
    if expired and end.head_paused and not away:
        return Judgement("unknown", f"The head, {head}, stood still for {end.head_paused:.0f} s.", is_ours=True)
    away |= set() if end.head_paused else set(expired)
    if not end.has_quorum or head in away or (len(others) > 1 and away.issuperset(others)):
        return Judgement("hardware", f"The head, {head}, reached too few hosts, so its own link may be at fault.")
    why = f"It was lost during a job: Ray died there, or it was silent for {seconds:g} s."
    culprits = dict.fromkeys(sorted(away), why)
    return Judgement("hardware", f"{fold(culprits)} was lost.", culprits, were_lost=True) if away else None


def of_health(faults: Mapping[str, Sequence[HealthEvent]]) -> Judgement | None:
    """`faults` has each of the attempt's hosts, with the sure faults that began since it did."""
    shared = triage.shared_codes({host: [fault["code"] for fault in own] for host, own in faults.items()}, faults)
    shown = {host: own[0] for host, own in faults.items() if own}
    culprits = {host: fault["message"] for host, fault in shown.items() if fault["code"] not in shared}
    if not shown:
        return None
    first = next(iter(culprits or shown))
    return Judgement("hardware", f"{first if culprits else 'Every host'}: {shown[first]['message']}", culprits)


def of_error(failure: FailureRecord) -> Judgement:
    """Judges a failure by its kind and its last lines. Text is no evidence against a host, so it names no culprit."""
    sign, found = known_errors.explain(failure.last_lines), root_cause.troubles_in_words(failure)
    said = messages.distinct(messages.last_error(failure.last_lines))
    evidence = " ".join([sign.meaning.sentence if sign else said[0] if said else f"{failure.summary}.", *found])
    if failure.kind == "hang" and not failure.last_lines:
        return Judgement("hang", evidence)
    if failure.kind == "out-of-memory":
        return Judgement("program", " ".join(["The host ran out of memory.", *found]))
    if failure.notes_read:
        return Judgement("program", "It resumes from more files than its checkpoint.")
    if failure.kind not in ("exit", "hang"):
        return Judgement("unknown", evidence, is_ours=True)
    return Judgement("unknown" if _may_be_the_hosts(failure) else "program", evidence)


def suspect_of(failure: FailureRecord) -> str | None:
    """Returns the host that a failure points at."""
    if failure.kind not in ("exit", "hang") or root_cause.is_victims(failure):
        return None
    is_a_bare_hang = failure.kind == "hang" and not failure.last_lines
    return failure.host if is_a_bare_hang or _may_be_the_hosts(failure) else None


def points_at_a_gpu(failure: FailureRecord) -> bool:
    sign = known_errors.explain(failure.last_lines)
    return bool(sign and sign.meaning.scope in ("gpu", "unsure")) and not root_cause.is_victims(failure)


def _may_be_the_hosts(failure: FailureRecord) -> bool:
    if sign := known_errors.explain(failure.last_lines):
        return sign.meaning.scope in ("gpu", "host", "link", "unsure")
    has_trouble = any(trouble.host == failure.host for trouble in failure.troubles)
    # A rank often aborts on its way out, after an error that torch has marked as uncaught.
    has_raised = any(line.startswith("[rank") for line in messages.last_error(failure.last_lines))
    has_crashed = bool(failure.signal) and not (failure.signal == "SIGABRT" and has_raised)
    return has_trouble or has_crashed or messages.lost_a_peer(failure.last_lines)


def of_test(verdict: Verdict) -> Judgement:
    """Judges the collective test and its search, on the attempt's own GPUs."""
    errors = [finding for finding in verdict.findings if finding.severity == "error"]
    if named := [finding for finding in errors if finding.code in HARDWARE_CODES and finding.hosts]:
        # Either end will do to get around a link.
        ends = ((finding.hosts[-1:] if finding.code == "bad-link" else finding.hosts, finding) for finding in named)
        culprits = {host: finding.message.partition("\n")[0] for hosts, finding in ends for host in hosts}
        return Judgement("hardware", f"{fold(named[0].hosts)}: {named[0].message}", culprits)
    outcome = f"failed, with no culprit: {errors[0].message}" if errors else "passed."
    return Judgement("unknown", f"The collective test on its {verdict.backend} ranks {outcome}")


def classify_without_probing(failure: FailureRecord) -> Judgement:
    """Judges the failure of a job that does not recover, and so tests none of its hosts."""
    if failure.kind in ("host-lost", "lease-expired", "head-lost"):
        return Judgement("hardware", f"{failure.summary}.")
    return of_error(failure)
