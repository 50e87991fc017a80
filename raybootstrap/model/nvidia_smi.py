"""What nvidia-smi printed for the probe's queries, and a GPU as results show it."""

from typing import Any

from pydantic import model_validator

from raybootstrap.core.gpu import report
from raybootstrap.core.records import CommandOutcome
from raybootstrap.model.base import Frozen


class CommandResult(Frozen):
    # None if it did not end in time.
    status: int | None
    stdout: str
    stderr: str = ""


class Gpu(Frozen):
    index: int
    uuid: str
    name: str
    bus_id: str
    driver: str
    memory_mib: int | None
    used_mib: int | None
    mig: bool

    @classmethod
    def of(cls, gpu: report.Gpu) -> "Gpu":
        return cls(index=gpu.number, **gpu._asdict())


class GpuReport(Frozen):
    """Each query of `core.gpu.report` has a field. `gpus` is None where there is no nvidia-smi."""

    gpus: CommandResult | None = None
    apps: CommandResult | None = None
    app_memory: CommandResult | None = None
    health: CommandResult | None = None
    fabric: CommandResult | None = None
    use: CommandResult | None = None
    modes: CommandResult | None = None
    recovery: CommandResult | None = None
    rows: CommandResult | None = None
    load: CommandResult | None = None
    topology: CommandResult | None = None
    seconds: float = 0
    fabric_manager_runs: bool | None = None
    # Of NVIDIA's devices on the PCI bus, by address.
    pci_paths: dict[str, tuple[str, ...]] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_the_probe(cls, fields: Any) -> Any:
        return {**fields, **fields.get("outcomes", {})} if isinstance(fields, dict) else fields

    def read(self) -> report.GpuReport:
        outcomes = {
            query: CommandOutcome(status=answer.status, stdout=answer.stdout, stderr=answer.stderr)
            for query, answer in self
            if isinstance(answer, CommandResult)
        }
        paths = {device: list(path) for device, path in self.pci_paths.items()}
        runs = self.fabric_manager_runs
        answers = report.GpuAnswers(outcomes=outcomes, seconds=self.seconds, fabric_manager_runs=runs, pci_paths=paths)
        return report.GpuReport(answers)

    def parse(self) -> tuple[list[Gpu], list[str]]:
        """The GPUs, and every other line."""
        read = self.read()
        return [Gpu.of(gpu) for gpu in read.gpus], read.other_lines
