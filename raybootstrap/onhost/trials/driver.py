"""The check's job, whose ranks run trials in any groups."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from raybootstrap.actions import jobs
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.host_ranges import brief
from raybootstrap.core.nccl_test import symptoms
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.core.nccl_test.transcript import DEADLINE_PASSED, Transcript
from raybootstrap.core.nccl_test.trial import GpuSlot, RankOutput, Trial, by_host
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.results import Backend
from raybootstrap.onhost.collective import MARK
from raybootstrap.transport.fleet import Fleet

POLL_SECONDS, ANSWER_SECONDS = 0.5, 20
# After one rank has died, the others' last words may be this far behind.
LAST_WORDS_SECONDS = 1
# Past a rank's own deadline, for when it can't keep it.
SPARE_SECONDS = 10
# A stopped rank may be continued, as by a debugger.
STOPPED_SECONDS = 3
START_SECONDS, END_SECONDS = 180, 10


class _Watch:
    """One trial while it runs."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.transcript = trial, Transcript(trial.slots, [RankOutput() for _ in trial.slots])
        self.last_news = time.monotonic()
        self.is_over = False

    def update(self, outputs: list[RankOutput]) -> None:
        if [(one.status, one.lines) for one in outputs] != [(one.status, one.lines) for one in self.transcript.outputs]:
            self.last_news = time.monotonic()
        self.transcript = Transcript(self.trial.slots, outputs)


class TrialDriver:
    def __init__(
        self, fleet: Fleet, job: str, slots: Sequence[GpuSlot], backend: Backend, options: CheckOptions, emit: Emit
    ) -> None:
        self._fleet, self._job, self._backend, self._options, self._emit = fleet, job, backend, options, emit
        self._ranks = {slot: rank for rank, slot in enumerate(slots)}
        self._lost: set[str] = set()
        self._stopped_since: dict[GpuSlot, float] = {}
        self._number, self._slowest_run = 0, 0.0

    def await_ranks(self) -> None:
        self._emit(Note("Importing torch", passing=True))
        slots, since = list(self._ranks), time.monotonic()
        while any(output.status is None for output in self._follow(slots, None).values()):
            self._raise_if_ended()
            if time.monotonic() - since > self._options.import_timeout + START_SECONDS:
                raise Failure(error("collective-timeout", [], "The test's ranks did not start.", self._see_log))

    def run(self, trials: list[Trial], leniency: float = 1) -> list[Transcript]:
        """Side by side; no two share a slot."""
        self._number += 1
        self._begin(trials)
        watches = [_Watch(trial) for trial in trials]
        while running := [watch for watch in watches if not watch.is_over]:
            outputs = self._follow([slot for watch in running for slot in watch.trial.slots], self._number)
            for watch in running:
                watch.update([outputs[slot] for slot in watch.trial.slots])
                self._decide(watch, leniency)
            self._announce(running)
        return [watch.transcript for watch in watches]

    def close(self, passed: bool) -> None:
        hosts = {slot.host for slot in self._ranks} - self._lost
        self._fleet.ask_each(
            "trials.mailbox.finish", {host: {"job": self._job, "status": int(not passed)} for host in hosts}
        )
        if self._fleet.inventory.head in self._lost:
            return
        with contextlib.suppress(Failure):
            if not passed:
                self._fleet.ask_head("jobs.job_store.request_stop", job=self._job, grace=0, reason="the check failed")
            jobs.await_end(self._fleet, self._job, END_SECONDS)

    @property
    def _see_log(self) -> str:
        return f"Its log: raybootstrap logs {self._job}"

    def _begin(self, trials: list[Trial]) -> None:
        options = self._options
        places = self._meeting_places(trials)
        orders: dict[str, dict[int, Any]] = {}
        for trial, place in zip(trials, places, strict=True):
            flags = [f"--backend={self._backend}", f"--min-bytes={trial.min_bytes}", f"--max-bytes={trial.max_bytes}"]
            flags += [f"--init-timeout={options.deadline(True)}", f"--collective-timeout={options.deadline(False)}"]
            flags += [f"--budget={options.budget}", "--collectives", *trial.collectives]
            title = f"Trial {self._number}, on {brief(trial.hosts, 60)} {trial.env or ''}".strip()
            order = {"number": self._number, "title": title, "flags": flags, "env": trial.env}
            for rank, slot in enumerate(trial.slots):
                group = {"init_method": place, "rank": rank, "world_size": len(trial.slots)} if place else {}
                orders.setdefault(slot.host, {})[slot.local] = {**order, "group": group}
        self._on_hosts("trials.mailbox.begin", {host: {"orders": own} for host, own in orders.items()})

    def _meeting_places(self, trials: list[Trial]) -> list[str | None]:
        """The first trial meets by the job's own variables, as training does."""
        if self._number == 1:
            return [None]
        by_leader = {f"{self._number}-{self._ranks[trial.slots[0]]}": trial for trial in trials}

        def ask(name: str) -> Any:
            hosts = by_leader[name].hosts
            return self._call(hosts[0], "trials.mailbox.meeting_place", name=name, is_local=len(hosts) == 1)

        return list(self._fleet.each(by_leader, ask).or_raise().values())

    def _decide(self, watch: _Watch, leniency: float) -> None:
        transcript, silence = watch.transcript, time.monotonic() - watch.last_news
        self._slowest_run = max([self._slowest_run, *(one.seconds for one in transcript.results)])
        statuses = [output.status for output in transcript.outputs]
        if None not in statuses:
            watch.is_over = True
        elif any(statuses):
            if silence > LAST_WORDS_SECONDS:
                self._abort(watch)
        elif silence > self._patience(watch) * leniency and not self._stopped_since:
            transcript.silent_for = silence
            self._abort(watch)

    def _patience(self, watch: _Watch) -> float:
        options, is_connecting = self._options, not watch.transcript.events["result"]
        patience = options.patience(self._backend, len(watch.trial.slots), is_connecting, self._slowest_run)
        # NCCL's first start loads its kernels from disk, and may rightly take minutes.
        is_cold = is_connecting and self._backend == "nccl" and self._number == 1
        deadline = options.deadline(is_connecting) + SPARE_SECONDS
        return deadline if is_cold or not patience else min(patience, deadline)

    def _abort(self, watch: _Watch) -> None:
        watch.is_over, since = True, time.monotonic()
        slots, transcript = list(watch.trial.slots), watch.transcript
        while True:
            self._on_hosts(
                "trials.mailbox.abort", {host: {"ranks": ranks} for host, ranks in _local_ranks(slots).items()}
            )
            if not (slots := [slot for slot, one in self._follow(slots, self._number).items() if one.status is None]):
                return
            if time.monotonic() - since > ANSWER_SECONDS:
                remedy = "It is stuck in the kernel, most often on a GPU. Look for Xid in `dmesg`, and reboot."
                stuck = error("processes-left", _local_ranks(slots), "A rank that hung can't be killed.", remedy)
                raise Failure(*(one.model_copy(update={"hosts": ()}) for one in symptoms.symptoms(transcript)), stuck)

    def _follow(self, slots: Sequence[GpuSlot], number: int | None) -> dict[GpuSlot, RankOutput]:
        ranks = _local_ranks(slots)
        asked = {host: {"number": number, "ranks": own, "seconds": POLL_SECONDS} for host, own in ranks.items()}
        outputs = {
            GpuSlot(host, local): RankOutput.model_validate(answer)
            for host, answers in self._on_hosts("trials.mailbox.follow", asked).items()
            for local, answer in zip(ranks[host], answers, strict=True)
        }
        self._raise_if_stopped(outputs)
        if gone := [slot for slot, output in outputs.items() if output.is_gone]:
            with contextlib.suppress(Failure):
                jobs.await_end(self._fleet, self._job, 2 * END_SECONDS)
            self._raise_if_ended()
            raise Failure(error("collective-failed", _local_ranks(gone), "A rank of the test died.", self._see_log))
        return outputs

    def _raise_if_stopped(self, outputs: dict[GpuSlot, RankOutput]) -> None:
        now = time.monotonic()
        self._stopped_since = {
            slot: self._stopped_since.get(slot, now) for slot, one in outputs.items() if one.stopped_pid
        }
        for slot, since in self._stopped_since.items():
            if now - since > STOPPED_SECONDS:
                message = f"Rank {self._ranks[slot]} (pid {outputs[slot].stopped_pid}) is stopped by a signal."
                remedy = "Find what sends SIGSTOP there, like a scheduler or a debugger, and run the check again."
                raise Failure(error("rank-stopped", [slot.host], message, remedy))

    def _raise_if_ended(self) -> None:
        job = jobs.find(self._fleet, self._job)
        if job.state == "busy":
            message = f"The collective test would disturb a job: {job.message}."
            raise Failure(error("gpus-in-use", [], message, "Run `raybootstrap check-nccl` once they are free."))
        if (
            (failure := job.failure)
            and failure.host
            and any(line.startswith(DEADLINE_PASSED) for line in failure.last_lines)
        ):
            message = f"The collective test ran out of time, with rank {failure.rank} still in import."
            raise Failure(error("collective-timeout", [failure.host], message, symptoms.STUCK_REMEDIES["import"]))
        if job.exit_status is not None:
            said = [line for line in failure.last_lines if not line.startswith(MARK)][-3:] if failure else []
            message = "".join([f"The collective test failed: {job.message}.", *(f"\n  {line}" for line in said)])
            raise Failure(
                error("collective-failed", [failure.host] if failure and failure.host else [], message, self._see_log)
            )

    def _announce(self, running: list[_Watch]) -> None:
        phases = running[0].transcript.phases()[0]
        where = brief(running[0].trial.hosts, 36) + f" and {len(running) - 1} more groups" * (len(running) > 1)
        self._emit(Note(f"{where}: {phases[-1]['phase'] if phases else 'starting'}", passing=True))

    def _on_hosts(self, operation: str, arguments: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return self._fleet.each(arguments, lambda host: self._call(host, operation, **arguments[host])).or_raise()

    def _call(self, host: str, operation: str, **arguments: Any) -> Any:
        try:
            return self._fleet.call(host, operation, ANSWER_SECONDS, job=self._job, **arguments)
        except Failure as failure:
            self._lost.add(host)
            message = f"It was lost during the test. {failure.findings[0].message}"
            remedy = "See whether it crashed or lost power, then run `raybootstrap up`."
            raise Failure(error("host-lost", [host], message, remedy)) from None


def _local_ranks(slots: Sequence[GpuSlot]) -> dict[str, list[int]]:
    return {host: [slot.local for slot in own] for host, own in by_host(slots).items()}
