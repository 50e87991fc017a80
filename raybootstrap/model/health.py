"""Hosts' health and cordons, as results show them. `core.health.records` explains the fields."""

from typing import cast

from raybootstrap.core.findings import Severity
from raybootstrap.core.gpu_test.outcomes import Figures, Subject, Work
from raybootstrap.core.health import records
from raybootstrap.model.base import Frozen


class HealthEvent(Frozen):
    time: float
    severity: Severity
    code: str
    subject: str
    message: str
    remedy: str


class Cordon(Frozen):
    host: str
    version: int
    time: float
    reason: str | None
    is_automatic: bool
    passed: tuple[str, ...]
    faults: tuple[str, ...]

    def as_record(self) -> records.Cordon:
        return cast(records.Cordon, self.model_dump(mode="json"))


class TestedGpu(Frozen):
    """One GPU's latest round of `check-gpus`. A CPU has no index or UUID."""

    index: int | None
    uuid: str | None
    name: str
    passed: bool
    # The side of the matrices.
    size: int | None = None
    # TFLOPS for `matmul`, and GB/s for the rest.
    speeds: dict[Work, float] = {}
    digest: str | None = None
    under_load: records.Reading = {}

    @classmethod
    def of(cls, subject: Subject, figures: Figures | None, is_sound: bool) -> "TestedGpu":
        gpu = subject.gpu
        index, uuid = (gpu.number, gpu.uuid) if gpu else (None, None)
        if not figures:
            return cls(index=index, uuid=uuid, name=subject.model, passed=False)
        return cls(
            index=index,
            uuid=uuid,
            name=subject.model,
            passed=is_sound,
            size=figures["size"],
            speeds={work: speed["least"] for work, speed in figures["speeds"].items()},
            digest=figures["digest"],
            under_load=figures["under_load"].get(uuid or "", {}),
        )


class TestedHost(Frozen):
    name: str
    passed: bool
    gpus: tuple[TestedGpu, ...]
