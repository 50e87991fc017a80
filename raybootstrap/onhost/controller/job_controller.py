"""Runs one job from the head, attached or not."""

from __future__ import annotations

import gc
import os
import sys
import time
import traceback

from raybootstrap.core import debug
from raybootstrap.core.jobs import ranks, root_cause
from raybootstrap.core.jobs.launchers import LAUNCHERS, LaunchPlan
from raybootstrap.core.jobs.records import FailureRecord, JobSpec
from raybootstrap.core.jobs.states import State
from raybootstrap.onhost.controller.attempt import Attempt, Interruption
from raybootstrap.onhost.controller.executors import Executors, NotReady
from raybootstrap.onhost.controller.hang_watchdog import HangWatchdog
from raybootstrap.onhost.controller.surroundings import NoRoom, Surroundings
from raybootstrap.onhost.jobs.job_log import JobLog
from raybootstrap.onhost.system import limits


class Ended(Exception):
    """The job is over without a failure of its own processes."""

    def __init__(self, state: State, message: str) -> None:
        super().__init__(message)
        self.state = state


class JobController:
    def __init__(self, spec: JobSpec, log: JobLog, surroundings: Surroundings) -> None:
        self._spec, self._log, self._around = spec, log, surroundings
        self._executors: Executors | None = None
        self._started: float | None = None

    def run(self) -> None:
        self._log.enter("pending")
        try:
            failure = self._run_attempts()
        except Ended as end:
            self._release()
            self._log.end(end.state, str(end))
            return
        except Exception:
            failure = root_cause.of_bug("the head", traceback.format_exc())
        self._release()
        if failure:
            self._log.state["failure"] = failure
            self._log.end("failed", failure["summary"], failure["exit_status"])
        else:
            self._log.end("succeeded", "")

    def _run_attempts(self) -> FailureRecord | None:
        most, number = self._spec["max_restarts"], 0
        while (failure := self._attempt(number)) and number < most:
            number += 1
            self._log.state["failure"] = failure
            self._log.save()
            self._log.note(f"{failure['summary']}; restart {number} of {most}")
        return failure

    def _attempt(self, number: int) -> FailureRecord | None:
        self._end_if_interrupted()
        executors = self._acquire()
        try:
            port = executors.open()
        except NotReady as problem:
            self._release()
            return self._around.second_look(problem.failure) if problem.is_lost else problem.failure
        watchdog = HangWatchdog(self._spec, self._log, self._around.diagnose)
        attempt = Attempt(executors, watchdog.write, self._interruption, lambda now: self._watch(now, watchdog))
        self._started = self._started or time.monotonic()
        self._log.state.update({"attempt": number, "hosts": attempt.hosts, "exited": []})
        self._log.enter("running")
        failure = attempt.run(LAUNCHERS[self._spec["launcher"]](self._plan(executors, port, number)))
        if attempt.interrupted:
            raise Ended(attempt.interrupted.state, attempt.interrupted.message)
        if attempt.lost_hosts:
            self._release()
        is_lost = failure and failure["host"] in attempt.lost_hosts and failure["rank"] is None
        return self._around.second_look(failure) if failure and is_lost else failure

    def _plan(self, executors: Executors, port: int, number: int) -> LaunchPlan:
        spec = self._spec
        return LaunchPlan(
            job=spec["id"],
            argv=spec["command"],
            slots=executors.slots,
            subnets=self._around.subnets(),
            port=port,
            group=os.urandom(8).hex(),
            env={ranks.RENDEZVOUS_VARIABLE: self._around.barrier_address, ranks.ATTEMPT_VARIABLE: str(number)},
            attempt=number,
            max_restarts=spec["max_restarts"],
        )

    def _watch(self, attempt: Attempt, watchdog: HangWatchdog) -> FailureRecord | None:
        if attempt.exited != self._log.state["exited"]:
            self._log.state["exited"] = list(attempt.exited)
            self._log.save()
        return watchdog.failure()

    def _acquire(self) -> Executors:
        """Keeps the GPUs between attempts, so that a waiting job can't slip in."""
        if not self._executors:
            # Hosts of the last attempt come first, since its checkpoints are there.
            slots = sorted(self._spec["slots"], key=lambda slot: slot["host"] not in self._log.state["hosts"])
            try:
                self._executors = self._around.acquire(slots, self._on_wait)
            except NoRoom as error:
                raise Ended("failed", str(error)) from None
        return self._executors

    def _release(self) -> None:
        if self._executors:
            self._executors.release()
        self._executors = None

    def _on_wait(self, what: str) -> None:
        self._end_if_interrupted()
        if what and not self._spec["may_wait"]:
            raise Ended("busy", f"it needs {what}")
        if what and self._log.state["message"] != f"waiting for {what}":
            self._log.enter("waiting", f"waiting for {what}")
            self._log.note(f"waiting for {what}")

    def _interruption(self) -> Interruption | None:
        if request := self._around.stop_request():
            return Interruption("stopped", request["reason"], request["grace"])
        limit = self._spec["timeout"]
        if limit and self._started and time.monotonic() - self._started > limit:
            return Interruption("timed-out", f"it ran for more than {limit:g} s", self._spec["grace"])
        return None

    def _end_if_interrupted(self) -> None:
        if interruption := self._interruption():
            raise Ended(interruption.state, interruption.message)


def main() -> None:
    # Importing Ray makes many objects and no garbage.
    gc.set_threshold(100_000)
    limits.raise_soft_limits()
    debug.listen(lambda text: print(text, flush=True))
    surroundings = Surroundings(sys.argv[1])
    JobController(surroundings.spec, JobLog(*surroundings.folders), surroundings).run()
    # Ray's orderly exit takes half a second.
    os._exit(0)
