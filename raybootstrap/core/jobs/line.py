"""The order in which jobs get GPUs: that of submission. Ray still places the work."""

from __future__ import annotations

from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from raybootstrap.core.jobs.records import JobSpec, JobState, SlotRecord

ANOTHERS_SUCCESS = "the success of"
FOR_ANOTHER_JOB = f"waiting for {ANOTHERS_SUCCESS}"


class Ticket(NamedTuple):
    id: str
    # It takes `nodes` of these. There are none for a job that needs no GPUs.
    slots: list[SlotRecord]
    nodes: int
    # The hosts where it has its GPUs.
    holds: list[str]
    is_waiting: bool
    has_controller: bool


class Turn(NamedTuple):
    may_start: bool
    waits_for: str


def ticket(spec: JobSpec, state: JobState, has_controller: bool) -> Ticket:
    """A job between attempts both holds its GPUs and waits, so it keeps its place."""
    slots = spec["slots"] if any(slot["gpus"] for slot in spec["slots"]) else []
    holds = state["hosts"] if state["state"] == "running" else []
    is_between = bool(state["attempts"] and state["attempts"][-1]["ended"])
    is_waiting = bool(slots and spec["may_wait"] and (is_between or not holds))
    is_held_back = state["message"].startswith(FOR_ANOTHER_JOB)
    return Ticket(spec["id"], slots, spec["nodes"], holds, is_waiting and not is_held_back, has_controller)


def promised(job: str, tickets: Sequence[Ticket], usable: Collection[str]) -> set[str]:
    """The hosts that an earlier waiting job could use. `usable` are those that are up, with no cordon."""
    hosts: set[str] = set()
    for one in tickets:
        if one.id == job:
            break
        if one.is_waiting and not _lacks_hosts(one, usable):
            hosts.update(slot["host"] for slot in one.slots)
    return hosts


def turns(tickets: Sequence[Ticket], gpus: Mapping[str, int]) -> Iterator[tuple[str, Turn]]:
    """For each waiting job with no controller. `gpus` has the usable hosts, and `tickets` are oldest first."""
    free = dict(gpus)
    for one in tickets:
        for slot in (slot for slot in one.slots if slot["host"] in one.holds and slot["host"] in free):
            free[slot["host"]] -= slot["gpus"]
    taken: set[str] = set()
    stuck: set[str] = set()
    for one in (one for one in tickets if one.is_waiting):
        hosts = {slot["host"] for slot in one.slots}
        # Its controller fails it, or tests hosts as they return. One at a time is enough for that.
        turn = Turn(not hosts & stuck, "its turn") if _lacks_hosts(one, gpus) else _turn(one, free, taken)
        (stuck if _lacks_hosts(one, gpus) else taken).update(hosts)
        if not one.has_controller:
            yield one.id, turn


def _turn(one: Ticket, free: Mapping[str, int], taken: Collection[str]) -> Turn:
    open_to_it = [slot for slot in one.slots if slot["host"] in free and slot["host"] not in taken]
    busy = [slot for slot in open_to_it if free[slot["host"]] < slot["gpus"]]
    if len(open_to_it) < one.nodes:
        return Turn(False, "its turn")
    return Turn(len(open_to_it) - len(busy) >= one.nodes, busy_gpus(busy, free))


def busy_gpus(busy: Sequence[SlotRecord], free: Mapping[str, float]) -> str:
    short = (f"{one['gpus']} on {one['host']} ({max(0, free[one['host']]):g} free)" for one in busy)
    return f"GPUs that other work holds in Ray: {', '.join(short)}"


def _lacks_hosts(one: Ticket, usable: Collection[str]) -> bool:
    return sum(slot["host"] in usable for slot in one.slots) < one.nodes
