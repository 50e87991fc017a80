"""Facts and dials of made-up clusters."""

from ipaddress import IPv4Address, IPv4Interface

from raybootstrap.core.routes import Dial
from raybootstrap.model.facts import Folder, HostFacts, Nic, Python, Survey
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.nvidia_smi import CommandResult, GpuReport
from raybootstrap.planning.candidates import Site
from raybootstrap.planning.network import Chooser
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


def plan_of(hosts, *rest, **keys):
    return make_plan(*observation_of(hosts, *rest, **keys), "0123abcd")


def observation_of(hosts, measured=None, blocked=lambda route: False, host_keys=None, nccl=None, clocks=None, **keys):
    """Hosts reach each other wherever they share a subnet."""
    by_name = {host.hostname: host for host in hosts}
    entries = tuple(Host(name=name, hostname=name, **(host_keys or {})) for name in by_name)
    inventory = Inventory(name="lab", hosts=entries, head=hosts[0].hostname, **keys)

    own = {name: [IPv4Interface(text) for one in host.nics for text in one.addresses] for name, host in by_name.items()}

    def dial(route):
        address = IPv4Address(route.address)
        source = next((str(one.ip) for one in own[route.source] if address in one.network), None)
        if blocked(route) or not source:
            return Dial("dropped" if source else "unroutable")
        return Dial("ok", source, clock_ahead=(clocks or {}).get(route.target, 0) - (clocks or {}).get(route.source, 0))

    site = Site(inventory, by_name)
    survey = Survey(by_name, {route: dial(route) for route in site.star()}, {}, nccl or {})
    survey.measured_mbit.update(
        {route: measured[route.address] for route in Chooser(site, survey).routes_to_measure() if measured}
    )
    while routes := Chooser(site, survey).routes_to_dial():
        survey.dials.update({route: dial(route) for route in routes})
    return inventory, survey, []


def blamed(result):
    return {finding.code: list(finding.hosts) for finding in result.findings if finding.severity != "info"}


def eight_gpus(count=8, name="NVIDIA H100 80GB HBM3", driver="590.48.01", **answers):
    """`answers` are the report's other fields; text stands for what a query printed."""
    rows = [f"{n}, GPU-{n}, {name}, 00000000:{0x1A + n:02X}:00.0, {driver}, 81559, 0, Disabled" for n in range(count)]
    answers = {"gpus": "\n".join(rows), **answers}
    return GpuReport(
        **{key: CommandResult(status=0, stdout=v) if isinstance(v, str) else v for key, v in answers.items()}
    )


def nccl_saying(*versions, nic="ens5"):
    line = f"h:1:1 [0] NCCL INFO Bootstrap: Using {nic}:10.78.0.1<0>"
    answers = (CommandResult(status=0, stdout=f"version code {version}\n", stderr=line) for version in versions)
    return {f"gpu{number:02}": answer for number, answer in enumerate(answers, 1)}
