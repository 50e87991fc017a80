"""Faults that `plan` must find before Ray starts, staged on real hosts."""

import pytest

from tests.bed import sysfs
from tests.bed.machine import HOME
from tests.bed.site import blame, eventually

FAST = "10.78.0.0/24"


def plan(site, *options, expect=0, **keys):
    return site.json("plan", site.inventory(**keys), *options, expect=expect)


def words(report, code):
    return next(f"{one['message']} {one['remedy']}" for one in report["findings"] if one["code"] == code)


def firewall(host, *rules):
    host.sh(f"nft 'table inet wall {{ chain in {{ type filter hook input priority 0; {'; '.join(rules)}; }}; }}'")


@pytest.fixture
def four(site):
    for _ in range(4):
        site.add_host()
    return site


@pytest.mark.parametrize(("verdict", "said"), [("drop", "got no answer"), ("reject with tcp reset", "was refused")])
def test_a_firewall_that_allows_only_ssh_and_rays_ports(four, verdict, said):
    allowed = ["ct state established accept", "iifname lo accept", "tcp dport { 22, 6379, 20000-21999 } accept"]
    firewall(four.hosts[2], *allowed, f"meta l4proto tcp {verdict}")

    report = plan(four, expect=1)

    assert blame(report) == {"network-unreachable": ["gpu03"]}
    assert said in words(report, "network-unreachable")
    assert f"TCP ports 6379, 20000-21999, 32768-60999 to {FAST}" in words(report, "network-unreachable")


def test_rays_planned_ports_are_tested_and_up_changes_nothing(four):
    firewall(four.hosts[0], "tcp dport 6379 drop")
    firewall(four.hosts[3], "tcp dport 20001 reject with tcp reset")

    report = four.json("up", four.inventory(), expect=1)

    assert blame(report) == {"ports-blocked": ["gpu01", "gpu04"]} and "(6379, 20001)" in words(report, "ports-blocked")
    assert not any((host.home / ".raybootstrap").exists() for host in four.hosts)
    assert plan(four, "--ignore", "ports-blocked")["ok"]


def test_a_pair_with_the_head_and_a_missing_route(four):
    four.hosts[1].sh("ip route add unreachable 10.78.0.1/32")
    report = plan(four, expect=1, network=FAST)
    assert blame(report) == {"network-unreachable": ["gpu01", "gpu02"]}
    assert "found no route" in words(report, "network-unreachable")


def test_mtus_that_differ_are_a_warning_until_large_packets_stall(four):
    four.switch.sh("for port in /sys/class/net/fast/brif/*; do ip link set ${port##*/} mtu 9000; done")
    for host in four.hosts[:3]:
        host.sh(f"ip link set {host.fast_nic} mtu 9000")
    assert blame(plan(four)) == {"mtu-mismatch": ["gpu04"]}

    # As a switch port with a small MTU does. veth itself would let oversized packets through.
    firewall(four.hosts[3], "iifname ens5 meta length > 1400 drop")
    report = plan(four, expect=1)
    assert blame(report) == {"mtu-mismatch": ["gpu04"]} and "sudo ip link set ens5 mtu 9000" in words(
        report, "mtu-mismatch"
    )

    four.hosts[3].sh("ip link set ens5 mtu 9000")
    assert blame(plan(four, expect=1)) == {"mtu-black-hole": ["gpu04"]}


def test_all_is_reported_in_one_run_and_replays_without_the_cluster(four):
    small, limited, misled, gone = four.hosts
    small.sh("mount -o remount,size=64m /dev/shm; mkdir -p /run/systemd/seats")
    limited.sh("prlimit --nofile=1024:4096 --pid $(cat /run/sshd.pid)")
    limited.report_speed("ens5", 25_000)
    limited.give_gpus(2, fabric=("In Progress", "N/A"))
    for host in (small, misled):
        host.give_gpus(2)
    misled.write(".nccl.conf", "# hush\nNCCL_SOCKET_FAMILY=AF_INET6\nNCCL_COMM_ID=10.77.0.1:9\n")
    misled.add_to_login("export NCCL_TOKEN=hush https_proxy=http://me:hush@proxy")
    gone.stop_sshd()

    live = plan(four, "--save", f"{HOME}/facts.json", expect=1, env={"ANY": "hush"}, setup="export A=hush")

    assert blame(live) == {
        "host-unreachable": ["gpu04"],
        "shm-too-small": ["gpu01"],
        "logout-removes-shm": ["gpu01"],
        "limit-too-low": ["gpu02"],
        "link-speed-mismatch": ["gpu02"],
        "fabric-manager-down": ["gpu02"],
        "harmful-variable": ["gpu03"],
        "nccl-wrong-interface": ["gpu03"],
    }
    assert "hush" not in (four.control.home / "facts.json").read_text()
    for host in four.hosts:
        host.cut_power()
    assert four.json("plan", "--from", f"{HOME}/facts.json", expect=1) == live


def test_plan_shows_where_nccls_settings_come_from(site):
    for _ in range(2):
        host = site.add_host()
        host.write(".nccl.conf", "NCCL_IB_TC=41\nNCCL_IB_SL=1\n")
        host.add_to_login("export NCCL_IB_TC=106")
    text = site.cli("plan", site.inventory(env={"NCCL_IB_TC": 160})).stdout
    assert text.partition("where they come from:\n")[2].splitlines()[:4] == [
        f"  NCCL_IB_SL=1  {HOME}/.nccl.conf: wins",
        "  NCCL_IB_TC=160  the inventory: wins",
        "  NCCL_IB_TC=106  the login shell: overridden",
        f"  NCCL_IB_TC=41  {HOME}/.nccl.conf: overridden",
    ]


def test_a_hung_mount_and_a_hung_resolver_do_not_hang_plan(site):
    host, _ = site.add_host(), site.add_host()
    # A FUSE mount whose server never answers.
    options = "fd=3,rootmode=40000,user_id=0,group_id=0,allow_other"
    mount = f"exec 3<>/dev/fuse; mkdir /opt/dead; mount -i -t fuse -o {options} dead /opt/dead"
    server = host.start(["sh", "-ec", f"{mount}; exec sleep 600"], root=True)
    eventually(lambda: "/opt/dead" in host.sh("cat /proc/mounts"))
    for machine in (*site.hosts, site.control):
        firewall(machine, "udp dport 53 drop")
    (site.control.root / "etc/resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")

    report = plan(site, expect=1, hosts=["gpu01", "gpu02", "unknown"])

    assert server.poll() is None
    assert blame(report) == {"mount-hangs": ["gpu01"], "host-unreachable": ["unknown"]}


def test_dgx_sysfs_through_the_real_probe(site):
    for _ in range(2):
        host = site.add_host()
        host.give_gpus(8)
        sysfs.dgx_h100(host.root / "opt")
        host.sh(
            "cp -a /sys/class/net /run/net; mount -t tmpfs -o mode=755 class /sys/class; cp -a /run/net /sys/class/;"
            "ln -s /opt/sys/class/infiniband /sys/class/; mount -t tmpfs -o mode=755 bus /sys/bus;"
            "ln -s /opt/sys/bus/pci /sys/bus/; prlimit --memlock=65536:65536 --pid $(cat /run/sshd.pid)"
        )
    assert blame(plan(site, expect=1)) == {"memlock-limited": ["gpu01", "gpu02"]}

    first = plan(site, ignore=["memlock-limited"])["hosts"][0]
    assert first["env"]["NCCL_IB_HCA"].count("mlx5") == 8 and (first["fabric"], len(first["rdma"])) == (
        "InfiniBand",
        12,
    )
