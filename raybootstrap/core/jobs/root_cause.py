"""Tells the failure that came first from those that it caused, and puts it in words."""

from __future__ import annotations

import re
import signal

from raybootstrap.onhost.rpc.session import Json

LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Connection was likely closed"
    r"|remote process exited|ncclRemoteError|failed to recv, got 0 bytes",
    re.IGNORECASE,
)


def of_process(event: Json, last_lines: list[str]) -> Json:
    who, status = event["who"], event["status"]
    name = f"rank {who['rank']}" if who["source"] == "rank" else f"the {who['source']}"
    signal_name = _signal_name(-status) if status < 0 else None
    what = f"was killed by {signal_name}" if signal_name else f"exited with status {status}"
    if event.get("out_of_memory"):
        what += ": the kernel's memory killer ended a process there while it ran"
    return {
        "host": event["host"],
        "rank": who["rank"],
        "exit_status": 128 - status if status < 0 else status,
        "signal": signal_name,
        "summary": f"{name} on {event['host']} {what}",
        "last_lines": last_lines,
    }


def of_host(host: str, reason: str) -> Json:
    return {"host": host, "exit_status": 1, "summary": f"{host} was lost: {reason}", "last_lines": []}


def culprit(failures: list[Json]) -> Json | None:
    """The earliest that does not merely complain of a vanished peer."""
    return next((one for one in failures if not LOST_A_PEER.search("\n".join(one["last_lines"]))), None)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
