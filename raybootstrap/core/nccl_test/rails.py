"""Tests each rail by itself, and tells one host's NIC or cable from a whole rail.

A rail is the like RDMA port of every host. With one rank a host, no NVLink can carry data around a bad one.
"""

from __future__ import annotations

from collections import Counter
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

from raybootstrap.core.findings import Finding, error, merged, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.nccl.messages import quoting
from raybootstrap.core.nccl_test import symptoms
from raybootstrap.core.nccl_test.check_run import Run
from raybootstrap.core.nccl_test.search import Search
from raybootstrap.core.nccl_test.transcript import Transcript
from raybootstrap.core.nccl_test.trial import GpuSlot, Trial

RAIL_BYTES, TIMINGS = 256 << 20, 3
# A group is slow under this share of the best rail, or of the line rate.
SHARE_OF_BEST, SHARE_OF_LINE = 0.7, 0.4
# NCCL would else join two ports into one device, or take NVLink from host to host.
ONE_NIC = {"NCCL_IB_MERGE_NICS": "0", "NCCL_MNNVL_ENABLE": "0"}
CABLE = "Check its cable and switch port, with `ibstat` and `mlxlink` there."


class Nic(NamedTuple):
    # Like `mlx5_0:1`. None for the EFA devices beside a GPU, which NCCL can't be made to choose among.
    port: str | None
    # LOCAL_RANK of the nearest GPU.
    local: int
    gbit: float
    is_up: bool = True

    def __str__(self) -> str:
        return self.port or f"the EFA devices of GPU {self.local}"


# By host.
Rail = Mapping[str, Nic]


class RailResult(NamedTuple):
    name: str
    hosts: tuple[str, ...]
    # In GB/s. 0 if the test failed.
    busbw: float
    line_rate: float
    # Whether NCCL's log names this very NIC on every host.
    confirmed: bool
    blamed: tuple[str, ...] = ()


def choose(nics: Mapping[str, Sequence[Nic]]) -> list[Rail]:
    """Ports of one name are a rail. A host that names its ports otherwise joins by their order on the PCI bus."""
    names = Counter(tuple(nic.port for nic in own) for own in nics.values())
    usual = max(names, key=lambda ports: (names[ports], len(ports)), default=())
    rails: list[dict[str, Nic]] = [{} for _ in usual]
    for host, own in nics.items():
        has_usual_names = all(nic.port and nic.port in usual for nic in own)
        for order, nic in enumerate(own[: len(usual)]):
            rails[usual.index(nic.port) if has_usual_names else order][host] = nic
    # A port that is down on most hosts was never cabled.
    return [
        rail for rail in rails if sum(nic.is_up for nic in rail.values()) >= max(1, len(rail) / 2) and len(rail) > 1
    ]


def name_of(rail: Rail) -> str:
    return Counter(map(str, rail.values())).most_common(1)[0][0]


class RailTest:
    def __init__(self, rails: Sequence[Rail], run: Run, say: Callable[[str], None], size: int = RAIL_BYTES) -> None:
        self._rails, self._run, self._say, self._size = rails, run, say, size
        self._seen: dict[tuple[int, tuple[str, ...]], Transcript] = {}

    def run(self) -> tuple[list[RailResult], list[Finding]]:
        wholes = [tuple(host for host, nic in rail.items() if nic.is_up) for rail in self._rails]
        shares = []
        for number, hosts in enumerate(wholes):
            self._say(f"Testing rail {number + 1} of {len(wholes)}: {name_of(self._rails[number])}.")
            shares.append(self._shares(number, [hosts])[0] if len(hosts) > 1 else 0)
        least = max(SHARE_OF_BEST * min(1, max(shares)), SHARE_OF_LINE)
        suspects = [number for number, hosts in enumerate(wholes) if shares[number] < least and len(hosts) > 1]
        searches = {number: self._search(number, wholes[number], least) for number in suspects}
        found = {number: [*self._dead(number), *self._unconfirmed(number, one)] for number, one in enumerate(wholes)}
        if len(searches) == len(wholes) > 1 and all(one.undecided for one in searches.values()):
            common = [self._all_alike(wholes[0], max(shares))]
        else:
            common = []
            for number, search in searches.items():
                found[number] += self._faults(number, wholes[number], search, least)
        results = [self._result(number, hosts, found[number]) for number, hosts in enumerate(wholes)]
        return results, [*merged(one for own in found.values() for one in own), *common]

    def _shares(self, number: int, groups: Sequence[tuple[str, ...]]) -> list[float]:
        """Of each group's line rate."""
        trials = [_trial(self._rails[number], group, self._size) for group in groups]
        self._seen.update(((number, group), one) for group, one in zip(groups, self._run(trials)))
        return [self._busbw(number, group) / self._line_rate(number) for group in groups]

    def _busbw(self, number: int, hosts: tuple[str, ...]) -> float:
        seen = self._seen.get((number, hosts))
        return max(one.busbw for one in seen.results) if seen and seen.passed else 0

    def _line_rate(self, number: int) -> float:
        """The usual one, since a port that has come up at a lower rate is one of the faults."""
        rates = sorted(nic.gbit for nic in self._rails[number].values() if nic.is_up)
        return max(rates[len(rates) // 2], 1) / 8

    def _search(self, number: int, hosts: tuple[str, ...], least: float) -> Search[str]:
        def passes(groups: list[tuple[str, ...]]) -> list[bool]:
            several = [group for group in groups if len(group) > 1]
            shares = dict(zip(several, self._shares(number, several))) if several else {}
            return [shares.get(group, least) >= least for group in groups]

        self._say(f"Rail {name_of(self._rails[number])} is slow or fails. Looking for the cause, in smaller groups.")
        return Search(hosts, passes).find()

    def _faults(self, number: int, hosts: tuple[str, ...], search: Search[str], least: float) -> Iterator[Finding]:
        rail, name = self._rails[number], name_of(self._rails[number])
        bar = f"Sound pairs reach {least * self._line_rate(number):.3g} GB/s or more."
        for host, good in search.fail_with_others.items():
            pair = tuple(one for one in hosts if one in (host, good[0]))
            message = f"With each of {fold(sorted(good))}, {rail[host]} {self._symptom(number, pair)}"
            yield error("bad-nic", [host], _before_quotes(message, bar), CABLE)
        for link in search.links:
            message = f"Between these two alone, rail {name} {self._symptom(number, link)}"
            yield error("bad-link", link, _before_quotes(message, bar), "Check the switches between them.")
        if len(search.undecided) == 2:
            message = f"Rail {name} {self._symptom(number, hosts)}"
            unknown = "With two hosts, it can't be told whose NIC or cable it is."
            yield error("culprit-unknown", hosts, _before_quotes(message, unknown), "Try each with a third host.")
        elif search.undecided or search.fails_only_together:
            why = (
                "No two hosts do well on it" if search.undecided else "Pairs of hosts do well, and larger groups don't"
            )
            message = _before_quotes(f"Rail {name} {self._symptom(number, hosts)}", f"{why}, so it is no one host's.")
            yield error("bad-rail", [], message, "Check that rail's switch and its uplinks.")
        elif not search.fail_with_others and not search.links:
            message = f"Rail {name} was slow or failed once, and then did well."
            yield warning("not-reproduced", [], message, "Look for other traffic, and run the check again.")

    def _symptom(self, number: int, hosts: tuple[str, ...]) -> str:
        seen = self._seen[number, hosts]
        if seen.passed:
            return f"carries {self._busbw(number, hosts):.3g} GB/s."
        return quoting("fails.", [line.strip() for line in next(symptoms.symptoms(seen)).message.split("\n")[1:]])

    def _all_alike(self, hosts: tuple[str, ...], best_share: float) -> Finding:
        shared = "Look at what they share: GPUDirect, PCIe ACS, the subnet manager and NCCL's settings."
        if not all(seen.passed for seen in self._seen.values()):
            message = f"No rail works between any hosts. {name_of(self._rails[0])} {self._symptom(0, hosts)}"
            return error("cluster-fault", [], message, shared)
        return warning("below-line-rate", [], f"No rail carries more than {best_share:.0%} of its line rate.", shared)

    def _dead(self, number: int) -> Iterator[Finding]:
        for host, nic in self._rails[number].items():
            if not nic.is_up:
                yield error("bad-nic", [host], f"{nic} is down, and the rest of its rail is up.", CABLE)

    def _unconfirmed(self, number: int, hosts: tuple[str, ...]) -> Iterator[Finding]:
        seen, rail = self._seen.get((number, hosts)), self._rails[number]
        for host, use in seen.nccl_use().items() if seen and seen.passed else ():
            port = rail[host].port
            if not use.used_rdma or (port and use.rdma_devices != (port.partition(":")[0],)):
                used = ", ".join([*use.networks, *use.rdma_devices]) or "no network"
                message = f"NCCL's log names {used}, so {rail[host]} was not tested by itself."
                yield error("rail-not-confirmed", [host], message, "Remove NCCL_NET_PLUGIN from the inventory's `env`.")

    def _result(self, number: int, hosts: tuple[str, ...], found: list[Finding]) -> RailResult:
        rail, busbw = self._rails[number], self._busbw(number, hosts)
        is_pinned = all(nic.port for nic in rail.values())
        confirmed = bool(busbw) and is_pinned and not any(one.code == "rail-not-confirmed" for one in found)
        blamed = tuple(dict.fromkeys(host for one in found for host in one.hosts))
        return RailResult(name_of(rail), tuple(rail), busbw, self._line_rate(number), confirmed, blamed)


def _trial(rail: Rail, hosts: tuple[str, ...], size: int) -> Trial:
    slots = tuple(GpuSlot(host, rail[host].local) for host in hosts)
    pins = {host: {"NCCL_NET": "IB", "NCCL_IB_HCA": f"={rail[host].port}"} for host in hosts if rail[host].port}
    return Trial(slots, ("all_reduce",) * TIMINGS, size, size, ONE_NIC, host_env=pins)


def _before_quotes(message: str, sentence: str) -> str:
    first, *quotes = message.split("\n")
    return "\n".join([f"{first} {sentence}", *quotes])
