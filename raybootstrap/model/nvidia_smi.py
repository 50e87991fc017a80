"""Reads what nvidia-smi printed for the probe's queries."""

from raybootstrap.model.base import Frozen

FIELD_COUNT = 8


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


class GpuReport(Frozen):
    # None where there is no nvidia-smi.
    gpus: CommandResult | None = None
    apps: CommandResult | None = None
    health: CommandResult | None = None
    fabric: CommandResult | None = None
    use: CommandResult | None = None
    fabric_manager_runs: bool | None = None
    # Of NVIDIA's devices on the PCI bus, by address.
    pci_paths: dict[str, tuple[str, ...]] = {}

    @staticmethod
    def rows(answer: CommandResult | None) -> dict[int, list[str]]:
        """The values of a further query, by GPU. Empty if the driver does not know its fields."""
        rows = (
            [line.strip().split(", ") for line in answer.stdout.splitlines()] if answer and answer.status == 0 else []
        )
        return {int(index): values for index, *values in rows if index.isdigit() and values}

    def parse(self) -> tuple[list[Gpu], list[str]]:
        """The GPUs, and every other line: a lost GPU is reported beside healthy ones, with status 0."""
        lines = [line.strip() for line in self.gpus.stdout.splitlines() if line.strip()] if self.gpus else []
        gpus = [_gpu(line) for line in lines]
        return [gpu for gpu in gpus if gpu], [line for line, gpu in zip(lines, gpus, strict=True) if not gpu]

    def users(self) -> dict[str, list[str]]:
        """The processes on each GPU, by UUID."""
        found: dict[str, list[str]] = {}
        for line in self.apps.stdout.splitlines() if self.apps and self.apps.status == 0 else []:
            if len(fields := line.split(", ", 2)) == 3:
                found.setdefault(fields[0], []).append(f"{fields[2].strip()} (pid {fields[1]})")
        return found


def _gpu(line: str) -> Gpu | None:
    fields = line.split(", ")
    if len(fields) != FIELD_COUNT or not fields[0].isdigit() or not fields[1].startswith("GPU-"):
        return None
    index, uuid, name, bus_id, driver, total, used, mig = fields
    memory, used_memory = (int(text.split()[0]) if text[:1].isdigit() else None for text in (total, used))
    return Gpu(
        index=int(index),
        uuid=uuid,
        name=name,
        bus_id=bus_id,
        driver=driver,
        memory_mib=memory,
        used_mib=used_memory,
        mig=mig == "Enabled",
    )
