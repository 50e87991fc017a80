"""Starts and removes the containers of `image`. The engines are asked on the bare hosts."""

from collections.abc import Collection, Iterable
from typing import cast

from raybootstrap.core.findings import Failure, Finding
from raybootstrap.model.containers import ContainerHost, Engine
from raybootstrap.model.events import Emit, Progress
from raybootstrap.model.facts import HostFacts, Limits
from raybootstrap.model.results import PlanResult
from raybootstrap.onhost.containers import lifecycle, survey
from raybootstrap.onhost.containers.record import ContainerRecord
from raybootstrap.onhost.rpc.hosts import Outcomes
from raybootstrap.planning import containers
from raybootstrap.planning.containers import ContainerPlanner
from raybootstrap.transport import bootstrap
from raybootstrap.transport.fleet import Fleet


def look_outside(fleet: Fleet, hosts: dict[str, HostFacts], just_started: Collection[str]) -> list[Finding]:
    """Adds the bare host's facts for each host that needs a new container. Takes out those that do not answer."""
    reasons = containers.reasons_to_start(fleet.inventory, hosts)
    outcomes = survey_bare_hosts(fleet, [name for name in reasons if name not in just_started])
    for name in outcomes.failures:
        del hosts[name]
    for name, bare in outcomes.values.items():
        has_more_gpus = len(bare.gpu_report.parse()[0]) > len(hosts[name].gpu_report.parse()[0])
        if reasons[name] != containers.LOST_GPUS or has_more_gpus:
            unknown = {"pythons": (), "runtime": None, "ray_overlay": None, "limits": Limits()}
            hosts[name] = hosts[name].model_copy(
                update={**unknown, "container_host": bare, "gpu_report": bare.gpu_report}
            )
        elif own := hosts[name].own_container:
            # The host has lost them too, and the usual checks say why.
            hosts[name] = hosts[name].model_copy(update={"own_container": own.model_copy(update={"gpus": 0})})
    return outcomes.findings


def survey_bare_hosts(fleet: Fleet, names: Iterable[str]) -> Outcomes[ContainerHost]:
    mounts = [mount.partition(":")[0] for mount in fleet.inventory.image.mounts] if fleet.inventory.image else []
    kinds = containers.allowed_engines(fleet.inventory)

    def ask(name: str) -> ContainerHost:
        log_in = not fleet.bare.own_python(fleet.hosts[name])
        facts = fleet.bare.call(name, survey.gather, log_in=log_in, mounts=mounts, kinds=kinds)
        return ContainerHost.model_validate(facts)

    return fleet.each(names, ask)


def start(fleet: Fleet, planned: PlanResult, image_id: str, emit: Emit) -> None:
    """Gives each host that needs one a new container, and enters it."""
    inventory, planner = fleet.inventory, ContainerPlanner(fleet.inventory, planned.facts)
    temp_dir = inventory.ray.temp_dir or "/tmp"

    def start_on(name: str) -> None:
        assert inventory.image
        host, commands = planner.bare[name], cast(lifecycle.Commands, planner.commands(name, image_id).model_dump())
        kept = ContainerRecord(
            fingerprint=containers.fingerprint(inventory, name),
            source=inventory.image.source,
            image_id=image_id,
            engine=planner.kind,
            gpus=planner.gpus_of(name),
            devices=list(host.devices),
            libraries=list(host.libraries),
            remove="",
        )
        python_test = bootstrap.python_test(fleet.hosts[name])
        emit(Progress(name, "starting its container"))
        try:
            fleet.bare.call(
                name, lifecycle.start, commands=commands, kept=kept, python_test=python_test, temp_dir=temp_dir
            )
        except Failure:
            emit(Progress(name, "its container did not start", False))
            raise
        finally:
            fleet.logins.forget(name)
        emit(Progress(name, "container started", True))

    fleet.each(planner.bare, start_on).or_raise()


def remove(fleet: Fleet, names: Iterable[str]) -> Outcomes[None]:
    def remove_on(name: str) -> None:
        fleet.bare.call(name, lifecycle.remove, only_by_name=not fleet.was_listed(name))
        if fleet.inventory.image:
            fleet.logins.forget(name)

    return fleet.each_listed_first(names, remove_on)


def as_sent(engine: Engine) -> survey.Engine:
    return cast(survey.Engine, engine.model_dump())
