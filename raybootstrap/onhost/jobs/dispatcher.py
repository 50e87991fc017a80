"""The one process that all jobs in line share. It starts each in its turn, and ends when none is left."""

from __future__ import annotations

import os
import time
import traceback
from pathlib import Path

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import line, states
from raybootstrap.core.jobs.records import JobView, StopRequest
from raybootstrap.core.jobs.states import State
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.jobs import admission, job_copies, job_files
from raybootstrap.onhost.jobs.line import Line
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Refusal
from raybootstrap.onhost.system.files import read_record
from raybootstrap.onhost.system.notify import Notifier

PAUSE_SECONDS, TROUBLE_SECONDS = 0.4, 5


class Dispatcher:
    def __init__(self, node: NodeRecord) -> None:
        self._node, self._line = node, Line(node)
        self._notifiers: list[Notifier] = []

    def run(self) -> None:
        while self._has_work():
            try:
                self._step()
                time.sleep(PAUSE_SECONDS)
            except Exception:
                traceback.print_exc()
                time.sleep(TROUBLE_SECONDS)
        for notifier in self._notifiers:
            notifier.finish()

    def _has_work(self) -> bool:
        with admission.one_at_a_time(self._node, "dispatcher"):
            if admission.in_line(self._node):
                return True
            admission.dispatcher_record(self._node).unlink(missing_ok=True)
            return False

    def _step(self) -> None:
        with admission.one_at_a_time(self._node):
            before = admission.in_line(self._node)
            tickets, queued = self._line.tickets(), self._line.queued
        for ended in set(before) - set(queued):
            self._leave(ended)
        ready = [one for one in queued.values() if self._is_ready(one)]
        turns = dict(line.turns(tickets, self._line.usable())) if ready else {}
        for job in ready:
            turn = turns.get(job["id"])
            if turn and not turn.may_start:
                self._say(job, f"waiting for {turn.waits_for}")
            elif not job["message"].startswith(line.FOR_ANOTHER_JOB):
                self._start(job)

    def _is_ready(self, job: JobView) -> bool:
        """Whether only GPUs can hold it up. One that will never run is ended."""
        folders = job_files.job_dir(self._node["cluster"], job["id"]), job_files.private_dir(self._node, job["id"])
        if (folders[1] / "runner.json").exists():
            self._leave(job["id"])
        elif stop := next(filter(None, (read_record(one / "stop.json", StopRequest) for one in folders)), None):
            self._end(job, "stopped", stop["reason"])
        elif not (awaited := self._line.awaited(job)):
            return True
        elif not states.is_live(awaited):
            self._end(job, "failed", f"it was to run after {job['after']}, which did not succeed: {awaited}")
        return False

    def _say(self, job: JobView, message: str) -> None:
        if job["message"] != message:
            job["message"] = message
            log = admission.log_of(self._node, job["id"])
            log.enter("waiting", message)
            log.note(message)

    def _start(self, job: JobView) -> None:
        # It keeps its place until its controller has saved a state of its own.
        if job["after"]:
            admission.log_of(self._node, job["id"]).enter("waiting", "waiting for Ray to start it")
        with ignoring(Refusal, OSError, because="the job has failed, and says why"):
            admission.start_or_fail(self._node, job)
        self._leave(job["id"])

    def _end(self, job: JobView, state: State, message: str) -> None:
        node, log = self._node, admission.log_of(self._node, job["id"])
        log.end(state, message)
        job_copies.update(node["cluster"], node["name"], job["id"], log.state)
        self._leave(job["id"])
        if state == "failed" and job["notify"]:
            folder, env = Path(job_files.staged(node, job["id"])["folder"]), job_files.job_environment(node, job["id"])
            self._notifiers.append(Notifier(job["notify"], node["cluster"], folder, env, log.note))
            self._notifiers[-1].tell("failed", f"{job['id']} has failed: {message}", job["id"])

    def _leave(self, job: str) -> None:
        job_files.place_in_line(self._node, job).unlink(missing_ok=True)


def main() -> None:
    Dispatcher(node_state.current()).run()
    os._exit(0)
