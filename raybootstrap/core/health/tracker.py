"""Turns one host's samples into events, and knows what is wrong there now."""

from __future__ import annotations

from typing import Collection, Sequence

from raybootstrap.core.gpu.report import Gpu
from raybootstrap.core.health import symptoms
from raybootstrap.core.health.records import GpuSample, HealthEvent, HostSample, Reading
from raybootstrap.core.health.symptoms import Symptom

# One failed query proves nothing.
SAMPLES_TO_LOSE_A_GPU = 2
# NCCL's retries outlast a shorter break.
PORT_DOWN_SECONDS = 25
# What comes and goes would push all else out of the history.
REPEAT_SECONDS = 600


class Tracker:
    """Turns a host's samples into health events. Each method returns the events that are new."""

    def __init__(self, gpus: Sequence[Gpu], ignored: Collection[str] = ()) -> None:
        self._ignored = ignored
        self._gpus = {gpu.uuid: gpu for gpu in gpus}
        self._readings: dict[str, Reading] = {uuid: {} for uuid in self._gpus}
        self._misses = dict.fromkeys(self._gpus, 0)
        self._down_since: dict[str, float] = {}
        self._counters: dict[str, tuple[float, dict[str, int]]] = {}
        self._open: dict[str, dict[tuple[str, ...], HealthEvent]] = {"gpus": {}, "host": {}}
        self._told: dict[tuple[str, ...], float] = {}

    @property
    def open(self) -> list[HealthEvent]:
        return [event for part in self._open.values() for event in part.values()]

    def take_gpus(self, sample: GpuSample, now: float) -> list[HealthEvent]:
        xids = (xid for xid in sample["xids"] if xid["uuid"] in self._gpus)
        passing = [symptoms.of_xid(self._gpus[xid["uuid"]], xid["number"]) for xid in xids]
        lasting: list[Symptom] = []
        for uuid, gpu in self._gpus.items():
            reading = sample["readings"].get(uuid)
            self._misses[uuid] = self._misses[uuid] + 1 if reading is None else 0
            if reading is not None:
                lasting += symptoms.of_reading(gpu, reading)
                passing += symptoms.of_change(gpu, self._readings[uuid], reading)
                self._readings[uuid].update(reading)
            elif self._misses[uuid] >= SAMPLES_TO_LOSE_A_GPU:
                lasting.append(symptoms.of_lost_gpu(gpu, sample["complaint"]))
        return self._news("gpus", passing, lasting, now)

    def note_container_without_gpus(self, now: float) -> list[HealthEvent]:
        """Reports that the container has lost its GPUs, in place of a sample that would blame them."""
        return self._news("gpus", [], [symptoms.of_container_without_gpus()], now)

    def take_host(self, sample: HostSample, now: float) -> list[HealthEvent]:
        down = (port for port, is_up in sample["ports_up"].items() if not is_up)
        self._down_since = {port: self._down_since.get(port, now) for port in down}
        dead = (port for port, since in self._down_since.items() if now - since >= PORT_DOWN_SECONDS)
        lasting = [*map(symptoms.of_dead_port, dead)]
        lasting += symptoms.of_disks(sample["temp_free_bytes"], sample["home_free_bytes"])
        passing: list[Symptom] = []
        for link, counts in sample["counters"].items():
            then, before = self._counters.get(link, (now, counts))
            passing += symptoms.of_counters(link, before, counts, now - then)
            self._counters[link] = now, counts
        return self._news("host", passing, lasting, now)

    def _news(self, part: str, passing: list[Symptom], lasting: list[Symptom], now: float) -> list[HealthEvent]:
        was, passing, lasting = self._open[part], self._overridden(passing), self._overridden(lasting)
        self._open[part] = {_identity(symptom): was.get(_identity(symptom), symptom.at(now)) for symptom in lasting}
        begun = [symptom for symptom in lasting if _identity(symptom) not in was]
        return [symptom.at(now) for symptom in [*passing, *begun] if self._is_worth_telling(symptom, now)]

    def _overridden(self, found: list[Symptom]) -> list[Symptom]:
        return [symptom._replace(severity="info") if symptom.code in self._ignored else symptom for symptom in found]

    def _is_worth_telling(self, symptom: Symptom, now: float) -> bool:
        key = (*_identity(symptom), symptom.message if "xid" in symptom.code else "")
        pause = 60 if symptom.severity == "error" else REPEAT_SECONDS
        if key in self._told and 0 <= now - self._told[key] < pause:
            return False
        self._told[key] = now
        return True


def _identity(symptom: Symptom) -> tuple[str, ...]:
    """Includes the severity, so that a warning that turns into a fault is news."""
    return symptom.code, symptom.subject, symptom.severity
