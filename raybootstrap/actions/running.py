"""The running cluster, as its head knows it."""

from typing import NamedTuple

from raybootstrap.core.findings import Failure, Finding, error
from raybootstrap.core.health.records import Cordon
from raybootstrap.model.facts import Node
from raybootstrap.model.plan import Member
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.transport.fleet import Fleet


class Running(NamedTuple):
    members: list[Member]
    alive: set[str]
    # Those that hold, by host.
    cordons: dict[str, Cordon]


def look(fleet: Fleet) -> Running:
    view = fleet.ask_head(dashboard_api.view)
    node = Node.model_validate(view["node"]) if view["node"] else None
    if not node or not node.running or not node.is_head:
        raise Failure(not_up(fleet))
    members = [member for member in node.members if member.name in fleet.hosts]
    cordons = {one["host"]: one for one in view["cordons"] if one["reason"] is not None and one["host"] in fleet.hosts}
    return Running(members, {alive["name"] for alive in view["alive"]}, cordons)


def members(fleet: Fleet) -> list[Member]:
    """Without asking Ray which are alive."""
    listed = map(Member.model_validate, fleet.ask_head(node_state.members))
    return [member for member in listed if member.name in fleet.hosts]


def find_head(fleet: Fleet) -> None:
    """Where the inventory names no head, it is wherever the cluster has it, or last had it."""
    inventory = fleet.inventory
    if not inventory.head_may_move or len(inventory.hosts) == 1:
        return
    for asked in ([inventory.head], inventory.names):
        answers = fleet.call_each(asked, node_state.known_head).values.values()
        known = [one for one in answers if one and one["head"] in fleet.hosts]
        if best := max(known, key=lambda answer: (answer["is_live"], answer["since"]), default=None):
            fleet.use(inventory.model_copy(update={"head": best["head"]}))
            if best["is_live"] and not best["is_in_doubt"]:
                return


def not_up(fleet: Fleet) -> Finding:
    message = f"Ray's head for cluster {fleet.inventory.name} is not running there."
    return error("cluster-down", [fleet.inventory.head], message, "Run `raybootstrap up`.")
