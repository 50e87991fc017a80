"""Decides each job's next step: whether it waits, gets a controller or ends, and when its ending is told."""

from __future__ import annotations

from dataclasses import replace

from raybootstrap.core.cluster.job_table import RAY_IS_DEAD, JobTable
from raybootstrap.core.cluster.live_job import Cleanup, LiveJob
from raybootstrap.core.cluster.members import Members
from raybootstrap.core.cluster.messages import EndProcesses
from raybootstrap.core.cluster.now import Now
from raybootstrap.core.cluster.outbox import Action, StartController
from raybootstrap.core.cluster.quorum import is_majority
from raybootstrap.core.jobs import queue, states
from raybootstrap.core.jobs.waits import Wait


class JobSteps:
    def __init__(self, members: Members, table: JobTable, outbox: list[Action]) -> None:
        self._members, self._table, self._outbox = members, table, outbox
        # The queue, as of the last `advance`.
        self.tickets: list[queue.Ticket] = []

    def advance(self, now: Now) -> None:
        for job in self._table.unfinished():
            self._end_or_hold(job, now)
        self.tickets = [self._ticket(job) for job in self._table.jobs.values() if not job.state.has_ended]
        waits = dict(queue.waits(self.tickets, self._members.usable))
        for job in self._table.unfinished():
            self._start_if_due(job, waits.get(job.spec.id), now)
            self._announce_if_safe(job, now)

    def _end_or_hold(self, job: LiveJob, now: Now) -> None:
        """Deals with what no controller will: a dead Ray, a stop while it has none, and the job that it runs after."""
        if job.state.has_ended:
            return
        is_queued = not job.has_controller and not job.state.attempts
        if self._members.is_ray_dead_on_head and not job.spec.recover:
            self._table.end(job, "lost", RAY_IS_DEAD, now)
        elif job.record.stop and is_queued:
            self._table.end(job, "stopped", job.record.stop.reason, now)
        elif self._members.is_ray_dead_on_head or (job.record.stop and not job.has_controller):
            self._clear_up(job, now)
        elif is_queued and job.spec.after and job.awaited != "succeeded":
            if job.awaited and states.is_live(job.awaited):
                self._table.hold(job, Wait("job", job.spec.after), now)
            else:
                outcome = job.awaited or "lost"
                message = f"it was to run after {job.spec.after}, which did not succeed: {outcome}"
                self._table.end(job, "failed", message, now)
        elif job.state.waits_for == "job":
            self._table.set_state(job, job.state.waiting(now.wall, Wait("start")))

    def _clear_up(self, job: LiveJob, now: Now) -> None:
        """Ends the processes of a job that no controller can follow. Unless stopped, it waits for the next head."""
        self._table.kill_controller(job)
        job.starting, order = None, EndProcesses(job.spec.id, ())
        if not job.cleanup or job.cleanup.request != order:
            # An earlier head may have run it on hosts that are no longer members.
            hosts = [*self._members.gpus, *job.state.hosts, *(job.spec.folders if job.spec.is_driver else ())]
            job.cleanup = Cleanup(order, hosts, job.spec.silence_limit)
        if job.record.stop and job.cleanup.is_over:
            self._table.end(job, "stopped", job.record.stop.reason, now)
        elif self._members.is_ray_dead_on_head:
            self._table.hold(job, Wait("resume", RAY_IS_DEAD), now)

    def _ticket(self, job: LiveJob) -> queue.Ticket:
        """Returns the job's place in the queue, without hosts that have come back with too few GPUs for it."""
        ticket = queue.ticket(job.spec, job.state, job.has_controller or job.starting is not None)
        fitting = [slot for slot in ticket.slots if slot["gpus"] <= self._members.gpus.get(slot["host"], slot["gpus"])]
        return ticket._replace(slots=fitting)

    def _start_if_due(self, job: LiveJob, wait: Wait | None, now: Now) -> None:
        is_held = job.record.stop or job.state.waits_for == "job" or self._members.is_ray_dead_on_head
        if job.has_controller or job.state.has_ended or is_held:
            return
        if job.starting:
            voters = self._members.liveness.voters
            # The new term is stored first, so that an ending which this head has missed comes back from the hosts.
            if self._table.is_safe(job, job.starting):
                job.has_controller, job.starting = True, None
                self._outbox.append(StartController(job.spec, job.state.term))
            elif not self._members.has_quorum or job.replicas.is_refused_by_most(job.starting, voters):
                self._table.hold(job, Wait("quorum"), now)
        elif wait and not job.state.attempts:
            self._table.hold(job, wait, now)
        elif now.monotonic >= job.not_before:
            # The time stays, as the last sign of an attempt whose controller has gone.
            self._table.set_state(job, job.state.changed(job.state.at, term=job.state.term + 1))
            job.starting = job.state

    def _announce_if_safe(self, job: LiveJob, now: Now) -> None:
        if not job.state.has_ended:
            return
        is_stopped_for_good = job.state.state == "stopped" and job.record.stop and not job.record.stop.is_tentative
        is_settled = job.spec.recover and (job.state.is_final or is_stopped_for_good)
        is_safe = is_settled or self._table.is_safe(job, job.state)
        if not is_safe or not job.replicas.has_tried(self._members.head, job.state):
            return
        if job.state.is_tentative and not is_stopped_for_good and self._awaits_the_other_half(job, now):
            return
        if job.state.is_tentative:
            job.record = replace(job.record, state=job.state.changed(now.wall, is_tentative=False))
        job.over_at = now.monotonic
        for later in self._table.jobs.values():
            if later.spec.after == job.spec.id:
                later.awaited = job.state.state
        if job.state.state == "succeeded":
            self._table.notify(job, "succeeded", "has succeeded")
        elif job.state.state != "stopped":
            self._table.notify(job, "failed", f"has failed: {job.state.message}")

    def _awaits_the_other_half(self, job: LiveJob, now: Now) -> bool:
        """Whether an ending that only half of the hosts have is still being sent to the others.

        Half of the hosts are a quorum, but a person can go on with the other half.
        """
        voters, replicas = self._members.liveness.voters, job.replicas
        if is_majority({host for host in voters if replicas.has(host, job.state)}, voters):
            return False
        return not all(replicas.has_tried(host, job.state) for host in self._members.replica_hosts(job, now))
