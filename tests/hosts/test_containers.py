"""`enter`, into a root and a process table of their own, made by bubblewrap."""

import json
import shlex
import sys

from tests.bed.machine import HOME, PYTHON_BIN, SYSTEM_PATH
from tests.bed.site import blame, eventually

IMAGE_ENV = f"env -i HOME=/work PATH={PYTHON_BIN}:{SYSTEM_PATH} FROM_IMAGE=yes"


def bwrap(*options):
    shown = ["/usr", "/etc", "/sys", sys.base_prefix, sys.prefix]
    words = [
        "bwrap",
        "--unshare-user",
        "--unshare-pid",
        "--proc",
        "/proc",
        "--dev-bind",
        "/dev",
        "/dev",
        "--tmpfs",
        "/tmp",
    ]
    words += [word for path in shown for word in ("--ro-bind", path, path)]
    words += [word for name in ("bin", "sbin", "lib", "lib64") for word in ("--symlink", f"usr/{name}", f"/{name}")]
    words += ["--dir", "/work", "--ro-bind", f"{HOME}/ray_bootstrap_config.yaml", "/work/ray_bootstrap_config.yaml"]
    return [*words, *options]


def start_container(host, *options):
    """Returns what stands for `docker exec -i`."""
    host.start(bwrap(*options, "sleep", "7777"))
    pid = eventually(lambda: host.sh("pgrep -fx 'sleep 7777' || true").strip())
    kinds = "--mount --pid" + " --net" * ("--unshare-net" in options)
    return f"nsenter --preserve-credentials --user -t {pid} {kinds} --root --wd {IMAGE_ENV}"


def test_ray_and_jobs_run_inside(site):
    site.add_host(), site.add_host()
    inventory = site.inventory(hosts=[{"host": host.name, "enter": start_container(host)} for host in site.hosts])
    idle = site.processes()
    assert blame(site.json("up", "--no-check", inventory)) == {}

    script = "import json, os; print(json.dumps([os.environ['FROM_IMAGE'], os.getcwd()[:6], os.path.exists('/home')]))"
    assert site.submit(script, "--launcher", "node").stdout.count(json.dumps(["yes", "/work/", False])) == 2

    site.cli("down")
    eventually(lambda: site.processes() == idle)
    assert not any((host.home / ".raybootstrap").exists() for host in site.hosts)


def test_containers_that_will_not_do(site):
    good, apart = site.add_host(), site.add_host()
    _, _, _, sharing = (site.add_host() for _ in range(4))
    # As Apptainer and enroot do it: a root of their own, and the host's process table.
    like_apptainer = [word for word in bwrap() if word != "--unshare-pid"]
    sharing.start([*like_apptainer, "sleep", "7777"])
    instance = eventually(lambda: sharing.sh("pgrep -fx 'sleep 7777' || true").strip())
    ways = [
        start_container(good),
        start_container(apart, "--unshare-net"),
        f"{shlex.join(bwrap())} {IMAGE_ENV}",
        "docker-0 exec -i train",
        f"{shlex.join(like_apptainer)} {IMAGE_ENV}",
        f"nsenter --preserve-credentials --user -t {instance} --mount --root --wd {IMAGE_ENV}",
    ]
    hosts = [{"host": host.name, "enter": way} for host, way in zip(site.hosts, ways, strict=True)]

    assert blame(site.json("plan", site.inventory(hosts=hosts), expect=1)) == {
        "container-network": ["gpu02"],
        "network-missing": ["gpu02"],
        "container-not-lasting": ["gpu03", "gpu05"],
        "enter-failed": ["gpu04"],
    }
