"""The methods of `Cluster` that are about jobs."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from raybootstrap.actions.connection import Connection, Hosts, JobFailed, PathLike
from raybootstrap.actions.files import fetch
from raybootstrap.actions.jobs import diagnose, job_control, ray_jobs, submit
from raybootstrap.actions.jobs.logs import LogFilter, attach, read_log
from raybootstrap.actions.jobs.profile import profile
from raybootstrap.actions.jobs.resubmit import resubmit
from raybootstrap.core.findings import bad_usage
from raybootstrap.core.jobs.records import GRACE_SECONDS, LOST_AFTER_SECONDS
from raybootstrap.model import results
from raybootstrap.model.events import Output
from raybootstrap.model.jobs import Job, JobRequest, Launcher, LogLine
from raybootstrap.model.profiles import Profile
from raybootstrap.model.transfers import FilesResult
from raybootstrap.sources import arguments
from raybootstrap.transport.fleet import Fleet


class ClusterJobs(Connection):
    def submit(
        self,
        command: str | Sequence[str] | JobRequest,
        *,
        launcher: Launcher = "ray",
        nproc_per_node: int | None = None,
        nodes: int | None = None,
        hosts: Hosts = (),
        exclude: Hosts = (),
        working_dir: PathLike | None = None,
        cwd: str | None = None,
        env: Mapping[str, object] | None = None,
        max_restarts: int = 0,
        timeout: float | None = None,
        diagnose_after: float = 300,
        hang_timeout: float | None = None,
        recover: bool = False,
        lost_after: float = LOST_AFTER_SECONDS,
        notify: str | None = None,
        name: str | None = None,
        after: str | None = None,
        checkpoints: str | None = None,
        packages: str | Sequence[str] = (),
        requirements: PathLike | Sequence[PathLike] = (),
        runtime_env: Mapping[str, Any] | PathLike | None = None,
        detach: bool = False,
    ) -> results.JobResult:
        """Submits a job, and waits for it to end unless `detach` is set.

        A command given as a string is split like a shell line, but no shell runs it. `packages` is the command line's
        `--with`.
        """
        request = (
            command
            if isinstance(command, JobRequest)
            else arguments.job_request(
                command,
                launcher=launcher,
                nproc_per_node=nproc_per_node,
                nodes=nodes,
                hosts=hosts,
                exclude=exclude,
                working_dir=working_dir,
                cwd=cwd,
                env=env or {},
                max_restarts=max_restarts,
                timeout=timeout,
                diagnose_after=diagnose_after,
                hang_timeout=hang_timeout,
                recover=recover,
                lost_after=lost_after,
                notify=notify,
                name=name,
                after=after,
                checkpoints=checkpoints,
                packages=packages,
                requirements=requirements,
                runtime_env=runtime_env,
            )
        )
        with self._connected("at head", early=request.hosts) as fleet:
            submitted = submit.submit(fleet, request, self._emit)
            return submitted if detach else self.wait(submitted)

    def resubmit(
        self,
        job: str | None = None,
        *,
        in_place: bool = False,
        env: Mapping[str, object] | None = None,
        args: str | Sequence[str] = (),
        detach: bool = False,
        **options: Any,
    ) -> results.JobResult:
        """Submits a job again, with its files and options.

        `args` are added to its command. `options` are `submit`'s, and replace its own, but `env`, `packages` and
        `requirements` add to them.
        """
        if unknown := [name for name in options if name not in RESUBMIT_OPTIONS]:
            raise bad_usage(f"`resubmit` takes no `{unknown[0]}`.", f"It takes: {', '.join(RESUBMIT_OPTIONS)}.")
        more, changes = arguments.words(args), arguments.job_options({**options, "env": env})
        with self._at_job(job, ray_jobs.find_ours) as (fleet, found):
            submitted = resubmit(fleet, found, in_place, more, changes, self._emit)
            return submitted if detach else self.wait(submitted)

    def wait(self, job: str | results.JobResult | None = None) -> results.JobResult:
        """Waits for a job to end, and sends its output to `on_event`."""
        with self._connected("at head") as fleet:
            if not isinstance(job, results.JobResult):
                job = results.JobResult(job=(found := ray_jobs.find(fleet, job)).id, details=found)
            if job.details.started_by == "raybootstrap":
                return self._checked(attach(fleet, job, self._emit), JobFailed)
            ended = ray_jobs.read_log(fleet, job.details, lambda lines: self._emit(Output(lines)), True, LogFilter())
            findings = tuple(job_control.verdict(ended))
            return self._checked(
                results.JobResult(job=ended.id, details=ended, attached=True, findings=findings), JobFailed
            )

    def jobs(self, job: str | None = None, *, all: bool = True, since: str | float | None = None) -> results.JobsResult:
        """Lists the cluster's jobs, or one job.

        With `all=False`, old jobs that have ended are left out. With `since`, those that ended before then are.
        """
        start = arguments.moment(since)
        with self._connected("at head") as fleet:
            return ray_jobs.one_job(fleet, job) if job else ray_jobs.list_jobs(fleet, all, start)

    def logs(
        self,
        job: str | None = None,
        *,
        follow: bool = False,
        rank: int | None = None,
        tail: int | None = None,
        since: str | float | None = None,
        attempt: int | None = None,
        receive: Callable[[list[LogLine]], None] | None = None,
    ) -> results.JobResult:
        """Reads a job's log.

        The lines go to `receive` as they arrive, or into the result if there is no `receive`. `since` takes what
        `--since` does, or a `time.time()` value.
        """
        if min(tail or 0, attempt or 0) < 0:
            raise bad_usage("`tail` and `attempt` can't be negative.", "")
        lines, log_filter = list[LogLine](), LogFilter(rank, tail, arguments.moment(since), attempt)
        with self._at_job(job) as (fleet, found):
            if found.started_by == "raybootstrap":
                details = read_log(fleet, found, receive or lines.extend, follow, log_filter, self._emit)
            else:
                details = ray_jobs.read_log(fleet, found, receive or lines.extend, follow, log_filter)
        return results.JobResult(job=details.id, details=details, lines=tuple(lines))

    def stop(self, job: str | None = None, *, grace: float = GRACE_SECONDS) -> results.JobResult:
        """Stops a job. Its processes get `grace` seconds between SIGTERM and SIGKILL."""
        with self._connected("at head") as fleet:
            return ray_jobs.stop(fleet, ray_jobs.find_to_stop(fleet, job), grace, self._emit)

    def stop_all(self, jobs: Sequence[str], *, grace: float = GRACE_SECONDS) -> results.JobsResult:
        """Stops several jobs. None is stopped if a name is wrong."""
        with self._connected("at head") as fleet:
            return self._checked(ray_jobs.stop_all(fleet, jobs, grace, self._emit))

    def diagnose(self, job: str | None = None) -> results.Diagnosis:
        """Explains why a job is stuck, without disturbing it. Its findings never raise ResultFailure."""
        with self._at_job(job) as (fleet, found):
            return diagnose.diagnose(fleet, found, self._emit)

    def profile(self, job: str | None = None, *, seconds: float = 15) -> Profile:
        """Samples a running job, and names the rank that the rest wait for. Its findings never raise ResultFailure."""
        with self._at_job(job) as (fleet, found):
            return profile(fleet, found, seconds, self._emit)

    def fetch(self, job: str, path: str, to: PathLike = ".", *, force: bool = False) -> results.FetchResult:
        """Copies a job's outputs from its hosts into the folder `to`. `path` may be a glob."""
        with self._at_job(job, ray_jobs.find_ours) as (fleet, found):
            return self._checked(fetch.fetch(fleet, found, path, Path(to), force, self._emit))

    def list_files(self, job: str, path: str = ".") -> FilesResult:
        """Lists what `fetch` would bring, as `fetch --list` does."""
        with self._at_job(job, ray_jobs.find_ours) as (fleet, found):
            return self._checked(fetch.list_files(fleet, found, path, self._emit))

    @contextlib.contextmanager
    def _at_job(
        self, job: str | None, find: Callable[[Fleet, str | None], Job] = ray_jobs.find
    ) -> Iterator[tuple[Fleet, Job]]:
        with self._connected("at head") as fleet:
            yield fleet, find(fleet, job)


# A job's files stay as they were.
RESUBMIT_OPTIONS = [
    name
    for name in inspect.signature(ClusterJobs.submit).parameters
    if name not in ("self", "command", "working_dir", "cwd", "runtime_env", "detach")
]
