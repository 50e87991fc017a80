"""Why no network could be chosen, or what the chosen one cost."""

from collections import Counter
from collections.abc import Iterator

from raybootstrap.model import ifname
from raybootstrap.model.facts import Route
from raybootstrap.model.findings import Finding, error, warning
from raybootstrap.planning.candidates import Candidate, Site
from raybootstrap.planning.network import Chooser


def missing_endpoints(site: Site) -> Iterator[Finding]:
    for name, allowed in site.allowed.items():
        if not allowed:
            has = ", ".join(f"{one.nic.name} {one.address}" for one in site.all[name] if not one.nic.is_loopback)
            wanted = f"that fits `{site.pins[name]}`" if site.pins[name] else "but loopback"
            message = f"It has no running NIC with an IPv4 address {wanted}. It has: {has or 'none'}."
            yield error("network-missing", [name], message, "Bring the link up, or mend the inventory.")


def nothing_works(chooser: Chooser) -> Finding:
    nearest = min(chooser.candidates, key=lambda one: (len(one.faults), not _near_miss(chooser.site, one)))
    nearest = _near_miss(chooser.site, nearest) or nearest
    reasons = "".join(f"\n  {why}" for why in list(dict.fromkeys(nearest.faults.values()))[:8])
    message = f"No network joins every host. The nearest is {nearest.label}:{reasons}"
    subnets = ", ".join(nearest.subnets)
    remedy = f"Check the link and routes, and let the firewall pass all TCP ports between the hosts on {subnets}."
    return error("network-unreachable", nearest.faults, message, remedy)


def costs(chooser: Chooser, chosen: Candidate) -> Iterator[Finding]:
    if not chooser.site.workers:
        return
    yield from _faster_but_broken(chooser, chosen)
    yield from _carried_by_another_nic(chooser, chosen)
    for name, value, origin in chooser.site_objections(chosen):
        if not chooser.site.pins[name]:
            message = f"{ifname.VARIABLE}={value}, from {origin}, selects no network that works. It is overridden."
            yield warning("site-interface-overridden", [name], message, f"Remove it from {origin}.")


def _faster_but_broken(chooser: Chooser, chosen: Candidate) -> Iterator[Finding]:
    site, speed = chooser.site, chooser.speed(chosen)
    misses = [*filter(None, (_near_miss(site, one) for one in chooser.candidates if one.faults)), *_headless(site)]
    rated = [(faster, miss) for miss in misses if miss.subnets != chosen.subnets and (faster := chooser.speed(miss))]
    if speed and rated and chooser.suits_the_site((best := max(rated, key=lambda pair: pair[0]))[1]):
        faster, miss = best
        if faster.beats(speed):
            message = (
                f"It costs every host the faster network: {miss.label} has {faster}, and {chosen.label}, "
                f"which is used instead, has {speed}. The cause: {next(iter(miss.faults.values()))}."
            )
            remedy = f"Mend that link or leave the host out. To accept it, set `network: {chosen.subnets[0]}`."
            yield warning("slower-network", miss.faults, message, remedy)


def _near_miss(site: Site, candidate: Candidate) -> Candidate | None:
    """The candidate with the blame put right, or None if it never was a network of these hosts."""
    if len(candidate.endpoints) > 1:
        return candidate
    anchor = candidate.endpoints[site.head]
    neighbours = {
        name: endpoint
        for name in site.workers
        for endpoint in site.allowed[name]
        if endpoint.subnet == anchor.subnet and endpoint.address != anchor.address
    }
    if not neighbours:
        return None
    # No worker gets through, so it is the head; with one worker, it could be either.
    why = candidate.faults[next(iter(neighbours))]
    blamed = [site.head] if len(site.workers) > 1 else [site.head, *site.workers]
    return Candidate({site.head: anchor, **neighbours}, dict.fromkeys(blamed, why))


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
