"""A machine that people log in to: sshd, start-up files, NICs, and GPUs if a test asks."""

import json
import shlex
import subprocess
import uuid
from pathlib import Path

from tests.bed.machine import HOME, PYTHON_BIN, Machine

SSHD = "/usr/sbin/sshd -f /dev/null -h /run/host_key -o UsePAM=no -o PidFile=/run/sshd.pid"
KEYS_ONLY = ("PasswordAuthentication=no", "KbdInteractiveAuthentication=no")


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class Host(Machine):
    def __init__(self, name, root, **options):
        super().__init__(name, root, **options)
        self.public_key = make_key(root / "host_key")
        # As after `conda init`: banners everywhere, and the Python with Ray only in interactive shells.
        self.write(".profile", 'echo "Welcome, it\'s $(hostname)"\nPATH=$HOME/bin:$PATH\n. ~/.bashrc\n')
        self.write(".bashrc", f"echo '{{banner'\ncase $- in *i*) PATH={PYTHON_BIN}:$PATH;; esac\n")
        self.write(".tcshrc", f"echo '{{banner'\nif ($?prompt) setenv PATH {HOME}/bin:{PYTHON_BIN}:$PATH\n")

    def start_sshd(self, *options, forwarding="no"):
        """Of two values for an option, sshd takes the first."""
        key = (self.root / "host_key").read_text()
        flags = shlex.join(f"-o{option}" for option in (*options, *KEYS_ONLY, f"AllowTcpForwarding={forwarding}"))
        script = f"umask 077; cat > /run/host_key; umask 022; {SSHD} {flags}"
        started = self.run(["sh", "-ec", script], root=True, stdin=key)
        assert started.returncode == 0, started.stderr

    def stop_sshd(self):
        self.sh("kill $(cat /run/sshd.pid)")

    def add_to_login(self, line):
        self.write(".profile", (self.home / ".profile").read_text() + line + "\n")

    def report_speed(self, nic, mbit):
        self.sh(f"echo {mbit} > /run/speed-{nic}; mount --bind /run/speed-{nic} /sys/class/net/{nic}/speed")

    def slow_link(self, nic, mbit):
        self.sh(f"tc qdisc replace dev {nic} root tbf rate {mbit}mbit burst 256kb latency 100ms")

    def cut_link(self, nic):
        """Drops packets in silence, as a dead switch port does."""
        self.drop(f"iifname {nic}")

    def drop(self, match):
        chain = f"chain in {{ type filter hook input priority 0; {match} drop; }}"
        self.sh(f"nft 'table inet cut {{ {chain}; }}'")

    def mend_links(self):
        self.sh("nft flush ruleset")

    def give_gpus(
        self,
        count,
        *,
        name="NVIDIA H100 80GB HBM3",
        memory=81559,
        apps=(),
        failure=None,
        fabric=("Completed", "Success"),
    ):
        gpus = [
            {
                "index": index,
                "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{self.name}.{index}')}",
                "name": name,
                "pci.bus_id": f"00000000:{0x1A + index:02X}:00.0",
                "driver_version": "590.48.01",
                "memory.total": f"{memory} MiB",
                "memory.used": "0 MiB",
                "utilization.gpu": 97 * any(app["gpu"] == index for app in apps),
                "compute_mode": "Default",
                "mig.mode.current": "Disabled",
                "ecc.errors.uncorrected.volatile.total": 0,
                "fabric.state": fabric[0],
                "fabric.status": fabric[1],
            }
            for index in range(count)
        ]
        self.write("bin/nvidia-smi.json", json.dumps({"gpus": gpus, "apps": apps, "failure": failure}))
        self.write("bin/nvidia-smi", Path(__file__).with_name("nvidia_smi.py").read_text(), 0o755)

    def remove_gpus(self):
        (self.home / "bin/nvidia-smi").unlink()
