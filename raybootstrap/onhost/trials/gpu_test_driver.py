"""Runs the test of each GPU on the waiting ranks of a job."""

from __future__ import annotations

from typing import Sequence

from raybootstrap.core.gpu_test.outcomes import Device, Outcome
from raybootstrap.core.nccl_test.trial import GpuSlot, Trial
from raybootstrap.onhost.trials import driver, gpu_test


class GpuTestDriver(driver.TrialDriver):
    """It runs the collective test's trials too. One without collectives is a GPU's own."""

    def test(self, slots: Sequence[GpuSlot], device: Device, seconds: float) -> list[Outcome]:
        """Each is a trial of its own, so that one GPU's failure ends no other's test."""
        self._device, self._seconds = device, seconds
        return [Outcome.of(one) for one in self.run([Trial((slot,), (), 0, 0) for slot in slots])]

    def _flags(self, trial: Trial) -> list[str]:
        return super()._flags(trial) if trial.collectives else [self._device, str(self._seconds)]

    def _meeting_places(self, trials: list[Trial]) -> list[str | None]:
        return super()._meeting_places(trials) if trials[0].collectives else [None] * len(trials)

    def _patience(self, watch: driver.Watch) -> float:
        if watch.trial.collectives:
            return super()._patience(watch)
        return self._seconds + 2 * gpu_test.SPARE_SECONDS + driver.SPARE_SECONDS
