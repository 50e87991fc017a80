"""The Python API. The command line is a thin layer on it."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from raybootstrap.actions import (
    check,
    diagnose,
    down,
    fetch,
    jobs,
    plan,
    report,
    running,
    runtime,
    shell,
    status,
    submit,
    survey,
    up,
)
from raybootstrap.actions.dashboard import Dashboard, open_dashboard
from raybootstrap.actions.fleets import open_fleet, refuse_under_slurm
from raybootstrap.core.findings import Failure
from raybootstrap.core.jobs.records import GRACE_SECONDS
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.model import results
from raybootstrap.model.events import Emit, Event, Size
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.jobs import Job, JobRequest, Launcher, LogLine
from raybootstrap.model.results import Backend, Result
from raybootstrap.sources import arguments, last_used, saved_facts
from raybootstrap.sources.load import load_inventory
from raybootstrap.sources.wheelhouse import Platform
from raybootstrap.transport.credentials import Credentials, Prompt
from raybootstrap.transport.fleet import Fleet

R = TypeVar("R", bound=Result)
PathLike = str | os.PathLike[str]
Hosts = str | Iterable[str]


class ResultFailure(Failure):
    """An operation ran to its end, and found errors."""

    def __init__(self, result: Result) -> None:
        super().__init__(*(finding for finding in result.findings if finding.severity == "error"))
        self.result, self.exit_status = result, result.exit_status


class JobFailed(ResultFailure):
    result: results.JobResult


class Cluster:
    """The hosts of one inventory. In a `with` block, connections are kept between calls.

    A call that finds errors raises ResultFailure, which has the result; with `raises=False` it returns that.
    """

    def __init__(
        self,
        inventory: PathLike | None = None,
        *,
        group: str | None = None,
        ignore: Iterable[str] = (),
        accept_new_host_keys: bool = False,
        on_event: Emit = lambda event: None,
        prompt: Prompt | None = None,
        raises: bool = True,
    ) -> None:
        path, remembered = (Path(inventory), None) if inventory else last_used.recall()
        self._source, self._ignore = (path, group or remembered), arguments.ignorable_codes(ignore)
        self._emit, self._raises = on_event, raises
        self._credentials = Credentials(accept_new_host_keys, prompt)
        self._fleet: Fleet | None = None
        self._users, self._knows_head = 0, False

    def __enter__(self) -> "Cluster":
        self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            self._disconnect()
            self._credentials.close()

    def inventory(self, advise: bool = False) -> Inventory:
        """With `advise`, AWS is also asked whether its instances are set up well."""
        return load_inventory(*self._source, advise).ignoring(self._ignore)

    def plan(self, save: PathLike | None = None) -> results.PlanResult:
        with self._connected("anew") as fleet:
            observation = survey.observe(fleet, self._emit)
        if save:
            saved_facts.save(observation, Path(save))
        return self._checked(plan.decide(observation))

    def up(
        self, *, check: bool | CheckOptions = True, force: bool = False, min_hosts: int | None = None
    ) -> results.UpResult:
        def emit(event: Event) -> None:
            # From the moment that something may be started, a bare `down` must find it.
            if isinstance(event, results.PlanResult) and event.plan:
                last_used.remember(*self._source)
            self._emit(event)

        options = check if isinstance(check, CheckOptions) else CheckOptions() if check else None
        with self._connected("anew") as fleet:
            refuse_under_slurm(fleet.inventory, "up")
            return self._checked(up.up(fleet, emit, options, force, min_hosts))

    def check(self, options: CheckOptions | None = None, /, **changes: object) -> results.CheckResult:
        """Keywords are the fields of CheckOptions, like `backend="gloo"` or `pairs=True`."""
        chosen = arguments.check_options(options or CheckOptions(), changes)
        with self._connected("at head") as fleet:
            return self._checked(check.check(fleet, chosen, self._emit))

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
        detach: bool = False,
    ) -> results.JobResult:
        """A command given as text is split as a shell would, and run by none."""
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
            )
        )
        with self._connected("at head", early=request.hosts) as fleet:
            submitted = submit.submit(fleet, request, self._emit)
            return submitted if detach else self.wait(submitted)

    def wait(self, job: str | results.JobResult | None = None) -> results.JobResult:
        """Its output goes to `on_event`."""
        with self._connected("at head") as fleet:
            if not isinstance(job, results.JobResult):
                job = results.JobResult(job=(found := jobs.find(fleet, job)).id, details=found)
            return self._checked(jobs.attach(fleet, job, self._emit), JobFailed)

    def jobs(self) -> results.JobsResult:
        with self._connected("at head") as fleet:
            return jobs.list_jobs(fleet)

    def logs(
        self,
        job: str | None = None,
        *,
        follow: bool = False,
        rank: int | None = None,
        receive: Callable[[list[LogLine]], None] | None = None,
    ) -> results.JobResult:
        """The lines go to `receive` as they come, or else into the result."""
        kept: list[LogLine] = []

        def pass_on(lines: list[LogLine]) -> None:
            (receive or kept.extend)([line for line in lines if rank in (None, line.rank)])

        with self._at_job(job) as (fleet, found):
            details = jobs.read_log(fleet, found.id, pass_on, follow)
        return results.JobResult(job=details.id, details=details, lines=tuple(kept))

    def stop(self, job: str | None = None, *, grace: float = GRACE_SECONDS) -> results.JobResult:
        with self._at_job(job) as (fleet, found):
            return jobs.stop(fleet, found, grace, self._emit)

    def diagnose(self, job: str | None = None) -> results.Diagnosis:
        """Its findings are its answer, so it raises for none of them."""
        with self._at_job(job) as (fleet, found):
            return diagnose.diagnose(fleet, found, self._emit)

    def fetch(self, job: str, path: str, to: PathLike = ".", *, force: bool = False) -> results.FetchResult:
        with self._at_job(job) as (fleet, found):
            return self._checked(fetch.fetch(fleet, found, path, Path(to), force))

    def status(self) -> results.StatusResult:
        """Its findings are its answer, so it raises for none of them."""
        with self._connected("at head", early=()) as fleet:
            return status.status(fleet)

    def report(self, *, check: bool | None = None, backend: Backend | None = None) -> results.ReportResult:
        with self._connected("anew") as fleet:
            return report.gather(fleet, self._emit, check, backend)

    def exec(self, command: str | Sequence[str], *, hosts: Hosts = (), timeout: float = 300) -> results.ExecResult:
        with self._connected("as is") as fleet:
            return self._checked(shell.execute(fleet, arguments.words(command), arguments.host_names(hosts), timeout))

    def env(self) -> results.EnvResult:
        with self._connected("at head") as fleet:
            return shell.variables(fleet)

    @contextlib.contextmanager
    def dashboard(self, port: int | None = None) -> Iterator[Dashboard]:
        # The tunnel takes a connection for itself.
        with open_fleet(self.inventory(), self._credentials, self._emit) as fleet:
            running.find_head(fleet)
            with open_dashboard(fleet, port) as opened:
                yield opened

    def fill_wheelhouse(self, platform: Platform | None = None) -> results.WheelhouseResult:
        with self._connected("as is") as fleet:
            return runtime.fill_wheelhouse(fleet, self._emit, platform)

    def down(self, *, force: bool = False) -> results.DownResult:
        with self._connected("anew", advise=False) as fleet:
            refuse_under_slurm(fleet.inventory, "down")
            return self._checked(down.down(fleet, self._emit, force))

    def _checked(self, result: R, failure: type[ResultFailure] = ResultFailure) -> R:
        if result.exit_status and self._raises:
            raise failure(result)
        return result

    @contextlib.contextmanager
    def _at_job(self, job: str | None) -> Iterator[tuple[Fleet, Job]]:
        with self._connected("at head") as fleet:
            yield fleet, jobs.find(fleet, job)

    @contextlib.contextmanager
    def _connected(
        self, how: Literal["anew", "at head", "as is"], early: Sequence[str] | None = None, advise: bool = True
    ) -> Iterator[Fleet]:
        """`anew` reads the inventory again. `early` has hosts to log in to meanwhile; if it is empty, all."""
        with self:
            if how == "anew":
                self._disconnect()
            if not self._fleet:
                inventory = self.inventory(advise=advise and how == "anew")
                self._emit(Size(len(inventory.hosts)))
                self._fleet, self._knows_head = open_fleet(inventory, self._credentials, self._emit), False
            fleet = self._fleet
            fleet.logins.forget_failures()
            if early is not None:
                fleet.connect_early(early)
            if not self._knows_head and (how == "at head" or fleet.inventory.is_discovered):
                running.find_head(fleet)
                self._knows_head = True
            yield fleet

    def _disconnect(self) -> None:
        if self._fleet:
            self._fleet.logins.close()
        self._fleet = None
