"""`image`, on real Podman without root."""

import json
import os
import re
import shutil
import subprocess
import sys

import pexpect
import pytest

from tests.bed import steps
from tests.bed.engines import (
    BORROWED,
    PODMAN,
    containers_on,
    give_apptainer,
    give_podman,
    images_on,
    make_image,
    start_registry,
)
from tests.bed.machine import CHECKOUT, HOME, PYTHON_BIN, UID
from tests.bed.site import CONTROL_ENV, OF_THE_MACHINES_SPEED, SMALL_RAY, blame, eventually

WHERE = """
    import json, os, pathlib
    pathlib.Path("result.txt").write_text("done")
    print(json.dumps([pathlib.Path("/version").read_text(), os.getuid(), os.environ.get("NCCL_IB_TC")]))
"""


def image(name="localhost/train", **more):
    return {"name": name, "mounts": [*BORROWED, "/opt/shared"], **more}


def versions(site):
    lines = site.submit(WHERE, "--launcher=node").stdout.splitlines()
    return [json.loads(line.partition("] ")[2]) for line in lines if line.startswith("[") and '["' in line]


def test_from_an_image_on_the_head_to_a_proven_cluster_through_a_reboot_and_down(site):
    head, worker = site.add_host(), site.add_host()
    for host in site.hosts:
        host.give_cuda(1)
        host.add_to_login("export NCCL_IB_TC=160")
        give_podman(host)
    make_image(head, "localhost/train", "first")
    head.sh(f"{PODMAN} create --name mine localhost/train true", root=False)
    inventory = site.inventory(image=image())

    planned = site.json("plan", inventory)
    assert "--device nvidia.com/gpu=all" in planned["containers"]["gpu02"]["command"] and not containers_on(worker)
    report = site.json("up", inventory)
    assert blame(report).keys() <= OF_THE_MACHINES_SPEED
    assert report["check"]["passed"] and report["check"]["backend"] == "nccl"
    assert versions(site) == [["first", UID, "160"]] * 2
    [result] = worker.home.glob(".raybootstrap/clusters/lab/jobs/job-*/work/result.txt")
    assert result.stat().st_uid == UID

    assert blame(site.json("push", inventory, "/data/", expect=1)) == {"not-mounted": ["gpu01", "gpu02"]}
    site.cli("push", inventory, "data/")

    # The tag moves, and the host that reboots has lost its store too.
    make_image(head, "localhost/train", "second")
    job = site.detach(steps.SCRIPT, "--recover", "--launcher=node")
    steps.await_attempt(site, job, -1, 2)
    site.reboot(worker)
    shutil.rmtree(worker.home / ".local/share/containers")
    give_podman(worker)
    assert blame(site.json("exec", "--", "true", expect=1)) == {"container-failed": ["gpu02"]}
    again = site.json("up", "--no-check", inventory)
    assert [host["action"] for host in again["hosts"]] == ["keep", "restart"]
    assert again["image_id"] == report["image_id"]
    assert "ray-log-monitor-dead" not in blame(again)
    second, _ = steps.await_attempt(site, job, 0, 2)

    site.reboot(worker)
    give_podman(worker)
    supervise = site.start_cli("supervise", inventory)
    assert steps.await_attempt(site, job, second, 2)[1] == ["gpu01", "gpu02"] and len(containers_on(worker)) == 1
    site.control.sh("pkill -INT -f 'raybootstra[p] supervise'")
    assert "Taking back gpu02" in supervise.communicate()[1]

    refused = site.json("up", "--no-check", site.inventory(image=image(args=["--env=A=b"])), expect=1)
    assert "jobs-running" in blame(refused)
    site.cli("down", "--force")
    assert (containers_on(head), containers_on(worker)) == (["mine"], [])
    assert "attempt 0 has" in site.cli("logs", job).stdout
    eventually(lambda: [line for line in site.processes() if "catatonit -P" not in line] == [])
    assert not list(head.home.rglob("image.tar")) and not list(worker.root.glob("tmp/rb-*"))


def test_an_image_reaches_all_hosts_from_a_registry_or_a_file_once_each_has_room(site):
    head, worker, cramped = (site.add_host() for _ in range(3))
    store = f"{HOME}/.local/share/containers"
    cramped.sh(f"mkdir -p {store}", root=False)
    cramped.sh(f"mount -t tmpfs -o size=8m,uid={UID},gid={UID} none {store}")
    for host in site.hosts:
        give_podman(host)

    def stopping_inventory(name):
        # The engine refuses this argument, which ends `up` once the hosts have the image.
        return site.inventory(gpus=0, image={"name": name, "args": "--stop-here"})

    def up(name):
        return blame(site.json("up", stopping_inventory(name), expect=1))

    pulled = f"{start_registry(head)}/train"
    make_image(head, pulled, "pulled", megabytes=12)
    first = images_on(head)
    head.sh(f"{PODMAN} push -q {pulled}; {PODMAN} rmi {pulled}", root=False)
    assert up(pulled) == {"no-room": ["gpu03"]} and (images_on(head), images_on(worker)) == (first, set())

    make_image(head, "localhost/made", "from a file", megabytes=12)
    both = images_on(head)
    head.sh(f"{PODMAN} save -o made.tar localhost/made; {PODMAN} rmi localhost/made", root=False)
    shutil.move(head.home / "made.tar", site.control.home / "train.tar")
    assert up("train.tar") == {"no-room": ["gpu03"]} and images_on(worker) == both - first

    shutil.copy(site.control.home / "train.tar", cramped.home / "on-the-head.tar")
    on_the_head = site.inventory(gpus=0, hosts=["gpu03"], image=f"{HOME}/on-the-head.tar")
    report = site.json("up", on_the_head, expect=1)
    assert blame(report) == {"no-room": ["gpu03"]} and store in report["findings"][-1]["message"]

    cramped.sh(f"mount -o remount,size=200m {store}")
    head.slow_link(head.fast_nic, 20)
    words = site.control.command(
        ["raybootstrap", "up", stopping_inventory(pulled)], env=CONTROL_ENV | {"TERM": "xterm"}
    )
    shown = pexpect.spawn(words[0], words[1:], encoding="utf-8", timeout=240, dimensions=(40, 120)).read()
    amounts = re.findall(r"Sending the image to the other hosts .*?━.*? ([\d.]+) MiB of ([\d.]+) MiB", shown)
    # The two hosts get it side by side, so a bar that waited for whole hosts would never show less than half.
    assert any(float(done) < float(total) / 2 for done, total in amounts) and "container-failed" in shown
    head.slow_link(head.fast_nic, 10_000)
    assert up("train.tar") == {"container-failed": ["gpu01", "gpu02", "gpu03"]}
    assert [images_on(host) for host in site.hosts] == [both] * 3 and not list(worker.home.rglob("image.tar"))


def test_what_keeps_a_container_from_starting_is_named(site):
    sound, no_toolkit, no_right, no_engine = (site.add_host() for _ in range(4))
    no_toolkit.give_gpus(1)
    for host in (sound, no_toolkit, no_right):
        give_podman(host, has_toolkit=False)
    no_right.write(".config/containers/storage.conf", '[storage]\ndriver = "overlay"\ngraphroot = "/etc/store"\n')
    no_engine.sh("mount --bind /dev/null /usr/bin/podman")
    assert blame(site.json("up", site.inventory(image="localhost/train"), expect=1)) == {
        "toolkit-missing": ["gpu02"],
        "engine-refused": ["gpu03"],
        "engine-missing": ["gpu04"],
    }
    alone = {"hosts": ["gpu01"], "gpus": 0}
    report = site.json("up", site.inventory(image="localhost:1/train", **alone), expect=1)
    assert blame(report) == {"image-failed": ["gpu01"]} and "connection refused" in report["findings"][-1]["message"]
    report = site.json("up", site.inventory(image="/no/such.tar", **alone), expect=1)
    assert blame(report) == {"image-failed": ["gpu01"]} and "No such file" in report["findings"][-1]["message"]
    report = site.json("plan", site.inventory(image={"name": "x", "mounts": "/data"}, **alone), expect=1)
    assert blame(report) == {"mount-missing": ["gpu01"]}


def test_a_container_that_can_not_be_used_is_removed_and_blocks_no_later_command(site):
    host = site.add_host()
    give_podman(host)
    make_image(host, "localhost/train", "first")
    host.write("empty/file", "")
    hidden = [f"~/empty/file:{os.path.realpath('/usr/bin/python3')}", "~/empty:/usr/local"]
    for settings, code in (
        (image(mounts=["/usr:/usr:ro", *hidden]), "python-missing"),
        (image(user="1234"), "container-failed"),
    ):
        assert blame(site.json("up", site.inventory(image=settings, gpus=0), expect=1)) == {code: ["gpu01"]}
        assert not containers_on(host) and (host.home / ".raybootstrap").stat().st_uid == UID
    site.cli("down", "-i", site.inventory(image=image()))


@pytest.mark.long
def test_a_cluster_on_bare_hosts_moves_into_an_image(site):
    host = site.add_host()
    give_podman(host)
    make_image(host, "localhost/train", "first")
    site.cli("up", "--no-check", site.inventory(gpus=0))
    site.cli("up", "--no-check", site.inventory(image=image(), gpus=0, ray={**SMALL_RAY, "temp_dir": "/var/tmp/new"}))
    assert len(site.processes("gcs/gcs_server")) == 1

    site.cli("down")
    eventually(lambda: [line for line in site.processes() if "catatonit -P" not in line] == [])


@pytest.mark.long
def test_a_host_that_gets_another_name_keeps_one_container(site):
    head, worker = site.add_host(), site.add_host()
    for host in site.hosts:
        give_podman(host)
    make_image(head, "localhost/train", "first")
    site.cli("up", "--no-check", site.inventory(image=image(), gpus=0))
    site.cli("up", "--no-check", site.inventory(image=image(), gpus=0, hosts=["gpu01", worker.management_address]))
    assert len(containers_on(worker)) == 1 and len(versions(site)) == 2

    site.inventory(image=image(), gpus=0, hosts=[head.management_address, "gpu02"])
    site.cli("down", "--force")
    assert (containers_on(head), containers_on(worker)) == ([], [])


@pytest.mark.long
def test_a_container_that_loses_its_gpus_is_replaced_and_its_host_is_not_cordoned(site):
    head, worker = site.add_host(), site.add_host()
    for host in site.hosts:
        host.give_gpus(1)
        give_podman(host)
    make_image(head, "localhost/train", "first")
    site.cli("up", "--no-check", site.inventory(image=image()))
    broken = worker.write(
        "broken/nvidia-smi", "#!/bin/sh\necho Failed to initialize NVML: Unknown Error\nexit 255", 0o755
    )
    [name] = containers_on(worker)
    pid = worker.sh(f"{PODMAN} inspect -f '{{{{.State.Pid}}}}' {name}", root=False).strip()
    worker.sh(f"nsenter -t {pid} -m mount --bind {broken} /nvidia/nvidia-smi")

    supervise = site.start_cli("supervise", site.inventory(image=image()))
    said = ""
    while "`up` " not in said:
        said += supervise.stderr.readline()
    assert "Taking back gpu02" in said and "`up` is done" in said
    assert "H100" in site.cli("exec", "--hosts=gpu02", "--", "nvidia-smi", "--query-gpu=name", "--format=csv").stdout
    assert not list(head.home.glob(".raybootstrap/clusters/lab/cordons/*"))


@pytest.mark.long
def test_a_file_with_no_ray_gets_one_and_is_replaced_when_it_changes(site, tmp_path):
    wheels, version = CHECKOUT / ".venv/ray-wheels", subprocess.check_output(["/usr/bin/python3", "-V"], text=True)
    (tmp_path / "lab.yaml").write_text(f"hosts: [a]\nruntime: {{wheelhouse: '{wheels}'}}")
    fill = [PYTHON_BIN / "raybootstrap", "wheelhouse", tmp_path / "lab.yaml", "--python", version.split()[1]]
    subprocess.run(fill, check=True)
    site.add_host(), site.add_host()
    for machine in site.hosts:
        give_podman(machine)
    inventory = site.inventory(image={"name": "train.tar", "mounts": "/usr:/usr:ro"}, gpus=0)

    for text in ("first", "second"):
        make_image(site.hosts[1], "localhost/made", text, python="/usr/bin")
        site.hosts[1].sh(f"{PODMAN} save -o made.tar localhost/made; {PODMAN} rmi localhost/made", root=False)
        shutil.move(site.hosts[1].home / "made.tar", site.control.home / "train.tar")
        site.cli("up", "--no-check", inventory, env={"PIP_FIND_LINKS": str(wheels), "PIP_NO_INDEX": "1"})
        assert versions(site) == [[text, UID, None]] * 2

    own_path = "import os, ray; print(ray.get(ray.remote(lambda: os.environ['PYTHONPATH']).remote()))"
    assert ":/mine" in site.submit(own_path, "--env", "PYTHONPATH=/mine").stdout
    in_a_shell = "env -i HOME=$HOME PATH=/usr/bin sh -c '. ~/.raybootstrap/clusters/lab/env.sh; ray status'"
    assert site.cli("exec", "--", "sh", "-c", in_a_shell).stdout.count("Resources") >= 1
    by_env = ["env", "-i", f"HOME={HOME}", "PATH=/usr/bin", "sh", "-c", f"{site.cli('env').stdout}\nray status"]
    assert "Resources" in site.cli("exec", "--hosts=gpu01", "--", *by_env).stdout

    site.cli("up", "--no-check", site.inventory(gpus=0))
    assert (
        not containers_on(site.hosts[0])
        and "True" in site.submit(f"import sys; print(sys.prefix == '{sys.prefix}')").stdout
    )


@pytest.mark.long
def test_apptainer(site):
    head, _ = site.add_host(), site.add_host()
    give_podman(head)
    make_image(head, "localhost/train", "first")
    head.sh(f"{PODMAN} save -o train.tar localhost/train", root=False)
    for host in site.hosts:
        host.add_to_login(f"PATH=$PATH:{give_apptainer(host)}; export NCCL_IB_TC=1,2")
        host.write("own/of_the_host.py", "")
        host.write(".bashrc", f"export PYTHONPATH={HOME}/own\n")
    site.cli("up", "--no-check", site.inventory(image=image(f"{HOME}/train.tar", engine="apptainer"), gpus=0))
    assert versions(site) == [["first", UID, "1,2"]] * 2
    assert "No module named 'of_the_host'" in site.submit("import of_the_host", "--launcher=node", expect=1).stdout
    site.cli("down")
    eventually(lambda: [line for line in site.processes() if "catatonit -P" not in line] == [])
