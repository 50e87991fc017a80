"""`plan`: observe the hosts, then decide."""

import secrets
from typing import Any

from raybootstrap.model.events import Emit, Progress
from raybootstrap.model.facts import Dial, HostFacts, Route, Survey
from raybootstrap.model.findings import Failure
from raybootstrap.model.results import PlanResult
from raybootstrap.planning.candidates import Site
from raybootstrap.planning.network import Chooser
from raybootstrap.planning.plan import make_plan
from raybootstrap.transport.fleet import Fleet

PROBE_SECONDS = 70


def plan(fleet: Fleet, emit: Emit) -> PlanResult:
    probed = fleet.each(fleet.hosts, lambda name: _probe(fleet, name, emit))
    survey, troubles = Survey(probed.values, {}, {}), probed.findings
    if not troubles and len(fleet.hosts) > 1:
        try:
            _test_networks(fleet, survey)
        except Failure as failure:
            troubles += failure.findings
    return make_plan(fleet.inventory, survey, troubles, secrets.token_hex(4))


def _probe(fleet: Fleet, name: str, emit: Emit) -> HostFacts:
    host = fleet.hosts[name]
    emit(Progress(name, "probing"))
    wanted = {"python": host.python, "setup": host.setup, "temp_dir": fleet.inventory.ray.temp_dir}
    how = {"own_python": fleet.own_python(host), "listen": len(fleet.hosts) > 1}
    try:
        facts = HostFacts.model_validate(fleet.call(name, "probe.gather", PROBE_SECONDS, **wanted, **how))
    except Failure:
        emit(Progress(name, "could not be probed", False))
        raise
    emit(Progress(name, "probed", True))
    return facts


def _test_networks(fleet: Fleet, survey: Survey) -> None:
    """Dials around the head, measures if need be, then dials every pair on the best network until one holds."""
    site = Site(fleet.inventory, survey.hosts)
    _dial(fleet, survey, site.star())
    # One at a time, since they share the head's links.
    for route in Chooser(site, survey).routes_to_measure():
        survey.measured_mbit[route] = fleet.call(route.source, "dial.measure", target=_target(survey, route))
    while choice := Chooser(site, survey).choose():
        untested = [route for route in site.mesh(choice[0]) if route not in survey.dials]
        if not untested:
            break
        _dial(fleet, survey, untested)


def _dial(fleet: Fleet, survey: Survey, routes: list[Route]) -> None:
    by_source: dict[str, list[Route]] = {}
    for route in routes:
        by_source.setdefault(route.source, []).append(route)

    def greet(source: str) -> Any:
        return fleet.call(source, "dial.greet", targets=[_target(survey, route) for route in by_source[source]])

    for source, answers in fleet.each(by_source, greet).or_raise().items():
        survey.dials.update(zip(by_source[source], (Dial(**answer) for answer in answers), strict=True))


def _target(survey: Survey, route: Route) -> dict[str, Any]:
    listener = survey.hosts[route.target].listener
    assert listener
    return {"address": route.address, **dict(listener)}
