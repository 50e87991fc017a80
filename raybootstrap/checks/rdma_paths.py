"""From the results of the RDMA test to the ports, links and rails to blame.

The test can't be sure of itself on hardware that it has not met. So a failure is an error only where the test passed
on another path of the same kind.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from ipaddress import ip_interface

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.findings import Finding, error, info, warning
from raybootstrap.core.host_ranges import brief
from raybootstrap.core.nccl.settings import read_number
from raybootstrap.core.rdma_test import LARGE_BYTES, SMALL_BYTES, Step
from raybootstrap.core.wording import and_more
from raybootstrap.model.port_roles import group_by
from raybootstrap.model.rdma_paths import PathEnd, PathFault, PathResult

LEFT_TO_NCCL = "`raybootstrap check-nccl` gives the verdict, and `up` runs it."
MOST_NAMED = 4
WHAT_FAILED: dict[Step, str] = {
    "open": "the port could not be opened",
    "connect": "no queue pair could be connected",
    "small": f"a write of {SMALL_BYTES} bytes failed",
    "large": f"a small write passed, and one of {LARGE_BYTES >> 10} KiB failed",
    "verify": "what was written arrived changed",
}
ROCE_REMEDIES: dict[Step, str] = {
    "open": "Check the port with `ibv_devinfo -v`, the limit on locked memory, and NCCL_IB_GID_INDEX.",
    "connect": "The peer's address was not found. Check the cable, the switch port's VLAN, and the rail's routes.",
    "small": "Check that no switch or firewall drops UDP port 4791, and that the cable goes to this rail's switch.",
    "large": "Large packets are dropped. Raise the MTU of the switch's ports, or lower that of the NICs.",
    "verify": "Do not train over this path. Have its NICs and cables checked.",
}
INFINIBAND_REMEDIES: dict[Step, str] = ROCE_REMEDIES | {
    "open": "Check the port with `ibv_devinfo -v`, the limit on locked memory, and NCCL_IB_PKEY.",
    "connect": "Check with `ibstat` that the subnet manager has given the port a LID.",
    "small": "Check that the cable goes to this rail's switch (`iblinkinfo`), and that the ports share a partition.",
    "large": "Large packets are lost. Check the port's error counters with `perfquery`, and the partition's MTU.",
}
FAMILY_REMEDY = "Give that port an IPv4 address, and remove NCCL_IB_GID_INDEX if it is set."


def why_untestable(cluster: ClusterFacts, host: str) -> str | None:
    """Says why the test can't tell which paths NCCL takes from this host."""
    settings = cluster.settings[host]
    if cluster.fabrics[host].kind == "EFA":
        return "EFA has no queue pairs of the kind that the test uses."
    if not settings.get("NCCL_NET", "IB").upper().startswith("IB"):
        return f"NCCL_NET={settings['NCCL_NET']} chooses its own paths."
    if read_number(settings, "NCCL_IB_SUBNET_AWARE_ROUTING", 0):
        return "With NCCL_IB_SUBNET_AWARE_ROUTING, NCCL chooses a port for each peer."
    return None


def findings(cluster: ClusterFacts) -> Iterator[Finding]:
    if cluster.survey.rdma_paths is None:
        return
    reasons = {host: why_untestable(cluster, host) for host, fabric in cluster.fabrics.items() if fabric.kind}
    yield from _not_run({host: reason for host, reason in reasons.items() if reason}, info)
    for results in group_by(cluster.survey.rdma_paths, lambda result: result.path.kind).values():
        if any(result.faults for result in results) and _is_cabled_host_to_host(cluster, results):
            yield _no_switch(results)
        else:
            yield from _judge(results)


def _is_cabled_host_to_host(cluster: ClusterFacts, results: list[PathResult]) -> bool:
    """Whether each port shares its subnet with just one other host, and a host's ports lead to different ones."""
    ends = {(end.host, end.address) for result in results for end in result.path.ends}
    addresses = {host: [text for nic in cluster.facts[host].nics for text in nic.addresses] for host, _ in ends}
    hosts_by_subnet: dict[Hashable, set[str]] = {}
    for host, address in ends:
        if not (with_prefix := [text for text in addresses[host] if text.partition("/")[0] == address]):
            return False
        hosts_by_subnet.setdefault(ip_interface(with_prefix[0]).network, set()).add(host)
    cables = {frozenset(hosts) for hosts in hosts_by_subnet.values()}
    return all(len(hosts) == 2 for hosts in cables) and 2 * len(cables) > len(addresses)


def _no_switch(results: list[PathResult]) -> Finding:
    failed = next(result for result in results if result.faults)
    message = (
        "The hosts' RDMA ports seem to be cabled to each other with no switch, and NCCL expects each port to reach "
        f"the like port of every host. {_evidence(failed)}"
    )
    remedy = "With NCCL 2.30.7 or later, set NCCL_IB_SUBNET_AWARE_ROUTING: 1 in the inventory's `env`. Or use a switch."
    if any(result.passed for result in results):
        return error("rdma-path-failed", [], message, remedy)
    return warning("rdma-not-proven", [], message, f"{remedy} {LEFT_TO_NCCL}")


def _judge(results: list[PathResult]) -> Iterator[Finding]:
    not_run = {host: reason for result in results for host, reason in result.not_run.items()}
    failed = [result for result in results if result.faults]
    if any(result.passed for result in results):
        yield from _not_run(not_run, warning)
        yield from _judge_rails(list(group_by(results, lambda result: result.path.rail).values()))
    elif started := [result for result in failed if _first_fault(result).step != "open"]:
        yield from _not_run(not_run, info)
        message = f"The RDMA test passed on no path, so it may be at fault itself. {_evidence(started[0])}"
        yield warning("rdma-not-proven", [], message, f"{_remedy(started[0])} {LEFT_TO_NCCL}")
    else:
        unopened = {
            fault.host: f"No port could be opened: {fault.text}." for result in failed for fault in result.faults
        }
        yield from _not_run(unopened | not_run, info)


def _judge_rails(rails: list[list[PathResult]]) -> Iterator[Finding]:
    # A host's ports that fail at one step share a finding.
    culprits: dict[tuple[str, Step], dict[str, list[PathResult]]] = {}
    others: list[Finding] = []
    for results in rails:
        if not (failed := [result for result in results if result.faults]):
            continue
        proven = {end for result in results if result.passed for end in result.path.ends}
        evidence: dict[PathEnd, list[PathResult]] = {}
        for result in failed:
            for end in _ends_at_fault(result, proven):
                evidence.setdefault(end, []).append(result)
        for end, end_results in evidence.items():
            culprits.setdefault((end.host, _first_fault(end_results[0]).step), {})[end.port] = end_results
        unexplained = [result for result in failed if evidence.keys().isdisjoint(result.path.ends)]
        others += _judge_unexplained(unexplained, proven)
    for (host, _), by_port in culprits.items():
        of_host = [result for results in by_port.values() for result in results]
        ports = f"port{'s' if len(by_port) > 1 else ''} {', '.join(by_port)}"
        yield _failure([host], of_host, f"RDMA fails on its {ports}, and works on other paths. {_evidence(of_host[0])}")
    yield from others


def _judge_unexplained(unexplained: list[PathResult], proven: set[PathEnd]) -> Iterator[Finding]:
    """Judges the failures on a rail that no one port explains."""
    links = [result for result in unexplained if proven.issuperset(result.path.ends)]
    if links:
        # Several links most often mean that the rail is split in two, and neither half is to blame.
        hosts = _hosts(links) if len(links) == 1 else []
        pairs = _listed([" and ".join(map(str, link.path.ends)) for link in links])
        message = f"RDMA fails between ports that each work with other hosts: {pairs}. {_evidence(links[0])}"
        yield _failure(hosts, links, message, "Look at the switches between them.")
    if rest := [result for result in unexplained if not proven.issuperset(result.path.ends)]:
        yield _failure_at_either_end(rest, is_whole_rail=not proven)


def _ends_at_fault(result: PathResult, proven: set[PathEnd]) -> list[PathEnd]:
    """Lists the ends that this failure is evidence against. The list is empty if it could be either."""
    ends = result.path.ends
    if unopened := {fault.host for fault in result.faults if fault.step == "open"}:
        return [end for end in ends if end.host in unopened]
    if without_ipv4 := _end_without_ipv4(result):
        return [without_ipv4]
    unproven = [end for end in ends if end not in proven]
    return unproven if len(unproven) == 1 else []


def _end_without_ipv4(result: PathResult) -> PathEnd | None:
    """Finds the end whose GID is IPv6, where the other's is IPv4. Such a pair can't connect."""
    ipv6_ends = [end for end in result.path.ends if ":" in (end.address or "")]
    return ipv6_ends[0] if len(ipv6_ends) == 1 and _first_fault(result).step == "connect" else None


def _failure_at_either_end(results: list[PathResult], *, is_whole_rail: bool) -> Finding:
    ends = list(dict.fromkeys(end for result in results for end in result.path.ends))
    if len(ends) == 2:
        message = f"RDMA fails between {ends[0]} and {ends[1]}. Either port, or the path between them, may be at fault."
        return _failure(_hosts(results), results, f"{message} {_evidence(results[0])}")
    where = "on a whole rail" if is_whole_rail else "among these ports"
    message = f"RDMA fails {where}, and works on other paths: {_listed(list(map(str, ends)))}. {_evidence(results[0])}"
    return _failure([], results, message, "Look first at the switch that they share.")


def _failure(hosts: list[str], results: list[PathResult], message: str, advice: str = "") -> Finding:
    remedy = f"{advice} {_remedy(results[0])}".strip()
    if any(result.path.is_certain for result in results):
        return error("rdma-path-failed", hosts, message, remedy)
    return warning("rdma-path-failed", hosts, f"{message} NCCL may not use this path.", f"{remedy} {LEFT_TO_NCCL}")


def _not_run(reasons: dict[str, str], report: Callable[[str, list[str], str, str], Finding]) -> Iterator[Finding]:
    hosts_by_reason: dict[str, list[str]] = {}
    for host, reason in reasons.items():
        hosts_by_reason.setdefault(reason, []).append(host)
    for reason, hosts in hosts_by_reason.items():
        yield report("rdma-not-proven", [], f"RDMA was not tested on {brief(hosts)}. {reason}", LEFT_TO_NCCL)


def _first_fault(result: PathResult) -> PathFault:
    return min(result.faults, key=lambda fault: list(WHAT_FAILED).index(fault.step))


def _evidence(result: PathResult) -> str:
    fault = _first_fault(result)
    faulty_end, peer = sorted(result.path.ends, key=lambda end: end.host != fault.host)
    where = f"On {faulty_end}" if fault.step == "open" else f"Between {faulty_end} and {peer}"
    return f"{where}, {WHAT_FAILED[fault.step]}: {fault.text}."


def _remedy(result: PathResult) -> str:
    if _end_without_ipv4(result):
        return FAMILY_REMEDY
    remedies = ROCE_REMEDIES if result.path.kind == "RoCE" else INFINIBAND_REMEDIES
    return remedies[_first_fault(result).step]


def _hosts(results: Sequence[PathResult]) -> list[str]:
    return list(dict.fromkeys(end.host for result in results for end in result.path.ends))


def _listed(names: list[str]) -> str:
    return "; ".join(names[:MOST_NAMED]) + and_more(len(names) - MOST_NAMED, "; ")
