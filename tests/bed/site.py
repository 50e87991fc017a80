"""A site: a control machine and hosts on a slow management network, and a fast one for the hosts alone."""

import json
import os
import re
import shutil
import tempfile
import textwrap
import time
from pathlib import Path

import yaml

from raybootstrap.core.health.cordons import newest, reasons
from tests.bed.cuda import layer
from tests.bed.host import Host, make_key
from tests.bed.machine import CHECKOUT, HOME, PYTHON_BIN, SYSTEM_PATH, UID, Machine

# With the stand-in for CUDA the CPU moves NCCL's data, so whether these are found depends on what else it is doing.
OF_THE_MACHINES_SPEED = {"below-line-rate", "slower-than-before"}
SMALL_RAY = {"num_cpus": 1, "object_store_memory": 200_000_000}
CONTROL_ENV = {"PATH": f"{PYTHON_BIN}:{SYSTEM_PATH}", "AWS_EC2_METADATA_DISABLED": "true"}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.2)
    return value


class Site:
    def __init__(self, count=0, **host_options):
        self.root = Path(tempfile.mkdtemp(prefix="raybootstrap-bed-"))
        self.shared = self.root / "shared"
        self.shared.mkdir()
        os.chown(self.shared, UID, UID)
        self.hosts = []
        self._ports, self._digits = 0, max(2, len(str(count)))
        self.switch = Machine("switch", self.root / "switch")
        self._login_key = make_key(self.root / "login_key")
        self._controls = []
        self.control = self.add_control("laptop")
        for _ in range(count):
            self.add_host(**host_options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for machine in [*self.hosts, *self._controls, self.switch]:
            machine.cut_power()
        shutil.rmtree(self.root)

    def add_control(self, name, sees_checkout=True, **options):
        control = Machine(name, self.root / name, sees_checkout=sees_checkout, **options)
        control.write(".ssh/id_ed25519", (self.root / "login_key").read_text(), 0o600)
        control.write(".ssh/known_hosts", "")
        self.plug(control, "mgmt", "wlan0", f"10.77.0.{254 - len(self._controls)}/24")
        self._controls.append(control)
        for host in self.hosts:
            self._introduce(host, control)
        return control

    def _introduce(self, host, control):
        with (control.root / "etc/hosts").open("a") as names:
            names.write(f"{host.management_address} {host.name}\n")
        with (control.home / ".ssh/known_hosts").open("a") as known:
            known.write(f"{host.name},{host.management_address} {host.public_key}")

    def reboot(self, host):
        host.cut_power()
        host.boot()
        self.plug(host, "mgmt", "eno1", f"{host.management_address}/24")
        self.plug(host, "fast", host.fast_nic, f"{host.fast_address}/24")
        host.report_speed("eno1", 1000)
        host.report_speed(host.fast_nic, 100_000)
        if host.has_cuda:
            host.lay_over_packages(layer.for_cpu_torch())
        host.start_sshd()
        # Its NICs have new MAC addresses.
        for machine in (machine for machine in [*self.hosts, self.control] if machine.has_power):
            machine.sh("ip neighbour flush all")

    def plug(self, machine, network, nic, address):
        self._ports += 1
        port = f"port{self._ports}"
        # The switch's process table does not hold the machine, so the link is made from outside it.
        outside = f"ip link add {port} netns {self.switch.pid} type veth peer name {nic} netns {machine.pid}"
        assert os.system(f"PATH={SYSTEM_PATH} nsenter -t {self.switch.pid} -n {outside}") == 0
        self.switch.sh(
            f"[ -e /sys/class/net/{network} ] || ip link add {network} up type bridge\n"
            f"ip link set {port} master {network} up"
        )
        machine.sh(f"ip addr add {address} dev {nic}; ip link set {nic} up")

    def add_host(self, *, name=None, fast=True, speeds=(1000, 100_000), sshd=True, mounts=None, **options):
        number = len(self.hosts) + 1
        name = name or f"gpu{number:0{self._digits}}"
        mounts = {"/opt/shared": self.shared, **(mounts or {})}
        host = Host(name, self.root / name, mounts=mounts, **options)
        self.hosts.append(host)
        host.sh("ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0")
        host.sh("ip link add veth0 up master docker0 type veth peer name veth1; ip link set veth1 up")
        host.management_address = f"10.77.0.{number}"
        self.plug(host, "mgmt", "eno1", f"{host.management_address}/24")
        host.report_speed("eno1", speeds[0])
        if fast:
            host.fast_nic = "enp65s0f0" if number % 3 == 0 else "ens5"
            host.fast_address = f"10.78.0.{number}"
            self.plug(host, "fast", host.fast_nic, f"{host.fast_address}/24")
            host.report_speed(host.fast_nic, speeds[1])
        host.write(".ssh/authorized_keys", self._login_key, 0o600)
        for control in self._controls:
            self._introduce(host, control)
        if sshd:
            host.start_sshd()
        return host

    def add_unplugged_host(self, name, address, **options):
        """Has a host's files and keys, and no NIC. A virtual machine runs on them, and answers at the address."""
        host = Host(name, self.root / name, **options)
        host.management_address = address
        self.hosts.append(host)
        host.write(".ssh/authorized_keys", self._login_key, 0o600)
        self._introduce(host, self.control)
        return host

    def inventory(self, name="lab", **keys):
        content = {"hosts": [host.name for host in self.hosts], "ray": SMALL_RAY, **keys}
        return self.control.write(f"{name}.yaml", yaml.safe_dump(content))

    def project(self, files):
        """A fresh folder on the control machine that holds these files."""
        folder = f"project{len(list(self.control.home.glob('project*')))}"
        for name, text in files.items():
            self.control.write(f"{folder}/{name}", text, 0o755 if text.startswith("#!") else 0o644)
        return f"{HOME}/{folder}"

    def cli(self, *arguments, expect=0, cwd=CHECKOUT, env=None):
        done = self.control.run(["raybootstrap", *arguments], cwd=cwd, env=CONTROL_ENV | (env or {}))
        assert expect in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def json(self, command, *arguments, **options):
        return json.loads(self.cli(command, "--json", *arguments, **options).stdout)

    def start_cli(self, *arguments, cwd=CHECKOUT):
        return self.control.start(["raybootstrap", *arguments], cwd=cwd, env=CONTROL_ENV)

    def submit(self, script, *options, expect=0, env=None):
        """Runs Python source as a job."""
        folder = self.project({"job.py": textwrap.dedent(script)})
        return self.cli("submit", *options, "--", "python", "job.py", expect=expect, cwd=folder, env=env)

    def detach(self, script, *options):
        folder = self.project({"job.py": textwrap.dedent(script)})
        return self.json("submit", "--detach", *options, "--", "python", "job.py", cwd=folder)["job"]

    def await_log(self, job, text, count=1):
        """Reads the head's disk, since a `logs` command in a loop would take a core from the job."""
        logs = f".raybootstrap/clusters/*/jobs/{job}/log.jsonl"

        def read():
            return "".join(log.read_text() for log in self.hosts[0].home.glob(logs))

        try:
            eventually(lambda: read().count(text) >= count, 240)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in this log:\n{read()[:2000]}\n...\n{read()[-2000:]}") from None

    def cordons(self):
        """The reasons, as the first host's disk has them."""
        files = self.hosts[0].home.glob(".raybootstrap/clusters/*/cordons/[!.]*")
        try:
            return reasons(newest(json.loads(file.read_text()) for file in files))
        except FileNotFoundError:
            return self.cordons()

    def processes(self, word=""):
        return [f"{host.name}: {command}" for host in self.hosts for command in host.processes() if word in command]


def blame(report):
    """The hosts of each error and warning in a command's JSON."""
    blamed = {}
    for finding in report["findings"]:
        if finding["severity"] != "info":
            blamed.setdefault(finding["code"], []).extend(finding["hosts"])
    return blamed


def printed(output):
    """The JSON objects that ranks printed, in rank order."""
    found = re.findall(r"^\[rank (\d+) \S+\] (\{.*\})$", output, re.MULTILINE)
    return [json.loads(text) for _, text in sorted(found, key=lambda pair: int(pair[0]))]
