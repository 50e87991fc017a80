"""`up`: plan, start, and prove."""

from raybootstrap.actions import check, jobs
from raybootstrap.actions.plan import plan
from raybootstrap.actions.start import Start
from raybootstrap.model.checking import CheckOptions
from raybootstrap.model.events import Emit
from raybootstrap.model.findings import Failure, merged
from raybootstrap.model.plan import Plan
from raybootstrap.model.results import UpResult
from raybootstrap.transport.fleet import Fleet


def up(fleet: Fleet, emit: Emit, quick_check: CheckOptions | None, force: bool = False) -> UpResult:
    planned = plan(fleet, emit)
    emit(planned)
    findings, checked = list(planned.findings), None
    try:
        if planned.plan and not planned.exit_status:
            _spare_running_jobs(fleet, planned.plan, force)
            Start(fleet, planned.plan, emit).run()
            if quick_check:
                checked = check.quick_check(fleet, quick_check, emit)
                findings += checked.findings
    except Failure as failure:
        findings += failure.findings
    return UpResult(**{**dict(planned), "findings": merged(findings)}, check=checked)


def _spare_running_jobs(fleet: Fleet, plan: Plan, force: bool) -> None:
    if any(host.action == "restart" and host.was_running for host in plan.hosts):
        jobs.clear_the_way(fleet, "Restarting Ray with the new settings", force)
