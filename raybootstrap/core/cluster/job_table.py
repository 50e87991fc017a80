"""The jobs that the head has in memory, and each change that it can make to one."""

from __future__ import annotations

from dataclasses import replace

from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.live_job import Cleanup, LiveJob
from raybootstrap.core.cluster.members import Members
from raybootstrap.core.cluster.messages import EndProcesses
from raybootstrap.core.cluster.now import Now
from raybootstrap.core.cluster.outbox import Action, KillController, RunNotify, WriteNote
from raybootstrap.core.jobs.records import JobRecord, JobSpec, JobState
from raybootstrap.core.jobs.states import State
from raybootstrap.core.jobs.waits import NEWSWORTHY, Wait

RAY_IS_DEAD = "Ray has died on the head"
LONGEST_RESTART_PAUSE_SECONDS = 300
# After this many controllers have ended early in a row, the job says why it does not run.
CRASHES_WORTH_TELLING = 3


class JobTable:
    def __init__(self, members: Members, epoch: int, outbox: list[Action]) -> None:
        self._members, self._epoch, self._outbox = members, epoch, outbox
        # In the order of submission.
        self.jobs: dict[str, LiveJob] = {}

    def unfinished(self) -> list[LiveJob]:
        return [job for job in self.jobs.values() if job.over_at is None]

    def restore(self, record: JobRecord, awaited: State | None, has_controller: bool, now: Now) -> None:
        """Takes a job back from the head's own disk, after the service was restarted."""
        job = self._add(record, awaited, now)
        job.has_controller, job.on_own_disk = has_controller, record.state
        job.unconfirmed = record.state if record.spec.recover else None
        if record.state.attempts and not has_controller:
            self.note_crash(job, "the job's controller on the head ended early", now)

    def adopt(self, record: JobRecord, awaited: State | None, now: Now) -> LiveJob:
        is_new = record.state.epoch == self._epoch and not record.state.saves
        if is_new:
            record = replace(record, spec=self._at_the_back(record.spec))
        job = self._add(record, awaited, now)
        if record.state.is_final:
            job.over_at = now.monotonic
        elif record.state.epoch != self._epoch:
            job.record = replace(record, state=replace(record.state, epoch=self._epoch))
            if not record.state.has_ended:
                self._outbox.append(
                    WriteNote(job.spec.id, f"the cluster was started again, on {self._members.head}", self._epoch)
                )
            if not record.state.has_ended and not job.spec.recover:
                self.end(job, "lost", "Ray stopped on the head before the job ended", now)
        elif not is_new and not record.state.has_ended and not job.spec.recover:
            self.end(job, "lost", "the head lost its record of the job", now)
        return job

    def take_report(self, name: str, reported: JobState) -> LiveJob | None:
        """Takes a controller's state. Returns its job, unless that controller has been replaced."""
        job = self.jobs.get(name)
        # A head that restarted from a full disk may know of fewer controllers than the job has had.
        if not job or not job.has_controller or reported.term < job.state.term:
            return None
        if job.state.has_ended:
            return job if reported.has_ended else None
        if reported.version > job.state.version:
            self.set_state(job, reported)
        return job

    def take_from_replica(self, job: LiveJob, stored: messages.Stored) -> None:
        """Merges what a host has and the head lacks: a stop that reached only it, or what a full disk lost."""
        before = job.state
        if stored.state and stored.state.epoch > self._epoch:
            # This head has been replaced, and shares a home with the next. Whatever it wrote would count as that one's.
            self.kill_controller(job)
            del self.jobs[job.spec.id]
            return
        job.record = job.record.merged(JobRecord(job.spec, stored.state or before, stored.stop))
        if job.state is not before and not job.state.has_ended:
            job.starting = None
        if job.state is not before and job.state.has_ended and not before.has_ended:
            self.kill_controller(job)

    def note_crash(self, job: LiveJob, why: str, now: Now) -> None:
        """Delays the next controller of a job whose last one has ended. Without `--recover` the job is lost."""
        if job.state.has_ended:
            return
        if not job.spec.recover:
            self.end(job, "lost", RAY_IS_DEAD if self._members.is_ray_dead_on_head else why, now)
            return
        job.crashes = job.crashes + 1 if now.monotonic < job.not_before + LONGEST_RESTART_PAUSE_SECONDS else 0
        job.not_before = now.monotonic + min(2 ** min(job.crashes, 10) - 1, LONGEST_RESTART_PAUSE_SECONDS)
        if job.crashes >= CRASHES_WORTH_TELLING and job.state.waits_for != "resume":
            self.hold(job, Wait("resume", why), now)

    def set_state(self, job: LiveJob, state: JobState) -> None:
        if state.has_ended and job.spec.recover:
            state = replace(state, is_tentative=True)
        job.record = replace(job.record, state=state)

    def end(self, job: LiveJob, state: State, message: str, now: Now) -> None:
        if job.unconfirmed:
            # It may have ended in another way already. The next `advance` decides again.
            return
        self.kill_controller(job)
        self._outbox.append(WriteNote(job.spec.id, f"{state}: {message}"))
        self.set_state(job, job.state.ending(now.wall, state, message))

    def hold(self, job: LiveJob, wait: Wait, now: Now) -> None:
        if (job.state.state, job.state.message) != ("waiting", str(wait)):
            self.set_state(job, job.state.waiting(now.wall, wait))
            self._outbox.append(WriteNote(job.spec.id, str(wait)))
            if wait.kind in NEWSWORTHY:
                self.notify(job, "waiting", f"is {wait}")

    def kill_controller(self, job: LiveJob) -> None:
        if job.has_controller:
            job.has_controller = False
            self._outbox.append(KillController(job.spec.id))

    def notify(self, job: LiveJob, event: messages.NotifyEvent, text: str) -> None:
        if job.spec.notify:
            self._outbox.append(RunNotify(job.spec, event, f"{job.spec.id} {text}", job.state.hosts))

    def is_safe(self, job: LiveJob, state: JobState) -> bool:
        """Whether the state may be acted on. Only a job that recovers can be run again by another head."""
        if job.spec.recover:
            return job.replicas.has_quorum(state, self._members.liveness.voters)
        # A full disk holds nothing up, unless a service that restarts would take the job for one that has yet to run.
        is_misleading = job.on_own_disk and not _has_left_the_queue(job.on_own_disk) and _has_left_the_queue(state)
        return job.replicas.has_tried(self._members.head, state) and not is_misleading

    def cleanup_of(self, request: EndProcesses) -> Cleanup | None:
        job = self.jobs.get(request.job)
        return job.cleanup if job and job.cleanup and job.cleanup.request == request else None

    def _add(self, record: JobRecord, awaited: State | None, now: Now) -> LiveJob:
        job = LiveJob(record, self._members.head, awaited, now.monotonic)
        job.awaits_a_quorum = self._members.has_quorum and record.spec.may_wait and not record.spec.recover
        in_order = sorted([*self.jobs.values(), job], key=lambda each: each.spec.order)
        self.jobs = {each.spec.id: each for each in in_order}
        if other := self.jobs.get(record.spec.after or ""):
            job.awaited = other.state.state if other.over_at is not None else "waiting"
        return job

    def _at_the_back(self, spec: JobSpec) -> JobSpec:
        """Keeps a new job behind those in the queue, even if the head's clock has been set back since they came."""
        ahead = (job.spec for job in self.unfinished() if job.spec.submitted_in_epoch == spec.submitted_in_epoch)
        return replace(spec, submitted=max([spec.submitted, *(other.submitted + 0.001 for other in ahead)]))


def _has_left_the_queue(state: JobState) -> bool:
    return bool(state.attempts) or state.has_ended
