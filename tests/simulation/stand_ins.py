"""Puts the fakes beneath the real code. This can't be undone, so the simulation has a process to itself."""

import concurrent.futures
import queue
import sys
import threading
import time
from types import SimpleNamespace

from raybootstrap.actions.lifecycle import supervise, up
from raybootstrap.core.jobs import root_cause
from raybootstrap.onhost.head import head_service, notices
from raybootstrap.onhost.jobs import job_inputs, staging
from raybootstrap.onhost.network import dial
from raybootstrap.onhost.node import dashboard_relay, rejoin
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc import hosts, service_calls
from raybootstrap.onhost.service import host_service, leases
from raybootstrap.onhost.store import (
    health_files,
    job_files,
    job_index,
    log_cap,
    log_segments,
    node_state,
    record_store,
)
from raybootstrap.onhost.system import files, leased_processes, repeat, timeouts
from raybootstrap.onhost.system.refusal import Refusal
from tests.simulation import controllers, disk, fake_up, network, threads
from tests.simulation.host import SETTINGS
from tests.simulation.scheduler import clock


def install():
    """Wherever one of raybootstrap's modules has the real thing, it gets the stand-in."""
    stand_ins = {id(real): fake for real, fake in [*_time_and_threads(), *_disks(), *_nodes(), *_the_rest()]}
    for name, module in list(sys.modules.items()):
        if name.startswith("raybootstrap."):
            own = vars(module)
            own.update({key: stand_ins[id(value)] for key, value in own.items() if id(value) in stand_ins})


def _time_and_threads():
    return [
        (time, threads.time),
        (threading, threads.threading),
        (queue, threads.queue),
        (concurrent.futures.Future, threads.Future),
        (concurrent.futures.wait, threads.wait_for_all),
        (hosts.in_background, threads.in_background),
        (timeouts.Task, threads.Task),
        (repeat.repeat, threads.repeat),
    ]


def _disks():
    return [
        (files.cluster_dir, disk.cluster_dir),
        (files.list_dir, disk.list_dir),
        (files.read_record, disk.read_record),
        (files.write_record, disk.write_record),
        (files.write_private, disk.write_private),
        (record_store._writing, threads.ProcessLock()),
        (job_index.add, _nothing),
        (job_index.by_name, _nothing),
        (job_index.later_than, lambda cluster, job: []),
        (log_cap.LogCap, lambda cluster: SimpleNamespace(count=_nothing)),
        (log_segments.sizes, lambda folder: {}),
        (job_inputs.of_job, lambda job, packages: []),
        (job_files.is_staged, lambda node, job: job in _here().staged),
        (staging.recipe_of, lambda spec, *rest: spec.id),
        (staging.stage, lambda session, recipe: _here().staged.add(recipe)),
    ]


def _nodes():
    return [
        (node_state.find, lambda session: _here().node),
        (node_state.describe, _describe),
        (node_state.daemon, lambda node: _here().daemon),
        (node_state.is_alive, lambda node: bool(_here().daemon)),
        (node_state.service_settings, lambda node: _here().daemon and SETTINGS),
        (node_state.shares_the_heads_home, lambda node: _here().world.has_one_home and not node["is_head"]),
        (health_files.is_served, lambda node: bool(_here().service)),
        (host_service.RayWatch, lambda node: SimpleNamespace(is_dead=_is_ray_dead)),
        (rejoin.restart_ray, lambda node: fake_up.join(_here())),
        (dashboard_relay.serve_on_worker, _nothing),
        (dashboard_api.alive_nodes, _alive_nodes),
        (dashboard_api.running_jobs, lambda node, seconds: []),
        (dial.answering, _answering),
        (leases.mmap, SimpleNamespace(mmap=lambda descriptor, length: _here().lease_memory)),
        (leased_processes.end, _end_leased_processes),
    ]


def _the_rest():
    healthy = {
        "is_cordoned": False,
        "lacks_its_gpus": False,
        "start": _nothing,
        "faults": lambda: ([], []),
        "note_reported": _nothing,
    }
    return [
        (service_calls.ServiceClient, network.ServiceClient),
        (up.up, fake_up.up),
        (head_service.Controllers, controllers.Controllers),
        (head_service.JobLog, controllers.JobLog),
        (head_service.Notices, controllers.Notices),
        (head_service.Fence, lambda *_, **__: SimpleNamespace(apply=_nothing, lend=_nothing)),
        (host_service.Watcher, lambda *_: SimpleNamespace(**healthy)),
        (supervise.Notifier, lambda *_: SimpleNamespace(tell=_nothing)),
        (notices._notifier, lambda *_: SimpleNamespace(tell=_nothing, wait=_nothing)),
        (root_cause.of_bug, _fail_the_seed),
    ]


def _here():
    return clock.process.host


def _nothing(*_, **__):
    pass


def _fail_the_seed(where, traceback):
    raise AssertionError(f"a controller failed:\n{traceback}")


def _describe(session):
    host = _here()
    observed = {"running": host.is_ray_running, "jobs": sorted({share.job.id for share in host.shares})}
    return host.node and {**host.node, **observed, "started": host.started, "has_other_work": False}


def _is_ray_dead():
    return bool(_here().raylet) and not _here().is_ray_running


def _alive_nodes(session, seconds=0):
    host = _here()
    if not host.is_ray_running or not host.node["is_head"]:
        raise Refusal("Ray's dashboard did not answer")
    return [{"name": name} for name in host.world.ray_clusters[host.node["instance"]].raylets]


def _answering(addresses, port):
    world, head = _here().world, _here().world.hosts[addresses["head"]]
    if not world.network.links(_here(), head):
        clock.wait(1)
    return {"head": world.network.links(_here(), head) and head.is_ray_running and head.node["is_head"]}


def _end_leased_processes(node_dir, is_due):
    host = _here()
    for share in [share for share in host.shares if share.lease and is_due(share.lease)]:
        host.world.note(f"{host.name} kills its share of {share.job.id}")
        share.kill()
