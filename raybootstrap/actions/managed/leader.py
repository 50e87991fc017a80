"""The leader: runs the usual `up` and `submit`, and watches every worker meanwhile."""

import concurrent.futures
import functools
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from raybootstrap.actions import running
from raybootstrap.actions.jobs import job_control
from raybootstrap.actions.jobs.logs import attach
from raybootstrap.actions.jobs.submit import submit
from raybootstrap.actions.lifecycle.up import up
from raybootstrap.actions.managed.lifeline import Lifeline
from raybootstrap.actions.managed.verdict import HEARTBEAT_SECONDS, Ending, Verdict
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

LOSS_GRACE_SECONDS = 8
RAY_WATCH_SECONDS = 10
GRACE_WATCH_SECONDS = 3
# A longer grace period means that the scheduler has not said when it will kill the job.
MAX_KNOWN_GRACE_SECONDS = 12 * 3600


class Work(NamedTuple):
    """What the leader is to run once the workers have joined."""

    # None to hold the cluster up, for jobs that are submitted from elsewhere.
    request: JobRequest | None
    quick_check: CheckOptions | None
    # Returns the seconds that a job has left. It is polled after SIGTERM, since a scheduler may shorten that time.
    grace: Callable[[], float]


class Leader:
    def __init__(
        self,
        peers: Peers,
        own_name: str | None,
        work: Work,
        terminating: threading.Event,
        emit: Emit,
        on_up: Callable[[], None] = lambda: None,
        signals: queue.SimpleQueue[int] | None = None,
    ) -> None:
        """Prepares a lifeline to each worker.

        `own_name` is the leader's own host, if no worker runs there. Signals put on `signals` are passed on to the
        ranks.
        """
        self._own_signals, self._workers_signals = signals or queue.SimpleQueue(), queue.SimpleQueue[int]()
        self._signal_noted: dict[int, float] = {}
        self._grace = functools.cache(work.grace)
        self._work, self._terminating, self._emit, self._on_up = work, terminating, emit, on_up
        self._lifelines = [Lifeline(peers, worker) for worker in peers.inventory.names if worker != own_name]
        # The second is for watching and stopping, while the first is busy with the job's log.
        self._fleet, self._control_fleet = PeerFleet(peers, own_name, emit), PeerFleet(peers, own_name)
        self._losses: queue.SimpleQueue[Finding] = queue.SimpleQueue()
        self._has_begun = False

    def run(self, wait: float) -> Result:
        """Waits up to `wait` seconds for the workers, then starts the cluster and runs the job."""
        for lifeline in self._lifelines:
            in_background(
                functools.partial(lifeline.hold, self._terminating.set, self._workers_signals.put, self._losses.put)
            )
        try:
            self._await_workers(wait)
            return self._supervise(in_background(self._train))
        except Failure as failure:
            return Ending(status=143 if self._terminating.is_set() else failure.exit_status, findings=failure.findings)

    def announce(self, verdict: Verdict) -> None:
        """Tells every worker how the job ended."""
        for lifeline in self._lifelines:
            lifeline.announce(verdict)

    def close(self) -> None:
        """Ends the leader's agents. One whose shell SIGTERM has killed would keep Slurm's step from ending."""
        self._fleet.close()
        self._control_fleet.close()

    def _await_workers(self, wait: float) -> None:
        deadline, announced = time.monotonic() + wait, ""
        while missing := [lifeline for lifeline in self._lifelines if not lifeline.is_connected]:
            self._raise_if_interrupted()
            if time.monotonic() > deadline:
                template = f"It had not joined after {wait:g} s: {{}}."
                remedy = "Nothing was trained. See that host's log; in SageMaker, --wait gives it longer."
                raise Failure(
                    *(
                        error("host-missing", [lifeline.worker], template.format(lifeline.why_not_connected), remedy)
                        for lifeline in missing
                    )
                )
            names = fold(lifeline.worker for lifeline in missing)
            if names != announced:
                announced = names
                self._emit(Note(f"Waiting for {announced}."))
            time.sleep(0.2)

    def _train(self) -> Result:
        started = up(self._fleet, self._emit, self._work.quick_check)
        if started.exit_status:
            return started
        self._emit(started)
        self._on_up()
        if not self._work.request:
            return self._hold()
        submitted = submit(self._fleet, self._work.request, self._emit)
        self._has_begun = True
        # The job's log is the scheduler's own, so the usual pointer to it would mislead.
        return attach(self._fleet, submitted, self._emit, points_to_log=False).model_copy(update={"earlier": started})

    def _hold(self) -> Result:
        """Keeps the cluster up until SIGTERM, and then waits for its jobs to end."""
        self._has_begun = True
        self._terminating.wait()
        for job in job_control.active(self._fleet):
            job_control.wait_up_to(self._fleet, job.id, self._grace() + 2)
        return Ending(status=143)

    def _supervise(self, training: concurrent.futures.Future[Result]) -> Result:
        """Waits for the training thread, and stops the job on SIGTERM or when a host is lost."""
        next_check, stopping = time.monotonic(), False
        grace = stopped_at = 0.0
        while not training.done():
            time.sleep(0.2)
            self._pass_signals_on()
            if self._has_begun and not stopping and time.monotonic() > next_check:
                next_check = time.monotonic() + RAY_WATCH_SECONDS
                self._report_dead_nodes()
            if self._has_begun and not self._losses.empty():
                self._stop_jobs(LOSS_GRACE_SECONDS, "a host was lost")
                concurrent.futures.wait([training], LOSS_GRACE_SECONDS + 2)
            elif self._has_begun and self._terminating.is_set() and not stopping:
                stopping, grace = True, self._grace()
                duration = f"{grace:g} s" if grace <= MAX_KNOWN_GRACE_SECONDS else "as long as the scheduler allows"
                self._emit(Note(f"SIGTERM: the job has {duration} for a checkpoint."))
                self._stop_jobs(grace, "SIGTERM came")
                stopped_at, next_check = time.monotonic(), time.monotonic() + GRACE_WATCH_SECONDS
            elif stopping and time.monotonic() > next_check:
                grace = self._shorten_grace(grace, stopped_at)
                next_check = time.monotonic() + GRACE_WATCH_SECONDS
            self._raise_if_interrupted()
        try:
            result = training.result()
        except Failure as failure:
            result = Result(findings=failure.findings)
        if result.exit_status and not stopping and (silent := self._silent_workers()):
            return Result(findings=merged([*silent, *result.findings]))
        return result

    def _shorten_grace(self, grace: float, stopped_at: float) -> float:
        """Shortens the grace period if the scheduler's kill has come closer, to leave time for stopping Ray.

        Returns the grace period now in force, counted from `stopped_at`.
        """
        latest = self._work.grace() + time.monotonic() - stopped_at
        if latest > grace - GRACE_WATCH_SECONDS:
            return grace
        self._stop_jobs(latest, "SIGTERM came")
        return latest

    def _pass_signals_on(self) -> None:
        while not self._own_signals.empty():
            self._note_signal(number := self._own_signals.get())
            for lifeline in self._lifelines if self._has_begun else ():
                lifeline.pass_on(number)
        while not self._workers_signals.empty():
            self._note_signal(self._workers_signals.get())

    def _note_signal(self, number: int) -> None:
        """Says that a signal came, once for all the workers that report it."""
        if time.monotonic() > self._signal_noted.get(number, 0):
            self._signal_noted[number] = time.monotonic() + 2 * HEARTBEAT_SECONDS
            fate = "for the ranks that have a handler for it" if self._has_begun else "before the job began"
            self._emit(Note(f"{signal.Signals(number).name} came, {fate}."))

    def _raise_if_interrupted(self) -> None:
        if not self._losses.empty():
            raise Failure(self._losses.get())
        if self._terminating.is_set() and not self._has_begun:
            raise Failure(error("job-stopped", [], "SIGTERM came before the job began.", ""))

    def _stop_jobs(self, grace: float, reason: str) -> None:
        with ignoring(Failure, because="they end with Ray, when the hosts do"):
            for job in job_control.active(self._control_fleet):
                self._control_fleet.ask_head(job_store.request_stop, job=job.id, grace=grace, reason=reason)

    def _report_dead_nodes(self) -> None:
        """Reports the hosts on which Ray has died as lost.

        A driver would go on with the hosts that are left. A slow answer alone is no loss.
        """
        with ignoring(Failure, because="it is asked again soon"):
            cluster = running.describe(self._control_fleet)
            if dead := [member.name for member in cluster.members if member.name not in cluster.alive]:
                self._losses.put(error("host-lost", dead, "Ray died there.", "Look for a lack of memory there."))

    def _silent_workers(self) -> list[Finding]:
        """Returns a finding for each worker that misses its next heartbeats.

        Ranks notice a dead host before its lifeline runs out, and that host is the cause of their failure.
        """
        since = time.monotonic()
        while silent := [lifeline for lifeline in self._lifelines if lifeline.last_heard < since]:
            if time.monotonic() - since > 4 * HEARTBEAT_SECONDS:
                break
            time.sleep(0.1)
        return [lifeline.loss_finding("it stopped answering") for lifeline in silent]
