"""What runs in the batch script, or under salloc: it starts the helper step, and leads it."""

import secrets
import shlex
import signal
import threading
from pathlib import Path

from raybootstrap.actions.managed.leader import Leader, Work
from raybootstrap.actions.managed.verdict import Ending, Verdict
from raybootstrap.actions.slurm.step import HelperStep
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.jobs import JobRequest
from raybootstrap.model.results import Result
from raybootstrap.sources import last_used, slurm
from raybootstrap.transport.peers import Peers

WAIT_SECONDS = 300
# Of the time between Slurm's SIGTERM and its SIGKILL, this much goes on stopping Ray.
CLEAN_UP_SECONDS = 8


def run(
    request: JobRequest | None,
    quick_check: CheckOptions | None,
    settings: Path | None,
    ignore: tuple[str, ...],
    emit: Emit,
) -> Result:
    """With no request, it holds the cluster up until it is told to end."""
    job, key, stopped = slurm.read_job(), secrets.token_hex(32), threading.Event()
    base = slurm.configured(job, settings).ignoring(ignore)

    def raise_if_stopped() -> None:
        if stopped.is_set():
            raise Failure(error("job-stopped", [], "It was stopped before the job began.", ""))

    def on_signal(*_: object) -> None:
        stopped.set()
        # A second Ctrl-C does not wait for a checkpoint.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, on_signal)
    steps, has_served = [HelperStep(job, nodes, key, WAIT_SECONDS) for nodes in job.steps], False
    try:
        shares = {name: share for step in steps for name, share in step.await_nodes(raise_if_stopped).items()}
        inventory = slurm.within_shares(base, job, shares, key)
        has_served = True
        work = Work(request, quick_check, grace=max(1, job.kill_wait - CLEAN_UP_SECONDS))
        result = _lead(inventory, work, stopped, emit)
    except Failure as failure:
        result = Ending(status=143 if stopped.is_set() else failure.exit_status, findings=failure.findings)
    finally:
        left = [finding for step in steps for finding in step.close(has_served)]
    return result.model_copy(update={"findings": (*result.findings, *left)})


def _lead(inventory: Inventory, work: Work, stopped: threading.Event, emit: Emit) -> Result:
    assert inventory.allocation
    job, path = inventory.allocation.job, slurm.publish(inventory)

    def on_up() -> None:
        if work.request:
            emit(Note(f"From the login node: raybootstrap status -i {shlex.quote(str(path))}"))
        else:
            last_used.remember(path, None)
            emit(
                Note(f"Holding it up. `submit`, `status` and `logs` work from the login node; `scancel {job}` ends it.")
            )

    leader, verdict = Leader(Peers.of_allocation(inventory), None, work, stopped, emit, on_up), Verdict(1, "")
    try:
        result = leader.run(WAIT_SECONDS)
        verdict = Verdict.of(result)
        return result
    finally:
        leader.announce(verdict)
        slurm.publish(slurm.as_ended(inventory))
