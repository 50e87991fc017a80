"""What snapshots add to each attempt of a job: a restore before it, and threads that guard it while it runs."""

from __future__ import annotations

import gc
import threading
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Callable, Sequence

from raybootstrap.core.checkpoints import drivers
from raybootstrap.core.checkpoints.going_on import Signs
from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.core.cluster.messages import ClusterView
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure
from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.records import FailureRecord, JobRecord, JobSpec, JobState, LogRecord
from raybootstrap.core.jobs.waits import Wait
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.checkpoints import claiming, copies, sampling
from raybootstrap.onhost.checkpoints.guard import Guard
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.checkpoints.restoring import CannotResume, HoldersAway, Restorer
from raybootstrap.onhost.checkpoints.scanning import TOO_MANY_FILES
from raybootstrap.onhost.controller import history
from raybootstrap.onhost.controller.driver_losses import DriverLosses
from raybootstrap.onhost.controller.executors import NotReady
from raybootstrap.onhost.controller.ports import Ending, OnWait, Resumption, Safety, Unresumable
from raybootstrap.onhost.controller.resumption import announce, why_unheard_of
from raybootstrap.onhost.controller.snapshot_hosts import SnapshotHosts
from raybootstrap.onhost.system.timeouts import Task

IDLE_SECONDS, TROUBLE_SECONDS = 0.1, 2
FINISH_SECONDS, HURRIED_FINISH_SECONDS, DELETE_SECONDS = 30, 2, 5


class Checkpoints:
    def __init__(
        self, node: NodeRecord, spec: JobSpec, say: Callable[[str], None], barriers: Callable[[], int]
    ) -> None:
        self._node, self._spec, self._say, self._barriers = node, spec, say, barriers
        self._hosts: SnapshotHosts | None = None
        self._guard: Guard | None = None
        self._printed: Counter[int | None] = Counter()
        self._paused, self._closed = threading.Event(), threading.Event()
        self._watching = threading.Lock()
        self._warnings: list[str] = []
        self._losses: DriverLosses | None = None
        # For a job that takes no snapshots: the manifest that it began from, without its files.
        self._restored_habits: Manifest | None = None

    def begin(self, state: JobState, view: Callable[[], ClusterView], on_wait: OnWait) -> Resumption:
        former = history.former_jobs(self._node["cluster"], self._spec)
        while True:
            self._close()
            hosts = self._hosts = SnapshotHosts(self._node, self._spec, state, [one.state for one in former], view)
            task = Task(partial(self._restore, hosts, state, former))
            try:
                while not (resumption := task.wait(0.2)):
                    on_wait(None)
                    if lost := [host for host in state.attempts[-1].hosts if host in view().lost]:
                        self._close()
                        raise NotReady(root_cause.of_host(lost[0], "it fell silent before its ranks had started"))
                return resumption
            except HoldersAway as away:
                # Only a job that recovers is staged again on a host that comes back.
                staged = {*self._spec.folders, *state.joined}.difference(hosts.unstaged)
                if not self._spec.recover and staged.isdisjoint(away.hosts):
                    why = f"its newest snapshot is only on {away}, where it is not staged"
                    raise Unresumable(f"it can't resume: {why}. Once that is up, run `resubmit --in-place`") from None
                hosts.await_change(partial(on_wait, Wait("snapshot", str(away))))
            except CannotResume as problem:
                raise Unresumable(f"it can't resume: {problem}") from None
            except Failure as failure:
                if failure.findings[0].code == TOO_MANY_FILES:
                    raise Unresumable(f"it could not be resumed after a failure: {failure.findings[0]}") from None
                # Only its heartbeats say that a host is lost.
                summary = f"its snapshot could not be put in place: {failure.findings[0]}"
                raise NotReady(FailureRecord(summary, "helper-ended")) from None

    def safety(self) -> Safety | None:
        guard, hosts = self._guard, self._hosts
        if not guard or not hosts:
            return None
        warnings, worker_hosts = [*self._warnings, *guard.warnings], hosts.holders.ranks if self._spec.is_driver else ()
        return Safety(guard.ledger.safe, warnings, guard.has_missed_saves, guard.joined, worker_hosts)

    def lost_save(self) -> FailureRecord | None:
        misread = self._guard.misread if self._guard else None
        return misread or (self._losses.failure() if self._losses else None)

    def note_output(self, records: list[LogRecord]) -> None:
        self._printed.update(
            {record["rank"] for record in records if record["source"] != "raybootstrap"} if records else [None]
        )
        if self._guard and any(drivers.CHECKPOINT_STORED in record["text"] for record in records):
            self._guard.has_reported_to_ray = True
        if self._losses:
            self._losses.note_output(records)
            if self._losses.has_lost_a_worker:
                self.pause()

    def pause(self) -> None:
        self._paused.set()

    def end(self, ending: Ending) -> None:
        self.pause()
        if guard := self._guard:
            with ignoring(Failure, because="what was not committed is set aside"):
                Task(partial(self._finish, guard, ending)).wait(
                    HURRIED_FINISH_SECONDS if ending.lost else FINISH_SECONDS
                )

    def digest(self) -> str:
        newest = self._guard.ledger.current if self._guard else None
        return newest.digest if newest else ""

    def delete(self) -> None:
        self._closed.set()
        if self._hosts and not self._has_outlasted_a_writer(self._hosts):
            Task(partial(self._keep_only_records, self._hosts.holders)).wait(DELETE_SECONDS)
        self._close()

    def _keep_only_records(self, holders: Holders) -> bool:
        """`resubmit --in-place` needs to know which files the job has left, and what its saves were like."""
        guard, call_each = self._guard, holders.hosts.call_each
        current = guard.ledger.current if guard else None
        last = replace(current, hosts=[], files=[]) if current else self._restored_habits
        habits = last.to_json() if last else None
        call_each(holders.answering, copies.delete_snapshots, protected=holders.protected, last=habits)
        sharers = {member for host in holders.ranks for member in holders.group_of(host)}
        ended = call_each(sharers.intersection(holders.answering), sampling.note_end, protected=holders.protected)
        idle = [host for host, work in ended.values.items() if work == "none"]
        if self._spec.is_driver:
            # Its tasks would make any other host's results again.
            savers = drivers.savers(current.files if current else ())
            savers.update(host for host, work in ended.values.items() if work == "checkpoint")
            idle = sorted({*self._spec.folders, *holders.ranks} - savers)
        if guard and (idle or self._spec.is_driver):
            order = last.order if last and last.order[:-1] == guard.order else (*guard.order, 0)
            record = replace(last or Manifest((), 0, [], []), order=order, idle_hosts=idle)
            holders.hosts.each(holders.answering, partial(holders.send_manifest, manifest=record))
        call_each(holders.writers, claiming.delete_journals, protected=holders.protected)
        return True

    def _has_outlasted_a_writer(self, hosts: SnapshotHosts) -> bool:
        """A driver may succeed without a host, whose results `fetch` can then get only from the copies."""
        return bool(self._spec.is_driver and self._guard and self._guard.stranded_on(hosts.not_answering()))

    def _restore(self, hosts: SnapshotHosts, state: JobState, former: Sequence[JobRecord]) -> Resumption:
        spec, (*earlier, attempt), closed = self._spec, state.attempts, self._closed
        if earlier and not earlier[-1].epoch and spec.checkpoints and earlier[-1].hosts != attempt.hosts:
            raise CannotResume("an earlier release made its copies. Fetch them, and submit the job with them")
        hosts.await_helpers(closed)
        holders = hosts.holders
        restorer = Restorer(holders, self._say)
        predecessor, former = history.predecessor(spec, former), history.without_superseded(former)
        inherited = next(filter(None, (record.state.checkpoint for record in reversed(former))), None)
        # The earlier job's snapshots are gone for good if another has succeeded from them, so they are only waited for.
        is_away = inherited and not restorer.has_begun and not set(inherited.hosts) <= set(holders.answering)
        awaited = inherited if is_away else None
        order = history.order_of(spec, attempt)
        past = [one for record in former for one in history.past_attempts(record.spec, record.state.attempts)]
        past += history.past_attempts(spec, earlier)
        try:
            restored = restorer.restore(order, state.checkpoint or awaited, earlier, past, spec.is_driver, predecessor)
        except Failure as failure:
            if restorer.has_history or failure.findings[0].code in ("host-unreachable", TOO_MANY_FILES):
                raise
            # There is nothing to restore, so a full home need not keep the job from running.
            holders.hosts.call_each(holders.answering, copies.delete_all, protected=holders.protected)
            return Resumption(warnings=[f"nothing of its work is protected: {failure.findings[0]}".rstrip(".")])
        if not spec.has_snapshots:
            self._restored_habits = restored.manifest and replace(restored.manifest, hosts=[], files=[])
            return announce(restored, is_restart=False, was_warned=False, say=self._say)._replace(is_unprotected=True)
        safe = state.checkpoint if restored.manifest and not restored.has_passed_over else None
        guard = Guard(holders, spec, order, restored, safe, self._signs, self._say)
        # With no snapshot, a job on shared storage still has its files.
        if past and not restored.setback and (restored.manifest or not holders.is_on_shared_storage):
            restored = restored._replace(setback=why_unheard_of(restored.manifest, past[-1], holders.answering))
        resumption = announce(restored, is_restart=bool(earlier), was_warned=bool(state.warnings), say=self._say)
        if not closed.is_set():
            self._losses = DriverLosses(guard, hosts) if spec.is_driver and spec.may_restart else None
            self._start(guard, hosts)
        return resumption

    def _start(self, guard: Guard, hosts: SnapshotHosts) -> None:
        self._guard, paused, closed, losses = guard, self._paused, self._closed, self._losses

        def watch() -> float:
            with self._watching:
                if not paused.is_set():
                    guard.watch_step()
            if losses:
                losses.note_reports()
                if losses.has_lost_a_worker:
                    paused.set()
            return guard.watcher.pause

        def commit() -> float:
            guard.committer.step()
            guard.last_trouble = ""
            return IDLE_SECONDS

        def search() -> float:
            guard.search_step()
            return 1

        def note_presence() -> float:
            guard.presence_step()
            return sampling.TOUCH_SECONDS

        def add_writer(host: str) -> None:
            if not paused.is_set():
                newcomer = guard.prepare_host(host)
                with self._watching:
                    guard.add_host(newcomer)

        for step, until in (
            (watch, paused),
            (commit, closed),
            (lambda: 0 if guard.copier.step() else IDLE_SECONDS, closed),
            (search, paused),
            (note_presence, paused),
        ):
            Task(partial(self._repeat, guard, step, until))
        if self._spec.is_driver:
            Task(partial(self._repeat, guard, partial(hosts.admit_writers, add_writer), paused))
        elif len(hosts.holders.ranks) == 1:
            Task(partial(self._repeat, guard, partial(hosts.admit_holder, guard.add_holder), paused))

    def _repeat(self, guard: Guard, step: Callable[[], float], until: threading.Event) -> None:
        pause = 0.0
        while not until.wait(pause):
            try:
                pause = step()
            except Failure as failure:
                # A host that is lost ends the attempt. Any other trouble shows once copies fall behind.
                guard.last_trouble, pause = str(failure.findings[0]), TROUBLE_SECONDS
                if failure.findings[0].code == "internal-error":
                    self._report_bug(guard.last_trouble, until)
            except Exception:
                self._report_bug(traceback.format_exc(), until)
                return

    def _report_bug(self, details: str, until: threading.Event) -> None:
        if not self._warnings and not until.is_set():
            self._say(details)
            self._warnings = ["its snapshots may have stopped, through a fault of raybootstrap's. Its log has more"]

    def _finish(self, guard: Guard, ending: Ending) -> bool:
        if ending.lost:
            # The watcher may be waiting for the host that was lost.
            guard.finish(ending.has_exited, ending.was_stopped, ending.lost)
            return True
        # What Ray's own retry has written does not go on from the last save.
        trusts_the_rest = not (self._losses and self._losses.has_lost_a_worker)
        with self._watching:
            guard.finish(ending.has_exited, ending.was_stopped, ending.lost, trusts_the_rest)
        return True

    def _signs(self) -> Signs:
        return Signs(printed=self._printed.copy(), barriers=self._barriers())

    def _close(self) -> None:
        self._paused.set()
        self._closed.set()
        if self._hosts:
            self._hosts.close()
        self._hosts = self._guard = None
        self._paused, self._closed, self._watching = threading.Event(), threading.Event(), threading.Lock()
        self._printed, self._warnings, self._losses = Counter(), [], None
        # The last attempt's lists of files refer to each other, and would still be held during the restore.
        gc.collect()
