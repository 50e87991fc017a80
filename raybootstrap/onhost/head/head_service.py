"""Runs `core.cluster.head` on the head: gives it the requests and the time, and carries out what it decides.

Whatever may block, like a disk or another host, runs on another thread and comes back as an event.
"""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, Callable

from raybootstrap.core import debug
from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.head import Head
from raybootstrap.core.cluster.job_requests import NOT_YET
from raybootstrap.core.cluster.liveness import Liveness
from raybootstrap.core.cluster.messages import Request
from raybootstrap.core.cluster.now import Now
from raybootstrap.core.cluster.outbox import Action, KillController, RunNotify, Send, StartController, WriteNote
from raybootstrap.core.cluster.replication import archive_hosts
from raybootstrap.core.jobs.records import JobRecord
from raybootstrap.core.jobs.states import State
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.head import archiver
from raybootstrap.onhost.head.controllers import Controllers
from raybootstrap.onhost.head.fence import Fence
from raybootstrap.onhost.head.notices import Notices
from raybootstrap.onhost.jobs import job_status
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.service_calls import ServiceClient, Unanswered
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.store import cordon_store, node_state, record_store
from raybootstrap.onhost.store.job_log import JobLog
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.repeat import repeat
from raybootstrap.onhost.system.timeouts import Task

BUSY_TICK_SECONDS, IDLE_TICK_SECONDS = 0.5, 2
ARCHIVE_SECONDS, FENCE_SECONDS = 2, 2
LISTING_SECONDS = 120
# These only read, so nothing follows from them. The next tick looks at what a heartbeat has changed.
QUIET_REQUESTS = (messages.Heartbeat, messages.Describe)
OF_THE_STATE = (
    *QUIET_REQUESTS,
    *(messages.Accept, messages.Stop, messages.MergeCordons, messages.Notify),
    *(messages.Watch, messages.Commit, messages.EndAttempt),
)


def _now() -> Now:
    return Now(time.monotonic(), time.time())


class HeadService:
    def __init__(self, node: NodeRecord, notify: str | None, ask_own_host: archiver.Ask, away_for: float) -> None:
        self._node, self._cluster, self._ask_own_host = node, node["cluster"], ask_own_host
        gpus, voters = self._members()
        cordons = cordon_store.read(self._cluster)
        self._head = Head(
            Liveness(node["name"], voters, time.monotonic(), away_for), node["epoch"], gpus, cordons.values()
        )
        self._changed = threading.Condition()
        self._events: deque[Callable[[], None]] = deque()
        self._controllers, self._notices = Controllers(node), Notices(node, notify)
        self._fence = Fence(node, may_be_set=bool(cordons))
        self._clients: dict[str, ServiceClient] = {}
        # Each of these keeps its work in order.
        self._own_disk, self._processes, self._decisions = _Worker(), _Worker(), _Worker()
        # Maps each host whose archive is in step to whether it keeps logs, and to the jobs that have changed since.
        self._in_step: dict[str, tuple[bool, set[str]]] = {}
        # Maps each host that is being brought in step to the jobs that have changed since that began.
        self._syncing: dict[str, set[str]] = {}
        # The jobs that `clean` has deleted, or is deleting.
        self._deleted: set[str] = set()
        for record in sorted(record_store.live(self._cluster), key=lambda record: record.spec.order):
            # Those of earlier heads are handed over by `up`, which asks all hosts what has become of them.
            if record.state.epoch == node["epoch"] and (node["epoch"] or record.spec.instance == node["instance"]):
                has_controller = record.spec.id in self._controllers.running
                self._head.restore(record, self._awaited(record), has_controller, _now())

    def start(self) -> None:
        repeat(self._tick, lambda: BUSY_TICK_SECONDS if self._head.jobs else IDLE_TICK_SECONDS)
        repeat(self._sync_archives, lambda: ARCHIVE_SECONDS)
        repeat(self._apply_fence, lambda: FENCE_SECONDS)

    def answer(self, request: Request[Any], seconds: float) -> Any:
        if isinstance(request, messages.Accept):
            record = request.record.merged(record_store.read(self._cluster, request.record.spec.id))
            request = replace(request, record=record, awaited=self._awaited(record))
        if isinstance(request, OF_THE_STATE):
            return self._ask_head(request, seconds)
        if isinstance(request, messages.IsInRay):
            alive = dashboard_api.alive_nodes(Session({}, self._cluster, self._node["name"]), seconds=2)
            return any(node["name"] == request.host for node in alive)
        if isinstance(request, messages.ApplyFence):
            self._fence.lend(request.borrower, request.borrowed)
            return self._apply_fence() if request.waits else None
        if isinstance(request, messages.StopCopying):
            self._deleted.update(request.jobs)
            return None
        if isinstance(request, messages.ReloadMembers):
            members = self._members()
            with self._changed:
                self._head.set_members(*members)
                return self._advance()
        return self._ask_own_host(request)

    def _ask_head(self, request: Request[Any], seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        with self._changed:
            reply = self._head.answer(request, _now())
            if not isinstance(request, QUIET_REQUESTS):
                self._advance()
            while reply is NOT_YET and (reply := self._head.answer(request, _now())) is NOT_YET:
                if time.monotonic() > deadline:
                    raise Unanswered("not yet")
                self._changed.wait(deadline - time.monotonic())
        return reply

    def _tick(self) -> None:
        ended = self._controllers.ended()
        with self._changed:
            for job, last_words in ended.items():
                self._head.note_controller_ended(job, last_words, _now())
            self._advance()

    def _change(self, event: Callable[[], None]) -> None:
        self._events.append(event)
        self._decisions.put(self._take_events)

    def _take_events(self) -> None:
        """One thread decides on all that have come at once, so that a flood of them holds up no heartbeat."""
        if self._events:
            with self._changed:
                while self._events:
                    self._events.popleft()()
                self._advance()

    def _advance(self) -> None:
        for action in self._head.advance(_now()):
            self._carry_out(action)
        self._changed.notify_all()

    def _carry_out(self, action: Action) -> None:
        if isinstance(action, Send):
            uses_own_disk = action.host == self._head.name and not isinstance(action.request, messages.EndProcesses)
            (self._own_disk.put if uses_own_disk else Task)(partial(self._send, action))
        elif isinstance(action, WriteNote):
            self._own_disk.put(lambda: JobLog(self._node, action.job, action.epoch).note(action.text))
        elif isinstance(action, StartController):
            self._processes.put(partial(self._start_controller, action))
        elif isinstance(action, KillController):
            self._processes.put(partial(self._controllers.kill, action.job))
        elif isinstance(action, RunNotify):
            self._processes.put(partial(self._notices.run, action))

    def _send(self, send: Send) -> None:
        try:
            reply = self._ask(send.host, send.request)
        except Exception as problem:
            debug.note(f"{send.host} did not do {type(send.request).__name__}: {problem}")
            self._change(lambda: self._head.note_failure(send, _now()))
        else:
            self._change(partial(self._head.note_reply, send, reply))

    def _ask(self, host: str, request: Request[Any]) -> Any:
        if host == self._head.name:
            return self._ask_own_host(request)
        address = self._head.liveness.heartbeats[host].address
        if address not in self._clients:
            self._clients[address] = ServiceClient(self._node, address)
        if isinstance(request, messages.ListArchive):
            return self._clients[address].call(request, LISTING_SECONDS)
        return self._clients[address].call(request)

    def _start_controller(self, start: StartController) -> None:
        try:
            self._controllers.start(start.spec, start.term)
        except Exception as problem:
            why = f"its controller could not be started: {problem}"
            self._change(lambda: self._head.note_controller_ended(start.spec.id, why, _now()))

    def _apply_fence(self) -> None:
        with self._changed:
            cordoned, silent = self._head.cordons.reasons, self._head.members.silent
        self._fence.apply(cordoned, silent)

    def _sync_archives(self) -> None:
        with self._changed:
            head, now = self._head, time.monotonic()
            keepers = archive_hosts(head.liveness, list(head.members.gpus), now)
            answering = {host for host in head.members.gpus if host != head.name and head.liveness.answers(host, now)}
            logged = [name for name, job in head.jobs.items() if job.has_controller or job.over_at is not None]
            for host in self._in_step.keys() - answering:
                del self._in_step[host]
            for changed in self._syncing.values():
                changed.update(logged)
            for host in answering - self._syncing.keys():
                keeps_logs = host in keepers
                kept_logs, behind = self._in_step.get(host, (None, set()))
                jobs = [*behind, *logged] if kept_logs == keeps_logs else None
                if jobs is None or (jobs and keeps_logs):
                    self._syncing[host] = set()
                    Task(partial(self._sync_archive, host, jobs, keeps_logs))

    def _sync_archive(self, host: str, jobs: list[str] | None, keeps_logs: bool) -> None:
        behind = None
        try:
            other = partial(self._ask, host)
            behind = archiver.sync(self._ask_own_host, other, jobs, keeps_logs=keeps_logs, deleted=self._deleted)
        except (Refusal, OSError) as problem:
            debug.note(f"the copies on {host} could not be brought in step: {problem}")
            # As a rule its disk is full, and listing every job again at once would not help.
            time.sleep(10 * ARCHIVE_SECONDS)
        finally:
            with self._changed:
                changed = self._syncing.pop(host)
                if behind is None:
                    self._in_step.pop(host, None)
                else:
                    self._in_step[host] = keeps_logs, {*behind, *changed}

    def _members(self) -> tuple[dict[str, int], list[str]]:
        node = node_state.refreshed(self._node)
        gpus = {member["name"]: len(member["gpus"]) for member in node["members"]}
        return gpus, node["voters"] or list(gpus)

    def _awaited(self, record: JobRecord) -> State | None:
        """Reads from the disk the state of the job that this one runs after, which the head may yet resume."""
        other = record_store.read(self._cluster, record.spec.after) if record.spec.after else None
        if not other:
            return None
        if other.state.has_ended:
            return other.state.state if other.state.is_final else "waiting"
        return job_status.without_a_head(other, job_status.RAY_STOPPED).state


class _Worker:
    """Does its work in order, on a thread of its own."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        repeat(lambda: self._work.get()(), lambda: 0)

    def put(self, work: Callable[[], object]) -> None:
        self._work.put(work)
