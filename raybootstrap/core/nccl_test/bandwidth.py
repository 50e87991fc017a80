"""Whether a check's bandwidth is normal: for the links that it used, and for this cluster."""

import time
from collections.abc import Iterator

from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.model.results import Bandwidth, CheckedHost, CheckResult, Measurement

GB_A_MBIT = 1 / 8000
NORMAL_SHARE = 0.5
# Over TCP, the processor is the limit on faster links than these, in Mbit/s.
TCP_REACHES = {"nccl": 10_000, "gloo": 1000}
# gloo runs on processors that other work shares.
SHARE_OF_BEFORE = {"nccl": 0.7, "gloo": 0.25}
# A smaller and quicker run measures latency.
TELLING_BYTES, TELLING_SECONDS = 128 << 20, 0.05


def headline(result: CheckResult) -> Measurement:
    return max((one for one in result.results if one.collective == "all_reduce"), key=lambda one: one.bytes)


def assess(result: CheckResult, earlier: list[CheckResult]) -> Bandwidth:
    """`earlier` are this cluster's checks, oldest first."""
    now, rates = headline(result), [_line_mbit(host) for host in result.hosts]
    line = min(filter(None, rates)) * GB_A_MBIT if len(rates) > 1 and all(rates) else None
    for before in reversed(earlier):
        if before.passed and _shape(before) == _shape(result):
            sizes = (
                {one.bytes: one.busbw for one in run.results if one.collective == "all_reduce"}
                for run in (before, result)
            )
            old, new = sizes
            if old.get(size := max(old.keys() & new.keys(), default=0)):
                change = {"change": new[size] / old[size], "compared_bytes": size, "compared_with": before.time}
                return Bandwidth(busbw=now.busbw, bytes=now.bytes, line_rate=line, **change)
    return Bandwidth(busbw=now.busbw, bytes=now.bytes, line_rate=line)


def findings(result: CheckResult, seen: Bandwidth, slow_hosts: list[str], least: float | None) -> Iterator[Finding]:
    if least and seen.busbw < least:
        message = f"All-reduce busbw is {seen.busbw:.3g} GB/s at {seen.bytes:,} bytes, under the {least:g} asked for."
        yield error("busbw-too-low", slow_hosts, message, "`raybootstrap check-nccl --pairs` measures every link.")
    # A host that is named explains both of the rest.
    if slow_hosts:
        return
    if (
        seen.line_rate
        and _is_telling(result, seen.bytes)
        and seen.busbw < NORMAL_SHARE * _reachable(result, seen.line_rate)
    ):
        message = f"All-reduce busbw is {seen.busbw:.3g} GB/s, on links of {seen.line_rate:.3g} GB/s."
        remedy = "Look for other traffic, an oversubscribed switch, PCIe ACS, or GPUDirect RDMA being off."
        yield warning("below-line-rate", [], message, remedy)
    if seen.change and _is_telling(result, seen.compared_bytes) and seen.change < SHARE_OF_BEFORE[result.backend]:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(seen.compared_with))
        message = f"All-reduce is at {seen.change:.0%} of its speed in the check of {when}."
        yield warning("slower-than-before", [], message, "Look for other traffic, and for what has changed since.")


def _shape(result: CheckResult) -> object:
    return result.backend, [(host.name, len(host.gpus)) for host in result.hosts]


def _is_telling(result: CheckResult, size: int | None) -> bool:
    run = next(one for one in result.results if one.collective == "all_reduce" and one.bytes == size)
    return run.bytes >= TELLING_BYTES or (run.seconds >= TELLING_SECONDS and run.bytes >= 1 << 20)


def _used_rdma(host: CheckedHost) -> bool:
    return any(name.startswith("NET/") and name != "NET/Socket" for name in host.nccl_transports)


def _line_mbit(host: CheckedHost) -> int | None:
    return host.fabric_mbit if _used_rdma(host) else host.speed_mbit


def _reachable(result: CheckResult, line_rate: float) -> float:
    if any(map(_used_rdma, result.hosts)):
        return line_rate
    over_tcp = TCP_REACHES[result.backend] * GB_A_MBIT
    # On a faster link, gloo's speed says nothing of the link at all.
    return 0 if result.backend == "gloo" and line_rate > over_tcp else min(line_rate, over_tcp)
