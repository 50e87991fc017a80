"""`plan` against real sshds: what it finds on hosts, and how it fails."""

import importlib.metadata
import json
import sys

import pytest

from tests.bed.host import make_key
from tests.bed.machine import HOME
from tests.bed.site import blame, eventually


def plan(site, expect=0, **keys):
    return site.json("plan", site.inventory(**keys), expect=expect)


def test_a_healthy_site_is_described_and_left_as_it_was(site):
    for shell in ("/bin/bash", "/usr/bin/tcsh", "/bin/bash"):
        site.add_host(shell=shell).give_gpus(2)
    before = [sorted(host.root.rglob("*")) for host in site.hosts]

    report = plan(site, gpus=2, env={"HF_TOKEN": "hf_hush"})

    assert report["ok"] and report["findings"] == []
    assert [(host["interface"], host["address"]) for host in report["hosts"]] == [
        ("ens5", "10.78.0.1"),
        ("ens5", "10.78.0.2"),
        ("enp65s0f0", "10.78.0.3"),
    ]
    for host in report["hosts"]:
        assert host["env"]["NCCL_SOCKET_IFNAME"] == "=ens5,enp65s0f0"
        assert host["env"]["GLOO_SOCKET_IFNAME"] == host["interface"]
        assert host["env"]["VLLM_HOST_IP"] == host["address"]
        assert host["env"]["HF_TOKEN"] == "(hidden)"
        assert host["python"].startswith(sys.prefix)
        assert host["versions"]["nccl"] == importlib.metadata.version("nvidia-nccl-cu12")
        assert host["versions"]["python"] == sys.version.split()[0]
        assert [(gpu["index"], gpu["name"], gpu["memory_mib"], gpu["driver"]) for gpu in host["gpus"]] == [
            (index, "NVIDIA H100 80GB HBM3", 81559, "590.48.01") for index in (0, 1)
        ]
        assert {(nic["name"], nic["speed_mbit"], nic["mtu"]) for nic in host["nics"]} >= {("eno1", 1000, 1500)}
    assert "fastest" in report["network"]["reason"]
    assert report["shared_folders"] == ["/opt/shared"]
    assert [sorted(host.root.rglob("*")) for host in site.hosts] == before
    eventually(lambda: not site.processes())


def test_every_unreachable_host_is_named_and_nothing_starts(site):
    healthy, off, refusing, silent, locked = (site.add_host() for _ in range(5))
    off.cut_link("eno1")
    refusing.stop_sshd()
    silent.sh("kill -STOP $(cat /run/sshd.pid)")
    locked.write(".ssh/authorized_keys", "")

    report = site.json("up", site.inventory(hosts=["gpu[01-05]", "nowhere"]), expect=1)

    assert blame(report) == {"host-unreachable": ["gpu02", "gpu03", "gpu04", "nowhere"], "ssh-login-failed": ["gpu05"]}
    causes = {finding["hosts"][0]: finding["message"] for finding in report["findings"]}
    assert "no answer" in causes["gpu02"] and "refused" in causes["gpu03"] and "resolve" in causes["nowhere"]
    assert not (healthy.home / ".raybootstrap").exists()


def test_unknown_and_changed_host_keys(site):
    known, changed, unknown = (site.add_host() for _ in range(3))
    site.control.write(".ssh/known_hosts", f"gpu01 {known.public_key}gpu02 {make_key(site.root / 'old')}")
    site.control.sh("ssh-keygen -H", root=False)

    assert blame(plan(site, expect=1)) == {"host-key-changed": [changed.name], "host-key-unknown": [unknown.name]}

    site.control.write(".ssh/config", "StrictHostKeyChecking no\n")
    assert blame(plan(site, expect=1)) == {"host-key-changed": [changed.name]}
    site.control.sh("ssh -o StrictHostKeyChecking=yes gpu03 true", root=False)


def test_new_host_keys_are_accepted_on_request(site):
    site.add_host()
    site.control.write(".ssh/known_hosts", "")
    assert site.json("plan", site.inventory(), "--accept-new-host-keys")["ok"]
    assert plan(site)["ok"]


def test_ssh_config_and_jump_hosts_are_followed(site):
    bastion, _, hidden = site.add_host(sshd=False), site.add_host(), site.add_host()
    bastion.start_sshd(forwarding="yes")
    site.control.write(".ssh/more", "Host behind\n HostName 10.78.0.2\n HostKeyAlias gpu02\n ProxyJump gpu01\n")
    site.control.write(".ssh/config", "Include more\n")
    known = (site.control.home / ".ssh/known_hosts").read_text()
    site.control.write(".ssh/known_hosts", f"{known}10.78.0.3 {hidden.public_key}")

    report = plan(site, hosts=["behind", {"host": "10.78.0.3", "jump": "trainer@gpu01:22"}])

    assert [host["address"] for host in report["hosts"]] == ["10.78.0.2", "10.78.0.3"]


def test_every_broken_host_is_reported_in_one_run(site):
    hosts = [site.add_host() for _ in range(6)]
    for host in hosts:
        host.give_gpus(2)
    mismatch = "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 550.144"
    hosts[1].give_gpus(2, failure=(18, mismatch))
    hosts[2].give_gpus(1)
    hosts[3].write("old/ray/__init__.py", "")
    hosts[3].write("old/ray/_version.py", "version = '2.55.1'")
    hosts[3].add_to_login(f"export PYTHONPATH={HOME}/old CUDA_LAUNCH_BLOCKING=1")
    hosts[4].write(".bashrc", "")
    entries = ["gpu[01-05]", {"host": "gpu06", "setup": ["true", "module load cuda", "true"]}]

    report = plan(site, expect=1, hosts=entries, gpus=2)

    assert blame(report) == {
        "gpu-driver-broken": ["gpu02"],
        "gpu-count-mismatch": ["gpu03"],
        "ray-version-mismatch": ["gpu04"],
        "harmful-variable": ["gpu04"],
        "ray-missing": ["gpu05"],
        "setup-failed": ["gpu06"],
    }
    messages = {finding["code"]: finding["message"] for finding in report["findings"]}
    assert "version mismatch" in messages["gpu-driver-broken"]
    assert "2.55.1  gpu04" in messages["ray-version-mismatch"]
    assert "module: command not found" in messages["setup-failed"]


@pytest.mark.parametrize("shell", ["/bin/bash", "/usr/bin/tcsh"])
def test_setup_lines_find_the_python(site, shell):
    host = site.add_host(shell=shell)
    host.write(".bashrc", "")
    host.write(".tcshrc", "")
    assert plan(site, setup=f'echo "it\'s 100% \\\\n"\n. {sys.prefix}/bin/activate')["hosts"][0]["versions"]["ray"]


def test_a_hung_nvidia_smi_and_a_hung_login_become_findings_and_a_slow_one_is_waited_for(site):
    site.add_host().give_gpus(1, seconds=600)
    site.add_host().add_to_login("sleep 600")
    site.add_host().give_gpus(1, seconds=25)
    done = site.cli("plan", "--json", site.inventory(python=sys.executable), expect=1)
    report = json.loads(done.stdout)
    assert blame(report) == {
        "gpu-driver-broken": ["gpu01"],
        "login-shell-failed": ["gpu02"],
        "gpu-driver-slow": ["gpu03"],
    }
    [slow] = [finding for finding in report["findings"] if finding["code"] == "gpu-driver-slow"]
    assert (
        "-pm 1" in slow["remedy"] and len(report["hosts"][-1]["gpus"]) == 1 and "waiting for nvidia-smi" in done.stderr
    )
    eventually(lambda: not site.processes())


def test_one_machine_under_two_names(site):
    site.add_host()
    assert blame(plan(site, expect=1, hosts=["gpu01", "10.77.0.1"])) == {"duplicate-host": ["10.77.0.1"]}
