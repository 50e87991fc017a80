"""`image`: which hosts get a container, and each engine's command line."""

import itertools
import shlex
import threading

import pytest

from raybootstrap.actions.files import transfers
from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.head import Head
from raybootstrap.core.cluster.liveness import Liveness
from raybootstrap.core.cluster.now import Now
from raybootstrap.core.health import cordons
from raybootstrap.model.containers import ContainerHost, Engine, Image, OwnContainer
from raybootstrap.model.facts import Folder
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.nvidia_smi import GpuReport
from raybootstrap.onhost.containers import images, record, survey
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.transfer import trees
from raybootstrap.planning import containers
from tests.unit.clusters import blamed, eight_gpus, facts, plan_of
from tests.unit.local_hosts import LocalHosts

IMAGE = Image(name="nvcr.io/nvidia/pytorch:26.03-py3")
DOCKER, APPTAINER = Engine(kind="docker", path="docker"), Engine(kind="apptainer", path="apptainer")
PODMAN = Engine(kind="podman", path="podman", is_rootless=True, has_crun=True)


def bare(number, *engines, **more):
    site = {"NCCL_TOPO_FILE": "/opt/topo.xml", "NCCL_HOOK": "https://x.test/hush"}
    usual = {"user": "me", "uid": 1000, "gid": 100, "groups": (44,), "home": "/home/me", "settings": site}
    usual |= {"devices": ("/dev/infiniband/uverbs0",), "files": ("/etc/nccl.conf", "/opt/topo.xml")}
    host = ContainerHost(engines=engines, **(usual | {"gpu_report": eight_gpus(), "has_cdi": True} | more))
    return facts(number, pythons=(), container_host=host)


def inside(number, image=IMAGE, gpus=0, **more):
    name = f"gpu{number:02}"
    inventory = Inventory(name="lab", head=name, hosts=(Host(name=name, hostname=name),), image=image)
    kept = {"fingerprint": containers.fingerprint(inventory, name), "source": image.source, "image_id": "first"}
    own = OwnContainer(**(kept | {"engine": "podman", "gpus": gpus, "is_inside": True} | more))
    return facts(number, own_container=own)


SHARED = [
    "--network host --ipc host",
    "--device /dev/infiniband/uverbs0",
    "--volume /home/me:/home/me --volume /tmp:/tmp --volume /etc/nccl.conf:/etc/nccl.conf:ro",
    "--volume /opt/topo.xml:/opt/topo.xml:ro --volume /home/me/data:/data:ro",
    "--env NCCL_TOPO_FILE=/opt/topo.xml",
    "--user 1000:100",
]


@pytest.mark.parametrize(
    ("engine", "more", "parts"),
    [
        (DOCKER, {"has_toolkit": True}, [*SHARED, "--gpus all", "--ulimit memlock=-1", "--group-add 44"]),
        (DOCKER, {}, ["--device nvidia.com/gpu=all"]),
        (PODMAN, {}, [*SHARED, "--device nvidia.com/gpu=all", "--userns keep-id", "--group-add keep-groups"]),
        (APPTAINER, {"has_cdi": False}, ["instance start --nv", "--bind /home/me/data:/data:ro", "image.sif"]),
    ],
)
def test_each_engine_passes_what_training_needs_and_shows_no_secret(engine, more, parts):
    image = IMAGE.model_copy(update={"mounts": ("~/data:/data:ro",), "args": ("--env", "HF_TOKEN=hush", "$(x); y")})
    command = plan_of([bare(1, engine, **more)], image=image).plan.containers["gpu01"].command
    assert [part for part in parts if part not in command] == []
    assert "hush" not in command and "$(x); y" in shlex.split(command)


@pytest.mark.parametrize(
    ("engine", "hands_over"),
    [(DOCKER, True), (DOCKER.model_copy(update={"is_rootless": True}), False), (PODMAN, False)],
)
def test_a_rootless_container_never_changes_the_owner_of_the_records(engine, hands_over):
    image = IMAGE.model_copy(update={"user": "1234"})
    inventory = Inventory(name="lab", head="a", hosts=(Host(name="a", hostname="a"),), image=image)
    commands = containers.ContainerPlanner(inventory, {"a": bare(1, engine)}).commands("a", "first")
    assert ("chown -R 1000:100" in commands.remove) == hands_over


def test_the_plan_makes_up_no_path_for_a_container_that_is_yet_to_start():
    assert "PATH" not in plan_of([bare(1, PODMAN)], image=IMAGE).plan.hosts[0].env


@pytest.mark.parametrize(
    ("hosts", "engine"),
    [
        ([bare(1, DOCKER, PODMAN), bare(2, DOCKER, PODMAN)], "docker"),
        ([bare(1, DOCKER, PODMAN), bare(2, DOCKER.model_copy(update={"problem": "denied"}), PODMAN)], "podman"),
        ([bare(1, DOCKER, APPTAINER, has_cdi=False), bare(2, DOCKER, APPTAINER)], "apptainer"),
        ([inside(1), bare(2, DOCKER, PODMAN)], "podman"),
    ],
    ids=["the first", "one that works everywhere", "one that passes GPUs", "the one in use"],
)
def test_the_choice_of_engine(hosts, engine):
    assert plan_of(hosts, image=IMAGE).plan.containers["gpu02"].engine == engine


@pytest.mark.parametrize(
    ("second", "why"),
    [
        (inside(2), None),
        (facts(2), "it has none"),
        (inside(2, is_inside=False), "it has stopped"),
        (inside(2, image_id="another"), "`image` has changed"),
        (inside(2, IMAGE.model_copy(update={"mounts": ("/data",)})), "`image` has changed"),
        (inside(2, gpus=8), "it has lost its GPUs"),
    ],
)
def test_which_hosts_need_a_new_container(second, why):
    hosts = {"gpu01": inside(1), "gpu02": second}
    listed = tuple(Host(name=name, hostname=name) for name in hosts)
    inventory = Inventory(name="lab", head="gpu01", hosts=listed, image=IMAGE)
    assert containers.reasons_to_start(inventory, hosts) == ({"gpu02": why} if why else {})


def with_gpus(number, **more):
    return inside(number, gpus=8, **more).model_copy(update={"gpu_report": eight_gpus()})


def test_a_container_with_fewer_gpus_than_its_host_is_named():
    lacking = inside(2, gpus=8).model_copy(update={"gpu_report": GpuReport()})
    assert blamed(plan_of([inside(1), lacking], image=IMAGE)) == {"container-lacks": ["gpu02"]}


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("libcuda.so.1", "NVIDIA_DRIVER_CAPABILITIES"),
        ("libmlx5.so.1", "ibverbs-providers"),
        ("/dev/gdrdrv", "image.args"),
    ],
)
def test_what_a_container_lacks_is_named(name, remedy):
    result = plan_of([with_gpus(1), with_gpus(2, missing=(name,))], image=IMAGE)
    assert blamed(result) == {"container-lacks": ["gpu02"]}
    assert any(remedy in finding.remedy for finding in result.findings)


@pytest.mark.parametrize(
    ("count", "env"),
    [(1, {}), (2, {"NCCL_NET": "Socket"}), (2, {"NCCL_IB_DISABLE": "1"}), (2, {"LD_LIBRARY_PATH": "/x"})],
)
def test_a_container_is_not_blamed_for_an_rdma_library_that_it_may_not_need(count, env):
    hosts = [with_gpus(number + 1, missing=("libmlx5.so.1",)) for number in range(count)]
    assert blamed(plan_of(hosts, image=IMAGE, host_keys={"env": env})) == {}


def test_a_container_that_is_given_no_gpus_needs_no_cuda():
    assert blamed(plan_of([inside(1, missing=("libcuda.so.1",))], image=IMAGE)) == {}


def test_a_library_that_setup_brings_is_not_missing(tmp_path):
    (tmp_path / "libbrought.so.1").touch()
    kept = {"devices": [], "libraries": ["libbrought.so.1", "libc.so.6", "libabsent.so.1"]}
    assert record.missing_of(kept, {"LD_LIBRARY_PATH": f"/nowhere:{tmp_path}"}) == ["libabsent.so.1"]


@pytest.mark.parametrize(
    ("devices", "driver", "libraries"),
    [
        ([], "mlx5_core", []),
        (["nvidiactl"], "mlx5_core", ["libcuda.so.1"]),
        (["infiniband/uverbs0"], "mlx5_core", ["libibverbs.so.1", "libmlx5.so.1"]),
        (["infiniband/uverbs0", "nvidiactl"], "efa", ["libcuda.so.1", "libibverbs.so.1", "libefa.so.1"]),
        (["infiniband/uverbs0"], "bnxt_en", ["libibverbs.so.1"]),
    ],
)
def test_a_container_needs_only_the_libraries_of_its_hosts_hardware(tmp_path, devices, driver, libraries):
    for folder in ("dev/infiniband", "sys/class/infiniband/rdmap1s0/device", f"drivers/{driver}"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "sys/class/infiniband/rdmap1s0/device/driver").symlink_to(tmp_path / "drivers" / driver)
    for device in devices:
        (tmp_path / "dev" / device).touch()
    assert survey.libraries_for_the_hardware(str(tmp_path)) == libraries


@pytest.mark.parametrize("lacks_its_gpus", [False, True])
def test_a_failed_test_cordons_no_host_whose_container_has_lost_its_gpus(lacks_its_gpus):
    head, now = Head(Liveness("a", ["a", "b"], 0), 1, {"a": 8, "b": 8}, []), Now(0, 0)
    head.answer(messages.Heartbeat("b", "b", 1, lacks_its_gpus=lacks_its_gpus), now)
    head.advance(now)
    failed = {**cordons.none_yet("b"), "reason": "It failed its test.", "is_automatic": True, "version": 1}
    head.answer(messages.MergeCordons([failed]), now)
    assert ("b" in head.cordons.reasons) != lacks_its_gpus


def test_another_threads_requests_do_not_break_an_upload(tmp_path):
    (source := tmp_path / "source").mkdir()
    for number in range(500):
        (source / str(number)).write_bytes(bytes(20_000))
    with LocalHosts(tmp_path, "h") as fleet:
        done = threading.Event()

        def renew():
            while not done.wait(0.005):
                fleet.call("h", server.keep_alive)

        (renewing := threading.Thread(target=renew)).start()
        try:
            assert transfers.upload_to(fleet, "h", "copy", trees.scan(source), "files", print)["files"] == 500
        finally:
            done.set()
            renewing.join()


def test_no_mount_hides_what_images_keep_in_root_or_opt():
    share = Folder(path="/opt", filesystem="nfs4", source="server:/opt", writable=False)
    host = bare(1, DOCKER, user="root", uid=0, home="/root", files=("/root/.nccl.conf",))
    words = shlex.split(
        plan_of([host.model_copy(update={"folders": (share,)})], image=IMAGE).plan.containers["gpu01"].command
    )
    mounts = [mount.split(":")[1] for flag, mount in itertools.pairwise(words) if flag == "--volume"]
    assert mounts == ["/root/.raybootstrap", "/tmp", "/root/.nccl.conf"]


@pytest.mark.parametrize("args", [("--shm-size", "10g"), ("--shm-size=10g",)])
def test_podman_is_not_given_a_size_for_the_hosts_shared_memory(args):
    image = IMAGE.model_copy(update={"args": (*args, "--label", "a b")})
    command = plan_of([bare(1, PODMAN)], image=image).plan.containers["gpu01"].command
    assert "10g" not in command and "--label 'a b' --entrypoint" in command


@pytest.mark.parametrize(
    ("name", "on_the_hub"),
    [
        ("vllm/vllm-openai:v1.0", True),
        ("python:3.11", True),
        ("nvcr.io/a/b", False),
        ("localhost/a", False),
        ("r:5000/a", False),
    ],
)
def test_a_name_with_no_registry_is_pulled_from_dockers_hub(tmp_path, name, on_the_hub):
    (engine := tmp_path / "podman").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls; echo id 1')
    engine.chmod(0o755)
    images.pull(Session({}, "lab", "a"), engine={"kind": "podman", "path": str(engine)}, source="x", name=name)
    assert (tmp_path / "calls").read_text().startswith(f"pull --quiet {'docker.io/' * on_the_hub}{name}\n")


@pytest.mark.parametrize(
    ("said", "remedy"),
    [("writing blob: write /var/tmp/1: no space left on device", "Free some space"), ("denied", "Check the name")],
)
def test_a_failed_pull_has_the_remedy_for_its_cause(tmp_path, said, remedy):
    (engine := tmp_path / "podman").write_text(f"#!/bin/sh\necho 'Error: {said}' >&2; exit 125")
    engine.chmod(0o755)
    with pytest.raises(Refusal, match=said) as refused:
        images.pull(Session({}, "lab", "a"), engine={"kind": "podman", "path": str(engine)}, source="x", name="a")
    assert refused.value.remedy.startswith(remedy)
