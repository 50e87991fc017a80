"""What a controller asks of the helper that is its job's executor on this host.

The calls have no deadline, since one that was given up on would lose events, or be overtaken by the next.
"""

from __future__ import annotations

import time

from raybootstrap.core.jobs.placement import first_gpus
from raybootstrap.core.jobs.protocol import Event, Order
from raybootstrap.onhost.executor.host_executor import HostExecutor
from raybootstrap.onhost.rpc.session import ENDLESS_SECONDS, Session, operation
from raybootstrap.onhost.store import health_files, node_state
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.system.timeouts import Task

RAY_CHECK_SECONDS = 0.5
RAY_HAS_ENDED = "Ray has ended there"


class _Held:
    executor: HostExecutor | None = None
    raylets: tuple[processes.Process, ...] = ()

    @property
    def has_ray(self) -> bool:
        return any(map(processes.is_same, self.raylets))


@operation(ENDLESS_SECONDS)
def start(session: Session, *, job: str, gpus: int, gpu_ids: list[str] | None) -> list[str]:
    """Returns the GPUs that the job's processes will get. Without `gpu_ids`, it has all that Ray has here."""
    held, node = session.state(_Held), node_state.current()
    held.raylets = tuple(process for process in node_state.own_processes(node) if process.name == "raylet")
    mask = node_state.environment(node).get("CUDA_VISIBLE_DEVICES")
    executor = held.executor = HostExecutor(job, gpu_ids or first_gpus(gpus, mask))

    def end_with_ray() -> None:
        """Ray would give the GPUs to another job once it runs here again."""
        while held.has_ray:
            time.sleep(RAY_CHECK_SECONDS)
        executor.give_up(RAY_HAS_ENDED)

    Task(end_with_ray)
    return executor.gpu_ids


@operation(ENDLESS_SECONDS)
def open(session: Session, *, lease: str | None) -> None:
    executor = _executor(session)
    if not session.state(_Held).has_ray:
        raise Refusal(RAY_HAS_ENDED, "Run `raybootstrap up`.", "host-lost")
    executor.open(lease)


@operation(ENDLESS_SECONDS)
def claim_port(session: Session) -> int:
    return _executor(session).claim_port()


@operation(ENDLESS_SECONDS)
def order(session: Session, *, orders: list[Order]) -> None:
    _executor(session).order(orders)


@operation(ENDLESS_SECONDS)
def close(session: Session) -> None:
    _executor(session).close()


@operation(ENDLESS_SECONDS)
def events(session: Session, *, seconds: float) -> list[Event]:
    return _executor(session).events(seconds)


@operation()
def health(session: Session) -> health_files.HealthView:
    return _executor(session).health()


def _executor(session: Session) -> HostExecutor:
    if not (executor := session.state(_Held).executor):
        # A call starts another helper if the last has ended.
        raise Refusal("the job's helper there has ended", "Submit it again.", "host-lost")
    return executor
