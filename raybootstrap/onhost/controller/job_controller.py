"""Runs one job from the head, attached or not."""

from __future__ import annotations

import gc
import os
import sys
import time
import traceback

from raybootstrap.core import debug
from raybootstrap.core.jobs import causes, ranks, recovery, root_cause
from raybootstrap.core.jobs.causes import Judgement
from raybootstrap.core.jobs.launchers import LAUNCHERS, LaunchPlan
from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord, JobSpec
from raybootstrap.core.jobs.states import State
from raybootstrap.onhost.controller.attempt import Attempt, Interruption
from raybootstrap.onhost.controller.executors import Executors, NotReady
from raybootstrap.onhost.controller.hang_watchdog import HangWatchdog
from raybootstrap.onhost.controller.surroundings import NoRoom, Surroundings
from raybootstrap.onhost.jobs.job_log import JobLog
from raybootstrap.onhost.system import limits, notify

# So that the record knows how long an attempt ran whose head is lost.
SAVE_SECONDS = 30
CAUSES = {"program": "the program", "hardware": "the hardware", "hang": "a hang", "unknown": "unknown", None: "unknown"}


class Ended(Exception):
    """The job is over without a failure of its own processes."""

    def __init__(self, state: State, message: str) -> None:
        super().__init__(message)
        self.state = state


class JobController:
    def __init__(self, spec: JobSpec, log: JobLog, surroundings: Surroundings) -> None:
        self._spec, self._log, self._around = spec, log, surroundings
        self._executors: Executors | None = None
        self._attempts = log.state["attempts"]
        # Of the first attempt, which may have been another controller's.
        self._started = time.monotonic() - (time.time() - self._attempts[0]["started"]) if self._attempts else None
        self._next_save, self._last_heard = 0.0, log.state["at"]

    def run(self) -> None:
        self._log.save()
        try:
            self._around.prepare()
            failure = self._run_attempts()
        except Ended as end:
            self._finish(end.state, str(end))
            return
        except Exception:
            failure = root_cause.of_bug("the head", traceback.format_exc())
            # It may be Ray that has failed. The head's watcher starts another controller.
            if self._spec["recover"]:
                self._log.note("\n".join([failure["summary"], *failure["last_lines"][-6:]]))
                return
        if failure:
            self._log.state["failure"] = failure
            self._finish("failed", failure["summary"], failure["exit_status"])
        else:
            self._finish("succeeded", "")

    def _finish(self, state: State, message: str, exit_status: int | None = None) -> None:
        recovering = self._around.recovery
        if not recovering:
            self._release()
        if self._attempts and self._attempts[-1]["ended"] is None:
            self._attempts[-1]["ended"] = time.time()
        self._log.end(state, message, exit_status)
        if recovering:
            recovering.keep_copies(self._executors, self._log.state)
            self._release()
        self._around.end()
        if state == "succeeded":
            self._tell("succeeded", "has succeeded")
        elif state != "stopped":
            self._tell("failed", f"has failed: {message}")

    def _run_attempts(self) -> FailureRecord | None:
        failure = (self._take_over() if self._log.state["term"] else None) or self._attempt()
        while failure:
            last, step = self._attempts[-1], recovery.next_step(self._attempts, self._spec)
            why = f" The cause is {CAUSES[last['cause']]}: {last['evidence']}" if self._spec["recover"] else ""
            self._log.note(
                f"{failure['summary'].rstrip('.')}; {step.words}\n{why.strip()}" if step.goes_on else why.strip()
            )
            if not step.goes_on:
                return {**failure, "summary": "; ".join(filter(None, [failure["summary"], step.words]))}
            self._log.state["failure"] = failure
            self._log.save()
            self._tell("restarted", f"restarts: {failure['summary'].rstrip('.')}.{why}")
            self._pause(step.pause)
            failure = self._attempt()
        return None

    def _take_over(self) -> FailureRecord | None:
        """After another controller. Its ranks end by themselves, within the time in which a host counts as lost."""
        as_head = self._around.seconds_as_head()
        is_new_head = as_head < time.time() - (self._last_heard or self._spec["submitted"])
        self._log.enter("waiting", "waiting for the ranks of its last attempt to be gone")
        self._pause(self._spec["lost_after"] - (as_head if is_new_head else 0))
        if not self._attempts:
            return None
        if (last := self._attempts[-1])["cause"] is None:
            last["ended"] = last["ended"] or self._last_heard
            found = causes.LOST_HEAD if is_new_head else causes.LOST_CONTROLLER
            self._record(found, root_cause.plain("its head was lost" if is_new_head else "its controller ended"))
        return last["failure"]

    def _attempt(self) -> FailureRecord | None:
        self._end_if_interrupted()
        executors, around, number = self._acquire(), self._around, len(self._attempts)
        hosts = [slot["host"] for slot in executors.slots]
        record = AttemptRecord(
            number=number,
            hosts=hosts,
            started=time.time(),
            ended=None,
            cause=None,
            failure=None,
            evidence="",
            is_ours=False,
        )
        self._attempts.append(record)
        if around.recovery:
            around.recovery.begin_attempt()
        failure, lost = self._run_with_checkpoints(executors, number)
        if not failure:
            return None
        record["ended"] = time.time()
        # From here on it has a place in line again.
        self._log.save()
        if around.recovery:
            self._record(around.recovery.find_cause(record, failure, lost, executors), failure)
        else:
            self._record(causes.at_a_glance(failure, bool(lost)), failure)
        if lost or (around.recovery and record["cause"] != "program"):
            self._release()
        if not around.recovery and failure["host"] in lost and failure["rank"] is None:
            record["failure"] = around.second_look(failure)
        return record["failure"]

    def _run_with_checkpoints(self, executors: Executors, number: int) -> tuple[FailureRecord | None, set[str]]:
        """With the hosts that were lost."""
        checkpoints, recovering, has_succeeded = self._around.checkpoints, self._around.recovery, False
        try:
            if checkpoints:
                checkpoints.begin(
                    self._attempts, recovering.lookout.silent if recovering else None, self._end_if_interrupted
                )
            failure, lost = self._run_ranks(executors, number)
            has_succeeded = not failure
            return failure, lost
        except NotReady as problem:
            self._release()
            return problem.failure, {problem.failure["host"] or ""} if problem.is_lost else set()
        finally:
            if checkpoints:
                checkpoints.end(has_succeeded)

    def _run_ranks(self, executors: Executors, number: int) -> tuple[FailureRecord | None, set[str]]:
        spec, port = self._spec, executors.open()
        watchdog = HangWatchdog(spec, self._log, self._around.diagnose, lambda text: self._tell("hung", text))
        lost_after = spec["lost_after"] if spec["recover"] else None
        attempt = Attempt(
            executors,
            watchdog.write,
            self._interruption,
            lambda now: self._watch(now, watchdog),
            lost_after,
            self._log.show_bars,
        )
        self._started = self._started or time.monotonic()
        self._log.state.update({"attempt": number, "hosts": attempt.hosts, "exited": []})
        self._log.enter("running")
        if self._around.recovery:
            self._around.recovery.keep_copies(executors, self._log.state)
        failure = attempt.run(LAUNCHERS[spec["launcher"]](self._plan(executors, port, number)))
        if attempt.interrupted:
            raise Ended(attempt.interrupted.state, attempt.interrupted.message)
        return failure, attempt.lost_hosts

    def _record(self, judgement: Judgement, failure: FailureRecord) -> None:
        last = self._attempts[-1]
        last.update({"cause": judgement.cause, "evidence": judgement.evidence, "is_ours": judgement.is_ours})
        last["failure"] = failure

    def _tell(self, event: notify.Event, text: str) -> None:
        self._around.notifier.tell(event, f"{self._spec['id']} {text}", self._spec["id"], self._log.state["hosts"])

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._end_if_interrupted()
            time.sleep(0.2)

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
        recovering = self._around.recovery
        if attempt.exited != self._log.state["exited"] or (recovering and time.monotonic() > self._next_save):
            self._log.state["exited"], self._next_save = list(attempt.exited), time.monotonic() + SAVE_SECONDS
            self._log.save()
        if recovering and recovering.lookout.is_cut_off:
            return root_cause.plain("the head has lost most of the other hosts")
        return watchdog.failure()

    def _acquire(self) -> Executors:
        """Keeps the GPUs between attempts, so that a waiting job can't slip in."""
        before, shunned = self._log.state["hosts"], recovery.left_out(self._attempts) if self._spec["recover"] else []
        if recovering := self._around.recovery:
            recovering.await_quorum(self._on_wait)
            if self._spec["slots"] and recovering.unusable(before):
                self._release()
        if not self._executors:
            # Hosts of the last attempt come first, since its checkpoints are there.
            slots = sorted(self._spec["slots"], key=lambda slot: (slot["host"] in shunned, slot["host"] not in before))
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
            # GPUs that other work holds come and go, and are no news.
            if self._attempts and not what.startswith(("GPUs", "Ray", "its turn")):
                self._tell("waiting", f"is waiting for {what}")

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
    JobController(surroundings.spec, surroundings.log, surroundings).run()
    surroundings.notifier.finish()
    # Ray's orderly exit takes half a second.
    os._exit(0)
