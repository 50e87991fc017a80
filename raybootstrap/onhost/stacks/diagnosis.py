"""Explains a running job. The control machine runs this over SSH, and the job's runner over Ray."""

from __future__ import annotations

from typing import Iterator

from raybootstrap.core.diagnosis import job_processes, odd_rank
from raybootstrap.core.diagnosis.job_processes import JobProcess, RankGroup
from raybootstrap.onhost.network.reachability import broken_paths
from raybootstrap.onhost.rpc.session import Ask, Json, finding

MOST_FRAMES = 8


def diagnose(ask: Ask, job: Json, head: str, addresses: dict[str, str]) -> Json:
    """`addresses` has the hosts that the job may be using."""
    reports = ask("stacks.stack_reader.gather", {host: {"job": job["id"]} for host in addresses})
    ray = ask("ray_adapter.dashboard_api.troubles", {head: {"job": job["id"]}}).get(
        head, {"alive": list(addresses), "waits": []}
    )
    teams, others = job_processes.take(reports)
    ranks = [rank for team in teams for rank in team.members]
    unheard = [host for host in addresses if host not in reports or host not in ray["alive"]]
    findings = [*odd_rank.stopped([*ranks, *others])]
    exited = job.get("exited", []) if job["launcher"] in ("torch", "mpi") else None
    for team in teams:
        findings += odd_rank.absent(team, exited, unheard)
    if not findings:
        whole = (team for team in teams if not team.missing and all(one.host not in unheard for one in team.members))
        findings += [found for team in whole for found in odd_rank.odd_ones(team)]
    findings += _left(unheard, reports)
    # A queue of tasks is no fault while others run.
    findings += _waits(
        ray["waits"], "info" if any(one.name.startswith("ray::") for one in [*ranks, *others]) else "error"
    )
    if all(one["severity"] == "info" for one in findings):
        findings += _without_a_culprit(ask, teams, ranks or others, addresses)
    groups = [group for part in [*(team.members for team in teams), others] for group in odd_rank.by_stack(part)]
    return {"findings": findings, "stacks": [_describe(group) for group in groups]}


def stack_lines(stack: Json) -> Iterator[str]:
    hosts = stack["hosts"]
    where = "" if stack["count"] == 1 else f" on {', '.join(hosts[:4])}{' and more' * (len(hosts) > 4)}"
    yield f"{stack['who']}{where}:" + (" (moving)" if stack["moving"] else "")
    frames = stack["frames"]
    for index, frame in enumerate(frames):
        if index < MOST_FRAMES or frame["is_users"]:
            text = f"    {frame['text']}" if frame["is_users"] and frame["text"] else ""
            yield f"  {frame['file']}:{frame['line']} in {frame['function']}{text}"
    if not frames:
        yield "  no Python stack"
    if stack["last_collective"]:
        yield f"  last collective, by torch's flight recorder: {stack['last_collective']}"


def _left(hosts: list[str], reports: dict[str, list[Json]]) -> Iterator[Json]:
    for host in hosts:
        message = "It answers, but has left Ray." if host in reports else "It does not answer, or Ray has gone there."
        yield finding("error", "host-lost", [host], message, "Mend it, and run `raybootstrap up`.")


def _waits(waits: list[str], severity: str) -> Iterator[Json]:
    if waits:
        remedy = "Ask for less, or free what other jobs hold. `raybootstrap status` shows the GPUs."
        yield finding(severity, "waiting-for-resources", [], f"Ray has not placed {'; '.join(waits[:4])}.", remedy)


def _without_a_culprit(
    ask: Ask, teams: list[RankGroup], everyone: list[JobProcess], addresses: dict[str, str]
) -> list[Json]:
    if not any(one.stack for one in everyone):
        return [finding("info", "no-stacks", [], "None of the job's processes has a Python stack to read.")]
    if not any(len(team.members) > 1 and not any(rank.moves for rank in team.members) for team in teams):
        if any(one.moves for one in everyone):
            return [finding("info", "job-at-work", [], "Its stacks or collectives moved on while they were watched.")]
        return [finding("info", "no-odd-rank", [], f"It stays {odd_rank.position(everyone[0])}.")]
    hosts = {rank.host for rank in everyone}
    broken = broken_paths(ask, {host: address for host, address in addresses.items() if host in hosts})
    groups = odd_rank.by_stack(everyone)
    first = groups[0][0]
    message = f"All {len(everyone)} ranks are {odd_rank.position(first)}."
    if len(groups) > 1:
        message = (
            "The ranks stand apart: "
            + "; ".join(f"{odd_rank.named(g)} {odd_rank.position(g[0])}" for g in groups[:4])
            + "."
        )
    if len(hosts) > 1:
        message += f" A fresh test of TCP between their hosts {'failed' if broken else 'passed'}."
    remedy = "If it stays so, stop it and run `raybootstrap check-nccl`, which tests the GPUs and RDMA too."
    severity = "warning" if first.waits_for_peers else "info"
    return [finding(severity, "no-odd-rank", [], message, "" if broken else remedy), *broken]


def _describe(group: list[JobProcess]) -> Json:
    return {
        "who": odd_rank.named(group),
        "count": len(group),
        "ranks": [one.rank for one in group if one.rank is not None],
        "hosts": list(dict.fromkeys(one.host for one in group)),
        "frames": [frame._asdict() for frame in group[0].stack],
        "moving": any(one.moves for one in group),
        "last_collective": " or ".join(dict.fromkeys(one.collective for one in group[:8] if one.collective)) or None,
        "read_by": group[0].via,
    }
