"""The head container: runs the usual `up` and `submit`, and watches every other container meanwhile."""

import concurrent.futures
import queue
import time
from functools import partial

from raybootstrap.actions import jobs, running
from raybootstrap.actions.managed.lifeline import Lifeline
from raybootstrap.actions.managed.verdict import HEARTBEAT_SECONDS, Ending, Verdict
from raybootstrap.actions.submit import submit
from raybootstrap.actions.up import up
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure, Finding, error, merged
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.jobs import JobRequest
from raybootstrap.model.results import Result
from raybootstrap.onhost.jobs import job_store
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.transport.peers import PeerFleet, Peers

# SageMaker kills 120 s after its SIGTERM.
TERMINATION_GRACE_SECONDS = 100
LOSS_GRACE_SECONDS = 8
RAY_WATCH_SECONDS = 10


class Head:
    def __init__(self, peers: Peers, request: JobRequest, quick_check: CheckOptions | None, emit: Emit) -> None:
        self._request, self._quick_check, self._emit = request, quick_check, emit
        name = peers.inventory.head
        self._lifelines = [Lifeline(peers, worker) for worker in peers.inventory.names if worker != name]
        # The second is for watching and stopping, while the first is busy with the job's log.
        self._fleet, self._watcher = PeerFleet(peers, name), PeerFleet(peers, name)
        self._losses: queue.SimpleQueue[Finding] = queue.SimpleQueue()
        self._terminating = False
        self._job: str | None = None

    def run(self, wait: float) -> Result:
        for lifeline in self._lifelines:
            in_background(partial(lifeline.hold, self.terminate, self._losses.put))
        try:
            self._await_workers(wait)
            return self._supervise(in_background(self._train))
        except Failure as failure:
            return Ending(status=143 if self._terminating else failure.exit_status, findings=failure.findings)

    def terminate(self) -> None:
        self._terminating = True

    def announce(self, verdict: Verdict) -> None:
        for lifeline in self._lifelines:
            lifeline.announce(verdict)

    def _await_workers(self, wait: float) -> None:
        deadline, told = time.monotonic() + wait, ""
        while missing := [lifeline for lifeline in self._lifelines if not lifeline.is_connected]:
            self._raise_if_interrupted()
            if time.monotonic() > deadline:
                words = f"It had not joined after {wait:g} s: {{}}."
                remedy = "Nothing was trained. See that container's log, or raise --wait."
                raise Failure(
                    *(error("host-missing", [one.worker], words.format(one.obstacle), remedy) for one in missing)
                )
            names = fold(lifeline.worker for lifeline in missing)
            if names != told:
                told = names
                self._emit(Note(f"Waiting for {told}."))
            time.sleep(0.2)

    def _train(self) -> Result:
        started = up(self._fleet, self._emit, self._quick_check)
        if started.exit_status:
            return started
        self._emit(started)
        submitted = submit(self._fleet, self._request, self._emit)
        self._job = submitted.job
        return jobs.attach(self._fleet, submitted, self._emit).model_copy(update={"earlier": started})

    def _supervise(self, training: concurrent.futures.Future[Result]) -> Result:
        next_look, stopping = time.monotonic(), False
        while not training.done():
            time.sleep(0.2)
            if self._job and time.monotonic() > next_look:
                next_look = time.monotonic() + RAY_WATCH_SECONDS
                self._look_at_ray()
            if self._job and not self._losses.empty():
                self._stop_job(LOSS_GRACE_SECONDS, "a host was lost")
                concurrent.futures.wait([training], LOSS_GRACE_SECONDS + 2)
            elif self._job and self._terminating and not stopping:
                stopping = True
                self._emit(Note(f"SIGTERM: the job has {TERMINATION_GRACE_SECONDS} s for a checkpoint."))
                self._stop_job(TERMINATION_GRACE_SECONDS, "a container got SIGTERM")
            self._raise_if_interrupted()
        try:
            result = training.result()
        except Failure as failure:
            result = Result(findings=failure.findings)
        if result.exit_status and (silent := self._silent_workers()):
            return Result(findings=merged([*silent, *result.findings]))
        return result

    def _raise_if_interrupted(self) -> None:
        if not self._losses.empty():
            raise Failure(self._losses.get())
        if self._terminating and not self._job:
            raise Failure(error("job-stopped", [], "SIGTERM came before the job began.", ""))

    def _stop_job(self, grace: float, reason: str) -> None:
        assert self._job
        with ignoring(Failure, because="the job ends with Ray, when this container does"):
            self._watcher.ask_head(job_store.request_stop, job=self._job, grace=grace, reason=reason)

    def _look_at_ray(self) -> None:
        """A driver would go on with the hosts that are left. A slow answer alone is no loss."""
        with ignoring(Failure, because="it is asked again soon"):
            cluster = running.look(self._watcher)
            if dead := [member.name for member in cluster.members if member.name not in cluster.alive]:
                self._losses.put(error("host-lost", dead, "Ray died there.", "See that container's log."))

    def _silent_workers(self) -> list[Finding]:
        """Ranks notice a dead host before its lifeline runs out, and it is the cause, not they."""
        since = time.monotonic()
        while silent := [lifeline for lifeline in self._lifelines if lifeline.last_heard < since]:
            if time.monotonic() - since > 4 * HEARTBEAT_SECONDS:
                break
            time.sleep(0.1)
        return [lifeline.lost("it stopped answering") for lifeline in silent]
