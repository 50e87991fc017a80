"""From an inventory and a survey of its hosts to a plan, or to the reasons why there is none."""

import hashlib
import json
from collections.abc import Iterator

from raybootstrap.checks import containers, nccl, ray_daemons, rdma_paths
from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.checks.hosts import check_hosts, machines_are_distinct
from raybootstrap.checks.variables import interface_overrides
from raybootstrap.core.findings import Failure, Finding, has_errors, info, merged, overridden
from raybootstrap.model import ifname
from raybootstrap.model.facts import Survey
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.plan import HostPlan, Member, Plan
from raybootstrap.model.rdma_paths import PathCounts
from raybootstrap.model.results import PlanResult
from raybootstrap.planning import changes, environment, identity, network_findings, paths, runtime, storage
from raybootstrap.planning.candidates import Site
from raybootstrap.planning.containers import ContainerPlanner, image_in_use
from raybootstrap.planning.encryption import Encryption
from raybootstrap.planning.network import Chooser
from raybootstrap.planning.ports import plan_ports
from raybootstrap.planning.ray_command import ray_start
from raybootstrap.planning.rdma import rdma_variables


def make_plan(inventory: Inventory, survey: Survey, troubles: list[Finding], new_instance: str) -> PlanResult:
    """Turns a survey of the hosts into findings and, if no error stands in the way, a plan.

    `troubles` are those met while surveying. `new_instance` names the run if the head is to be started.
    """
    cluster, plan = ClusterFacts(inventory, survey), None
    new_containers = ContainerPlanner(inventory, survey.hosts)
    # What a container will have is checked once it runs.
    checks = (
        [*new_containers.findings(), *machines_are_distinct(cluster)] if new_containers.bare else check_hosts(cluster)
    )
    findings = [*inventory.findings, *troubles, *checks, *identity.other_clusters(survey.hosts)]
    findings += rdma_paths.findings(cluster)
    # A host that dropped out midway leaves the dials incomplete, and one that is listed twice can't dial itself.
    dials_are_whole = not any(finding.hosts[0] in survey.hosts for finding in troubles if finding.hosts)
    reached = inventory.only(survey.hosts)
    if reached and dials_are_whole and not any(finding.code == "duplicate-host" for finding in findings):
        try:
            planner = _Planner(cluster, Site(reached, survey.hosts))
            findings += planner.findings()
            if not has_errors(overridden(findings, inventory.ignore)):
                plan = planner.plan(new_instance)
                findings += changes.findings(plan, survey)
                for name in (host.name for host in plan.hosts if host.action == "keep"):
                    findings += ray_daemons.log_monitor_runs(name, survey.hosts[name].node)
        except Failure as failure:
            findings += failure.findings
    findings += containers.networks(
        cluster, is_cut_off=any(finding.code.startswith("network-") for finding in findings)
    )
    shown = merged(overridden(findings, inventory.ignore))
    return PlanResult(
        cluster=inventory.name,
        plan=plan,
        facts=survey.hosts,
        nccl_versions=cluster.nccl_versions,
        findings=shown,
        dropped=dict(survey.dropped),
        rdma_paths=PathCounts.of(survey.rdma_paths) if survey.rdma_paths else None,
    )


class _Planner:
    def __init__(self, cluster: ClusterFacts, site: Site) -> None:
        self._cluster, self._inventory, self._facts = cluster, site.inventory, site.hosts
        if missing := list(network_findings.missing_endpoints(site)):
            raise Failure(*missing)
        self._ports = plan_ports(self._inventory, self._facts)
        self._chooser = Chooser(site, cluster.survey)
        if not (choice := self._chooser.choose()):
            raise Failure(network_findings.nothing_works(self._chooser, self._ports))
        self._chosen, self._reason = choice
        self._encryption = Encryption.of(site, self._chosen)
        self._firewall = paths.firewall_rule(self._facts.values(), self._ports, self._chosen.subnets)
        self._common_ifname = environment.common_ifname(self._chosen.endpoints, self._facts)
        self._members = {host.name: self._member(host) for host in self._inventory.hosts}
        self._containers = ContainerPlanner(self._inventory, self._facts)
        self._addresses = [member.address for member in self._members.values()]

    def plan(self, new_instance: str) -> Plan:
        head = next(host for host in self._inventory.hosts if host.name == self._inventory.head)
        running = self._facts[head.name].node
        epoch = max((known.last.epoch for known in changes.known_heads(self._facts)), default=0)
        # A head that has been replaced meanwhile knows too little of the jobs.
        keeps_head = running and running.epoch >= epoch and self._host_plan(head, running.instance).action == "keep"
        instance = running.instance if running and keeps_head else new_instance
        hosts = tuple(self._host_plan(host, instance) for host in self._inventory.hosts)
        survey = self._cluster.survey
        removed = tuple(name for name, remains in survey.dropped.items() if remains and remains.node)
        stopped = {*removed, *(host.name for host in hosts if host.action == "restart")}
        return Plan(
            instance=instance,
            epoch=epoch if keeps_head else epoch + 1,
            hosts=hosts,
            removed=removed,
            kills_jobs=changes.jobs_at_stake(
                {**survey.hosts, **{k: v for k, v in survey.dropped.items() if v}}, stopped
            ),
            builds_runtime=runtime.to_build(self._facts),
            containers=self._containers.changes(),
            lays_ray=tuple(
                name for name, one in self._facts.items() if one.ray_overlay and not one.ray_overlay.is_laid
            ),
            image_id=image_in_use(self._inventory, self._facts),
            network=self._chooser.describe(self._chosen, self._reason),
            encrypted=self._encryption.is_on,
            firewall=self._firewall if len(self._members) > 1 else None,
            ports=self._ports,
            dashboard_host=self._inventory.ray.dashboard_host,
            shared_folders=storage.shared_folders(self._facts),
        )

    def findings(self) -> Iterator[Finding]:
        chooser, chosen = self._chooser, self._chosen
        yield from network_findings.costs(chooser, chosen, self._ports)
        yield from self._encryption.findings(chosen)
        yield from paths.planned_ports_are_open(chooser, self._firewall)
        yield from paths.large_packets_pass(chooser, chosen)
        yield from paths.links_are_alike(chosen, self._cluster.training)
        yield from paths.clocks_agree(chooser)
        yield from nccl.picks_the_planned_nic(
            self._cluster, {name: member.interface for name, member in self._members.items()}
        )
        if not self._common_ifname:
            message = f"No one {ifname.VARIABLE} selects just the chosen NIC on every host, so each gets its own."
            remedy = "vLLM and DeepSpeed's launcher copy one host's value to the rest; with those, rename the NICs."
            yield info("per-host-interface", [], message, remedy)
        for host in self._inventory.hosts if self._chooser.site.workers else ():
            member = self._members[host.name]
            yield from interface_overrides(host.name, host.env, self._facts[host.name].nics, member.interface)

    def _member(self, host: Host) -> Member:
        endpoint, gpus = self._chosen.endpoints[host.name], self._cluster.gpus.get(host.name, [])
        place = {"interface": endpoint.nic.name, "address": endpoint.address, "subnet": endpoint.subnet}
        fabric = self._cluster.fabrics.get(host.name)
        return Member(
            name=host.name,
            gpus=tuple(gpus),
            fabric=fabric.kind if fabric else None,
            speed_mbit=endpoint.nic.trusted_speed,
            fabric_mbit=round(fabric.line_gbit(gpus[0].name) * 1000) if fabric else None,
            **place,
        )

    def _host_plan(self, host: Host, instance: str) -> HostPlan:
        facts, member, endpoint = (self._facts[host.name], self._members[host.name], self._chosen.endpoints[host.name])
        python, head = facts.python or runtime.UNBUILT, self._members[self._inventory.head]
        temp_dir = storage.temp_dir(host.name, facts, instance)
        inherited = facts.env | host.env
        env = environment.network_variables(endpoint, self._common_ifname)
        env |= self._encryption.variables(temp_dir)
        env |= environment.ray_variables(facts, endpoint, self._ports, temp_dir) | host.env
        if facts.ray_overlay and "PYTHONPATH" in host.env:
            env["PYTHONPATH"] = f"{facts.ray_overlay.folder}:{host.env['PYTHONPATH']}"
        # The Python of a container is not known until it runs and has Ray.
        env |= environment.path_variables(python.path, inherited) if facts.python or facts.runtime else {}
        env |= facts.gpu_report.driver_variables(inherited | env)
        env |= environment.proxy_variables(inherited, self._addresses)
        env |= rdma_variables(self._cluster, host.name)
        ray = self._inventory.ray.model_copy(update={"num_cpus": host.cpus}) if host.cpus else self._inventory.ray
        command = ray_start(member, head, ray, self._ports, temp_dir)
        refreshable = tuple(name for name in environment.OF_THE_HOST_LIST if name in env and name not in host.env)
        # A login's PATH may differ from one session to the next, and that is no reason to restart.
        fixed = {name: value for name, value in env.items() if name not in (*refreshable, "PATH")} | host.env
        settings = [command, sorted(fixed.items()), host.setup, python.path, python.version, python.ray]
        fingerprint = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
        node = facts.node
        unchanged = node and node.fingerprint == fingerprint and changes.is_working(host.name, self._facts)
        unchanged = unchanged and not (facts.own_container and not self._inventory.image)
        return HostPlan(
            **dict(member),
            is_head=host.name == head.name,
            action="keep" if unchanged else "restart" if node else "start",
            python=python.path,
            temp_dir=temp_dir,
            command=command,
            user_args=ray.args,
            env=env,
            nccl_settings=environment.nccl_settings(host, facts, env),
            unset=environment.UNSET,
            refreshable=refreshable,
            fingerprint=fingerprint,
        )
