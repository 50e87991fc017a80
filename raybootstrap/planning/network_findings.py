"""Why no network could be chosen, or what the chosen one cost."""

from collections import Counter
from collections.abc import Iterator

from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.core.routes import Route
from raybootstrap.model import ifname
from raybootstrap.model.plan import Ports
from raybootstrap.planning.candidates import Candidate, Site
from raybootstrap.planning.network import Chooser
from raybootstrap.planning.paths import firewall_rule


def missing_endpoints(site: Site) -> Iterator[Finding]:
    for name, allowed in site.allowed.items():
        if not allowed:
            has = ", ".join(f"{one.nic.name} {one.address}" for one in site.all[name] if not one.nic.is_loopback)
            wanted = f"that fits `{site.pins[name]}`" if site.pins[name] else "but loopback"
            message = f"It has no running NIC with an IPv4 address {wanted}. It has: {has or 'none'}."
            yield error("network-missing", [name], message, "Bring the link up, or mend the inventory.")


def nothing_works(chooser: Chooser, ports: Ports) -> Finding:
    nearest = max(chooser.candidates, key=lambda one: (len(one.endpoints), -len(one.faults), chooser.speed(one) or ()))
    reasons = "".join(f"\n  {why}" for why in list(dict.fromkeys(nearest.faults.values()))[:8])
    message = f"No network joins every host. The nearest is {nearest.label}:{reasons}"
    rule = firewall_rule(chooser.site.hosts.values(), ports, nearest.subnets)
    return error("network-unreachable", nearest.faults, message, f"Check the link and routes. {rule}")


def costs(chooser: Chooser, chosen: Candidate, ports: Ports) -> Iterator[Finding]:
    if not chooser.site.workers:
        return
    yield from _faster_but_broken(chooser, chosen, ports)
    yield from _carried_by_another_nic(chooser, chosen)
    for name, value, origin in chooser.site_objections(chosen):
        if not chooser.site.pins[name]:
            message = f"{ifname.VARIABLE}={value}, from {origin}, selects no network that works. It is overridden."
            yield warning("site-interface-overridden", [name], message, f"Remove it from {origin}.")


def _faster_but_broken(chooser: Chooser, chosen: Candidate, ports: Ports) -> Iterator[Finding]:
    site, speed = chooser.site, chooser.speed(chosen)
    misses = [*(one for one in chooser.candidates if one.faults and len(one.endpoints) > 1), *_headless(site)]
    rated = [(faster, miss) for miss in misses if miss.subnets != chosen.subnets and (faster := chooser.speed(miss))]
    if speed and rated and chooser.suits_the_site((best := max(rated, key=lambda pair: pair[0]))[1]):
        faster, miss = best
        if faster.beats(speed):
            message = (
                f"It costs every host the faster network: {miss.label} has {faster}, and {chosen.label}, "
                f"which is used instead, has {speed}. The cause: {next(iter(miss.faults.values()))}."
            )
            remedy = f"Mend that link or leave the host out. To accept it, set `network: {chosen.subnets[0]}`."
            if not miss.faults.keys().isdisjoint(miss.endpoints):
                remedy += f" {firewall_rule(site.hosts.values(), ports, miss.subnets)}"
            yield warning("slower-network", miss.faults, message, remedy)


def _headless(site: Site) -> Iterator[Candidate]:
    """Subnets that most workers are on, and the head is not."""
    addresses = {(one.subnet, one.address) for name in site.workers for one in site.allowed[name]}
    of_head = {one.subnet for one in site.allowed[site.head]}
    for subnet, count in Counter(subnet for subnet, _ in addresses).items():
        if subnet not in of_head and count > max(1, len(site.workers) / 2):
            ends = {name: one for name in site.workers for one in site.allowed[name] if one.subnet == subnet}
            absent = [name for name in site.hosts if name not in ends]
            yield Candidate(ends, {name: f"{name} has no running NIC on it" for name in absent})


def _carried_by_another_nic(chooser: Chooser, chosen: Candidate) -> Iterator[Finding]:
    head, workers = chooser.site.head, chooser.site.workers
    for name, endpoint in chosen.endpoints.items():
        peer = workers[0] if name == head else head
        source = chooser.survey.dials[Route(name, peer, chosen.endpoints[peer].address)].source
        if source != endpoint.address:
            message = f"{endpoint.nic.name} is chosen, but the kernel sends from {source}, not {endpoint.address}."
            yield warning("interface-not-routed", [name], message, "Remove `interface`, or add a routing rule.")
        elif not endpoint.nic.addresses[0].startswith(f"{endpoint.address}/"):
            message = f"{endpoint.address} is a second address of {endpoint.nic.name}; NCCL and gloo use the first."
            yield warning("secondary-address", [name], message, "Make it the first, or set `network` to the first's.")
