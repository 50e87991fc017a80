"""Gathers raw facts about a host, and decides nothing. Needs only Python 3.8's standard library."""

from __future__ import annotations

import os
import sys

from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.probe import gpus, network, pythons, rdma, shell, storage, system
from raybootstrap.onhost.rpc.session import Json, Refusal, Session
from raybootstrap.onhost.system.files import cluster_dir, read_text
from raybootstrap.onhost.system.timeouts import in_parallel

SOFTWARE_SECONDS = gpus.SECONDS + 2


def gather(
    session: Session,
    python: str | None = None,
    setup: str | None = None,
    temp_dir: str | None = None,
    own_python: str | None = None,
    listen: bool = False,
    runtime: str | None = None,
    is_entered: bool = False,
) -> Json:
    """`own_python` is set where we run in the user's own shell, so that no login is needed.

    Nor is there one in a container, whose image has set the environment.
    """
    if sys.platform != "linux":
        raise Refusal(f"hosts must run Linux, and this one runs {sys.platform}")
    session.login_env, shell_facts = shell.capture(setup, log_in=own_python is None and not is_entered)
    env = session.login_env
    # Each of these reads files that may be on a dead mount.
    software, disks, nccl_files, node = in_parallel(
        [
            lambda: _runtime(env, runtime) if runtime else _software(env, python, own_python),
            lambda: storage.survey(temp_dir, env),
            lambda: shell.nccl_files(env),
            lambda: remains(session),
        ],
        SOFTWARE_SECONDS + 1,
    )
    if not node:
        raise Refusal(f"{cluster_dir(session.cluster)} can't be read. Its mount may hang, or a file in it be damaged")
    rdma_ports = rdma.ports()
    has_efa = any(port["vendor"] == rdma.AMAZON for port in rdma_ports)
    facts = {
        "hostname": os.uname().nodename,
        "boot_id": read_text("/proc/sys/kernel/random/boot_id"),
        "shell": shell_facts,
        "env": shell.relevant(env),
        "nccl_files": nccl_files or {},
        "nics": network.nics(),
        "rdma_ports": rdma_ports,
        "efa_libraries": rdma.efa_libraries(env) if has_efa else {},
        "used_ports": network.listening_ports(),
        "ephemeral_ports": system.ephemeral_ports(),
        "limits": system.limits(),
        "logind": system.logind(env),
        "container": system.container() if is_entered else None,
        **node,
        **(disks or {}),
        **(software or {}),
    }
    if listen:
        from raybootstrap.onhost.network.listener import open_listener

        facts["listener"] = open_listener(session)
    return facts


def remains(session: Session) -> Json:
    """What an earlier `up` has left here."""
    node = node_state.describe(session)
    if not node or not node["is_head"]:
        return {"node": node}
    from raybootstrap.onhost.jobs.job_store import overview

    return {"node": node, "ray": overview(session)}


def usage(session: Session) -> Json:
    node = node_state.find(session)
    report = gpus.query(node_state.environment(node), in_use=True) if node and node_state.keeper(node) else {}
    return {"node": node_state.describe(session), "gpu_report": report}


def _runtime(env: dict[str, str], spec: str) -> Json:
    from raybootstrap.onhost.packages import runtime

    found = runtime.look(env, spec)
    software = _software(env, found["python"], None) if found["python"] else {"gpu_report": gpus.query(env)}
    return {**software, "runtime": found}


def readiness(session: Session) -> Json:
    """GPUs and torch as a job would find them now."""
    node = node_state.require(session)
    return _software(node_state.environment(node), node["python"], None)


def _software(env: dict[str, str], python: str | None, own_python: str | None) -> Json:
    found_gpus, found_pythons = in_parallel(
        [lambda: gpus.query(env), lambda: pythons.search(env, python, own_python)], SOFTWARE_SECONDS
    )
    return {"gpu_report": found_gpus or gpus.UNANSWERED, **(found_pythons or {"pythons": []})}
