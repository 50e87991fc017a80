"""Runs every check on the facts of a set of hosts."""

from collections.abc import Iterator, Mapping

from raybootstrap.checks import gpus, software, variables
from raybootstrap.checks.compare import grouped
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.findings import Finding, error
from raybootstrap.model.inventory import Inventory


def machines_are_distinct(hosts: Mapping[str, HostFacts]) -> Iterator[Finding]:
    # Containers on one machine share a boot id, and clones a hostname; neither shares its addresses too.
    identities = {name: (facts.boot_id, facts.hostname, facts.nics) for name, facts in hosts.items()}
    for first, *others in grouped(identities).values():
        if others:
            yield error("duplicate-host", others, f"It is the same machine as {first}.", "List it only once.")


EACH_HOST = (
    software.shell_works,
    software.has_ray,
    gpus.driver_works,
    gpus.count_is_expected,
    gpus.mig_is_off,
    variables.host_variables,
)
ACROSS_HOSTS = (machines_are_distinct, software.versions_agree)


def check_hosts(inventory: Inventory, hosts: Mapping[str, HostFacts]) -> Iterator[Finding]:
    for check in EACH_HOST:
        for host in inventory.hosts:
            if host.name in hosts:
                yield from check(host, hosts[host.name])
    for comparison in ACROSS_HOSTS:
        yield from comparison(hosts)
