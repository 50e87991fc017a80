"""Facts and dials of made-up clusters."""

from ipaddress import IPv4Interface

from raybootstrap.model.facts import Dial, Folder, HostFacts, Nic, Python, Survey
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.planning.candidates import Site
from raybootstrap.planning.plan import make_plan

LOOPBACK = Nic(name="lo", addresses=("127.0.0.1/8",), arp_type=772)
PYTHON = Python(path="/opt/env/bin/python", version="3.11.7", ray="2.61.0", torch="2.13.0", torch_cuda="13.0")


def nic(name, address, speed=None, **more):
    return Nic(name=name, addresses=(address,), speed_mbit=speed, mtu=1500, **more)


def facts(number, *nics, **more):
    usual = {
        "hostname": f"gpu{number:02}",
        "boot_id": f"boot{number}",
        "pythons": (PYTHON,),
        "temp_folders": (Folder(path="/tmp", filesystem="ext4", free_bytes=1 << 40),),
        "nics": (LOOPBACK, *(nics or [nic("ens5", f"10.78.0.{number}/24", 100_000)])),
    }
    return HostFacts(**(usual | more))


def plan_of(hosts, measured=None, blocked=lambda route: False, host_keys=None, **keys):
    """Hosts reach each other wherever they share a subnet."""
    by_name = {host.hostname: host for host in hosts}
    entries = tuple(Host(name=name, hostname=name, **(host_keys or {})) for name in by_name)
    inventory = Inventory(name="lab", hosts=entries, head=hosts[0].hostname, **keys)

    def dial(route):
        own = [IPv4Interface(address) for one in by_name[route.source].nics for address in one.addresses]
        source = next((str(one.ip) for one in own if IPv4Interface(route.address).ip in one.network), None)
        return Dial("dropped") if blocked(route) else Dial("ok", source) if source else Dial("unroutable")

    site = Site(inventory, by_name)
    dials = {route: dial(route) for route in site.star()}
    for candidate in site.candidates(dials):
        dials |= {} if candidate.faults else {route: dial(route) for route in site.mesh(candidate)}
    speeds = {route: measured[route.address] for route in dials if route.address in (measured or {})}
    return make_plan(inventory, Survey(by_name, dials, speeds), [], "0123abcd")


def blamed(result):
    return {finding.code: list(finding.hosts) for finding in result.findings if finding.severity != "info"}
