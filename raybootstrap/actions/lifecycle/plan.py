"""`plan`: observe the hosts, then decide."""

import secrets
from collections.abc import Collection, Sequence

from raybootstrap.actions.lifecycle.survey import observe
from raybootstrap.model.events import Emit
from raybootstrap.model.results import PlanResult
from raybootstrap.planning.plan import make_plan
from raybootstrap.sources.saved_facts import Observation
from raybootstrap.transport.fleet import Fleet


def plan(
    fleet: Fleet, emit: Emit, taken_ports: Sequence[tuple[str, int]] = (), new_containers: Collection[str] = ()
) -> PlanResult:
    """Probes the hosts and makes a plan.

    `taken_ports` has the (host, port) pairs that Ray failed to bind. They count as used, whatever the probe sees.
    """
    observation = observe(fleet, emit, new_containers)
    hosts = observation.survey.hosts
    for name, port in (taken for taken in taken_ports if taken[0] in hosts):
        hosts[name] = hosts[name].model_copy(update={"used_ports": hosts[name].used_ports | {port}})
    return decide(observation)


def decide(observation: Observation) -> PlanResult:
    return make_plan(*observation, new_instance=secrets.token_hex(4))
