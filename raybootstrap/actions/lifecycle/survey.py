"""Observes the hosts: each by itself, then the paths between them, what NCCL makes of the choice, and RDMA."""

from collections.abc import Callable, Collection, Iterable, Mapping

from raybootstrap.actions.lifecycle import containers
from raybootstrap.actions.lifecycle.rdma_test import run_rdma_test
from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure
from raybootstrap.core.routes import Route
from raybootstrap.model.events import Emit, Note, Progress
from raybootstrap.model.facts import ExistingNodeState, HostFacts, Survey
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.nvidia_smi import CommandResult
from raybootstrap.onhost import probe
from raybootstrap.onhost.facts import nccl
from raybootstrap.onhost.network import dial, listener, reachability
from raybootstrap.onhost.rpc.hosts import Outcomes
from raybootstrap.planning import changes, environment, paths
from raybootstrap.planning.candidates import Candidate, Site
from raybootstrap.planning.network import Chooser
from raybootstrap.planning.ports import plan_ports
from raybootstrap.sources import wheelhouse
from raybootstrap.sources.saved_facts import Observation
from raybootstrap.transport.fleet import Fleet


def observe(fleet: Fleet, emit: Emit, new_containers: Collection[str] = ()) -> Observation:
    """`new_containers` has the hosts whose container was just started, and is not to be replaced again."""
    fleet.connect_early()
    spec = wheelhouse.spec_of(fleet.inventory.runtime) if fleet.inventory.runtime else None
    probed = fleet.each(fleet.hosts, lambda name: _probe(fleet, name, spec, emit))
    fleet.use(changes.with_live_head(fleet.inventory, probed.values))
    survey, problems = Survey(probed.values, {}, {}, {}, dropped(fleet, probed.values)), probed.findings
    problems += containers.look_outside(fleet, survey.hosts, new_containers)
    # The hosts that answered are tested all the same, so that one run reports everything.
    if reached := fleet.inventory.only(survey.hosts):
        emit(Note("Testing the network", passing=True))
        try:
            _NetworkTests(fleet, reached, survey).run()
            if not any(facts.container_host for facts in survey.hosts.values()):
                survey = survey._replace(rdma_paths=run_rdma_test(fleet, ClusterFacts(reached, survey)))
        except Failure as failure:
            problems += failure.findings
    return Observation(fleet.inventory, survey, problems)


def existing_state(fleet: Fleet, names: Iterable[str]) -> Outcomes[ExistingNodeState]:
    """Asks each host what an earlier `up` has left there."""
    return fleet.each(names, lambda name: ExistingNodeState.model_validate(fleet.call(name, probe.remains)))


def dropped(fleet: Fleet, listed: Mapping[str, ExistingNodeState]) -> dict[str, ExistingNodeState | None]:
    """Returns the state of each member that is no longer in the inventory, or None if it does not answer.

    A node that has another name belongs to another host at the same address, and is ignored.
    """
    hosts = changes.no_longer_listed(fleet.hosts, listed)
    states = existing_state(fleet, fleet.add_unlisted(hosts)).values
    own = {
        name: state if state.node and state.node.name == name else ExistingNodeState() for name, state in states.items()
    }
    return {host.name: own.get(host.name) for host in hosts}


def _probe(fleet: Fleet, name: str, spec: str | None, emit: Emit) -> HostFacts:
    host = fleet.hosts[name]
    emit(Progress(name, "probing"))
    try:
        facts = fleet.call(
            name,
            probe.gather,
            python=host.python,
            setup=host.setup,
            temp_dir=fleet.inventory.ray.temp_dir,
            own_python=fleet.own_python(host),
            listen=len(fleet.hosts) > 1,
            runtime=spec,
            is_entered=bool(host.enter),
            has_image=bool(fleet.inventory.image),
        )
    except Failure as failure:
        emit(Progress(name, failure.findings[0].message.partition("\n")[0], False))
        raise
    emit(Progress(name, "probed", True))
    return HostFacts.model_validate(facts)


class _NetworkTests:
    """Tests the routes between hosts and the planned ports, and asks NCCL which interface it would use."""

    def __init__(self, fleet: Fleet, inventory: Inventory, survey: Survey) -> None:
        self._fleet, self._survey = fleet, survey
        self._site = Site(inventory, survey.hosts)

    def run(self) -> None:
        self._dial(self._site.star())
        # One at a time, since they share the head's links.
        for route in Chooser(self._site, self._survey).routes_to_measure():
            self._survey.measured_mbit[route] = self._fleet.call(route.source, dial.measure, target=self._target(route))
        while routes := (chooser := Chooser(self._site, self._survey)).routes_to_dial():
            self._dial(routes)
        chosen = choice[0] if (choice := chooser.choose()) else None
        if chosen and self._site.workers:
            self._dial_planned_ports(chosen)
        self._fleet.each(self._survey.hosts, self._finisher(chosen)).or_raise()

    def _dial_planned_ports(self, chosen: Candidate) -> None:
        site, ports = self._site, None
        with ignoring(Failure, because="planning says so if there are no ports to be had"):
            ports = plan_ports(site.inventory, site.hosts)
        if not ports:
            return

        def hold(name: str) -> list[int]:
            node = site.hosts[name].node
            # A running Ray hands its ports out as it goes, and is not to be raced for them.
            wanted = [] if node and node.processes else paths.ports_to_test(site, ports, name)
            return self._fleet.call(name, listener.hold_ports, ports=wanted)

        self._dial(paths.port_routes(site, chosen, self._fleet.each(site.hosts, hold).or_raise(), ports.gcs))

    def _finisher(self, chosen: Candidate | None) -> Callable[[str], None]:
        common = environment.common_ifname(chosen.endpoints, self._site.hosts) if chosen else None

        def finish(name: str) -> None:
            if (python := self._site.hosts[name].python) and python.nccl_library:
                env = environment.network_variables(chosen.endpoints[name], common) if chosen else {}
                answer = self._fleet.call(
                    name, nccl.ask, library=python.nccl_library, env=env | self._fleet.hosts[name].env
                )
                self._survey.nccl[name] = CommandResult.model_validate(answer)
            else:
                self._fleet.call(name, listener.close_ports)

        return finish

    def _dial(self, routes: list[Route]) -> None:
        targets = {route: self._target(route) for route in routes}
        for dials in reachability.dial_routes(self._fleet, targets).or_raise().values():
            self._survey.dials.update(dials)

    def _target(self, route: Route) -> dial.Target:
        # Who answers there, and the path's MTU, are known by then from an ephemeral port.
        if route.port:
            return dial.bare(route.address, route.port)
        known = self._survey.hosts[route.target].listener
        assert known
        return dial.Target(address=route.address, port=known.port, key=known.key)
