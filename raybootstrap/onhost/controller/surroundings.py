"""All that a job's controller needs of the head, of Ray and of the other hosts.

Ray is imported only when it is needed, which a driver's controller seldom does.
"""

from __future__ import annotations

from typing import Callable

from raybootstrap.core.debug import ignoring
from raybootstrap.core.diagnosis.report import Diagnosis
from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.records import FailureRecord, SlotRecord, StopRequest
from raybootstrap.onhost.controller import hang_watchdog
from raybootstrap.onhost.controller.barrier_server import BarrierServer, secret_of
from raybootstrap.onhost.controller.executors import Executors, LocalExecutors
from raybootstrap.onhost.health import cordon_store
from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.network import dial
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Refusal
from raybootstrap.onhost.system.files import read_record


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

    def subnets(self) -> dict[str, str]:
        return job_files.staged(self._node, self._job)["subnets"]

    def acquire(self, candidates: list[SlotRecord], on_wait: Callable[[str], None]) -> Executors:
        is_driver = self.spec["launcher"] == "ray"
        if is_driver and not self.spec["exclude"]:
            return LocalExecutors(self._job, self._node)
        from raybootstrap.onhost.controller.ray_executors import RayExecutors
        from raybootstrap.onhost.ray_adapter import reservation

        reservation.connect(self._node["head_address"])
        if is_driver:
            reservation.fence_off(self.spec["exclude"])
            return LocalExecutors(self._job, self._node)
        try:
            return RayExecutors(self._job, reservation.reserve(candidates, self.spec["nodes"], on_wait, self.cordoned))
        except reservation.NeverFits as error:
            raise NoRoom(str(error)) from None

    def cordoned(self) -> dict[str, str]:
        return {} if self.spec["tests_cordoned"] else cordon_store.reasons(self._node["cluster"])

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
