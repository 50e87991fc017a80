"""What training code imports. It travels with each job, so hosts need not install it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from raybootstrap.job.sync import BarrierTimeout, all_gather, barrier, broadcast

if TYPE_CHECKING:
    from raybootstrap.job.mpi import MpiFailed, mpirun
    from raybootstrap.job.placement import NeverFits
    from raybootstrap.job.worker_group import WorkerFailed, WorkerGroup

__all__ = [
    "BarrierTimeout",
    "MpiFailed",
    "NeverFits",
    "WorkerFailed",
    "WorkerGroup",
    "all_gather",
    "barrier",
    "broadcast",
    "mpirun",
]
# These import Ray, which a rank that wants only a barrier should not wait for.
_NEED_RAY = {
    "MpiFailed": "mpi",
    "mpirun": "mpi",
    "NeverFits": "placement",
    "WorkerFailed": "worker_group",
    "WorkerGroup": "worker_group",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_RAY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEED_RAY[name]}"), name)
