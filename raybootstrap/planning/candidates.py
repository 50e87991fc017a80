"""The networks that hosts might use, and what dialling showed of each.

A candidate grows from one address of the head. Each worker joins it with the address that its kernel
sends from to get there, if the head's kernel answers the same way. So hosts need not share a subnet, and
among several NICs on one subnet the one that really carries the traffic is taken.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Interface
from typing import NamedTuple

from raybootstrap.model import ifname
from raybootstrap.model.facts import Dial, HostFacts, Nic, Route
from raybootstrap.model.inventory import Host, Inventory

# Beyond this many hosts, each dials only a sample of the rest.
ALL_PAIRS_UP_TO = 256
WHY = {
    "refused": "was refused",
    "dropped": "got no answer",
    "unroutable": "found no route",
    "stranger": "reached another machine",
    "translated": "went through a NAT",
}


class Endpoint(NamedTuple):
    nic: Nic
    address: str
    subnet: str


@dataclass
class Candidate:
    # Only the hosts for which it works.
    endpoints: dict[str, Endpoint]
    # The hosts to blame, each with why.
    faults: dict[str, str] = field(default_factory=dict)

    @property
    def subnets(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(endpoint.subnet for endpoint in self.endpoints.values()))

    @property
    def label(self) -> str:
        names = ", ".join(dict.fromkeys(endpoint.nic.name for endpoint in self.endpoints.values()))
        return f"{', '.join(self.subnets[:3])}{', ...' if self.subnets[3:] else ''} ({names})"


class Site:
    """The endpoints that the inventory allows on each host."""

    def __init__(self, inventory: Inventory, hosts: Mapping[str, HostFacts]) -> None:
        self.inventory, self.hosts, self.head = inventory, hosts, inventory.head
        self.workers = [name for name in inventory.names if name != self.head]
        self.all = {name: list(_endpoints(facts)) for name, facts in hosts.items()}
        self.pins = {host.name: _pin(inventory, host) for host in inventory.hosts}
        self.allowed = {
            host.name: [
                endpoint
                for endpoint in self.all[host.name]
                if _is_allowed(inventory, host, endpoint) and not (self.workers and endpoint.nic.is_loopback)
            ]
            for host in inventory.hosts
        }

    def star(self) -> list[Route]:
        """Between the head and each worker, both ways. A host never dials an address that it has itself."""
        own = {name: {endpoint.address for endpoint in endpoints} for name, endpoints in self.all.items()}
        return [
            Route(source, target, endpoint.address)
            for worker in self.workers
            for source, target in ((worker, self.head), (self.head, worker))
            for endpoint in self.allowed[target]
            if endpoint.address not in own[source]
        ]

    def mesh(self, candidate: Candidate) -> list[Route]:
        count = len(self.workers)
        steps = range(1, count) if count < ALL_PAIRS_UP_TO else [2**power for power in range(8)]
        pairs = ((self.workers[i], self.workers[(i + step) % count]) for i in range(count) for step in steps)
        return [Route(source, target, candidate.endpoints[target].address) for source, target in pairs]

    def candidates(self, dials: Mapping[Route, Dial]) -> list[Candidate]:
        found = []
        for anchor in self.allowed[self.head]:
            candidate = Candidate({self.head: anchor})
            for worker in self.workers:
                joined = self._join(worker, anchor, dials)
                if isinstance(joined, Endpoint):
                    candidate.endpoints[worker] = joined
                else:
                    candidate.faults[worker] = joined
            if not candidate.faults:
                failed = [route for route in self.mesh(candidate) if dials.get(route, Dial("ok")).outcome != "ok"]
                candidate.faults = _blame(failed, dials)
            found.append(candidate)
        return found

    def _join(self, worker: str, anchor: Endpoint, dials: Mapping[Route, Dial]) -> Endpoint | str:
        inward = dials.get(Route(worker, self.head, anchor.address))
        if not inward:
            return f"{worker} has the address {anchor.address} too"
        if inward.outcome != "ok":
            return f"dialling {self.head} at {anchor.address} from {worker} {WHY[inward.outcome]}"
        routed = [endpoint for endpoint in self.allowed[worker] if endpoint.address == inward.source]
        # The user may pin a NIC that the kernel does not route by.
        beside = [endpoint for endpoint in self.allowed[worker] if endpoint.subnet == anchor.subnet]
        fault = f"{worker} reaches {anchor.address} only from {inward.source}, on another network"
        for endpoint in routed or beside:
            outward = dials.get(Route(self.head, worker, endpoint.address), Dial("stranger"))
            if outward.outcome != "ok":
                fault = f"dialling {worker} at {endpoint.address} from {self.head} {WHY[outward.outcome]}"
            elif outward.source == anchor.address or (self.pins[self.head] and endpoint in beside):
                return endpoint
        return fault


def _endpoints(facts: HostFacts) -> Iterator[Endpoint]:
    for nic in facts.nics:
        for address in map(IPv4Interface, nic.addresses if nic.up else ()):
            yield Endpoint(nic, str(address.ip), str(address.network))


def _pin(inventory: Inventory, host: Host) -> str | None:
    if host.interface:
        return f"interface: {host.interface}"
    if inventory.networks:
        return f"network: {', '.join(map(str, inventory.networks))}"
    return f"{ifname.VARIABLE}: {host.env[ifname.VARIABLE]}" if ifname.VARIABLE in host.env else None


def _is_allowed(inventory: Inventory, host: Host, endpoint: Endpoint) -> bool:
    if host.interface:
        return endpoint.nic.name == host.interface
    if inventory.networks:
        return any(IPv4Interface(endpoint.address).ip in network for network in inventory.networks)
    return ifname.selects(host.env.get(ifname.VARIABLE, ""), endpoint.nic.name)


def _blame(failed: list[Route], dials: Mapping[Route, Dial]) -> dict[str, str]:
    """A host that fails with several peers is blamed alone; one bad pair is blamed as a pair."""
    pairs = {frozenset(route[:2]): route for route in failed}
    faults: dict[str, str] = {}
    while pairs:
        worst, count = Counter(host for route in pairs.values() for host in route[:2]).most_common(1)[0]
        pair, route = next((pair, route) for pair, route in pairs.items() if worst in pair)
        why = f"dialling {route.target} at {route.address} from {route.source} {WHY[dials[route].outcome]}"
        faults.update(dict.fromkeys([worst] if count > 1 else sorted(pair), why))
        pairs = {pair: route for pair, route in pairs.items() if worst not in pair}
    return faults
