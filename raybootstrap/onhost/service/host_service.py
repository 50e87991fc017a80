"""The process that serves one host until its Ray node is stopped. The daemon starts it again if it ends."""

from __future__ import annotations

import fcntl
import os
import sys
import time
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from raybootstrap.core import debug
from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.liveness import IDLE_INTERVAL
from raybootstrap.core.cluster.messages import Request
from raybootstrap.core.health import cordons
from raybootstrap.core.health.records import ServiceSettings
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.health.watcher import Watcher
from raybootstrap.onhost.node import dashboard_relay, helper, rejoin
from raybootstrap.onhost.node.ray_watch import RayWatch
from raybootstrap.onhost.rpc import connection, service_calls
from raybootstrap.onhost.rpc.service_calls import ServiceClient
from raybootstrap.onhost.service.archive import Archive
from raybootstrap.onhost.service.heartbeats import Heartbeats
from raybootstrap.onhost.service.leases import Leases
from raybootstrap.onhost.store import cordon_store, health_files, node_state
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.repeat import repeat

if TYPE_CHECKING:
    from raybootstrap.onhost.head.head_service import HeadService
    from raybootstrap.onhost.service.job_samples import JobSamples

HEARTBEAT_SECONDS = 5
# After a cut, Ray may take this long to give the host up.
REJOIN_SECONDS, REJOIN_CHECK_SECONDS = 90, 3
# Of the different things that go wrong, the log takes only so many.
MOST_LOGGED = 200


class HostService:
    def __init__(self, node: NodeRecord, settings: ServiceSettings, lease_memory: int) -> None:
        self._node, self._settings = node, settings
        self._ray, self._leases = RayWatch(node), Leases(node["temp_dir"], lease_memory)
        self._watcher, self._to_head = Watcher(node, settings.watched), ServiceClient.of_head(node)
        self._heartbeats = Heartbeats(node, self._send_heartbeat, self._watcher, self._leases, self._ray)
        self._archive = Archive(node, self._heartbeats.set_busy)
        self._head: HeadService | None = None

    def start(self) -> None:
        repeat(self._leases.enforce_for_ever, lambda: 1)
        if self._node["is_head"]:
            # A worker saves the memory of these imports.
            from raybootstrap.onhost.head.head_service import HeadService

            away_for = self._leases.clock.silence(time.monotonic()).of_head
            self._head = HeadService(self._node, self._settings.watched["notify"], self._answer_as_host, away_for)
            self._head.start()
        else:
            repeat(self._rejoin_if_given_up, lambda: REJOIN_CHECK_SECONDS)
            repeat(partial(dashboard_relay.serve_on_worker, self._node), lambda: 5)
        repeat(self._serve, lambda: 1)
        repeat(self._heartbeats.send_for_ever, lambda: 1)
        self._watcher.is_cordoned |= self._node["name"] in cordon_store.reasons(self._node["cluster"])
        self._watcher.start()
        self._archive.load()

    @cached_property
    def _job_samples(self) -> JobSamples:
        # A host that has had no job saves the memory of these imports.
        from raybootstrap.onhost.service.job_samples import JobSamples

        return JobSamples(self._node)

    def _serve(self) -> None:
        with service_calls.listen(self._node) as listener:
            key = service_calls.key_of(self._node)
            connection.serve(listener, key, self._talk)

    def _talk(self, caller: connection.Connection) -> None:
        caller.settimeout(service_calls.IDLE_SECONDS)
        if self._head and caller.next_byte() == dashboard_relay.GREETING[:1]:
            caller.settimeout(None)
            dashboard_relay.serve_on_head(self._node, caller)
        else:
            service_calls.answer_requests(partial(self._answer, caller), caller)

    def _answer(self, caller: connection.Connection, request: Request[Any], seconds: float) -> Any:
        if isinstance(request, messages.StartHelper):
            return helper.start(self._node, request, caller)
        return self._head.answer(request, seconds) if self._head else self._answer_as_host(request)

    def _answer_as_host(self, request: Request[Any]) -> Any:
        if isinstance(request, messages.HasQuorum):
            return self._leases.clock.silence(time.monotonic()).of_quorum < 3 * IDLE_INTERVAL
        if isinstance(request, messages.EndProcesses):
            return self._leases.end_processes(request.job, self._ray.is_dead())
        if isinstance(request, (messages.SampleJob, messages.FindTroubles)):
            return self._job_samples.answer(request)
        if isinstance(request, messages.StoreCordons):
            self._watcher.is_cordoned = self._node["name"] in cordons.reasons(cordons.newest(request.cordons))
        return self._archive.answer(request)

    def _send_heartbeat(self, heartbeat: messages.Heartbeat) -> float | None:
        if self._head:
            quorum_age: float | None = self._head.answer(heartbeat, HEARTBEAT_SECONDS)
            return quorum_age
        return self._to_head.call(heartbeat, HEARTBEAT_SECONDS)

    def _rejoin_if_given_up(self) -> None:
        was_cut_off = time.monotonic() - self._heartbeats.reconnected_at < REJOIN_SECONDS
        if (
            was_cut_off
            and not self._to_head.call(messages.IsInRay(self._node["name"]))
            and rejoin.restart_ray(self._node)
        ):
            self._heartbeats.reconnected_at = float("-inf")
            debug.note("Ray had given this host up while it was cut off, and has been started again.")


class _Log:
    """Writes each different line once, so that a lasting trouble can't fill the disk."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def __call__(self, text: str) -> None:
        if text in self._logged or len(self._logged) >= MOST_LOGGED:
            return
        try:
            os.write(2, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode(errors="replace"))
        except OSError:
            # The disk is full, and there is nowhere else to say so. It is tried again the next time.
            return
        self._logged.add(text)


def main() -> None:
    node = node_state.current()
    # Held for as long as this process lives. It waits here if another service still runs, of whatever release.
    fcntl.flock(os.open(health_files.service_lock(node), os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    if not (settings := node_state.service_settings(node)):
        return
    debug.listen(_Log())
    HostService(node, settings, int(sys.argv[1])).start()
    processes.give_back_free_memory()
    while node_state.service_path(node).exists():
        time.sleep(4 * IDLE_INTERVAL)
