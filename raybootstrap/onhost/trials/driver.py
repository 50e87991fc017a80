"""Runs trials on the waiting ranks of a job, and gives up on those that stand still."""

from __future__ import annotations

import time
from typing import Callable, Sequence, TypeVar

from raybootstrap.core.findings import Failure, error
from raybootstrap.core.host_ranges import brief
from raybootstrap.core.nccl_test import symptoms
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.core.nccl_test.transcript import Transcript
from raybootstrap.core.nccl_test.trial import Backend, GpuSlot, RankOutput, Trial, by_host, rank_output
from raybootstrap.core.wording import and_more
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.trials import mailbox
from raybootstrap.onhost.trials.trial_files import TrialOrder

R = TypeVar("R")
POLL_SECONDS = 0.5
# After one rank has died, the others' last words may be this far behind.
LAST_WORDS_SECONDS = 1
# For a trial whose log already shows why it will fail.
DOOMED_SECONDS = 8
# Past a rank's own deadline, for when it can't keep it.
SPARE_SECONDS = 10
# A stopped rank may be continued, as by a debugger.
STOPPED_SECONDS = 3
START_SECONDS, END_SECONDS = 180, 10


def rank_command(options: CheckOptions) -> list[str]:
    """Returns what the job must run, once for each GPU, with torchrun's variables."""
    return ["python", "-m", "raybootstrap.onhost.trials.trial_rank", str(options.import_timeout)]


class Watch:
    """One trial while it runs."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.transcript = trial, Transcript(trial.slots, [rank_output() for _ in trial.slots])
        self.last_news = time.monotonic()
        self.is_over = False

    def update(self, outputs: list[RankOutput]) -> None:
        pairs = zip(outputs, self.transcript.outputs)
        if any(_progress(new) != _progress(old) for new, old in pairs):
            self.last_news = time.monotonic()
        self.transcript = Transcript(self.trial.slots, outputs)


class TrialDriver:
    def __init__(
        self,
        hosts: Hosts,
        job: str,
        slots: Sequence[GpuSlot],
        backend: Backend,
        options: CheckOptions,
        raise_if_ended: Callable[[float], None],
        show: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`raise_if_ended` waits so many seconds for the job's end, and then raises a Failure that explains it."""
        self._hosts, self._job, self._backend, self._options = hosts, job, backend, options
        self._raise_if_ended, self._show = raise_if_ended, show
        self._ranks = {slot: rank for rank, slot in enumerate(slots)}
        self._stopped_since: dict[GpuSlot, float] = {}
        self._number, self._slowest_run = 0, 0.0
        self.lost: set[str] = set()

    def take_charge(self) -> None:
        """Ties the ranks' lives to this session on each host. Call it before they are started."""
        self._hosts.call_each(by_host(self._ranks), mailbox.take_charge, job=self._job).or_raise()

    def await_ranks(self) -> None:
        self._show("Importing torch")
        slots, since = list(self._ranks), time.monotonic()
        while any(output["status"] is None for output in self._follow(slots, None).values()):
            self._raise_if_ended(0)
            if time.monotonic() - since > self._options.import_timeout + START_SECONDS:
                raise Failure(error("collective-timeout", [], "The test's ranks did not start.", self._see_log))

    def run(
        self, trials: list[Trial], leniency: float = 1, is_doomed: Callable[[Transcript], object] | None = None
    ) -> list[Transcript]:
        """Runs the trials side by side, and returns their transcripts. No two may share a slot."""
        self._number += 1
        self._begin(trials)
        watches = [Watch(trial) for trial in trials]
        while running := [watch for watch in watches if not watch.is_over]:
            outputs = self._follow([slot for watch in running for slot in watch.trial.slots], self._number)
            for watch in running:
                watch.update([outputs[slot] for slot in watch.trial.slots])
                self._decide(watch, leniency, is_doomed)
            self._announce(running)
        return [watch.transcript for watch in watches]

    def finish(self, passed: bool) -> None:
        """Tells the ranks to exit. A rank that this does not reach ends with its host's session."""
        hosts = by_host(self._ranks).keys() - self.lost
        self._hosts.call_each(hosts, mailbox.finish, job=self._job, status=int(not passed))

    @property
    def _see_log(self) -> str:
        return f"Its log: raybootstrap logs {self._job}"

    def _begin(self, trials: list[Trial]) -> None:
        orders: dict[str, list[TrialOrder]] = {}
        for trial, place in zip(trials, self._meeting_places(trials)):
            title = f"Trial {self._number}, on {brief(trial.hosts, 60)} {trial.env or ''}".strip()
            for rank, slot in enumerate(trial.slots):
                order = TrialOrder(
                    local=slot.local,
                    number=self._number,
                    title=title,
                    program="collective" if trial.collectives else "gpu_test",
                    flags=self._flags(trial),
                    env={**trial.env, **trial.host_env.get(slot.host, {})},
                    place=place,
                    rank=rank,
                    world_size=len(trial.slots),
                )
                orders.setdefault(slot.host, []).append(order)
        self._on(list(orders), lambda host: self._hosts.call(host, mailbox.begin, job=self._job, orders=orders[host]))

    def _flags(self, trial: Trial) -> list[str]:
        return [
            f"--backend={self._backend}",
            f"--min-bytes={trial.min_bytes}",
            f"--max-bytes={trial.max_bytes}",
            f"--proof-bytes={trial.proof_bytes}",
            f"--budget={self._options.budget}",
            f"--init-timeout={self._options.deadline(is_connecting=True, ranks=len(trial.slots))}",
            f"--collective-timeout={self._options.deadline(is_connecting=False, ranks=len(trial.slots))}",
            "--collectives",
            *trial.collectives,
        ]

    def _meeting_places(self, trials: list[Trial]) -> list[str | None]:
        """Returns where each trial's ranks meet.

        The first trial of all ranks meets by the job's own variables, as training does.
        """
        if self._number == 1 and len(trials[0].slots) == len(self._ranks):
            return [None]
        led_by: dict[str, list[Trial]] = {}
        for trial in trials:
            led_by.setdefault(trial.hosts[0], []).append(trial)

        def place_of(trial: Trial) -> str:
            name, is_local = f"{self._number}-{self._ranks[trial.slots[0]]}", len(trial.hosts) == 1
            return self._hosts.call(trial.hosts[0], mailbox.meeting_place, job=self._job, name=name, is_local=is_local)

        places = self._on(list(led_by), lambda host: {trial.slots: place_of(trial) for trial in led_by[host]})
        return [places[trial.hosts[0]][trial.slots] for trial in trials]

    def _decide(self, watch: Watch, leniency: float, is_doomed: Callable[[Transcript], object] | None) -> None:
        transcript, silence = watch.transcript, time.monotonic() - watch.last_news
        self._slowest_run = max([self._slowest_run, *(result.seconds for result in transcript.results)])
        statuses = [output["status"] for output in transcript.outputs]
        if None not in statuses:
            watch.is_over = True
        elif any(statuses):
            if silence > LAST_WORDS_SECONDS:
                self._abort(watch)
        elif not self._stopped_since:
            has_got_nowhere = transcript.is_connecting or not transcript.results
            is_hopeless = silence > DOOMED_SECONDS and has_got_nowhere and is_doomed and is_doomed(transcript)
            if is_hopeless or silence > self._patience(watch) * leniency:
                transcript.silent_for = silence
                self._abort(watch)

    def _patience(self, watch: Watch) -> float:
        options, is_connecting, ranks = self._options, watch.transcript.is_connecting, len(watch.trial.slots)
        patience = options.patience(self._backend, ranks, is_connecting, self._slowest_run)
        # In the first trial NCCL loads its kernels from disk, and may rightly take minutes.
        is_cold = is_connecting and self._backend == "nccl" and self._number == 1
        # In a collective, a rank on NCCL allows for connecting, so the shorter deadline is ours to keep.
        spare = SPARE_SECONDS if is_connecting or self._backend == "gloo" else 0
        deadline = options.deadline(is_connecting, ranks) + spare
        return deadline if is_cold or not patience else min(patience, deadline)

    def _abort(self, watch: Watch) -> None:
        watch.is_over, since = True, time.monotonic()
        slots = list(watch.trial.slots)
        while slots:
            if time.monotonic() - since > mailbox.ANSWER_SECONDS:
                remedy = "It is stuck in the kernel, most often on a GPU. Look for Xid in `dmesg`, and reboot."
                stuck = error("processes-left", _local_ranks(slots), "A rank that hung can't be killed.", remedy)
                raise Failure(stuck, *(finding.blaming(()) for finding in symptoms.symptoms(watch.transcript)))
            self._kill(_local_ranks(slots))
            slots = [slot for slot, output in self._follow(slots, self._number).items() if output["status"] is None]

    def _kill(self, ranks: dict[str, list[int]]) -> None:
        self._on(list(ranks), lambda host: self._hosts.call(host, mailbox.abort, job=self._job, ranks=ranks[host]))

    def _follow(self, slots: Sequence[GpuSlot], number: int | None) -> dict[GpuSlot, RankOutput]:
        ranks = _local_ranks(slots)

        def ask(host: str) -> list[RankOutput]:
            job = self._job
            return self._hosts.call(
                host, mailbox.follow, job=job, number=number, ranks=ranks[host], seconds=POLL_SECONDS
            )

        answers = self._on(list(ranks), ask)
        outputs = {GpuSlot(host, local): output for host in ranks for local, output in zip(ranks[host], answers[host])}
        self._raise_if_stopped(outputs)
        if gone := [slot for slot, output in outputs.items() if output["is_gone"]]:
            self._raise_if_ended(2 * END_SECONDS)
            raise Failure(error("collective-failed", _local_ranks(gone), "A rank of the test died.", self._see_log))
        return outputs

    def _raise_if_stopped(self, outputs: dict[GpuSlot, RankOutput]) -> None:
        now = time.monotonic()
        stopped = [slot for slot, output in outputs.items() if output["stopped_pid"]]
        self._stopped_since = {slot: self._stopped_since.get(slot, now) for slot in stopped}
        for slot, since in self._stopped_since.items():
            if now - since > STOPPED_SECONDS:
                message = f"Rank {self._ranks[slot]} (pid {outputs[slot]['stopped_pid']}) is stopped by a signal."
                remedy = "Find what sends SIGSTOP there, like a scheduler or a debugger, and run the check again."
                raise Failure(error("rank-stopped", [slot.host], message, remedy))

    def _announce(self, running: list[Watch]) -> None:
        steps, where = running[0].transcript.steps[0], brief(running[0].trial.hosts, 36)
        others = and_more(len(running) - 1, noun="groups")
        self._show(f"{where}{others}: {steps[-1].phase if steps else 'starting'}")

    def _on(self, hosts: list[str], task: Callable[[str], R]) -> dict[str, R]:
        outcomes = self._hosts.each(hosts, task)
        lost = {host: why for host, why in outcomes.failures.items() if why.has("host-unreachable")}
        self.lost.update(lost)
        remedy = "See whether it crashed or lost power, then run `raybootstrap up`."
        for host, why in lost.items():
            message = f"It was lost during the test. {why.findings[0].message}"
            outcomes.failures[host] = Failure(error("host-lost", [host], message, remedy))
        return outcomes.or_raise()


def _progress(output: RankOutput) -> tuple[object, ...]:
    return output["status"], output["lines"], output["connections"]


def _local_ranks(slots: Sequence[GpuSlot]) -> dict[str, list[int]]:
    return {host: [slot.local for slot in host_slots] for host, host_slots in by_host(slots).items()}
