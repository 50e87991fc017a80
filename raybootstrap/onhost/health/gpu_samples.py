"""An endless stream of samples of the GPUs: by NVML where that works, and else by nvidia-smi."""

from __future__ import annotations

import errno
import json
import os
import re
import select
import subprocess
import time
from pathlib import Path
from typing import Callable, Iterator

from raybootstrap.core.gpu.report import PATIENCE_SECONDS
from raybootstrap.core.health import readings
from raybootstrap.core.health.records import GpuSample
from raybootstrap.core.names import CONTAINER_VARIABLE
from raybootstrap.onhost.health.nvml_sampler import SECONDS
from raybootstrap.onhost.system import code_cache, nvidia_driver, timeouts

# nvidia-smi may take this share of a core, if that leaves no more than the longest pause between samples.
SHARE_OF_A_CORE, LONGEST_PAUSE_SECONDS = 0.006, 60
RETRY_NVML_SECONDS = 600
INVALID_FIELD = re.compile(r'Field "(\S+)" is not a valid field')
DENIED = "Failed to initialize NVML: Unknown Error"
NO_ANSWER = f"there was no answer in {PATIENCE_SECONDS} s"


def follow(folder: Path, uuids: list[str], may_hold: Callable[[], bool]) -> Iterator[GpuSample]:
    """Yields samples of the GPUs, from NVML or else nvidia-smi.

    A GPU that NVML has open can't be reset, so NVML is used only while `may_hold` says so.
    """
    nvidia_smi, next_try = NvidiaSmi(), 0.0
    while True:
        if may_hold() and time.monotonic() > next_try:
            yield from _by_nvml(folder, uuids, may_hold)
            next_try = time.monotonic() + RETRY_NVML_SECONDS if may_hold() else 0
        before = _children_seconds()
        yield nvidia_smi.sample()
        time.sleep(min(max(SECONDS, (_children_seconds() - before) / SHARE_OF_A_CORE), LONGEST_PAUSE_SECONDS))


def is_denied_to_the_container(sample: GpuSample) -> bool:
    """systemd may take devices from a running container's cgroup, while the host and its GPUs are fine."""
    if CONTAINER_VARIABLE not in os.environ:
        return False
    try:
        os.close(os.open("/dev/nvidiactl", os.O_RDONLY | os.O_NONBLOCK))
    except OSError as problem:
        return problem.errno == errno.EPERM or DENIED in sample["complaint"]
    return False


def _by_nvml(folder: Path, uuids: list[str], may_hold: Callable[[], bool]) -> Iterator[GpuSample]:
    command = code_cache.light_command("nvml_sampler", str(folder), *uuids)
    sampler = subprocess.Popen(command, stdout=subprocess.PIPE, env=nvidia_driver.environment(os.environ))
    assert sampler.stdout
    try:
        while may_hold():
            if not select.select([sampler.stdout], [], [], PATIENCE_SECONDS)[0]:
                yield GpuSample(source="nvml", readings={}, xids=[], complaint=NO_ANSWER)
                return
            if not (line := sampler.stdout.readline()):
                return
            yield json.loads(line)
    finally:
        sampler.kill()
        sampler.stdout.close()
        # One that is stuck in the kernel does not die.
        timeouts.Task(sampler.wait).wait(1)


class NvidiaSmi:
    def __init__(self) -> None:
        self._fields = ["uuid", *readings.FIELDS]

    def sample(self) -> GpuSample:
        command = ["nvidia-smi", f"--query-gpu={','.join(self._fields)}", "--format=csv,noheader,nounits"]
        outcome = timeouts.run(command, nvidia_driver.environment(os.environ), PATIENCE_SECONDS, merged=True)
        invalid = INVALID_FIELD.search(outcome["stdout"])
        if invalid and invalid[1] in self._fields[1:]:
            self._fields.remove(invalid[1])
            return self.sample()
        lines = [line.strip() for line in (outcome["stdout"] + outcome["stderr"]).splitlines() if line.strip()]
        rows = [dict(zip(self._fields, line.split(", "))) for line in lines if line.startswith("GPU-")]
        said = "; ".join(line for line in lines if not line.startswith("GPU-"))[:300]
        return GpuSample(
            source="nvidia-smi",
            readings={row["uuid"]: readings.of_nvidia_smi(row) for row in rows if "[GPU is lost]" not in row.values()},
            xids=[],
            complaint=NO_ANSWER if outcome["status"] is None else said and f"nvidia-smi says: {said}",
        )


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
