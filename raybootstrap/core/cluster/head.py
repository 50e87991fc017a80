"""The head service's decisions. It owns liveness, the queue, cordons, the jobs' records and their controllers.

Nothing here waits, reads a clock or touches a disk. Events change the state, and `advance` returns what is then to be
done. `onhost.head.head_service` does that on real hosts, and `tests/simulation` under faults.
"""

from __future__ import annotations

import enum
from dataclasses import replace
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.cordon_table import CordonTable
from raybootstrap.core.cluster.live_job import Cleanup, LiveJob
from raybootstrap.core.cluster.liveness import Liveness
from raybootstrap.core.cluster.messages import AttemptEnd, ClusterView, EndProcesses, Request, StoreCordons, StoreJob
from raybootstrap.core.cluster.outbox import Action, KillController, RunNotify, Send, StartController, WriteNote
from raybootstrap.core.cluster.quorum import is_majority, is_quorum
from raybootstrap.core.cluster.replication import archive_hosts
from raybootstrap.core.health.records import Cordon
from raybootstrap.core.jobs import queue, states
from raybootstrap.core.jobs.records import JobRecord, JobSpec, JobState
from raybootstrap.core.jobs.states import State
from raybootstrap.core.jobs.waits import NEWSWORTHY, Wait

RAY_IS_DEAD = "Ray has died on the head"
TOO_FEW_COPIES = "too few hosts could store its record so far. If the head is lost before they do, so is the job"
# A submission waits this long for other hosts to store the job, and longer while it would be lost with the head.
ACCEPT_SECONDS, ACCEPT_ALONE_SECONDS = 2, 8
# A job that has ended stays in memory this long, for callers that were waiting on it.
REMEMBERED_SECONDS = 60
LONGEST_RESTART_PAUSE_SECONDS = 300
# After this many controllers have ended early in a row, the job says why it does not run.
CRASHES_WORTH_TELLING = 3


class Now(NamedTuple):
    monotonic: float
    # Only for times that people read.
    wall: float


class Pending(enum.Enum):
    """The answer to a request that is to be asked again once the state has changed."""

    NOT_YET = enum.auto()


NOT_YET = Pending.NOT_YET


class Head:
    def __init__(self, liveness: Liveness, epoch: int, gpus: Mapping[str, int], cordons: Iterable[Cordon]) -> None:
        """`gpus` has each member of the cluster, with its number of GPUs."""
        self.liveness, self.cordons = liveness, CordonTable(cordons)
        self.name, self.epoch, self.gpus = liveness.head, epoch, dict(gpus)
        # In the order of submission.
        self.jobs: dict[str, LiveJob] = {}
        self._outbox: list[Action] = []
        self._tickets: list[queue.Ticket] = []
        # These follow from the heartbeats, as of the last `advance`.
        self.silent: list[str] = []
        self._without_gpus: list[str] = []
        self._usable = dict(gpus)
        self._has_quorum = True

    def set_members(self, gpus: Mapping[str, int], voters: Sequence[str]) -> None:
        self.gpus, self.liveness.voters = dict(gpus), list(voters)

    def restore(self, record: JobRecord, awaited: State | None, has_controller: bool, now: Now) -> None:
        """Takes a job back from the head's own disk, after the service was restarted."""
        job = self._add(record, awaited, now)
        job.has_controller, job.on_own_disk = has_controller, record.state
        job.unconfirmed = record.state if record.spec.recover else None
        if record.state.attempts and not has_controller:
            self._note_crash(job, "the job's controller on the head ended early", now)

    def answer(self, request: Request[Any], now: Now) -> Any:
        """Returns the request's reply, or NOT_YET."""
        self.liveness.stay_awake(now.monotonic)
        if isinstance(request, messages.Heartbeat):
            self.liveness.hear(request, now.monotonic)
            self.cordons.hear(request, now.monotonic)
            return self.liveness.quorum_age(now.monotonic)
        if isinstance(request, messages.Watch):
            return self._watch(request, now)
        if isinstance(request, messages.Commit):
            return self._commit(request, now)
        if isinstance(request, messages.EndAttempt):
            return self._end_attempt(request, now)
        if isinstance(request, messages.Accept):
            return self._accept(request, now)
        if isinstance(request, messages.Describe):
            wanted = [self.jobs.get(request.job)] if request.job else self._unfinished()
            return [self._as_told(job) for job in wanted if job]
        if isinstance(request, messages.MergeCordons):
            # A test fails in a container that has lost its GPUs, and that says nothing of the host.
            spared = self._without_gpus
            self._merge_cordons(one for one in request.cordons if not (one["is_automatic"] and one["host"] in spared))
        elif isinstance(request, messages.Stop):
            if job := self.jobs.get(request.job):
                job.record = replace(job.record, stop=request.stop).merged(job.record)
        elif isinstance(request, messages.Notify):
            if job := self.jobs.get(request.job):
                self._notify(job, request.event, request.text)
        else:
            raise TypeError(f"the head does not answer {type(request).__name__}")
        return None

    def note_reply(self, sent: Send, reply: Any) -> None:
        host, request = sent
        if isinstance(request, StoreCordons):
            self.cordons.note_stored(host, request)
        elif isinstance(request, StoreJob) and (job := self.jobs.get(request.job)):
            job.replicas.note_stored(host, request)
            if host == self.name:
                job.on_own_disk = request.state
            self._take_from_replica(job, reply)
            if job.unconfirmed and self._is_safe(job, job.unconfirmed):
                job.unconfirmed = None
        elif isinstance(request, EndProcesses) and (cleanup := self._cleanup_of(request)):
            cleanup.note_answer(host, reply)

    def note_failure(self, sent: Send, now: Now) -> None:
        host, request = sent
        if isinstance(request, StoreCordons):
            self.cordons.note_failed(host, now.monotonic)
        elif isinstance(request, StoreJob) and (job := self.jobs.get(request.job)):
            job.replicas.note_failed(host, now.monotonic)
        elif isinstance(request, EndProcesses) and (cleanup := self._cleanup_of(request)):
            cleanup.note_failed(host, now.monotonic)

    def note_controller_ended(self, name: str, why: str, now: Now) -> None:
        if (job := self.jobs.get(name)) and job.has_controller:
            job.has_controller = False
            self._note_crash(job, why, now)

    def advance(self, now: Now) -> list[Action]:
        """Decides what follows from the state and the time. To be called after each event, and at least each second."""
        self._take_stock(now)
        for job in self._unfinished():
            self._end_or_hold(job, now)
        self._tickets = [self._ticket(job) for job in self.jobs.values() if not job.state.has_ended]
        waits = dict(queue.waits(self._tickets, self._usable))
        for job in self._unfinished():
            self._start_if_due(job, waits.get(job.spec.id), now)
            self._announce_if_safe(job, now)
        self._replicate(now)
        actions, self._outbox = self._outbox, []
        return actions

    # Requests.

    def _accept(self, request: messages.Accept, now: Now) -> JobRecord | Pending:
        job = self.jobs.get(request.record.spec.id) or self._adopt(request.record, request.awaited, now)
        hosts = [self.name, *self._replica_hosts(job, now)]
        is_stored = all(job.replicas.has_tried(host, request.record.state) for host in hosts)
        waited = now.monotonic - job.accepted_at
        if not is_stored and waited <= ACCEPT_SECONDS:
            return NOT_YET
        if not job.replicas.outlasts_the_head(self.liveness.voters):
            awaited = (host for host in self.gpus if host not in self.silent)
            if waited <= ACCEPT_ALONE_SECONDS and not all(
                job.replicas.has_tried(h, request.record.state) for h in awaited
            ):
                return NOT_YET
            self._outbox.append(WriteNote(job.spec.id, TOO_FEW_COPIES))
            # For the submitter, since the log may be lost with the head too.
            told = self._as_told(job)
            return replace(told, state=replace(told.state, warnings=[TOO_FEW_COPIES]))
        return self._as_told(job)

    def _watch(self, request: messages.Watch, now: Now) -> ClusterView | Pending:
        if not (job := self._take_report(request.job, request.state)):
            return ClusterView(is_current=False)
        limit = job.spec.silence_limit
        view = ClusterView(
            stop=job.record.stop,
            members=list(self.gpus),
            silent=self.silent,
            lost=[host for host in self.silent if self.liveness.is_lost(host, now.monotonic, limit)],
            without_gpus=self._without_gpus,
            has_quorum=self._has_quorum,
            cordons=self.cordons.records,
            promised=sorted(queue.promised(request.job, self._tickets, self._usable)),
        )
        return NOT_YET if view == request.known else view

    def _commit(self, request: messages.Commit, now: Now) -> bool | Pending:
        if not (job := self._take_report(request.job, request.state)):
            return False
        if request.state.has_ended:
            return job.over_at is not None or NOT_YET
        # Another head shows it as lost, and its owner may have submitted it again.
        if job.awaits_a_quorum and not self._has_quorum:
            return NOT_YET
        if (job.awaits_a_quorum or job.spec.recover) and not self.liveness.has_heard_a_quorum(now.monotonic):
            return NOT_YET
        return self._is_safe(job, request.state) or NOT_YET

    def _end_attempt(self, request: messages.EndAttempt, now: Now) -> AttemptEnd | Pending:
        if not (job := self._take_report(request.job, request.state)):
            return NOT_YET
        order = EndProcesses(request.job, (request.state.term, request.state.saves))
        if not job.cleanup or job.cleanup.request != order:
            job.cleanup = Cleanup(order, request.hosts, job.spec.silence_limit)
        if not job.cleanup.is_over:
            return NOT_YET
        pause = self.liveness.recent_pause(now.monotonic)
        return AttemptEnd(job.cleanup.answers, job.cleanup.lost, self._has_quorum, pause)

    def _take_report(self, name: str, reported: JobState) -> LiveJob | None:
        """Takes a controller's state. Returns its job, unless that controller has been replaced."""
        job = self.jobs.get(name)
        # A head that restarted from a full disk may know of fewer controllers than the job has had.
        if not job or not job.has_controller or reported.term < job.state.term:
            return None
        if job.state.has_ended:
            return job if reported.has_ended else None
        if reported.version > job.state.version:
            self._set_state(job, reported)
        return job

    # Jobs.

    def _add(self, record: JobRecord, awaited: State | None, now: Now) -> LiveJob:
        job = LiveJob(record, self.name, awaited, now.monotonic)
        job.awaits_a_quorum = self._has_quorum and record.spec.may_wait and not record.spec.recover
        in_order = sorted([*self.jobs.values(), job], key=lambda each: each.spec.order)
        self.jobs = {each.spec.id: each for each in in_order}
        if other := self.jobs.get(record.spec.after or ""):
            job.awaited = other.state.state if other.over_at is not None else "waiting"
        return job

    def _adopt(self, record: JobRecord, awaited: State | None, now: Now) -> LiveJob:
        is_new = record.state.epoch == self.epoch and not record.state.saves
        if is_new:
            record = replace(record, spec=self._at_the_back(record.spec))
        job = self._add(record, awaited, now)
        if record.state.is_final:
            job.over_at = now.monotonic
        elif record.state.epoch != self.epoch:
            job.record = replace(record, state=replace(record.state, epoch=self.epoch))
            if not record.state.has_ended:
                self._outbox.append(
                    WriteNote(job.spec.id, f"the cluster was started again, on {self.name}", self.epoch)
                )
            if not record.state.has_ended and not job.spec.recover:
                self._end(job, "lost", "Ray stopped on the head before the job ended", now)
        elif not is_new and not record.state.has_ended and not job.spec.recover:
            self._end(job, "lost", "the head lost its record of the job", now)
        return job

    def _at_the_back(self, spec: JobSpec) -> JobSpec:
        """Keeps a new job behind those in the queue, even if the head's clock has been set back since they came."""
        ahead = (job.spec for job in self._unfinished() if job.spec.submitted_in_epoch == spec.submitted_in_epoch)
        return replace(spec, submitted=max([spec.submitted, *(other.submitted + 0.001 for other in ahead)]))

    def _ticket(self, job: LiveJob) -> queue.Ticket:
        """Returns the job's place in the queue, without hosts that have come back with too few GPUs for it."""
        ticket = queue.ticket(job.spec, job.state, job.has_controller or job.starting is not None)
        fitting = [slot for slot in ticket.slots if slot["gpus"] <= self.gpus.get(slot["host"], slot["gpus"])]
        return ticket._replace(slots=fitting)

    def _unfinished(self) -> list[LiveJob]:
        return [job for job in self.jobs.values() if job.over_at is None]

    def _as_told(self, job: LiveJob) -> JobRecord:
        """Returns the record for callers, in which an ending is tentative until it has been announced."""
        is_untold = job.state.has_ended and job.over_at is None
        return replace(job.record, state=replace(job.state, is_tentative=True)) if is_untold else job.record

    def _set_state(self, job: LiveJob, state: JobState) -> None:
        if state.has_ended and job.spec.recover:
            state = replace(state, is_tentative=True)
        job.record = replace(job.record, state=state)

    def _end(self, job: LiveJob, state: State, message: str, now: Now) -> None:
        if job.unconfirmed:
            # It may have ended in another way already. The next `advance` decides again.
            return
        self._kill_controller(job)
        self._outbox.append(WriteNote(job.spec.id, f"{state}: {message}"))
        self._set_state(job, job.state.ending(now.wall, state, message))

    def _hold(self, job: LiveJob, wait: Wait, now: Now) -> None:
        if (job.state.state, job.state.message) != ("waiting", str(wait)):
            self._set_state(job, job.state.waiting(now.wall, wait))
            self._outbox.append(WriteNote(job.spec.id, str(wait)))
            if wait.kind in NEWSWORTHY:
                self._notify(job, "waiting", f"is {wait}")

    def _note_crash(self, job: LiveJob, why: str, now: Now) -> None:
        """Delays the next controller of a job whose last one has ended. Without `--recover` the job is lost."""
        if job.state.has_ended:
            return
        if not job.spec.recover:
            self._end(job, "lost", RAY_IS_DEAD if self.liveness.is_ray_dead(self.name) else why, now)
            return
        job.crashes = job.crashes + 1 if now.monotonic < job.not_before + LONGEST_RESTART_PAUSE_SECONDS else 0
        job.not_before = now.monotonic + min(2 ** min(job.crashes, 10) - 1, LONGEST_RESTART_PAUSE_SECONDS)
        if job.crashes >= CRASHES_WORTH_TELLING and job.state.waits_for != "resume":
            self._hold(job, Wait("resume", why), now)

    def _end_or_hold(self, job: LiveJob, now: Now) -> None:
        """Deals with what no controller will: a dead Ray, a stop while it has none, and the job that it runs after."""
        if job.state.has_ended:
            return
        is_queued = not job.has_controller and not job.state.attempts
        if self.liveness.is_ray_dead(self.name) and not job.spec.recover:
            self._end(job, "lost", RAY_IS_DEAD, now)
        elif job.record.stop and is_queued:
            self._end(job, "stopped", job.record.stop.reason, now)
        elif self.liveness.is_ray_dead(self.name) or (job.record.stop and not job.has_controller):
            self._clear_up(job, now)
        elif is_queued and job.spec.after and job.awaited != "succeeded":
            if job.awaited and states.is_live(job.awaited):
                self._hold(job, Wait("job", job.spec.after), now)
            else:
                outcome = job.awaited or "lost"
                self._end(job, "failed", f"it was to run after {job.spec.after}, which did not succeed: {outcome}", now)
        elif job.state.waits_for == "job":
            self._set_state(job, job.state.waiting(now.wall, Wait("start")))

    def _clear_up(self, job: LiveJob, now: Now) -> None:
        """Ends the processes of a job that no controller can follow. Unless stopped, it waits for the next head."""
        self._kill_controller(job)
        job.starting, order = None, EndProcesses(job.spec.id, ())
        if not job.cleanup or job.cleanup.request != order:
            # An earlier head may have run it on hosts that are no longer members.
            hosts = [*self.gpus, *job.state.hosts, *(job.spec.folders if job.spec.is_driver else ())]
            job.cleanup = Cleanup(order, hosts, job.spec.silence_limit)
        if job.record.stop and job.cleanup.is_over:
            self._end(job, "stopped", job.record.stop.reason, now)
        elif self.liveness.is_ray_dead(self.name):
            self._hold(job, Wait("resume", RAY_IS_DEAD), now)

    def _start_if_due(self, job: LiveJob, wait: Wait | None, now: Now) -> None:
        is_held = job.record.stop or job.state.waits_for == "job" or self.liveness.is_ray_dead(self.name)
        if job.has_controller or job.state.has_ended or is_held:
            return
        if job.starting:
            # The new term is stored first, so that an ending which this head has missed comes back from the hosts.
            if self._is_safe(job, job.starting):
                job.has_controller, job.starting = True, None
                self._outbox.append(StartController(job.spec, job.state.term))
            elif not self._has_quorum or job.replicas.is_refused_by_most(job.starting, self.liveness.voters):
                self._hold(job, Wait("quorum"), now)
        elif wait and not job.state.attempts:
            self._hold(job, wait, now)
        elif now.monotonic >= job.not_before:
            # The time stays, as the last sign of an attempt whose controller has gone.
            self._set_state(job, job.state.changed(job.state.at, term=job.state.term + 1))
            job.starting = job.state

    def _is_safe(self, job: LiveJob, state: JobState) -> bool:
        """Whether the state may be acted on. Only a job that recovers can be run again by another head."""
        if job.spec.recover:
            return job.replicas.has_quorum(state, self.liveness.voters)
        # A full disk holds nothing up, unless a service that restarts would take the job for one that has yet to run.
        is_misleading = job.on_own_disk and not _has_left_the_queue(job.on_own_disk) and _has_left_the_queue(state)
        return job.replicas.has_tried(self.name, state) and not is_misleading

    def _announce_if_safe(self, job: LiveJob, now: Now) -> None:
        if not job.state.has_ended:
            return
        is_stopped_for_good = job.state.state == "stopped" and job.record.stop and not job.record.stop.is_tentative
        is_safe = (job.spec.recover and (job.state.is_final or is_stopped_for_good)) or self._is_safe(job, job.state)
        if not is_safe or not job.replicas.has_tried(self.name, job.state):
            return
        if job.state.is_tentative and not is_stopped_for_good and self._awaits_the_other_half(job, now):
            return
        if job.state.is_tentative:
            job.record = replace(job.record, state=job.state.changed(now.wall, is_tentative=False))
        job.over_at = now.monotonic
        for later in self.jobs.values():
            if later.spec.after == job.spec.id:
                later.awaited = job.state.state
        if job.state.state == "succeeded":
            self._notify(job, "succeeded", "has succeeded")
        elif job.state.state != "stopped":
            self._notify(job, "failed", f"has failed: {job.state.message}")

    def _awaits_the_other_half(self, job: LiveJob, now: Now) -> bool:
        """Whether an ending that only half of the hosts have is still being sent to the others.

        Half of the hosts are a quorum, but a person can go on with the other half.
        """
        voters, replicas = self.liveness.voters, job.replicas
        if is_majority({host for host in voters if replicas.has(host, job.state)}, voters):
            return False
        return not all(replicas.has_tried(host, job.state) for host in self._replica_hosts(job, now))

    def _take_from_replica(self, job: LiveJob, stored: messages.Stored) -> None:
        """Merges what a host has and the head lacks: a stop that reached only it, or what a full disk lost."""
        before = job.state
        if stored.state and stored.state.epoch > self.epoch:
            # This head has been replaced, and shares a home with the next. Whatever it wrote would count as that one's.
            self._kill_controller(job)
            del self.jobs[job.spec.id]
            return
        job.record = job.record.merged(JobRecord(job.spec, stored.state or before, stored.stop))
        if job.state is not before and not job.state.has_ended:
            job.starting = None
        if job.state is not before and job.state.has_ended and not before.has_ended:
            self._kill_controller(job)

    def _kill_controller(self, job: LiveJob) -> None:
        if job.has_controller:
            job.has_controller = False
            self._outbox.append(KillController(job.spec.id))

    def _cleanup_of(self, request: EndProcesses) -> Cleanup | None:
        job = self.jobs.get(request.job)
        return job.cleanup if job and job.cleanup and job.cleanup.request == request else None

    def _notify(self, job: LiveJob, event: messages.NotifyEvent, text: str) -> None:
        if job.spec.notify:
            self._outbox.append(RunNotify(job.spec, event, f"{job.spec.id} {text}", job.state.hosts))

    # Hosts.

    def _take_stock(self, now: Now) -> None:
        liveness = self.liveness
        liveness.stay_awake(now.monotonic)
        gpu_hosts = [host for host, count in self.gpus.items() if count]
        if faulty := self.cordons.due_for_faults(gpu_hosts, now.monotonic, now.wall):
            self._merge_cordons(faulty)
        known = dict.fromkeys([*self.gpus, *liveness.voters, *liveness.heartbeats])
        self.silent = [host for host in known if liveness.is_silent(host, now.monotonic)]
        heard = known.keys() - self.silent
        self._without_gpus = [host for host, beat in liveness.heartbeats.items() if beat.lacks_its_gpus]
        self._has_quorum = is_quorum(heard, liveness.voters, self.name)
        self._usable = {
            host: count
            for host, count in self.gpus.items()
            if host in heard and host not in self.cordons.reasons and not liveness.is_ray_dead(host)
        }

    def _merge_cordons(self, records: Iterable[Cordon]) -> None:
        for host in self.cordons.merge(records):
            text = f"{host} is cordoned: {self.cordons.reasons[host]}"
            told = [job.spec for job in self.jobs.values() if job.has_controller and job.spec.notify]
            self._outbox += [RunNotify(spec, "cordoned", text, [host]) for spec in (None, *told)]

    def _replica_hosts(self, job: LiveJob, now: Now) -> list[str]:
        if not job.spec.recover:
            return archive_hosts(self.liveness, list(self.gpus), now.monotonic)
        return [host for host in self.gpus if host != self.name and self.liveness.answers(host, now.monotonic)]

    def _replicate(self, now: Now) -> None:
        hosts_by_kind: dict[bool, list[str]] = {}
        under_way: dict[str, int] = {}
        for host in (host for job in self.jobs.values() for host in job.replicas.under_way):
            under_way[host] = under_way.get(host, 0) + 1
        # Of the jobs that only wait, the newest goes first, since `submit` may be waiting for it.
        newest_first = list(self.jobs.values())[::-1]
        for job in sorted(newest_first, key=lambda job: job.only_waits):
            if job.spec.recover not in hosts_by_kind:
                hosts_by_kind[job.spec.recover] = self._replica_hosts(job, now)
            self._outbox += job.replicas.due(job.record, hosts_by_kind[job.spec.recover], now.monotonic, under_way)
            if job.cleanup:
                self._outbox += job.cleanup.due(self.liveness, now.monotonic)
            is_old = job.over_at is not None and now.monotonic - job.over_at > REMEMBERED_SECONDS
            # While the head's disk is full, this is the only place where `jobs` can see the ending.
            if is_old and job.replicas.is_current(self.name, job.record):
                del self.jobs[job.spec.id]
        if self.cordons.records:
            answering = (host for host in self.gpus if self.liveness.answers(host, now.monotonic))
            self._outbox += self.cordons.due(answering, now.monotonic)


def _has_left_the_queue(state: JobState) -> bool:
    return bool(state.attempts) or state.has_ended
