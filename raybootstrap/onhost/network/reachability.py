"""A fresh test of the paths between the hosts of a running cluster."""

from __future__ import annotations

from raybootstrap.core.routes import Dial, Route, blame, mesh
from raybootstrap.onhost.rpc.session import Ask, Json, finding


def broken_paths(ask: Ask, addresses: dict[str, str]) -> list[Json]:
    """Findings. Hosts that can't be asked are left out."""
    if len(addresses) < 2:
        return []
    listeners = ask("network.listener.open_listener", {host: {} for host in addresses})
    routes = mesh({host: address for host, address in addresses.items() if host in listeners})
    dials = _dial(ask, routes, listeners)
    # A host under full load may miss one dial.
    dials.update(_dial(ask, _failed(dials), listeners))
    ask("network.listener.close_ports", {host: {} for host in listeners})
    blamed: dict[str, list[str]] = {}
    for host, why in blame(_failed(dials), list(dials), dials).items():
        blamed.setdefault(why, []).append(host)
    return [_finding(hosts, why, len(listeners)) for why, hosts in blamed.items()]


def _failed(dials: dict[Route, Dial]) -> list[Route]:
    return [route for route, dial in dials.items() if dial.outcome != "ok" or dial.stalled]


def _dial(ask: Ask, routes: list[Route], listeners: dict[str, Json]) -> dict[Route, Dial]:
    by_source: dict[str, list[Route]] = {}
    for route in routes:
        by_source.setdefault(route.source, []).append(route)
    targets = {
        source: {"targets": [{**listeners[route.target], "address": route.address} for route in own]}
        for source, own in by_source.items()
    }
    answers = ask("network.dial.greet", targets)
    return {route: Dial(**one) for source in answers for route, one in zip(by_source[source], answers[source])}


def _finding(hosts: list[str], why: str, count: int) -> Json:
    more = "`raybootstrap plan` prints the ports that must be open."
    if count == 2:
        message = f"TCP does not pass: {why}. With two hosts, either host or the link between them may be at fault."
        return finding("error", "culprit-unknown", hosts, message, f"Check both firewalls and the switch. {more}")
    if len(hosts) == 2:
        message = f"TCP does not pass between these two, though each reaches the rest: {why}."
        return finding("error", "bad-link", hosts, message, f"Check their firewalls and the path between them. {more}")
    remedy = f"Check its firewall, NIC and cable. {more}"
    return finding("error", "bad-host", hosts, f"TCP does not pass between it and several hosts: {why}.", remedy)
