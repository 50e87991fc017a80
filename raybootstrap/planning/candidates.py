"""The networks that hosts might use, and what dialling showed of each.

A candidate grows from one address of the head. Each worker joins it with the address that its kernel
sends from to get there, if the head's kernel answers the same way. So hosts need not share a subnet, and
among several NICs on one subnet the one that really carries the traffic is taken.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Interface
from typing import NamedTuple

from raybootstrap.core.routes import Dial, Outcome, Route, account, blamed_routes, mesh
from raybootstrap.model import ifname
from raybootstrap.model.facts import HostFacts, Nic
from raybootstrap.model.inventory import Host, Inventory


class Endpoint(NamedTuple):
    nic: Nic
    address: str
    subnet: str


class Fault(NamedTuple):
    """Why a host can't use a network."""

    text: str
    # Set if a dial showed it.
    outcome: Outcome | None = None

    @classmethod
    def of_dial(cls, route: Route, dial: Dial) -> "Fault":
        return cls(account(route, dial), dial.outcome)


@dataclass
class Candidate:
    # The hosts that are on it, whether or not it works for them.
    endpoints: dict[str, Endpoint]
    # The hosts to blame, each with why.
    faults: dict[str, Fault] = field(default_factory=dict)

    def routes_among(self, routes: Iterable[Route]) -> list[Route]:
        """Returns the routes that lie within this network, and have an ephemeral port."""
        addresses = {name: endpoint.address for name, endpoint in self.endpoints.items()}
        return [
            route
            for route in routes
            if addresses.get(route.target) == route.address and route.source in addresses and not route.port
        ]

    @property
    def subnets(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(endpoint.subnet for endpoint in self.endpoints.values()))

    @property
    def is_public(self) -> bool:
        return any(IPv4Address(endpoint.address).is_global for endpoint in self.endpoints.values())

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
        """Returns the routes between the head and each worker, both ways.

        A host never dials an address that it has itself.
        """
        addresses = {name: {endpoint.address for endpoint in endpoints} for name, endpoints in self.all.items()}
        return [
            Route(source, target, endpoint.address)
            for worker in self.workers
            for source, target in ((worker, self.head), (self.head, worker))
            for endpoint in self.allowed[target]
            if endpoint.address not in addresses[source]
        ]

    @staticmethod
    def mesh(candidate: Candidate) -> list[Route]:
        return mesh({name: endpoint.address for name, endpoint in candidate.endpoints.items()})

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
            tried = candidate.routes_among(dials)
            if failed := [route for route in tried if dials[route].outcome != "ok"]:
                for host, route in blamed_routes(failed, tried, dials).items():
                    candidate.faults[host] = Fault.of_dial(route, dials[route])
            found.append(candidate)
        return found

    def _join(self, worker: str, anchor: Endpoint, dials: Mapping[Route, Dial]) -> Endpoint | Fault:
        """Returns the worker's end of the anchor's network, or why it has none."""
        inward = dials.get(route := Route(worker, self.head, anchor.address))
        if not inward:
            return Fault(f"{worker} has the address {anchor.address} too")
        outward = {
            endpoint: dial
            for endpoint in self.allowed[worker]
            if (dial := dials.get(Route(self.head, worker, endpoint.address)))
        }
        routed = [endpoint for endpoint in outward if endpoint.address == inward.source]
        answered = [endpoint for endpoint, dial in outward.items() if dial.source == anchor.address]
        beside = [endpoint for endpoint in outward if endpoint.subnet == anchor.subnet]
        if inward.outcome != "ok":
            return next(iter(beside or answered), None) or Fault.of_dial(route, inward)
        # The user may pin a NIC that the kernel does not route by.
        for endpoint in routed or beside:
            if endpoint in answered or (endpoint in beside and self.pins[self.head]):
                return endpoint
            if outward[endpoint].outcome != "ok" and (endpoint in beside or not self._has_subnet(endpoint.subnet)):
                return endpoint
        return Fault(f"{worker} reaches {anchor.address} only from {inward.source}, on another network")

    def _has_subnet(self, subnet: str) -> bool:
        return any(endpoint.subnet == subnet for endpoint in self.all[self.head])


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
