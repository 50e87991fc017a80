"""Chooses among the networks that work, and says why."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from raybootstrap.core.routes import Route
from raybootstrap.model import ifname
from raybootstrap.model.facts import ARP_INFINIBAND, Survey
from raybootstrap.model.plan import NetworkChoice
from raybootstrap.planning.candidates import Candidate, Site

MOST_MEASURED_WORKERS = 3
# A brief measurement is noisy: speeds within this factor count as equal.
NOISE = 1.5


class Speed(NamedTuple):
    mbit: float
    measured: bool

    def __str__(self) -> str:
        amount = f"{self.mbit / 1000:.3g} Gbit/s" if self.mbit >= 1000 else f"{self.mbit:.3g} Mbit/s"
        return f"{amount} {'measured' if self.measured else 'reported'}"

    def beats(self, other: "Speed") -> bool:
        return self.mbit > other.mbit * (NOISE if self.measured or other.measured else 1)


class Chooser:
    def __init__(self, site: Site, survey: Survey) -> None:
        self.site, self.survey = site, survey
        self.candidates = site.candidates(survey.dials)
        self.working = [candidate for candidate in self.candidates if not candidate.faults]

    def routes_to_measure(self) -> list[Route]:
        """Returns the routes whose speed must be measured to choose a network.

        None are needed where every NIC reports its speed, or there is nothing to choose.
        """
        rivals = [candidate for candidate in self.candidates if len(candidate.endpoints) > 1]
        if len(rivals) < 2 or all(_reported(candidate) for candidate in rivals):
            return []
        return [route for candidate in rivals for route in self._sample(candidate)]

    def routes_to_dial(self) -> list[Route]:
        """Returns the undialled pairs of the leading network, and of those whose faults are still to be placed."""
        choice = self.choose()
        wanted = [
            candidate
            for candidate in self.candidates
            if (choice and candidate is choice[0]) or not candidate.faults.keys().isdisjoint(candidate.endpoints)
        ]
        return list(
            dict.fromkeys(
                route for candidate in wanted for route in self.site.mesh(candidate) if route not in self.survey.dials
            )
        )

    def speed(self, candidate: Candidate) -> Speed | None:
        samples = [self.survey.measured_mbit.get(route) for route in self._sample(candidate)]
        if measured := [mbit for mbit in samples if mbit is not None]:
            return Speed(min(measured), True)
        return Speed(mbit, False) if (mbit := _reported(candidate)) else None

    def choose(self) -> tuple[Candidate, str] | None:
        """Narrows the field rule by rule. The reason is the last rule that narrowed it."""
        field, reason = self.working, "the only network that joins every host"
        if pin := next(filter(None, self.site.pins.values()), None):
            reason = f"the inventory says `{pin}`"
        elif not self.site.workers:
            field = [candidate for candidate in field if candidate.endpoints[self.site.head].address == "127.0.0.1"]
            reason = "one host needs no other, and nothing is exposed"
        for rule, why in (
            (lambda candidate: not candidate.is_public, "it is private"),
            (self.suits_the_site, f"the hosts' own {ifname.VARIABLE} selects it, and it works"),
            (self._spares_the_fabric, "RDMA carries the data, so Ray and NCCL's bootstrap stay off the IPoIB rail"),
        ):
            if 0 < len(kept := [candidate for candidate in field if rule(candidate)]) < len(field):
                field, reason = kept, why
        if len(field) < 2:
            return (field[0], reason) if field else None
        speeds = [self.speed(candidate) or Speed(0, False) for candidate in field]
        fastest = [candidate for candidate, speed in zip(field, speeds, strict=True) if not max(speeds).beats(speed)]
        reason = f"{'the fastest' if len(fastest) == 1 else 'as fast as any'} of {len(field)} that work"
        return max(fastest, key=self._tie_break), reason

    def describe(self, chosen: Candidate, reason: str) -> NetworkChoice:
        speed = self.speed(chosen)
        others = [candidate for candidate in self.candidates if candidate is not chosen and self.site.workers]
        return NetworkChoice(
            subnets=chosen.subnets,
            reason=f"{reason} ({speed})" if speed else reason,
            is_public=chosen.is_public,
            passed_over=tuple(f"{candidate.label}: {self._verdict(candidate)}" for candidate in others),
        )

    def suits_the_site(self, candidate: Candidate) -> bool:
        return not any(self.site_objections(candidate))

    def site_objections(self, candidate: Candidate) -> Iterator[tuple[str, str, str]]:
        """Yields each host whose own setting does not select the candidate, with the value and its origin."""
        for name, endpoint in candidate.endpoints.items():
            value, origin = ifname.site_settings(self.site.hosts[name]).get(ifname.VARIABLE, ("", ""))
            if not ifname.selects(value, endpoint.nic.name):
                yield name, value, origin

    def _spares_the_fabric(self, candidate: Candidate) -> bool:
        """Whether using this network keeps Ray's traffic off the RDMA fabric.

        Ethernet does. With no RDMA, IPoIB is a network like any other.
        """
        has_rdma = all(any(port.is_active for port in facts.rdma_ports) for facts in self.site.hosts.values())
        return not has_rdma or all(endpoint.nic.arp_type != ARP_INFINIBAND for endpoint in candidate.endpoints.values())

    def _tie_break(self, candidate: Candidate) -> tuple[bool, int, int]:
        """Returns the key that orders equally good networks. A running cluster stays where it is."""
        node, anchor = self.site.hosts[self.site.head].node, candidate.endpoints[self.site.head]
        in_use = bool(node and node.running and node.address == anchor.address)
        return in_use, _reported(candidate) or 0, anchor.nic.mtu or 0

    def _sample(self, candidate: Candidate) -> list[Route]:
        head, *workers = candidate.endpoints
        routes = (Route(worker, head, candidate.endpoints[head].address) for worker in workers)
        passable = (
            route for route in routes if route in self.survey.dials and self.survey.dials[route].outcome == "ok"
        )
        return list(itertools.islice(passable, MOST_MEASURED_WORKERS))

    def _verdict(self, candidate: Candidate) -> str:
        if candidate.faults:
            return next(iter(candidate.faults.values())).text
        return f"works, {self.speed(candidate) or 'speed unknown'}{', but is public' if candidate.is_public else ''}"


def _reported(candidate: Candidate) -> int | None:
    speeds = [endpoint.nic.trusted_speed or 0 for endpoint in candidate.endpoints.values()]
    return min(speeds) or None
