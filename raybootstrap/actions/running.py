"""The running cluster, as its head knows it."""

from typing import NamedTuple

from raybootstrap.model.facts import Node
from raybootstrap.model.findings import Failure, Finding, error
from raybootstrap.model.plan import Member
from raybootstrap.transport.fleet import Fleet


class Running(NamedTuple):
    members: list[Member]
    alive: set[str]


def look(fleet: Fleet) -> Running:
    view = fleet.ask_head("ray_api.view")
    node = view["node"] and Node.model_validate(view["node"])
    if not node or not node.running or not node.is_head:
        raise Failure(not_up(fleet))
    members = [member for member in node.members if member.name in fleet.hosts]
    return Running(members, {alive["name"] for alive in view["alive"]})


def find_head(fleet: Fleet) -> None:
    """Where hosts come and go, keeps the head that the cluster already has."""
    inventory = fleet.inventory
    for asked in ([inventory.head], inventory.names):
        answers = fleet.each(asked, lambda name: fleet.call(name, "node_state.known_head")).values.values()
        known = [answer for answer in answers if answer and answer["head"] in fleet.hosts]
        if best := max(known, key=lambda answer: (answer["is_live"], answer["since"]), default=None):
            fleet.inventory = inventory.model_copy(update={"head": best["head"]})
            if best["is_live"]:
                return


def not_up(fleet: Fleet) -> Finding:
    message = f"Ray's head for cluster {fleet.inventory.name} is not running there."
    return error("cluster-down", [fleet.inventory.head], message, "Run `raybootstrap up`.")
