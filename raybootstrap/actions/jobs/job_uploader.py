"""Uploads a job's files and extra packages to the head."""

import hashlib
import socket
from typing import NamedTuple

from raybootstrap.actions.files import transfers
from raybootstrap.model.events import Emit
from raybootstrap.model.jobs import JobRequest
from raybootstrap.onhost.jobs import job_inputs
from raybootstrap.onhost.jobs.job_inputs import Input
from raybootstrap.onhost.transfer import trees
from raybootstrap.transport.fleet import Fleet


class EarlierJob(NamedTuple):
    """A job whose files can be reused from the head. `packages` is the key of its packages, if they can too."""

    job: str
    packages: str | None


class JobUploader:
    def __init__(self, fleet: Fleet, request: JobRequest, emit: Emit, earlier: EarlierJob | None) -> None:
        """Scans the working directory, so that one which can't be shipped is refused before any host is called."""
        self._fleet, self._request, self._emit, self._earlier = fleet, request, emit, earlier
        self._files: trees.Tree | None = None
        self.packages = earlier.packages if earlier else None
        if request.working_dir and not earlier:
            from raybootstrap.actions.files.shipping import to_ship, with_modules

            self._files = to_ship(request.working_dir, request.command, request.env_files, request.unshipped)
            self._files = with_modules(self._files, request.modules, request.unshipped)
        self.findings = transfers.of_names_left([], self._files.skipped if self._files else [], [])

    def bring_to_head(self, job: str, hosts: list[str]) -> list[Input]:
        """Puts the job's files and packages on the head, and lists them. `hosts` are those that may run the job."""
        request = self._request
        if (request.packages or request.requirements) and not self.packages:
            from raybootstrap.actions.jobs.job_packages import prepare

            # An earlier job's requirements come from a host, and may be a colleague's.
            folder = prepare(self._fleet, request, hosts, self._emit, may_build=not self._earlier)
            self.packages = folder.name if folder else None
            job_input = Input(kind="packages", job=job, key=self.packages or "")
            if folder and not self._fleet.ask_head(job_inputs.has, what=job_input):
                self._upload(job_input, trees.scan(folder))
        origin = ascii((socket.gethostname(), self._files and self._files.folder))
        files, *inputs = job_inputs.of_job(job, self.packages, hashlib.sha256(origin.encode()).hexdigest()[:12])
        if self._files:
            self._upload(files, self._files)
        elif self._earlier and not request.cwd:
            self._fleet.ask_head(job_inputs.take_files_of, old=self._earlier.job, job=job)
        else:
            return inputs
        return [files, *inputs]

    def _upload(self, job_input: Input, tree: trees.Tree) -> None:
        fleet = self._fleet
        fleet.speed_up(fleet.inventory.head, tree.size)
        fleet.ask_head(job_inputs.receive, what=job_input, sync=self._request.recover)
        transfers.upload(fleet, fleet.inventory.head, tree, f"the job's {job_input['kind']}", self._emit)
