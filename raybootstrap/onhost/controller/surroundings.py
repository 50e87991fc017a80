"""All that a job's controller needs of the head, of Ray and of the other hosts.

Ray is imported only when it is needed, which a driver's controller seldom does.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from raybootstrap.core.debug import ignoring
from raybootstrap.core.diagnosis.report import Diagnosis
from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.records import FailureRecord, SlotRecord, StopRequest
from raybootstrap.onhost.controller import hang_watchdog
from raybootstrap.onhost.controller.barrier_server import BarrierServer, secret_of
from raybootstrap.onhost.controller.executors import Executors, LocalExecutors
from raybootstrap.onhost.health import cordon_news, cordon_store, health_files
from raybootstrap.onhost.jobs import job_copies, job_files, log_cap
from raybootstrap.onhost.jobs.job_log import JobLog
from raybootstrap.onhost.jobs.line import Line
from raybootstrap.onhost.network import dial
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Refusal
from raybootstrap.onhost.system.files import read_record
from raybootstrap.onhost.system.notify import Notifier
from raybootstrap.onhost.system.timeouts import Task

if TYPE_CHECKING:
    from raybootstrap.onhost.controller.checkpoints import Checkpoints
    from raybootstrap.onhost.controller.recovery import Recovery


class NoRoom(Exception):
    """Too few of the job's hosts are up."""


class Surroundings:
    def __init__(self, job: str) -> None:
        self._job, self._node = job, node_state.current()
        self.folders = job_files.job_dir(self._node["cluster"], job), job_files.private_dir(self._node, job)
        spec = job_files.read_spec(self.folders[0])
        assert spec
        self.spec = spec
        self.barrier_address = BarrierServer(self._node["address"], secret_of(self._node["temp_dir"])).at
        self.log = JobLog(*self.folders, job_files.read_state(self.folders[0]))
        folder, env = Path(job_files.staged(self._node, job)["folder"]), job_files.job_environment(self._node, job)
        self.notifier = Notifier(spec["notify"], self._node["cluster"], folder, env, self.log.note)
        self._line = Line(self._node)
        self.recovery: Recovery | None = None
        self.checkpoints: Checkpoints | None = None

    def prepare(self) -> None:
        watched = health_files.watched(self._node)
        # The head's watcher runs the inventory's line for a cordon.
        if self.spec["notify"] and not (watched and watched["notify"] == self.spec["notify"]):
            Task(lambda: cordon_news.tell_of_new_ones(self._node["cluster"], self.notifier, self._job))
        if self.spec["recover"]:
            from raybootstrap.onhost.controller import recovery

            self.recovery = recovery.Recovery(self._node, self.spec, self.log.note)
        if self.spec["checkpoints"] and len(self.spec["folders"]) > 1:
            from raybootstrap.onhost.controller import checkpoints

            self.checkpoints = checkpoints.Checkpoints(self._node, self.spec, self.log.note)

    def seconds_as_head(self) -> float:
        return time.time() - node_state.started(self._node)

    def end(self) -> None:
        if self.spec["recover"]:
            with ignoring(Refusal, OSError, because="the job's own record is newer than the copy, and says so too"):
                job_copies.update(self._node["cluster"], self._node["name"], self._job, self.log.state)
        with ignoring(OSError, because="the next job to end does it"):
            log_cap.enforce(self._node["cluster"], self._job)

    def subnets(self) -> dict[str, str]:
        return job_files.staged(self._node, self._job)["subnets"]

    def acquire(self, candidates: list[SlotRecord], on_wait: Callable[[str], None]) -> Executors:
        is_driver = self.spec["launcher"] == "ray"
        if self.recovery and not is_driver:
            return self.recovery.acquire(candidates, self.log.state["hosts"], on_wait, self.promised)
        if is_driver and not self.spec["exclude"]:
            return LocalExecutors(self._job, self._node)
        from raybootstrap.onhost.controller.ray_executors import RayExecutors
        from raybootstrap.onhost.ray_adapter import reservation

        reservation.connect(self._node["head_address"])
        if is_driver:
            reservation.fence_off(self.spec["exclude"])
            return LocalExecutors(self._job, self._node)
        try:
            held = reservation.reserve(candidates, self.spec["nodes"], on_wait, self.cordoned, self.promised)
            return RayExecutors(self._job, held)
        except reservation.NeverFits as error:
            raise NoRoom(str(error)) from None

    def cordoned(self) -> dict[str, str]:
        return {} if self.spec["tests_cordoned"] else cordon_store.reasons(self._node["cluster"])

    def promised(self) -> set[str]:
        return self._line.promised(self._job)

    def stop_request(self) -> StopRequest | None:
        for folder in self.folders:
            with ignoring(Refusal, OSError, because="`stop` can be run again, and a wrong stop costs more"):
                if request := read_record(folder / "stop.json", StopRequest):
                    return request
        return None

    def diagnose(self) -> Diagnosis:
        return hang_watchdog.diagnose_apart(self._node, self._job)

    def second_look(self, lost: FailureRecord) -> FailureRecord:
        """For a host that was lost: asks whether the head can reach any other."""
        head, members = self._node["name"], node_state.members_of_cluster(self._node)
        others = {member["name"]: member["address"] for member in members if member["name"] != head}
        if lost["host"] == head or not others:
            return lost
        return root_cause.seen_from_the_head(lost, head, dial.answering(others, self._node["ports"]["node_manager"]))
