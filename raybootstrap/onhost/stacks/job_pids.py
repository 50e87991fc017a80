"""Keeps track of which processes on this host are a job's, reading each process's variables only while it is new."""

from __future__ import annotations

from raybootstrap.onhost.stacks.stack_reader import OUR_HELPER, is_of_job
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import list_visible
from raybootstrap.onhost.system.processes import Process

# A process that is this new may yet start another program, with other variables.
YOUNG_READINGS = 3
# Ray starts each worker as this script, which imports Ray and only then takes on the job's variables.
RAYS_WORKER_SETUP = "/ray/_private/workers/setup_worker.py "


def is_being_set_up(process: Process) -> bool:
    """Whether it is not yet what it will be, however long that takes on a busy host. The raylet only names it."""
    return process.name != "raylet" and RAYS_WORKER_SETUP in processes.title(process)


class JobPids:
    def __init__(self, job: str, ray_id: str | None = None) -> None:
        self._job, self._ray_id = job, ray_id
        self._readings: dict[int, int] = {}
        self._found: dict[int, Process] = {}

    def refresh(self) -> list[Process]:
        """Lists the job's processes. Those below one of them count too, whatever their variables."""
        pids = sorted(int(name) for name in list_visible("/proc") if name.isdigit())
        self._readings = {pid: self._readings.get(pid, 0) + 1 for pid in pids}
        self._found = {pid: process for pid, process in self._found.items() if pid in self._readings}
        for pid in (pid for pid in pids if self._readings[pid] <= YOUNG_READINGS):
            self._found.pop(pid, None)
            if (process := processes.look_up(pid)) and self._is_jobs(process):
                self._found[pid] = process
            elif process and is_being_set_up(process):
                self._readings[pid] = 0
        return list(self._found.values())

    def _is_jobs(self, process: Process) -> bool:
        is_marked = process.parent in self._found or is_of_job(process, self._job, self._ray_id)
        return is_marked and not OUR_HELPER.search(processes.title(process))
