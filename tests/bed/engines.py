"""Real container engines on test hosts, and small images for them. An image borrows this machine's /usr and Python."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.bed.machine import CHECKOUT, HOME, PYTHON_BIN, SYSTEM_PATH, UID, USER
from tests.bed.site import eventually

BORROWED = [f"{path}:{path}:ro" for path in ("/usr", sys.base_prefix, sys.prefix)]
RUNTIME_DIR = f"/run/user/{UID}"
PODMAN = f"XDG_RUNTIME_DIR={RUNTIME_DIR} podman"
SETTINGS = '[containers]\ncgroups = "disabled"\n[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
APPTAINER = CHECKOUT / ".venv/apptainer"


def give_podman(host, has_toolkit=True):
    """Rootless. A reboot takes some of it away, so it is then given again."""
    host.write(".config/containers/containers.conf", SETTINGS)
    host.add_to_login(f"export XDG_RUNTIME_DIR={RUNTIME_DIR}")
    host.sh(
        f"install -d -m 700 -o {UID} {RUNTIME_DIR}; echo {USER}:100000:65536 > /run/subids\n"
        "mkdir -p /dev/mqueue; mount -t mqueue none /dev/mqueue\n"
        "mount --bind /run/subids /etc/subuid; mount --bind /run/subids /etc/subgid; mount -t tmpfs none /sys/fs/cgroup"
    )
    if has_toolkit and (host.home / "bin/nvidia-smi").exists():
        # As NVIDIA's toolkit does, this brings in the driver's programs.
        mount = {"hostPath": f"{HOME}/bin", "containerPath": "/nvidia", "options": ["bind"]}
        device = {"name": "all", "containerEdits": {"mounts": [mount]}}
        spec = json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device]})
        host.sh(f"mkdir -p /run/cdi; echo '{spec}' > /run/cdi/nvidia.json")


def make_image(machine, name, version, *, python=PYTHON_BIN, megabytes=0):
    """Puts an image in the machine's store. Its /version holds `version`."""
    root = machine.home / "image-root"
    for folder in ("etc", "tmp", "root", "usr", "nvidia", "var/tmp"):
        (root / folder).mkdir(parents=True)
    for link in ("bin", "sbin", "lib", "lib64"):
        (root / link).symlink_to(f"usr/{link}")
    shutil.copy("/etc/ld.so.cache", root / "etc")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / "version").write_text(version)
    (root / "weights").write_bytes(os.urandom(megabytes << 20))
    subprocess.run(["tar", "-cf", machine.home / "image-root.tar", "-C", root, "."], check=True)
    shutil.rmtree(root)
    path = f"ENV PATH={python}:/nvidia:{SYSTEM_PATH}"
    machine.sh(f"{PODMAN} import -q --change '{path}' image-root.tar {name}; rm image-root.tar", root=False)


def start_registry(host):
    """A real registry on the host's loopback, which so no other host can reach. Returns its address."""
    address = "127.0.0.1:5000"
    storage = {"filesystem": {"rootdirectory": f"{HOME}/registry"}}
    host.write("registry.yml", json.dumps({"version": "0.1", "storage": storage, "http": {"addr": address}}))
    host.write(".config/containers/registries.conf", f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
    host.sh("setsid docker-registry serve registry.yml > registry.log 2>&1 &", root=False)
    eventually(lambda: address in host.sh("ss -tln"))
    return address


def images_on(host):
    return set(host.sh(f"{PODMAN} images --quiet --no-trunc", root=False).split())


def containers_on(host):
    return host.sh(f"{PODMAN} ps --all --format '{{{{.Names}}}}'", root=False).split()


def give_apptainer(host):
    """Returns the folder of its programs. It is installed outside the test bed, where there is a package index."""
    if not Path(APPTAINER, "bin/apptainer").exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge", f"--prefix={APPTAINER}"]
        subprocess.run([*create, "apptainer"], check=True)
    # Users may open this device on the usual systems.
    host.sh("mknod -m 666 /run/fuse c 10 229; mount --bind /run/fuse /dev/fuse")
    return APPTAINER / "bin"
