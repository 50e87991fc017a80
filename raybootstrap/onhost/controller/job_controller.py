"""Runs one job from the head, attempt by attempt, whether or not a command is attached to it."""

from __future__ import annotations

import os
import time
import traceback
from dataclasses import replace
from typing import Any

from raybootstrap.core.cluster.lease import Lease
from raybootstrap.core.jobs import causes, ranks, recovery, root_cause
from raybootstrap.core.jobs.causes import Judgement
from raybootstrap.core.jobs.launchers import LAUNCHERS, LaunchPlan
from raybootstrap.core.jobs.placement import NeverFits
from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord, JobRecord, JobState, LogRecord
from raybootstrap.core.jobs.states import State
from raybootstrap.core.jobs.waits import NEWSWORTHY, Wait
from raybootstrap.onhost.controller.attempt import Attempt, Interruption
from raybootstrap.onhost.controller.attempt_watch import AttemptWatch
from raybootstrap.onhost.controller.executors import Executors, NotReady
from raybootstrap.onhost.controller.head_link import HeadLink, Replaced
from raybootstrap.onhost.controller.ports import Services, Unresumable
from raybootstrap.onhost.controller.post_mortem import PostMortem
from raybootstrap.onhost.controller.safety import JobSafety
from raybootstrap.onhost.controller.workloads import Workload, workload_of

# So that the record knows how long an attempt ran whose head is lost.
SAVE_SECONDS = 30
# An attempt whose record takes longer than this to store says what it waits for.
SLOW_COMMIT_SECONDS = 10
CAUSES = {"program": "the program", "hardware": "the hardware", "hang": "a hang", "unknown": "unknown", None: "unknown"}


class Ended(Exception):
    """The job is over without a failure of its own processes."""

    def __init__(self, state: State, message: str) -> None:
        super().__init__(message)
        self.state = state


class JobController:
    def __init__(self, record: JobRecord, services: Services) -> None:
        self._spec, self._services, self._log = record.spec, services, services.log
        self._head = HeadLink(record, services)
        self._safety = JobSafety(self._head, services, self._changed)
        self._workload: Workload | None = None
        self._executors: Executors | None = None
        # When its first attempt began, which may have been another controller's.
        self._started = time.monotonic() - record.state.seconds_used if record.state.attempts else None
        self._next_save = 0.0

    @property
    def _state(self) -> JobState:
        return self._head.state

    def run(self) -> None:
        try:
            self._head.start()
            self._run_to_an_end()
        except Replaced:
            self._release()

    def _run_to_an_end(self) -> None:
        try:
            self._workload = workload_of(self._spec, self._head, self._services)
            failure = self._run_attempts(self._workload)
        except Ended as end:
            self._finish(end.state, str(end))
            return
        except Replaced:
            raise
        except Exception:
            failure = root_cause.of_bug("the head", traceback.format_exc())
            # It may be Ray that has failed. The head's service starts another controller.
            if self._spec.recover:
                self._log.note("\n".join([failure.summary, *failure.last_lines[-6:]]))
                return
        if failure:
            self._finish("failed", failure.summary, failure)
        else:
            self._finish("succeeded", "")

    def _finish(self, state: State, message: str, failure: FailureRecord | None = None) -> None:
        attempts = self._state.attempts
        if state != "succeeded" and self._spec.may_restart and attempts and attempts[-1].cause is None:
            # A host that is cut off has not heard of the end, and runs on until its lease is up.
            self._head.end_attempt(self._workload.hosts_at_work(attempts[-1]) if self._workload else attempts[-1].hosts)
        self._release()
        if message:
            self._log.note(f"{state}: {message}")
        self._log.sync()
        last = self._changed(failure=failure or self._state.failure, ended_by_failure=bool(failure))
        if state == "succeeded":
            last = replace(last, warnings=[])
        self._head.commit(last.ending(time.time(), state, message, failure.exit_status if failure else None))
        # Only now can no other head run the job again, and need them.
        if state == "succeeded" and self._services.checkpoints:
            self._services.checkpoints.delete()

    def _run_attempts(self, workload: Workload) -> FailureRecord | None:
        failure = self._take_over(workload) or self._attempt(workload)
        while failure:
            last, step = self._state.attempts[-1], recovery.next_step(self._state.attempts, self._spec)
            why = f"The cause is {CAUSES[last.cause]}: {last.evidence}" if self._spec.recover else ""
            if not step.goes_on:
                self._log.note(why)
                return replace(failure, summary="; ".join(filter(None, [failure.summary, step.words])))
            self._end_if_interrupted()
            self._log.note(f"{failure.summary.rstrip('.')}; {step.words}\n{why}")
            self._head.report(self._changed(failure=failure))
            self._head.notify("restarted", f"restarts: {failure.summary.rstrip('.')}. {why}")
            self._pause(step.pause)
            failure = self._attempt(workload)
        return None

    def _take_over(self, workload: Workload) -> FailureRecord | None:
        """Clears up after another controller, and returns the failure of its last attempt."""
        if not self._state.attempts:
            return None
        last, last_heard = self._state.attempts[-1], self._state.at
        self._head.report(self._state.waiting(time.time(), Wait("old-ranks")))
        self._head.end_attempt(workload.hosts_at_work(last))
        if last.cause is None:
            self._change_last_attempt(ended=last.ended or last_heard)
            if last.epoch == self._state.epoch:
                self._record(causes.LOST_CONTROLLER, FailureRecord("its controller ended", "helper-ended"))
            else:
                self._record(causes.LOST_HEAD, FailureRecord("its head was lost", "head-lost"))
        return self._state.attempts[-1].failure

    def _attempt(self, workload: Workload) -> FailureRecord | None:
        self._end_if_interrupted()
        executors = self._acquire(workload)
        post_mortem = PostMortem(self._spec, self._head, self._services, workload)
        self._begin_attempt([slot["host"] for slot in executors.slots])
        try:
            self._end_if_interrupted()
            self._safety.begin(self._on_wait)
            failure, lost = self._run_ranks(workload, executors)
        except Unresumable as problem:
            raise Ended("failed", str(problem)) from None
        except NotReady as problem:
            self._safety.pause()
            failure, lost = problem.failure, {problem.failure.host or ""}
        if not failure:
            return None
        # From here on it has a place in the queue again.
        self._change_last_attempt(ended=time.time())
        judgement, failure = post_mortem.examine(self._state.attempts[-1], failure, lost, executors)
        self._record(judgement, failure)
        if lost or judgement.cause == "hardware" or (self._spec.recover and judgement.cause != "program"):
            self._release()
        return failure

    def _begin_attempt(self, hosts: list[str]) -> None:
        """Records a new attempt before it starts, so that a later head knows where to look for its ranks."""
        attempts, self._started = self._state.attempts, self._started or time.monotonic()
        attempt = AttemptRecord(len(attempts), hosts, time.time(), epoch=self._state.epoch)
        fresh: dict[str, Any] = {"attempt": attempt.number, "hosts": hosts, "exited": [], "progress": None}
        self._commit_as_running(attempts=[*attempts, attempt], **fresh)

    def _commit_as_running(self, **changes: Any) -> None:
        running: dict[str, Any] = {"state": "running", "message": "", "waits_for": None}
        slow_from = time.monotonic() + SLOW_COMMIT_SECONDS

        def on_wait() -> None:
            # Hosts whose homes are full still send heartbeats.
            is_stuck = (self._spec.recover and not self._head.view.has_quorum) or time.monotonic() > slow_from
            self._on_wait(Wait("quorum") if self._spec.may_wait and is_stuck else None)

        self._head.commit(self._changed(**running, **changes), on_wait)
        if self._state.state != "running":
            self._head.report(self._changed(**running))

    def _run_ranks(self, workload: Workload, executors: Executors) -> tuple[FailureRecord | None, set[str]]:
        """Runs the attempt's processes. Returns their failure, and the hosts that were lost."""
        spec, port = self._spec, executors.open(Lease.of(self._spec.id, self._spec))
        if spec.recover:
            # This head may have stood still since the attempt was recorded, and been replaced.
            self._commit_as_running()
        self._end_if_interrupted()

        def on_tick(attempt: Attempt) -> FailureRecord | None:
            self._watch(attempt)
            workload.follow(watch.tracker)
            return self._safety.lost_save(attempt)

        watch = AttemptWatch(spec, self._head, self._services, self._changed, on_tick)

        def write(records: list[LogRecord]) -> None:
            self._log.write(records)
            watch.note_output(records)
            self._safety.note_output(records)

        attempt = Attempt(executors, write, self._interruption, watch, self._log.show_bars, hurries=spec.recover)
        failure = attempt.run(LAUNCHERS[spec.launcher](self._plan(executors, port)))
        if not self._head.view.is_current:
            raise Replaced
        self._safety.end(attempt, failure)
        if attempt.interrupted:
            raise Ended(attempt.interrupted.state, attempt.interrupted.message)
        if failure:
            saved, tracker = self._safety.digest(), watch.tracker
            self._change_last_attempt(saved=saved, collectives=tracker.collectives, reached=dict(tracker.reached))
        return failure, attempt.lost_hosts

    def _plan(self, executors: Executors, port: int) -> LaunchPlan:
        spec, number = self._spec, self._state.attempt
        return LaunchPlan(
            job=spec.id,
            argv=list(spec.command),
            slots=executors.slots,
            subnets=self._services.subnets(),
            port=port,
            group=os.urandom(8).hex(),
            env={ranks.RENDEZVOUS_VARIABLE: self._services.barrier_address, ranks.ATTEMPT_VARIABLE: str(number)},
            attempt=number,
            max_restarts=spec.max_restarts,
            ray_runtime_env=spec.ray_runtime_env,
        )

    def _watch(self, attempt: Attempt) -> None:
        if attempt.exited != self._state.exited or (self._spec.recover and time.monotonic() > self._next_save):
            self._next_save = time.monotonic() + SAVE_SECONDS
            self._head.report(self._changed(exited=list(attempt.exited)))
        self._safety.watch(attempt)

    def _acquire(self, workload: Workload) -> Executors:
        """Keeps the GPUs between attempts, so that a waiting job can't slip in."""
        if self._executors and not workload.can_use_again(self._executors):
            self._release()
        try:
            self._executors = self._executors or workload.acquire(self._on_wait)
        except NeverFits as error:
            raise Ended("failed", str(error)) from None
        return self._executors

    def _release(self) -> None:
        if self._executors:
            self._executors.release()
        self._executors = None

    def _on_wait(self, wait: Wait | None) -> None:
        self._end_if_interrupted()
        if wait and not self._spec.may_wait:
            raise Ended("busy", f"it needs {wait.what}")
        if wait and self._state.message != str(wait):
            self._head.report(self._changed().waiting(time.time(), wait))
            self._log.note(str(wait))
            if self._state.attempts and wait.kind in NEWSWORTHY:
                self._head.notify("waiting", f"is {wait}")

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._end_if_interrupted()
            time.sleep(0.2)

    def _interruption(self) -> Interruption | None:
        view, limit = self._head.view, self._spec.timeout
        if not view.is_current:
            return Interruption("stopped", "it has another controller", 0)
        if view.stop:
            return Interruption("stopped", view.stop.reason, view.stop.grace)
        if limit and self._started and time.monotonic() - self._started > limit:
            return Interruption("timed-out", f"it ran for more than {limit:g} s", self._spec.grace)
        return None

    def _end_if_interrupted(self) -> None:
        if not self._head.view.is_current:
            raise Replaced
        if interruption := self._interruption():
            raise Ended(interruption.state, interruption.message)

    def _changed(self, **changes: Any) -> JobState:
        seconds_used = time.monotonic() - self._started if self._started else 0
        return self._state.changed(time.time(), seconds_used=seconds_used, **changes)

    def _change_last_attempt(self, **changes: Any) -> None:
        *earlier, last = self._state.attempts
        self._head.report(self._changed(attempts=[*earlier, replace(last, **changes)]))

    def _record(self, judgement: Judgement, failure: FailureRecord) -> None:
        cause, evidence = judgement.cause, judgement.evidence
        suspect = causes.suspect_of(failure) if cause != "hardware" else None
        self._change_last_attempt(
            cause=cause, evidence=evidence, is_ours=judgement.is_ours, failure=failure, suspect=suspect
        )
