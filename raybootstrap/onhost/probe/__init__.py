"""Gathers raw facts about a host, and decides nothing. `model.facts` explains each of them."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from raybootstrap.core import codec
from raybootstrap.core.gpu.report import GpuAnswers
from raybootstrap.core.health.records import Cordon
from raybootstrap.core.names import CONTAINER_VARIABLE
from raybootstrap.core.nccl import settings
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.facts import gpus, network, pythons, rdma, shell, storage, system
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import cordon_store, health_files, node_state
from raybootstrap.onhost.system.files import boot_id, cluster_dir, list_dir
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task

if TYPE_CHECKING:
    from raybootstrap.core.nccl_test.readiness import TorchBuild
    from raybootstrap.onhost.containers.ray_overlay import RayOverlay
    from raybootstrap.onhost.containers.record import OwnContainer
    from raybootstrap.onhost.jobs.job_store import Overview
    from raybootstrap.onhost.network.listener import Credentials
    from raybootstrap.onhost.packages.runtime import RuntimeFacts

T = TypeVar("T")
FILE_SECONDS, REMAINS_SECONDS, PYTHON_SECONDS = 18, 40, 100
# Longer than all of the probe's own deadlines together.
PROBE_SECONDS = 400
RECENT_EVENTS = 20


class OtherCluster(TypedDict):
    name: str
    origin: str | None


class ExistingNodeState(TypedDict):
    node: node_state.NodeView | None
    ray: Overview | None
    last_head: dict[str, Any] | None
    has_live_jobs: bool
    has_jobs_to_recover: bool
    other_clusters: list[OtherCluster]
    own_container: OwnContainer | None


class Facts(ExistingNodeState, storage.Storage):
    service: dict[str, Any] | None
    cordons: list[Cordon]
    hostname: str
    boot_id: str
    shell: shell.ShellFacts
    env: dict[str, str]
    nccl_files: dict[str, str]
    nics: list[network.NicFacts]
    rdma_ports: list[rdma.PortFacts]
    efa_libraries: rdma.EfaLibraries
    used_ports: list[int]
    ephemeral_ports: list[int]
    limits: dict[str, int | None]
    logind: system.LogindFacts | None
    container: system.ContainerFacts | None
    gpu_report: GpuAnswers
    pythons: list[pythons.PythonFacts]
    runtime: RuntimeFacts | None
    ray_overlay: RayOverlay | None
    listener: Credentials | None


class Usage(TypedDict):
    health: health_files.HealthView
    cordons: list[Cordon]
    other_clusters: list[OtherCluster]
    node: node_state.NodeView | None
    gpu_report: GpuAnswers | None


class Readiness(TypedDict):
    torch: TorchBuild
    gpu_report: GpuAnswers
    health: health_files.HealthView


class FabricFacts(TypedDict):
    rdma_ports: list[rdma.PortFacts]
    env: dict[str, str]
    pci_paths: dict[str, list[str]]


@operation(PROBE_SECONDS, is_long=True)
def gather(
    session: Session,
    *,
    python: str | None = None,
    setup: str | None = None,
    temp_dir: str | None = None,
    own_python: str | None = None,
    listen: bool = False,
    runtime: str | None = None,
    is_entered: bool = False,
    has_image: bool = False,
) -> Facts:
    """Gathers all of this host's facts.

    `own_python` is set where we run in the user's own shell, so that no login is needed. Nor is there one in a
    container, whose image has set the environment.
    """
    if sys.platform != "linux":
        raise Refusal(f"hosts must run Linux, and this one runs {sys.platform}", "Take it off the inventory.")
    is_inside = CONTAINER_VARIABLE in os.environ
    # `setup` and the Python are the container's, which is yet to be started.
    is_outside, is_entered = has_image and not is_inside, is_entered or is_inside
    env, shell_facts = shell.capture(None if is_outside else setup, log_in=own_python is None and not is_entered)
    session.login_env = env
    # Each of these reads files that may be on a dead mount.
    software = Task(lambda: ([], None, None) if is_outside else _software(env, python, own_python, runtime))
    gpu_answers = Task(lambda: gpus.query(env, session=session))
    disks = Task(lambda: storage.survey(temp_dir, env))
    nccl_files = Task(lambda: shell.nccl_files(env))
    left = _in_time(Task(lambda: remains(session)), REMAINS_SECONDS, str(cluster_dir(session.cluster)))
    found_pythons, runtime_facts, overlay = _in_time(software, PYTHON_SECONDS, "a folder on PATH, or a Python's")
    rdma_ports, node = rdma.ports(), node_state.find(session) if left["node"] else None
    has_efa = any(port["vendor"] == rdma.AMAZON for port in rdma_ports)
    return {
        **left,
        **_in_time(disks, FILE_SECONDS, "/etc/exports"),
        "service": _running_service(node) if node else None,
        "cordons": list(cordon_store.read(session.cluster).values()),
        "hostname": os.uname().nodename,
        "boot_id": boot_id(),
        "shell": shell_facts,
        "env": shell.relevant(env),
        "nccl_files": _in_time(nccl_files, FILE_SECONDS, "NCCL's configuration file"),
        "nics": network.nics(),
        "rdma_ports": rdma_ports,
        "efa_libraries": rdma.efa_libraries(env) if has_efa else {"installed": [], "loadable": []},
        "used_ports": network.used_ports(),
        "ephemeral_ports": system.ephemeral_ports(),
        "limits": system.limits(),
        "logind": system.logind(env),
        "container": system.container() if is_entered else None,
        "gpu_report": _in_time(gpu_answers, gpus.SECONDS + 5, "a folder on PATH"),
        "pythons": found_pythons,
        "runtime": runtime_facts,
        "ray_overlay": overlay,
        "listener": _listen(session) if listen else None,
    }


@operation(REMAINS_SECONDS + 10)
def remains(session: Session) -> ExistingNodeState:
    """Returns what an earlier `up` has left here."""
    node = node_state.describe(session)
    left = ExistingNodeState(
        node=node,
        ray=None,
        other_clusters=_others(session),
        last_head=codec.encode(node_state.last_head(session)),
        has_live_jobs=False,
        has_jobs_to_recover=False,
        own_container=None,
    )
    # Every plan pays for what is imported here.
    if node and node["is_head"]:
        from raybootstrap.onhost.jobs.job_store import overview

        left["ray"] = overview(session)
    if list_dir(cluster_dir(session.cluster) / "containers"):
        from raybootstrap.onhost.containers import record

        left["own_container"] = record.describe(session)
    if any(list_dir(cluster_dir(session.cluster) / folder) for folder in ("live", "recover")):
        from raybootstrap.onhost.store import record_store

        left["has_live_jobs"] = bool(record_store.live_ids(session.cluster))
        left["has_jobs_to_recover"] = any(record.spec.recover for record in record_store.live(session.cluster))
    return left


@operation(PROBE_SECONDS, is_long=True)
def usage(session: Session, *, is_quick: bool = False) -> Usage:
    """Returns the node's state, its use of the GPUs and its health.

    With `is_quick`, the last health sample will do for the GPUs.
    """
    node, report = node_state.find(session), None
    health = health_files.view(session.cluster, session.host, node, RECENT_EVENTS)
    if node and node_state.is_alive(node) and not (is_quick and health["state"]):
        report = gpus.query(node_state.environment(node), session=session, only=("gpus", "use", "load"))
    return Usage(
        node=node_state.describe(session),
        gpu_report=report,
        other_clusters=[] if is_quick else _others(session),
        health=health,
        cordons=list(cordon_store.read(session.cluster).values()),
    )


@operation()
def fabric(session: Session) -> FabricFacts:
    env = node_state.environment(node_state.require(session))
    # The first to set a variable wins, and the environment beats them all.
    in_files = [setting for text in shell.nccl_files(env).values() for setting in settings.in_file(text)]
    env = {**dict(reversed(in_files)), **env}
    return FabricFacts(rdma_ports=rdma.ports(), env=shell.relevant(env), pci_paths=gpus.pci_paths(""))


@operation(PROBE_SECONDS, is_long=True)
def readiness(session: Session) -> Readiness:
    """Returns the GPUs and torch as a job would find them now."""
    node = node_state.require(session)
    env = node_state.environment(node)
    inspecting = Task(lambda: pythons.inspect(node["python"], env))
    report = gpus.query(env, session=session)
    python = _in_time(inspecting, PYTHON_SECONDS, node["python"])
    torch: TorchBuild = {"version": python["torch"], "cuda": python["torch_cuda"], "failure": python["failure"]}
    health = health_files.view(session.cluster, session.host, node, RECENT_EVENTS)
    return Readiness(torch=torch, gpu_report=report, health=health)


def _running_service(node: NodeRecord) -> dict[str, Any] | None:
    is_running = node_state.daemon(node) and health_files.is_served(node)
    told: dict[str, Any] | None = codec.encode(node_state.service_settings(node)) if is_running else None
    return told


def _others(session: Session) -> list[OtherCluster]:
    nodes = (node for node in node_state.running_here() if node["cluster"] != session.cluster)
    return [OtherCluster(name=node["cluster"], origin=node["origin"]) for node in nodes]


def _in_time(task: Task[T], seconds: float, what: str) -> T:
    value = task.by(seconds)
    if value is None:
        raise Refusal(f"reading {what} took over {seconds:g} s", "Look for a mount that hangs there.")
    return value


def _software(
    env: dict[str, str], python: str | None, own_python: str | None, runtime: str | None
) -> tuple[list[pythons.PythonFacts], RuntimeFacts | None, RayOverlay | None]:
    if not runtime and CONTAINER_VARIABLE in os.environ:
        from raybootstrap.onhost.containers.ray_overlay import search

        in_image, overlay = search(env, python)
        return in_image, None, overlay
    if not runtime:
        return pythons.search(env, python, own_python), None, None
    from raybootstrap.onhost.packages.runtime import look

    found = look(env, runtime)
    return pythons.search(env, found["python"], None) if found["python"] else [], found, None


def _listen(session: Session) -> Credentials:
    from raybootstrap.onhost.network.listener import open_listener

    return open_listener(session)
