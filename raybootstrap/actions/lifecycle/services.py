"""Keeps each host's service on this release's code and on the plan's settings."""

import functools
import importlib.metadata
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.version import Version

from raybootstrap import __version__
from raybootstrap.actions.locks import Locks
from raybootstrap.core.findings import Failure, Finding, Severity, error, warning
from raybootstrap.core.health.records import Watched
from raybootstrap.model import ifname
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.fabric import fabric_of
from raybootstrap.model.facts import HostFacts, Node
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.plan import HostPlan
from raybootstrap.model.results import PlanResult
from raybootstrap.onhost.jobs import job_store
from raybootstrap.onhost.node import lifecycle
from raybootstrap.onhost.node.lifecycle import ServiceOrder
from raybootstrap.transport import bootstrap, keys
from raybootstrap.transport.fleet import Fleet

# A node that records no release was started by this one.
FIRST_RELEASE = "0.1.0"


def order_for(host: HostPlan, facts: HostFacts, inventory: Inventory, key: str) -> ServiceOrder:
    return ServiceOrder(
        release=__version__,
        watched=_watched(host, facts, inventory),
        pynvml=_pynvml() if host.gpus else "",
        key=keys.for_host(key, host.address),
    )


def key_of_running_cluster(fleet: Fleet) -> str:
    return fleet.ask_head(lifecycle.read_key, default=keys.new_key())


def is_older(head: Node) -> bool:
    """Whether an earlier release's services run the cluster. Raises Failure if they are a later one's."""
    release = head.release or FIRST_RELEASE
    if Version(release) > Version(__version__):
        message = f"raybootstrap {release} runs this cluster, and this is {__version__}."
        raise Failure(error("other-release", [], message, "Upgrade this one."))
    return release != __version__


def waiting_for(head: Node, jobs: Sequence[str], severity: Severity, consequence: str) -> Finding:
    """Returns the finding that says which live jobs keep an earlier release's services from being replaced."""
    release = head.release or FIRST_RELEASE
    message = f"The services of raybootstrap {release} stay until {', '.join(jobs)} has ended, so {consequence}."
    remedy = f"Wait for that, run `raybootstrap stop {jobs[0]}`, or use {release} meanwhile."
    return Finding(severity, "other-release", (), message, remedy)


def due_for_renewal(planned: PlanResult, inventory: Inventory) -> list[HostPlan]:
    """Lists the hosts whose Ray is kept, and whose service is missing, has other settings or has other code."""
    assert planned.plan
    view = planned.facts[planned.plan.head.name].ray
    has_jobs = bool(view and any(job.is_ours for job in view.jobs))

    def is_due(host: HostPlan) -> bool:
        facts = planned.facts[host.name]
        if not facts.service or facts.service["release"] != __version__:
            return True
        # Two checkouts of one release can work together, so they are replaced only when no job is live.
        has_other_code = not has_jobs and facts.service["code"] != bootstrap.code_digest()
        return bool(has_other_code or facts.service["watched"] != _watched(host, facts, inventory))

    return [host for host in planned.plan.hosts if host.action == "keep" and is_due(host)]


def renew(fleet: Fleet, planned: PlanResult, hosts: Sequence[HostPlan]) -> list[Finding]:
    """Replaces the services on these hosts, and returns a warning for each that could not start."""
    key = key_of_running_cluster(fleet) if hosts else ""
    orders = {host.name: order_for(host, planned.facts[host.name], fleet.inventory, key) for host in hosts}
    outcomes = fleet.each(orders, lambda name: fleet.call(name, lifecycle.renew_service, service=orders[name]))
    return [
        warning("not-watched", cause.hosts, f"Its service could not be started. {cause.message}", cause.remedy)
        for cause in outcomes.findings
    ]


def replace_older(fleet: Fleet, head: Node, alive: Collection[str], emit: Emit) -> None:
    """Replaces an earlier release's services before a job is submitted. Raises Failure if they have live jobs."""
    if not is_older(head):
        return
    hosts = [name for name in fleet.hosts if name in alive]
    with Locks(fleet, "submit", emit) as locks:
        locks.acquire(hosts).or_raise()
        if jobs := [view["id"] for view in fleet.ask_head(job_store.live_jobs)]:
            raise Failure(waiting_for(head, jobs, "error", "no job can be submitted"))
        emit(Note(f"Replacing the services of raybootstrap {head.release or FIRST_RELEASE}."))
        order = ServiceOrder(release=__version__, watched=None, pynvml=_pynvml(), key=key_of_running_cluster(fleet))
        # The head goes last, so that the next command does this again if it is cut short.
        workers = [name for name in hosts if name != fleet.inventory.head]
        fleet.call_each(workers, lifecycle.renew_service, service=order).or_raise()
        fleet.ask_head(lifecycle.renew_service, service=order)


def _watched(host: HostPlan, facts: HostFacts, inventory: Inventory) -> Watched:
    """Lists what the host's service should monitor: its GPUs, RDMA ports and interface."""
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
