"""What must hold whatever the faults. It is judged by what ran on the hosts, and by what people were told."""

from tests.simulation.scheduler import clock

# The time that a host which was frozen gets to kill what has lost its lease.
THAW_SECONDS = 0.5


class Violation(BaseException):
    """It is no Exception, so that no handler in the real code takes it."""

    def __init__(self, invariant, details):
        super().__init__(f"{invariant}: {details}")
        self.invariant = invariant


class Invariants:
    def __init__(self, world):
        self._world = world
        # The jobs for which `submit` succeeded, and for each job those for which it had when its own began.
        self.submitted, self.earlier = [], {}
        # Maps each job that may never run again to the reason.
        self.over = {}
        # The jobs of which `submit` or the log said that too few hosts had their record.
        self.warned = set()
        self.must_stay_down = False
        self._have_had_gpus = set()
        # For each job, the order of the newest snapshot that any attempt's record has shown as safe.
        self._safe = {}
        # How each job was said to have ended.
        self._endings = {}

    def note_over(self, job, why):
        if job not in self.over:
            self.over[job] = why
            self._world.note(f"{job} is over: {why}")

    def note_shown(self, job):
        """With no head, a stop shows with no time of the end. A host that is away may know of an earlier ending."""
        if job.ended is not None:
            self.note_ending(job.id, job.state)

    def note_ending(self, job, state):
        """`lost` only says that the ending was not seen."""
        if state != "lost" and self._endings.setdefault(job, state) != state:
            raise Violation("changed-ending", f"{job} was {self._endings[job]}, and is now {state}")

    def note_new_head(self):
        if self.must_stay_down:
            raise Violation("came-back", "`supervise` started a head after `down`")

    def note_start(self, share):
        if (why := self.over.get(share.job.id)) and not self._is_out_of_sight(share):
            raise Violation("ran-again", f"{share.job.id} started on {share.host.name} after {why}")
        if share.job.after:
            self.note_ending(share.job.after, "succeeded")
        self.check_no_overlap()

    def note_safe(self, job, order):
        self._safe[job] = max(order, self._safe.get(job, ()))

    def note_resumption(self, job, order):
        if order < self._safe.get(job, ()):
            raise Violation("went-back", f"{job} resumes from {order or 'nothing'}, and {self._safe[job]} was safe")

    def note_reservation(self, job, head):
        """A job's first GPUs must not be ones that an earlier job is waiting for, and would have been enough for it."""
        if job.id in self._have_had_gpus:
            return
        self._have_had_gpus.add(job.id)
        service = getattr(head.service, "real", None)
        known = service._head._head.jobs if service and service._head else {}
        for name in self.earlier[job.id]:
            other, is_live = self._world.jobs[name], name in known and not known[name].state.has_ended
            is_in_the_queue = is_live and name not in self._have_had_gpus and not other.is_driver and not other.after
            if is_in_the_queue and other.nodes <= job.nodes:
                raise Violation("queue-order", f"{job.id} got GPUs before {name}")

    def check_no_overlap(self):
        first = {}
        for share in self._running():
            other = first.setdefault(share.job.id, share)
            if other.peers is not share.peers:
                places = (f"attempt {each.attempt} on {each.host.name}" for each in (other, share))
                raise Violation("overlap", f"{share.job.id} runs as {' and as '.join(places)}")

    def check_nothing_runs(self, job):
        """Only a job that may restart has a lease, which ends it on a host that is cut off."""
        for share in self._running():
            if share.job.id == job and share.lease:
                raise Violation("ran-on", f"{job} runs on {share.host.name}, although it was stopped")

    def unsettled(self, listed, cordoned):
        """Given what commands show once the faults are over, returns what is still wrong. That may yet pass."""
        if listed is None or cordoned is None:
            return Violation("no-head", "no head answers")
        if live := [f"{job.id} is {job.state} ({job.message})" for job in listed.values() if job.exit_status is None]:
            return Violation("unfinished", ", ".join(live))
        if running := [f"{share.job.id} on {share.host.name}" for share in self._running()]:
            return Violation("ran-on", f"all jobs have ended, but for {', '.join(running)}")
        # A job without `--recover` is known to outlast its head only once `submit` has answered.
        told = {*self.submitted, *(job for job in self.over if self._world.jobs[job].recover)} - self.warned
        if missing := sorted(told - listed.keys()):
            return Violation("record-lost", f"`jobs` does not show {', '.join(missing)}")
        if healthy := [name for name in cordoned if self._world.hosts[name].is_on]:
            return Violation("cordoned", f"{', '.join(healthy)} is healthy")
        return None

    def _is_out_of_sight(self, share):
        """A job without `--recover` is `lost` under a new head. Late messages can hide that head from the old one."""
        is_replaced = share.executors.cluster is not list(self._world.ray_clusters.values())[-1]
        return is_replaced and not share.job.recover and share.job.id not in self._endings

    def _running(self):
        """A frozen host runs nothing. It is checked a moment after it thaws."""
        hosts = (host for host in self._world.hosts.values() if clock.now > host.frozen_until + THAW_SECONDS)
        return [share for host in hosts for share in host.shares if share.is_running]
