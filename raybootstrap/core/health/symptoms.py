"""What a reading, an Xid or a counter says of the hardware. `plan`, the checks and the watcher all use these rules."""

from __future__ import annotations

from typing import Iterator, Mapping, NamedTuple

from raybootstrap.core.findings import Finding, Severity
from raybootstrap.core.gpu.report import Gpu
from raybootstrap.core.health import xids
from raybootstrap.core.health.records import HealthEvent, Reading

REBOOT = "Reboot the host. If it comes again, have the GPU replaced."
REPLACE = "Have the GPU replaced."
A_REBOOT = "a reboot"
RECOVERY_ACTIONS = {
    1: "a reset",
    2: A_REBOOT,
    3: "its peer traffic drained",
    4: "a reset",
    6: "a reset",
    7: A_REBOOT,
}
THROTTLES = {0x40: "it is too hot", 0x80: "its power supply brakes it"}
# A healthy GPU may show these for a moment while it is idle.
THROTTLES_UNDER_LOAD = {0x20: "it is too hot", 0x8: "it is too hot, or short of power"}
LOADED_PERCENT = 50
# How many of each a sound link may have in an hour.
COUNTERS = {
    "link_downed": 0,
    "excessive_buffer_overrun_errors": 0,
    "local_link_integrity_errors": 0,
    "symbol_error": 120,
    "link_error_recovery": 300,
    "port_rcv_errors": 36_000,
    "impaired_remote_conn_events": 60,
    "retrans_timeout_events": 3600,
    "carrier_changes": 0,
}
LEAST_TEMP_BYTES, LEAST_HOME_BYTES = 1 << 30, 256 << 20

CONTAINER_LOST_GPUS = "container-lost-gpus"


class Symptom(NamedTuple):
    severity: Severity
    code: str
    subject: str
    message: str
    remedy: str

    @classmethod
    def of_event(cls, event: HealthEvent) -> Symptom:
        return cls(event["severity"], event["code"], event["subject"], event["message"], event["remedy"])

    def at(self, time: float) -> HealthEvent:
        severity, code, subject, message, remedy = self
        return HealthEvent(time=time, severity=severity, code=code, subject=subject, message=message, remedy=remedy)

    def of(self, host: str) -> Finding:
        return Finding(self.severity, self.code, (host,), self.message, self.remedy)


def as_finding(host: str, event: HealthEvent) -> Finding:
    return Symptom.of_event(event).of(host)


def of_reading(gpu: Gpu, reading: Reading) -> Iterator[Symptom]:
    action = RECOVERY_ACTIONS.get(reading.get("recovery_action", 0))
    reset = f"run `sudo nvidia-smi -r -i {gpu.number}`, or reboot the host."
    if reading.get("remap_failure"):
        yield Symptom("error", "gpu-memory-failed", gpu.uuid, f"{gpu} could not remap a bad row of memory.", REPLACE)
    elif action:
        remedy = REBOOT if action == A_REBOOT else f"End its work, and {reset}"
        yield Symptom("error", "gpu-needs-reset", gpu.uuid, f"{gpu} needs {action}, says its driver.", remedy)
    elif reading.get("remap_pending"):
        # The driver keeps programs off the bad page meanwhile, and NVIDIA says that new work can run.
        message = f"{gpu} will remap a bad row of memory at its next reset. It can work until then."
        yield Symptom("warning", "gpu-needs-reset", gpu.uuid, message, f"When it is idle, {reset}")
    is_loaded = reading.get("busy_percent", 0) >= LOADED_PERCENT
    causes = {**THROTTLES, **THROTTLES_UNDER_LOAD} if is_loaded else THROTTLES
    if cause := next((text for bit, text in causes.items() if reading.get("throttle_mask", 0) & bit), None):
        figures = [f"{reading['clock_mhz']} MHz"] if "clock_mhz" in reading else []
        figures += [f"{reading['celsius']} C"] if "celsius" in reading else []
        message = f"{gpu} is throttled, because {cause}" + (f": {', '.join(figures)}." if figures else ".")
        yield Symptom("warning", "gpu-throttled", gpu.uuid, message, "Have its cooling and power supply checked.")


def of_change(gpu: Gpu, before: Reading, after: Reading) -> Iterator[Symptom]:
    """Totals may be years old, so only an increase counts."""
    change = {metric: after[metric] - before[metric] for metric in after if metric in before}
    if (count := change.get("ecc_uncorrected", 0)) > 0:
        message = f"{gpu} has had new uncorrectable memory errors: {count}."
        yield Symptom("warning", "gpu-memory-errors", gpu.uuid, message, REBOOT)
    remedy = "Compare `nvidia-smi nvlink -s` and `nvidia-smi nvlink -e` with a sound host's."
    if change.get("nvlinks_up", 0) < 0:
        message = f"{gpu} has {after['nvlinks_up']} NVLinks up, and had {before['nvlinks_up']}."
        yield Symptom("warning", "nvlink-degraded", gpu.uuid, message, remedy)
    elif (count := change.get("nvlink_errors", 0)) > 0:
        yield Symptom("warning", "nvlink-degraded", gpu.uuid, f"{gpu} has had new NVLink errors: {count}.", remedy)


def of_xid(gpu: Gpu, number: int) -> Symptom:
    what = f"{gpu} reported Xid {number}"
    if number in xids.CAUSED_BY_PROGRAMS:
        return Symptom("info", "program-xid", gpu.uuid, f"{what}, which a program causes.", "See the job's log.")
    if number in xids.HARMLESS:
        return Symptom("info", "gpu-xid", gpu.uuid, f"{what}: {xids.HARMLESS[number]}.", "")
    if number in xids.FAULTS:
        remedy = "Have its power cables checked." if number == xids.POWER_CABLE else REBOOT
        return Symptom("error", "gpu-xid", gpu.uuid, f"{what}: {xids.FAULTS[number]}.", remedy)
    if number in xids.END_THE_PROGRAM:
        remedy = "Start the program again. If it recurs on this GPU, run `dcgmi diag -r 3` there."
        return Symptom("warning", "gpu-xid", gpu.uuid, f"{what}: {xids.END_THE_PROGRAM[number]}.", remedy)
    if number in xids.OF_NVLINK:
        remedy = "`dmesg` there says whether it was fatal."
        return Symptom("warning", "gpu-xid", gpu.uuid, f"{what}: an NVLink error.", remedy)
    return Symptom("warning", "gpu-xid", gpu.uuid, f"{what}.", "`dmesg` there has the details.")


def of_lost_gpu(gpu: Gpu, complaint: str) -> Symptom:
    message = f"{gpu} has vanished or stopped answering" + (f": {complaint.rstrip('.')}." if complaint else ".")
    return Symptom("error", "gpu-lost", gpu.uuid, message, "Look for Xid in `dmesg`, and reboot the host.")


def of_container_without_gpus() -> Symptom:
    message = "Its container can no longer open the GPUs, as after `systemctl daemon-reload`."
    return Symptom("warning", CONTAINER_LOST_GPUS, "container", message, "`raybootstrap up` replaces it.")


def of_dead_port(port: str) -> Symptom:
    return Symptom("error", "link-down", port, f"Its RDMA port {port} is down.", "Check its cable and switch port.")


def of_counters(link: str, before: Mapping[str, int], after: Mapping[str, int], seconds: float) -> Iterator[Symptom]:
    hours = max(seconds, 60) / 3600
    rises = {name: after[name] - before[name] for name in COUNTERS if name in before and name in after}
    if excess := [f"{name} +{rise}" for name, rise in rises.items() if rise > COUNTERS[name] * hours]:
        message = f"{link} has had errors within {seconds:.0f} s: {', '.join(excess)}."
        yield Symptom("warning", "link-errors", link, message, "Check its cable and transceivers.")


def of_disks(temp_free_bytes: int, home_free_bytes: int) -> Iterator[Symptom]:
    disks = (("Ray's folder", temp_free_bytes, LEAST_TEMP_BYTES), ("The home", home_free_bytes, LEAST_HOME_BYTES))
    for name, free, least in disks:
        if free < least:
            yield Symptom("warning", "disk-nearly-full", name, f"{name} has {free >> 20} MiB free.", "Free some space.")
