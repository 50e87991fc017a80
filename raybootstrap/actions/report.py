"""`report`: the hosts as they are now, and the latest check."""

from raybootstrap.actions import check
from raybootstrap.actions.plan import plan
from raybootstrap.core.findings import Failure, merged
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.model.events import Emit
from raybootstrap.model.results import Backend, CheckResult, ReportResult
from raybootstrap.transport.fleet import Fleet


def gather(fleet: Fleet, emit: Emit, fresh: bool | None, backend: Backend | None) -> ReportResult:
    """With `fresh` unset, a check is run only if the latest on record is the quick one of `up`."""
    planned = plan(fleet, emit)
    findings, latest = list(planned.findings), None
    if fleet.inventory.head in planned.facts:
        try:
            latest = next(reversed(check.history(fleet)), None)
        except Failure as failure:
            findings += failure.findings
    if fresh or (fresh is None and not _is_thorough(latest)):
        new = check.check(fleet, CheckOptions(backend=backend, pairs=True), emit, gloo_will_do=True)
        # One that measured nothing does not displace the figures on record.
        if new.results or not latest:
            latest = new
        else:
            findings += new.findings
    findings += latest.findings if latest else ()
    return ReportResult(plan=planned, check=latest, findings=merged(findings))


def _is_thorough(result: CheckResult | None) -> bool:
    return bool(result and (not result.passed or len({one.collective for one in result.results}) > 1))
