"""A machine that people log in to: sshd, start-up files, NICs, and GPUs if a test asks."""

import contextlib
import json
import shlex
import shutil
import subprocess
import uuid
from pathlib import Path

from tests.bed.cuda import layer
from tests.bed.machine import HOME, PYTHON_BIN, Machine

SSHD = "/usr/sbin/sshd -f /dev/null -h /run/host_key -o PidFile=/run/sshd.pid"
KEYS_ONLY = ("UsePAM=no", "PasswordAuthentication=no", "KbdInteractiveAuthentication=no")


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class Host(Machine):
    def __init__(self, name, root, **options):
        super().__init__(name, root, **options)
        self.public_key, self.has_cuda = make_key(root / "host_key"), False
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

    @contextlib.contextmanager
    def out_of_memory(self):
        self.sh(
            "sed -E 's/^(MemAvailable|MemFree|Cached|Buffers):.*/\\1: 1000 kB/' /proc/meminfo > /run/meminfo\n"
            "mount --bind /run/meminfo /proc/meminfo"
        )
        yield
        self.sh("umount --lazy /proc/meminfo")

    def slow_link(self, nic, mbit):
        self.sh(f"tc qdisc replace dev {nic} root tbf rate {mbit}mbit burst 256kb latency 100ms")

    def cut_link(self, nic):
        """Drops packets in silence, as a dead switch port does."""
        self.drop(f"iifname {nic}")

    def lose_power_in_silence(self):
        """`cut_power` alone lets its kernel tell the peers."""
        self.sh(f"ip link set eno1 down; ip link set {self.fast_nic} down")
        self.cut_power()

    def refuse(self, match):
        self.drop(match, "reject with tcp reset")

    def drop(self, match, verdict="drop"):
        chain = f"chain in {{ type filter hook input priority 0; {match} {verdict}; }}"
        self.sh(f"nft 'table inet cut {{ {chain}; }}'")

    def restore_links(self):
        self.sh("nft flush ruleset")

    def give_gpus(self, count, *, name="NVIDIA H100 80GB HBM3", fabric=("Completed", "Success"), **hardware):
        """Enough for Ray to schedule them. `hardware` is as for `change_gpus`."""
        gpus = [
            {
                "index": index,
                # The stand-in CUDA takes a UUID's last digit for the index.
                "uuid": f"GPU-{str(uuid.uuid5(uuid.NAMESPACE_DNS, self.name))[:-1]}{index}",
                "name": name,
                "pci.bus_id": f"00000000:{0x1A + index:02X}:00.0",
                "driver_version": "590.48.01",
                "memory.total": "81559 MiB",
                "memory.used": "0 MiB",
                "utilization.gpu": 0,
                "display_active": "Disabled",
                "persistence_mode": "Disabled",
                "compute_mode": "Default",
                "mig.mode.current": "Disabled",
                "ecc.errors.uncorrected.volatile.total": 0,
                "ecc.errors.corrected.volatile.total": 0,
                "gpu_recovery_action": "None",
                "remapped_rows.pending": "No",
                "remapped_rows.failure": "No",
                "temperature.gpu": 31 + index,
                "clocks.sm": 1980,
                "clocks_throttle_reasons.active": "0x0000000000000001",
                "pcie.link.gen.current": 5,
                "pcie.link.width.current": 16,
                "fabric.state": fabric[0],
                "fabric.status": fabric[1],
            }
            for index in range(count)
        ]
        self._gpus = gpus
        self.change_gpus(**hardware)
        self.write("bin/nvidia-smi", Path(__file__).with_name("nvidia_smi.py").read_text(), 0o755)

    def change_gpus(self, *, apps=(), failure=None, seconds=0, nvlink=False, faults=None, readings=None):
        """What is not given is healthy again.

        `failure` is nvidia-smi's status and text, and `seconds` how long it takes. `faults` maps a GPU's index to
        wrong-values, ecc, p2p, old-driver, slow or wrong-products, and needs `give_cuda`. `readings` maps it to
        nvidia-smi's fields.
        """
        state = {"apps": apps, "failure": failure, "seconds": seconds, "nvlink": nvlink, "faults": faults or {}}
        gpus = [gpu | (readings or {}).get(gpu["index"], {}) for gpu in self._gpus]
        self.write("bin/nvidia-smi.draft", json.dumps({"gpus": gpus, **state}))
        (self.home / "bin/nvidia-smi.draft").replace(self.home / "bin/nvidia-smi.json")

    def give_nvml(self):
        """A driver's library for the stand-in GPUs, with Xid events. It counts from the next `up`."""
        self.write("nvml/gpus", "".join(f"{gpu['uuid']}\n" for gpu in self._gpus))
        shutil.copy(layer.nvml() / "libnvidia-ml.so.1", self.home / "nvml")
        self.add_to_login(f"export LD_LIBRARY_PATH={HOME}/nvml")

    def raise_xid(self, index, number):
        self.write("nvml/xid.draft", f"{index} {number}\n")
        (self.home / "nvml/xid.draft").replace(self.home / "nvml/xid")

    def give_rdma(self, tree):
        """Shows the RDMA devices of one of `sysfs`'s trees. Returns its root, where a test may change them."""
        tree(root := self.home / "hardware")
        self.sh(
            "mkdir /run/class; cp -a /sys/class/net /run/class/; mount --bind /run/class /sys/class\n"
            f"ln -s {HOME}/hardware/sys/class/infiniband /sys/class/infiniband"
        )
        return root

    def remove_rdma(self):
        self.sh("umount /sys/class; rm -r /run/class")
        shutil.rmtree(self.home / "hardware")

    def give_cuda(self, count, **options):
        """GPUs on which torch and the real NCCL run."""
        self.give_gpus(count, **options)
        self.lay_over_packages(layer.for_cpu_torch())
        self.has_cuda = True

    def lay_over_packages(self, *folders, packages=layer.SITE_PACKAGES):
        """The first folder is on top. Processes that already run keep what they have loaded."""
        lower = ":".join(map(str, [*folders, packages]))
        self.sh(f"mount -t overlay -o ro,lowerdir={lower} packages {packages}")

    def remove_top_layer(self):
        self.sh(f"umount --lazy {layer.SITE_PACKAGES}")

    def remove_gpus(self):
        (self.home / "bin/nvidia-smi").unlink()
