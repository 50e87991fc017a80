"""Why no network could be chosen, or what the chosen one cost."""

from collections import Counter
from collections.abc import Iterator

from raybootstrap.core.findings import Finding, error, info, warning
from raybootstrap.core.routes import Outcome, Route, account
from raybootstrap.model import ifname
from raybootstrap.model.plan import Ports
from raybootstrap.planning import topology
from raybootstrap.planning.candidates import Candidate, Fault, Site
from raybootstrap.planning.network import Chooser
from raybootstrap.planning.paths import firewall_rule

JOIN_THEM = "Put all hosts on one switch, or add routes between the subnets."
BY_OUTCOME: dict[Outcome, str] = {
    "translated": "Give it an address that the others reach: bridge its VM or container, or join all hosts in a VPN.",
    "unroutable": "Check the link, and `ip route` there. Hosts on different subnets need routes both ways.",
    "stranger": "Another machine has that address too. Give the hosts a subnet of their own.",
}


def missing_endpoints(site: Site) -> Iterator[Finding]:
    without_ipv4 = list(topology.only_ipv6(site))
    yield from without_ipv4
    for name, allowed in site.allowed.items():
        if not allowed and not any(name in finding.hosts for finding in without_ipv4):
            has = ", ".join(
                f"{endpoint.nic.name} {endpoint.address}" for endpoint in site.all[name] if not endpoint.nic.is_loopback
            )
            wanted = f"that fits `{site.pins[name]}`" if site.pins[name] else "but loopback"
            message = f"It has no running NIC with an IPv4 address {wanted}. It has: {has or 'none'}."
            yield error("network-missing", [name], message, "Bring the link up, or fix the inventory.")


def nothing_works(chooser: Chooser, ports: Ports) -> Finding:
    site, dials = chooser.site, chooser.survey.dials
    if hidden := {route.source: route for route, dial in dials.items() if dial.outcome == "translated"}:
        route = next(iter(hidden.values()))
        message = f"It is behind NAT, so its peers can't call it: {account(route, dials[route])}."
        return error("network-unreachable", hidden, message, BY_OUTCOME["translated"])
    head_endpoints = topology.own_endpoints(site)[site.head]
    real = [candidate for candidate in chooser.candidates if candidate.endpoints[site.head] in head_endpoints]
    real = real or chooser.candidates
    nearest = max(
        real, key=lambda candidate: (len(candidate.endpoints), -len(candidate.faults), chooser.speed(candidate) or ())
    )
    links = topology.partial_links(site)
    if nearest.faults.keys().isdisjoint(nearest.endpoints) and topology.is_by_design(links, site.hosts):
        return error("network-unreachable", [], topology.describe(links), JOIN_THEM)
    reasons = "".join(f"\n  {fault.text}" for fault in list(dict.fromkeys(nearest.faults.values()))[:8])
    message = f"No network joins every host. The nearest is {nearest.label}:{reasons}"
    return error("network-unreachable", nearest.faults, message, _remedy(chooser, nearest, ports))


def _remedy(chooser: Chooser, candidate: Candidate, ports: Ports) -> str:
    """Returns the remedy for a network's first fault.

    A firewall is suggested only where dials were refused or dropped.
    """
    outcome = next(iter(candidate.faults.values())).outcome
    if outcome in ("refused", "dropped"):
        return f"Check the link. {firewall_rule(chooser.site.hosts.values(), ports, candidate.subnets)}"
    return BY_OUTCOME.get(outcome, JOIN_THEM) if outcome else JOIN_THEM


def costs(chooser: Chooser, chosen: Candidate, ports: Ports) -> Iterator[Finding]:
    if not chooser.site.workers:
        return
    yield from _faster_but_broken(chooser, chosen, ports)
    yield from _cost_of_privacy(chooser, chosen)
    yield from _carried_by_another_nic(chooser, chosen)
    for name, value, origin in chooser.site_objections(chosen):
        if not chooser.site.pins[name]:
            kind = "private network" if any(map(chooser.suits_the_site, chooser.working)) else "network"
            message = f"{ifname.VARIABLE}={value}, from {origin}, selects no {kind} that works. It is overridden."
            yield warning("site-interface-overridden", [name], message, f"Remove it from {origin}.")


def _faster_but_broken(chooser: Chooser, chosen: Candidate, ports: Ports) -> Iterator[Finding]:
    site, speed = chooser.site, chooser.speed(chosen)
    misses = [
        *(candidate for candidate in chooser.candidates if candidate.faults and len(candidate.endpoints) > 1),
        *_headless(site),
    ]
    # One that would not have been chosen anyway costs nothing. A private one is a loss at any speed, and told of apart.
    misses = [miss for miss in misses if miss.is_public == chosen.is_public]
    rated = [(faster, miss) for miss in misses if miss.subnets != chosen.subnets and (faster := chooser.speed(miss))]
    if speed and rated and chooser.suits_the_site((best := max(rated, key=lambda pair: pair[0]))[1]):
        faster, miss = best
        links = topology.partial_links(site, 0 if faster.measured else faster.mbit)
        is_designed = miss.faults.keys().isdisjoint(miss.endpoints) and topology.is_by_design(links, miss.faults)
        if faster.beats(speed) and is_designed:
            message = f"Ray and NCCL's sockets use {chosen.label}, with {speed}. {topology.describe(links)}"
            yield info("fast-links-partial", [], message, "NCCL can still use them for RDMA. For TCP: " + JOIN_THEM)
        elif faster.beats(speed):
            message = (
                f"It costs every host the faster network: {miss.label} has {faster}, and {chosen.label}, "
                f"which is used instead, has {speed}. The cause: {next(iter(miss.faults.values())).text}."
            )
            remedy = f"Fix that link or leave the host out. To accept it, set `network: {chosen.subnets[0]}`."
            if not miss.faults.keys().isdisjoint(miss.endpoints):
                remedy += f" {_remedy(chooser, miss, ports)}"
            yield warning("slower-network", miss.faults, message, remedy)


def _cost_of_privacy(chooser: Chooser, chosen: Candidate) -> Iterator[Finding]:
    """Names a faster public network that was passed over, or the hosts that keep the rest off a private one."""
    if chosen.is_public:
        joined = (other for other in chooser.candidates if other.faults and len(other.endpoints) > 1)
        private = [other for other in (*joined, *_headless(chooser.site)) if not other.is_public]
        if nearest := min(private, key=lambda other: len(other.faults), default=None):
            cause = next(iter(nearest.faults.values())).text
            message = f"It keeps every host off the private {nearest.label}, so a public network is used: {cause}."
            remedy = f"Fix that link or leave the host out. To accept it, set `network: {chosen.subnets[0]}`."
            if 2 * len(nearest.faults) <= len(chosen.endpoints):
                yield warning("private-network-unused", nearest.faults, message, remedy)
        return
    rated = [(faster, other) for other in chooser.working if other.is_public and (faster := chooser.speed(other))]
    if (speed := chooser.speed(chosen)) and rated:
        faster, public = max(rated, key=lambda pair: pair[0])
        if faster.beats(speed):
            message = (
                f"{chosen.label} is used since it is private. It has {speed}; the public {public.label} has {faster}."
            )
            yield info("faster-public-network", [], message, f"To use that, set `network: {public.subnets[0]}`.")


def _headless(site: Site) -> Iterator[Candidate]:
    """Subnets that most workers are on, and the head is not."""
    addresses = {(endpoint.subnet, endpoint.address) for name in site.workers for endpoint in site.allowed[name]}
    of_head = {endpoint.subnet for endpoint in site.allowed[site.head]}
    for subnet, count in Counter(subnet for subnet, _ in addresses).items():
        if subnet not in of_head and count > max(1, len(site.workers) / 2):
            ends = {
                name: endpoint for name in site.workers for endpoint in site.allowed[name] if endpoint.subnet == subnet
            }
            absent = [name for name in site.hosts if name not in ends]
            yield Candidate(ends, {name: Fault(f"{name} has no running NIC on it") for name in absent})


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
