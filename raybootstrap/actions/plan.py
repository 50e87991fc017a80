"""`plan`: observe the hosts, then decide."""

import secrets

from raybootstrap.actions.survey import observe
from raybootstrap.model.events import Emit
from raybootstrap.model.results import PlanResult
from raybootstrap.planning.plan import make_plan
from raybootstrap.sources.saved_facts import Observation
from raybootstrap.transport.fleet import Fleet


def plan(fleet: Fleet, emit: Emit) -> PlanResult:
    return decide(observe(fleet, emit))


def decide(observation: Observation) -> PlanResult:
    return make_plan(*observation, new_instance=secrets.token_hex(4))
