"""Asks the hosts about a running job. The control machine does this over SSH, and the head by helpers."""

from __future__ import annotations

from typing import Mapping, Sequence

from raybootstrap.core.diagnosis import verdict
from raybootstrap.core.diagnosis.report import Diagnosis
from raybootstrap.core.findings import Failure, Finding, warning
from raybootstrap.core.jobs.records import Launcher
from raybootstrap.core.nccl import ras
from raybootstrap.onhost.network.reachability import test_paths
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.hosts import Hosts, in_background
from raybootstrap.onhost.stacks import ras_client, stack_reader

# One rank answers for the whole job. More hosts are asked only in case that one's ranks are stuck.
MOST_RAS_HOSTS = 3


def diagnose(
    hosts: Hosts,
    job: str,
    launcher: Launcher,
    exited: Sequence[int],
    head: str,
    addresses: Mapping[str, str],
    ray_id: str | None = None,
) -> Diagnosis:
    """`addresses` has the hosts that the job may be using. `ray_id` is for a job that Ray started."""
    asking_ray = in_background(lambda: hosts.call(head, dashboard_api.troubles, job=ray_id or job))
    reports = hosts.call_each(addresses, stack_reader.gather, job=job, ray_id=ray_id)
    notes = [finding for finding in reports.findings if finding.code == "internal-error"]
    if notes:
        return Diagnosis(notes, [])
    seen = verdict.Observation(
        head, addresses, reports.values, None, (), exited if launcher in ("torch", "mpi") else None
    )
    try:
        troubles = asking_ray.result()
        seen = seen._replace(alive=troubles["alive"], waits=troubles["waits"])
    except Failure as failure:
        notes += _unknown("Ray's own view of the job", failure.findings)
    for host in [host for host, found in reports.values.items() if found][:MOST_RAS_HOSTS]:
        answer = hosts.call_each([host], ras_client.status, job=job, ray_id=ray_id)
        notes += _unknown("NCCL's RAS service", answer.findings)
        if text := answer.values.get(host):
            seen = seen._replace(ras=ras.read_status(text))
            break

    def test(names: Sequence[str]) -> tuple[list[Finding], list[str]]:
        outcome = test_paths(hosts, {name: addresses[name] for name in names})
        return outcome.findings, list(outcome.untested)

    diagnosis = verdict.judge(seen, test)
    return diagnosis._replace(findings=[*diagnosis.findings, *notes])


def _unknown(what: str, reasons: Sequence[Finding]) -> list[Finding]:
    return [warning("not-observed", [], f"{what} could not be read. {why.message}", why.remedy) for why in reasons]
