"""Why an attempt failed, from what was seen of its ranks and hosts."""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple, Sequence

from raybootstrap.core.health import triage
from raybootstrap.core.health.records import HealthEvent
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.records import Cause, FailureRecord
from raybootstrap.core.nccl import messages
from raybootstrap.core.nccl_test.verdict import Verdict

HUNG = "it printed nothing for"
OUT_OF_MEMORY = ("the kernel's memory killer", "Ray's memory monitor")
# The search's answers that name hardware, and of them those that name one host.
HARDWARE_CODES = ("bad-gpu", "bad-host", "host-lost", "processes-left", "bad-link")


class Judgement(NamedTuple):
    cause: Cause
    evidence: str
    # The hosts to cordon, each with why.
    culprits: Mapping[str, str] = {}
    is_ours: bool = False


LOST_HEAD = Judgement("hardware", "The cluster was started again while it ran.")
LOST_CONTROLLER = Judgement("unknown", "The process that ran it from the head was killed, or failed.", is_ours=True)


def of_lost_hosts(lost: Collection[str], seconds: float) -> Judgement:
    why = f"It was lost during a job: Ray died there, or it was silent for {seconds:g} s."
    return Judgement("hardware", f"{fold(sorted(lost))} was lost.", dict.fromkeys(lost, why))


def of_health(faults: Mapping[str, Sequence[HealthEvent]]) -> Judgement | None:
    """`faults` has each of the attempt's hosts, with the sure faults that began since it did."""
    shared = triage.shared_codes({host: [one["code"] for one in own] for host, own in faults.items()}, faults)
    shown = {host: own[0] for host, own in faults.items() if own}
    culprits = {host: one["message"] for host, one in shown.items() if one["code"] not in shared}
    if not shown:
        return None
    first = next(iter(culprits or shown))
    return Judgement("hardware", f"{first if culprits else 'Every host'}: {shown[first]['message']}", culprits)


def of_error(failure: FailureRecord) -> Judgement | None:
    """None where the ranks' own words do not say."""
    summary, lines, host = failure["summary"], failure["last_lines"], failure["host"]
    sign = messages.explain(lines)
    if summary.startswith(HUNG):
        return Judgement("hang", f"{summary}.")
    if any(words in summary for words in OUT_OF_MEMORY):
        return Judgement("program", "The host ran out of memory.")
    if not any(words in summary for words in (" exited with status ", " was killed by SIG")):
        return Judgement("unknown", f"{summary}.", is_ours=True)
    if sign and sign.meaning.scope == "gpu" and host:
        why = f"{sign.meaning.sentence} A rank said: {sign.quotes[0]}"
        return Judgement("hardware", f"{host}: {why}", {host: why})
    if sign and sign.meaning.scope not in ("link", "unsure"):
        return Judgement("program", sign.meaning.sentence)
    if sign or failure["signal"] or messages.lost_a_peer(lines):
        return None
    said = messages.distinct(messages.last_error(lines))
    return Judgement("program", said[0] if said else f"{summary}.")


def of_test(verdict: Verdict) -> Judgement:
    """The collective test and its search, on the attempt's own GPUs."""
    errors = [one for one in verdict.findings if one.severity == "error"]
    if named := [one for one in errors if one.code in HARDWARE_CODES and one.hosts]:
        # Either end will do to get around a link.
        ends = ((one.hosts[-1:] if one.code == "bad-link" else one.hosts, one) for one in named)
        culprits = {host: one.message.partition("\n")[0] for hosts, one in ends for host in hosts}
        return Judgement("hardware", f"{fold(named[0].hosts)}: {named[0].message}", culprits)
    outcome = f"failed, with no culprit: {errors[0].message}" if errors else "passed."
    return Judgement("unknown", f"The collective test on its {verdict.backend} ranks {outcome}")


def at_a_glance(failure: FailureRecord, has_lost_a_host: bool) -> Judgement:
    """For a job that does not recover, and so asks nothing of its hosts."""
    found = of_error(failure) or Judgement("unknown", "")
    return Judgement("hardware", found.evidence) if has_lost_a_host and found.is_ours else found
