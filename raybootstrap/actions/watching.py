"""Gives each host of a running cluster a watcher."""

import functools
import importlib.metadata
from pathlib import Path

from raybootstrap.core.findings import Finding, warning
from raybootstrap.core.health.records import Watched
from raybootstrap.model import ifname
from raybootstrap.model.fabric import fabric_of
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.plan import HostPlan
from raybootstrap.model.results import PlanResult
from raybootstrap.onhost.health import operations
from raybootstrap.transport.fleet import Fleet


def start(fleet: Fleet, planned: PlanResult) -> list[Finding]:
    """A watcher that runs, and was told the same, is left alone."""
    assert planned.plan
    hosts = {host.name: host for host in planned.plan.hosts}
    wanted = {name: _watched(host, planned.facts[name], fleet.inventory) for name, host in hosts.items()}
    due = [name for name, host in hosts.items() if host.action != "keep" or planned.facts[name].watched != wanted[name]]

    def watch(name: str) -> None:
        fleet.call(name, operations.watch, watched=wanted[name], pynvml=_pynvml() if hosts[name].gpus else "")

    failures = fleet.each(due, watch).findings
    return [
        warning("not-watched", one.hosts, f"Its health is not watched. {one.message}", one.remedy) for one in failures
    ]


def _watched(host: HostPlan, facts: HostFacts, inventory: Inventory) -> Watched:
    settings = {name: value for name, (value, _) in ifname.site_settings(facts).items()} | host.env
    ports = [port.name for port in fabric_of(facts, settings).active] if host.fabric else []
    gpus = host.as_record()["gpus"]
    for gpu in gpus:
        # It changes from one `up` to the next.
        gpu["used_mib"] = None
    notify = inventory.notify if host.is_head else None
    return Watched(gpus=gpus, ports=ports, interface=host.interface, ignored=sorted(inventory.ignore), notify=notify)


@functools.cache
def _pynvml() -> str:
    return Path(str(importlib.metadata.distribution("nvidia-ml-py").locate_file("pynvml.py"))).read_text("utf-8")
