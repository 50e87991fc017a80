"""Judges one trial of the collective test."""

from collections.abc import Iterator, Mapping, Sequence

from raybootstrap.core.findings import Finding, error, has_errors, info, merged, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs import root_cause
from raybootstrap.core.nccl import messages, nccl_log
from raybootstrap.core.nccl_test.transcript import Transcript
from raybootstrap.model.fabric import is_turned_off
from raybootstrap.model.plan import Member
from raybootstrap.model.results import Backend, CheckedHost, CheckResult

STUCK_REMEDIES = {
    "import": "If torch is on a slow share, raise --import-timeout.",
    "initialisation": "If the ranks are only slow to connect, raise --init-timeout.",
}
STUCK_IN_COLLECTIVE = "If it is only slow, raise --collective-timeout."


def judge(backend: Backend, members: Sequence[Member], transcript: Transcript, env: Mapping[str, str]) -> CheckResult:
    """`env` has the variables that were set for this run alone."""
    used, findings = transcript.nccl_use(), list(symptoms(transcript))
    if backend == "nccl":
        findings += _interfaces(members, used, finished=not findings)
        findings += _fabric_was_used(members, used, env)
    passed = not has_errors(findings)
    if passed:
        findings += _limits(backend, members, transcript)
    return CheckResult(
        backend=backend,
        world_size=len(transcript.hosts),
        passed=passed,
        nccl_verified=passed and backend == "nccl",
        hosts=tuple(
            CheckedHost(**dict(m), nccl_interfaces=used[m.name].interfaces, nccl_transports=used[m.name].transports)
            for m in members
        ),
        results=tuple(transcript.results),
        findings=merged(findings),
    )


def symptoms(transcript: Transcript) -> Iterator[Finding]:
    """Each names the hosts that this trial alone points to."""
    yield from _wrong_values(transcript)
    if not transcript.finished:
        yield _stuck(transcript) if transcript.timed_out else _died(transcript)


def _wrong_values(transcript: Transcript) -> Iterator[Finding]:
    if wrong := transcript.events["wrong"]:
        first = wrong[0]
        ranks = {event["rank"] for event in wrong}
        hosts = {transcript.hosts[rank] for rank in ranks}
        # Where several hosts got wrong values, any host may have sent them.
        hosts = hosts if len(hosts) == 1 else set()
        message = (
            f"{len(ranks)} of {len(transcript.hosts)} ranks got wrong values, first in {first['collective']} "
            f"of {first['bytes']} bytes: {first['values']} on rank {first['rank']} ({first['host']})."
        )
        yield error("collective-wrong-values", hosts, message, "Do not train on what is at fault.")


def _died(transcript: Transcript) -> Finding:
    deaths = transcript.deaths()
    if not deaths:
        message = f"Only {len(transcript.events['done'])} of {len(transcript.hosts)} ranks finished the test."
        return error("collective-failed", [], message, "")
    culprit = root_cause.culprit(deaths)
    first = culprit or deaths[0]
    said = [*first["last_lines"][-3:], *transcript.nccl_use()[first["host"]].warnings[:2]]
    meaning = messages.translate([*first["last_lines"], *said])
    lines = [f"The collective test failed: {first['summary']}.", *(f"  {line[:400]}" for line in said)]
    lines += [f"That usually means that {meaning.cause}."] if meaning else []
    hosts = [first["host"]] if culprit else []
    return error("collective-failed", hosts, "\n".join(lines), meaning.remedy if meaning else "")


def _stuck(transcript: Transcript) -> Finding:
    """Blames the ranks that the others were waiting for."""
    phases = transcript.phases()
    fewest = min(map(len, phases))
    behind = [rank for rank, entered in enumerate(phases) if len(entered) == fewest]
    phase = phases[behind[0]][-1]["phase"] if fewest else "import"
    hosts = list(dict.fromkeys(transcript.hosts[rank] for rank in behind))
    what = f"made no progress for {transcript.silent_for:.0f} s" if transcript.silent_for else "ran out of time"
    message = f"The collective test {what}, with rank {', '.join(map(str, behind[:16]))} still in {phase}."
    if len(behind) == len(phases) and len(hosts) > 1:
        message = f"The collective test {what}, with every rank on {fold(hosts)} waiting in {phase}."
        hosts = []
    remedy = STUCK_REMEDIES.get(phase, STUCK_IN_COLLECTIVE)
    warnings = [line for use in transcript.nccl_use().values() for line in use.warnings]
    if meaning := messages.translate(warnings):
        message += f"\n  {warnings[0][:400]}\nNCCL's warnings usually mean that {meaning.cause}."
        remedy = meaning.remedy
    return error("collective-timeout", hosts, message, remedy)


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
