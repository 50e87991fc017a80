"""Judges a run of the collective test by its log."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raybootstrap.checks import nccl_log
from raybootstrap.model.fabric import is_turned_off
from raybootstrap.model.findings import Finding, error, has_errors, info, merged, warning
from raybootstrap.model.host_ranges import fold
from raybootstrap.model.jobs import Job, LogLine
from raybootstrap.model.plan import Member
from raybootstrap.model.results import Backend, CheckedHost, CheckResult, Measurement
from raybootstrap.onhost.collective import MARK

# What faulthandler prints when a deadline passes.
DEADLINE_PASSED = "Timeout ("
STUCK_REMEDIES = {
    "import": "If torch is on a slow share, raise --import-timeout.",
    "initialisation": "Check that no firewall blocks TCP between the hosts, or raise --init-timeout.",
}
STUCK_IN_COLLECTIVE = "Check the links and their MTU, or raise --collective-timeout."


def measurement(collective: str, size: int, seconds: float, ranks: int) -> Measurement:
    """By the formulas of nccl-tests, in GB/s."""
    factor = {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1}.get(collective, (ranks - 1) / ranks)
    algbw = size / seconds / 1e9
    return Measurement(collective=collective, bytes=size, seconds=seconds, algbw=algbw, busbw=algbw * factor)


def announced_phases(lines: Sequence[LogLine]) -> list[str]:
    return [event["phase"] for event in _events(lines) if event["event"] == "phase" and event["rank"] == 0]


def _events(lines: Sequence[LogLine]) -> Iterator[dict[str, Any]]:
    for line in lines:
        if line.text.startswith(MARK):
            # A library's own output may have landed in the middle of a report.
            with contextlib.suppress(ValueError):
                yield {**json.loads(line.text.removeprefix(MARK)), "rank": line.rank, "host": line.host}


class Transcript:
    """The ranks' reports. `hosts` has the host of each rank."""

    def __init__(self, hosts: Sequence[str], lines: Sequence[LogLine]) -> None:
        self.hosts = hosts
        self.events: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.timed_out = [line.rank for line in lines if line.text.startswith(DEADLINE_PASSED)]
        for event in _events(lines):
            self.events[event["event"]].append(event)

    def phases(self) -> list[list[dict[str, Any]]]:
        entered: list[list[dict[str, Any]]] = [[] for _ in self.hosts]
        for event in self.events["phase"]:
            entered[event["rank"]].append(event)
        return entered


def judge(
    backend: Backend, members: Sequence[Member], job: Job, transcript: Transcript, env: Mapping[str, str]
) -> CheckResult:
    """`env` has the variables that were set for this run alone."""
    size = len(transcript.hosts)
    logged: dict[str, list[str]] = defaultdict(list)
    for event in transcript.events["nccl-log"]:
        logged[event["host"]] += event["lines"]
    used = {member.name: nccl_log.read(logged[member.name]) for member in members}
    findings = [*_wrong_values(transcript), *_unfinished(job, transcript, used)]
    if backend == "nccl":
        findings += _interfaces(members, used, finished=not findings)
        findings += _fabric_was_used(members, used, env)
    passed = not has_errors(findings)
    if passed:
        findings += _limits(backend, members, transcript)
    return CheckResult(
        backend=backend,
        world_size=size,
        passed=passed,
        nccl_verified=passed and backend == "nccl",
        hosts=tuple(
            CheckedHost(**dict(m), nccl_interfaces=used[m.name].interfaces, nccl_transports=used[m.name].transports)
            for m in members
        ),
        results=tuple(
            measurement(e["collective"], e["bytes"], e["seconds"], size) for e in transcript.events["result"]
        ),
        findings=merged(findings),
        job=job.id,
    )


def _wrong_values(transcript: Transcript) -> Iterator[Finding]:
    if wrong := transcript.events["wrong"]:
        first = wrong[0]
        ranks = {event["rank"] for event in wrong}
        # Where every rank got wrong values, any of them may have sent them.
        hosts = [] if len(ranks) == len(transcript.hosts) > 1 else [transcript.hosts[rank] for rank in sorted(ranks)]
        message = (
            f"{len(ranks)} of {len(transcript.hosts)} ranks got wrong values, first in {first['collective']} "
            f"of {first['bytes']} bytes: {first['values']} on rank {first['rank']} ({first['host']})."
        )
        remedy = "Do not train on this cluster. Find the faulty GPU or link with `check-nccl --hosts` on each half."
        yield error("collective-wrong-values", dict.fromkeys(hosts), message, remedy)


def _unfinished(job: Job, transcript: Transcript, used: dict[str, nccl_log.NcclUse]) -> Iterator[Finding]:
    done = {event["rank"] for event in transcript.events["done"]}
    if job.state == "succeeded" and len(done) == len(transcript.hosts):
        return
    logs = f"Its log: raybootstrap logs {job.id}"
    failure = job.failure
    if job.state == "timed-out" or (failure and failure.rank in transcript.timed_out):
        yield _stuck(transcript, logs)
    elif failure:
        said = [line for line in failure.last_lines if not line.startswith(MARK)][-3:]
        said += used[failure.host].warnings[:2] if failure.host in used else ()
        message = "".join([f"The collective test failed: {failure.summary}.", *(f"\n  {line}" for line in said)])
        yield error("collective-failed", [failure.host], message, logs)
    else:
        cause = job.message or f"only {len(done)} of {len(transcript.hosts)} ranks reported an end"
        yield error("collective-failed", [], f"The collective test did not finish: {cause}.", logs)


def _stuck(transcript: Transcript, logs: str) -> Finding:
    """Blames the ranks that the others were waiting for."""
    phases = transcript.phases()
    fewest = min(map(len, phases))
    behind = [rank for rank, entered in enumerate(phases) if len(entered) == fewest]
    phase = phases[behind[0]][-1]["phase"] if fewest else "import"
    hosts = list(dict.fromkeys(transcript.hosts[rank] for rank in behind))
    message = f"The collective test ran out of time, with rank {', '.join(map(str, behind[:16]))} still in {phase}."
    if len(behind) == len(phases) and len(hosts) > 1:
        message = f"The collective test ran out of time, with every rank on {fold(hosts)} waiting in {phase}."
        hosts = []
    return error("collective-timeout", hosts, message, f"{STUCK_REMEDIES.get(phase, STUCK_IN_COLLECTIVE)} {logs}")


def _interfaces(members: Sequence[Member], used: dict[str, nccl_log.NcclUse], finished: bool) -> Iterator[Finding]:
    for member in members:
        interfaces = used[member.name].interfaces
        if interfaces and member.interface not in interfaces[:1]:
            message = f"NCCL used {', '.join(interfaces)}, and the plan is {member.interface}."
            remedy = "Remove NCCL_SOCKET_IFNAME and NCCL_COMM_ID from `--env` and the inventory."
            yield error("nccl-wrong-interface", [member.name], message, remedy)
        elif finished and not interfaces:
            message = "NCCL's log does not name its interface, so that was not confirmed."
            yield warning("nccl-log-unread", [member.name], message, "Run a job with --env NCCL_DEBUG=INFO to see.")


def _fabric_was_used(
    members: Sequence[Member], used: dict[str, nccl_log.NcclUse], env: Mapping[str, str]
) -> Iterator[Finding]:
    if len(members) > 1 and all(member.fabric and not is_turned_off(member.fabric, env) for member in members):
        for member in (member for member in members if "NET/Socket" in used[member.name].transports):
            needs = (
                "the aws-ofi-nccl plugin and libfabric load" if member.fabric == "EFA" else "libibverbs is installed"
            )
            remedy = f"Check that {needs}, and that /dev/infiniband can be opened. To accept TCP, set NCCL_NET: Socket."
            yield error("nccl-on-sockets", [member.name], f"NCCL used TCP, beside a working {member.fabric}.", remedy)


def _limits(backend: Backend, members: Sequence[Member], transcript: Transcript) -> Iterator[Finding]:
    if backend == "gloo":
        remedy = "Run `raybootstrap check-nccl` to test it." if any(member.gpus for member in members) else ""
        yield info("nccl-not-tested", [], "The test ran on gloo, on CPUs. NCCL was not tested.", remedy)
    if len(transcript.hosts) == 1:
        yield info("single-rank", [], "There is only one rank, so no link was tested.")
    for event in transcript.events["limited"][:1]:
        remedy = "--budget raises it." if "time" in event["by"] else ""
        yield info("check-limited", [], f"Sizes above {event['bytes']:,} bytes did not fit {event['by']}.", remedy)
