import pytest

from raybootstrap.model import ifname
from raybootstrap.model.facts import Folder, Node, Python
from raybootstrap.model.inventory_file import RaySettings
from raybootstrap.model.rdma import RdmaPort
from raybootstrap.planning.storage import shared_folders
from tests.unit.clusters import PYTHON, blamed, facts, nic, plan_of


def two_networks(number, **more):
    return facts(
        number, nic("eno1", f"10.77.0.{number}/24", 1000), nic("ens5", f"10.78.0.{number}/24", 100_000), **more
    )


def interfaces(result):
    return [host.interface for host in result.plan.hosts]


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [
        ("eth1", "eth1 eth10"),
        ("=eth1", "eth1"),
        ("=ib0,eth1", "eth1 ib0"),
        ("^eth,lo", "ib0"),
        ("^=eth1", "lo eth10 ib0"),
        ("=eth1,=ib0", "eth1"),
        ("eth2, ib0", ""),
    ],
)
def test_nccls_matching_rules(setting, chosen):
    assert [name for name in ("lo", "eth1", "eth10", "ib0") if ifname.selects(setting, name)] == chosen.split()


def test_the_shell_beats_nccls_files_and_the_first_definition_wins():
    files = {"/home/me/.nccl.conf": "A=1\nA=2\n#B=0", "/etc/nccl.conf": "A=3\nB==eth0\nC=4"}
    assert ifname.site_settings(facts(1, env={"C": "5"}, nccl_files=files)) == {
        "A": ("1", "/home/me/.nccl.conf"),
        "B": ("=eth0", "/etc/nccl.conf"),
        "C": ("5", "the login shell"),
    }


@pytest.mark.parametrize(("state", "chosen"), [("4: ACTIVE", "eno1"), ("1: DOWN", "ib0")])
def test_ethernet_beats_ipoib_only_when_rdma_carries_the_data(state, chosen):
    ports = (RdmaPort(device="mlx5_0", port="1", state=state),)
    hosts = [
        facts(
            n,
            nic("ib0", f"10.9.0.{n}/24", 400_000, arp_type=32),
            nic("eno1", f"10.7.0.{n}/24", 25_000),
            rdma_ports=ports,
        )
        for n in (1, 2)
    ]
    assert interfaces(plan_of(hosts)) == [chosen] * 2


def test_a_vpns_reported_speed_is_not_believed():
    hosts = [
        facts(n, nic("tun0", f"10.8.0.{n}/24", 10_000, kind="tun"), nic("eno1", f"10.7.0.{n}/24", 1000)) for n in (1, 2)
    ]
    assert interfaces(plan_of(hosts, measured={"10.8.0.1": 90, "10.7.0.1": 940})) == ["eno1"] * 2


def test_a_host_that_fails_with_all_its_peers_is_blamed_alone():
    def blocked(route):
        return "gpu04" in route[:2] and "gpu01" not in route[:2] and route.address.startswith("10.78")

    result = plan_of([two_networks(n) for n in range(1, 7)], blocked=blocked)
    assert blamed(result) == {"slower-network": ["gpu04"]} and set(interfaces(result)) == {"eno1"}


@pytest.mark.parametrize("lacking", [1, 3])
def test_a_host_without_the_fast_nic_is_named(lacking):
    hosts = [facts(n, nic("eno1", f"10.77.0.{n}/24", 1000)) if n == lacking else two_networks(n) for n in (1, 2, 3, 4)]
    assert blamed(plan_of(hosts)) == {"slower-network": [f"gpu0{lacking}"]}


def test_a_head_that_nobody_reaches_is_the_one_blamed():
    hosts = [facts(n, nic("docker0", "172.17.0.1/16"), nic("ens5", f"10.78.0.{n}/24")) for n in (1, 2, 3)]
    assert blamed(plan_of(hosts, blocked=lambda route: route.target == "gpu01")) == {"network-unreachable": ["gpu01"]}


def test_the_inventorys_own_nccl_setting_picks_the_network_and_is_kept():
    result = plan_of([two_networks(1), two_networks(2)], host_keys={"env": {"NCCL_SOCKET_IFNAME": "eno"}})
    assert (result.plan.head.env["NCCL_SOCKET_IFNAME"], result.plan.head.env["GLOO_SOCKET_IFNAME"]) == ("eno", "eno1")
    assert not result.findings


def test_a_vague_site_setting_is_narrowed_without_a_warning():
    result = plan_of([two_networks(n, nccl_files={"/etc/nccl.conf": "NCCL_SOCKET_IFNAME=^docker0,lo"}) for n in (1, 2)])
    assert result.plan.head.env["NCCL_SOCKET_IFNAME"] == "=ens5" and not result.findings


@pytest.mark.parametrize(
    ("change", "code", "severity"),
    [
        ({"version": "3.11.9"}, "python-version-mismatch", "error"),
        ({"ray": "2.61.1"}, "ray-version-mismatch", "error"),
        ({"torch": "2.13.1"}, "torch-version-mismatch", "warning"),
        ({"missing_ray_extras": ("aiohttp",)}, "ray-incomplete", "error"),
    ],
)
def test_the_odd_host_is_named_even_if_it_is_the_head(change, code, severity):
    [finding] = plan_of([facts(1, pythons=(PYTHON.model_copy(update=change),)), facts(2), facts(3)]).findings
    assert (finding.code, finding.severity, finding.hosts) == (code, severity, ("gpu01",))


def test_several_pythons_with_ray_are_not_guessed_between():
    pythons = (Python(path="/usr/bin/python3"), PYTHON, PYTHON.model_copy(update={"path": "/opt/b/bin/python"}))
    assert blamed(plan_of([facts(1, pythons=pythons)])) == {"python-ambiguous": ["gpu01"]}


def test_ports_are_distinct_and_avoid_those_in_use():
    ports = plan_of([facts(1, used_ports={6379, 8265, 8266}), facts(2, used_ports={20001, 22008})]).plan.ports
    assert (ports.gcs, ports.dashboard, ports.node_manager) == (6380, 8267, 24000)
    assert len(set(ports.model_dump().values())) == len(ports.model_dump()) and ports.last_worker < 32768


def test_a_fixed_port_that_is_taken_is_an_error():
    assert blamed(plan_of([facts(1, used_ports={7000})], ray=RaySettings(port=7000))) == {"port-in-use": ["gpu01"]}


def test_only_what_changed_is_restarted():
    first = plan_of([facts(1), facts(2)]).plan

    def running(number, **changes):
        planned = first.hosts[number - 1]
        record = {"instance": first.instance, "ports": first.ports, "members": (), "running": True, "processes": 9}
        return facts(number, node=Node(**{**dict(planned), **record, **changes}), used_ports={6379, 20000})

    def actions(*hosts):
        return [host.action for host in plan_of(hosts).plan.hosts]

    assert actions(running(1), running(2), facts(3)) == ["keep", "keep", "start"]
    assert actions(running(1), running(2, running=False)) == ["keep", "restart"]


def test_rays_temp_folder_is_local_writable_and_short():
    folders = [
        Folder(path="/tmp", filesystem="nfs4", free_bytes=1 << 40),
        Folder(path="/var/tmp", filesystem="ext4", writable=False),
        Folder(path="/" + "long" * 8, filesystem="ext4", free_bytes=1 << 40),
        Folder(path="/scratch", filesystem="xfs"),
    ]
    assert plan_of([facts(1, temp_folders=folders)]).plan.head.temp_dir.startswith("/scratch/rb-")
    assert blamed(plan_of([facts(1, temp_folders=folders[:3])])) == {"temp-dir-unusable": ["gpu01"]}


def test_shared_folders_are_told_from_lookalikes():
    def host(number):
        served = (
            {"filesystem": "ext4", "source": "/dev/sdb"} if number == 1 else {"filesystem": "nfs4", "source": "a:/d"}
        )
        return facts(
            number,
            folders=[
                Folder(path="/home/me", filesystem="ext4", source="/dev/sda", device=1, inode=7),
                Folder(path="/fsx", filesystem="lustre", source="10.0.0.9@tcp:/x", inode=1),
                Folder(path="/data", inode=2, **served),
                Folder(path="/own", filesystem="nfs", source=f"filer:/{number}", inode=2),
                Folder(path="/sets", filesystem="nfs", source="filer:/sets", inode=2, writable=False),
            ],
        )

    assert shared_folders({f"gpu{n}": host(n) for n in (1, 2, 3)}) == ("/fsx", "/data")
