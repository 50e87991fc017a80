"""Runs every check that needs no plan. To add one, write a function and list it here."""

from collections.abc import Iterator

from raybootstrap.checks import containers, gpu_health, gpus, nccl, rdma, roce, software, system, variables
from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.compare import grouped
from raybootstrap.core.findings import Finding, error
from raybootstrap.core.jobs.placement import namesakes


def machines_are_distinct(cluster: ClusterFacts) -> Iterator[Finding]:
    # Containers on one machine share a boot id, and clones a hostname; neither shares its addresses too.
    identities = {name: (facts.boot_id, facts.hostname, facts.nics) for name, facts in cluster.facts.items()}
    for first, *others in grouped(identities).values():
        if others:
            yield error("duplicate-host", others, f"It is the same machine as {first}.", "List it only once.")


def hostnames_differ(cluster: ClusterFacts) -> Iterator[Finding]:
    machines = grouped({name: (facts.boot_id, facts.hostname, facts.nics) for name, facts in cluster.facts.items()})
    yield from namesakes({first: hostname for (_, hostname, _), (first, *_) in machines.items()}, "info")


EACH_HOST = (
    software.shell_works,
    containers.container_lasts,
    software.has_ray,
    software.ray_is_tested,
    gpus.driver_works,
    gpus.count_is_expected,
    variables.host_variables,
    system.limits_suffice,
    system.shared_memory_suffices,
    system.disks_have_room,
    system.mounts_answer,
    system.work_survives_logout,
)
ACROSS_HOSTS = (
    machines_are_distinct,
    hostnames_differ,
    containers.containers_have_what_their_hosts_have,
    software.versions_agree,
    gpu_health.gpus_are_fit,
    gpu_health.gpus_are_free,
    gpu_health.drivers_agree,
    gpu_health.driver_suits_torch,
    gpu_health.counts_agree,
    nccl.versions_agree,
    nccl.settings_agree,
    rdma.every_host_has_the_fabric,
    rdma.ports_are_alike,
    rdma.devices_can_be_opened,
    rdma.settings_fit_the_ports,
    rdma.nvswitch_ports_are_left_out,
    rdma.ports_can_be_told_apart,
    roce.ports_have_addresses,
    roce.gid_index_fits,
    rdma.memory_can_be_locked,
    rdma.efa_has_its_plugin,
)


def check_hosts(cluster: ClusterFacts) -> Iterator[Finding]:
    for check in EACH_HOST:
        for name, host in cluster.hosts.items():
            yield from check(host, cluster.facts[name])
    for comparison in ACROSS_HOSTS:
        yield from comparison(cluster)
