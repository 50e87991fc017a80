"""A job's processes on the hosts, and the controller's handle on them."""

from raybootstrap.core.jobs import root_cause
from raybootstrap.core.jobs.records import FailureRecord
from raybootstrap.onhost.controller.executors import NotReady
from tests.simulation.scheduler import clock

LOST_A_PEER = "RuntimeError: Connection reset by peer"
HEALTHY = {"events": [], "state": None, "now": 0}


class Share:
    """One attempt's supervisor on one host, with the rank, driver or actor below it."""

    def __init__(self, executors, raylet, lease):
        self.executors, self.raylet, self.host, self.lease = executors, raylet, raylet.host, lease
        self.job, self.peers, self.unread = executors.job, executors.shares, []
        self.role, self.is_running, self.has_failed, self.is_closed = None, False, False, False
        self.host.shares.append(self)

    def start(self, role, attempt):
        if self.is_closed:
            return
        self.role, self.attempt, self.is_running = role, attempt, True
        self.host.world.note(f"{self.job.id} starts attempt {attempt} on {self.host.name}")
        self.host.world.invariants.note_start(self)
        if role:
            clock.after(self.job.seconds, self._finish)

    def stop(self):
        self._exit(-15)
        self._tell({"kind": "quiet"})

    def kill(self):
        if not self.is_closed:
            if self.is_running or not self.role:
                self._fail()
            self.is_running, self.is_closed = False, True
            self.host.shares.remove(self)
            self._tell({"kind": "closed"})

    def _finish(self):
        if self.host.is_frozen:
            clock.after(1, self._finish)
        elif any(peer.has_failed for peer in self.peers.values()):
            self._exit(1, LOST_A_PEER)
        elif self.attempt < self.job.bugs:
            self._exit(1, "ValueError: a bug")
        else:
            self._exit(0)

    def _fail(self):
        """Its peers notice sooner or later."""
        self.has_failed = True
        for peer in self.peers.values():
            if peer.is_running and peer.role and peer is not self:
                clock.after(self.host.world.random.uniform(0, 20), peer._finish)

    def _exit(self, status, last_words=""):
        if self.is_running and self.role:
            self.is_running = False
            if last_words:
                self._tell({"kind": "line", "role": self.role, "text": last_words})
            self._tell({"kind": "exit", "role": self.role, "status": status, "out_of_memory": False})
            self.host.world.note(f"{self.job.id} exits with {status} on {self.host.name}")

    def _tell(self, event):
        self.unread.append(event)
        clock.wake(self.executors.waiters)


class Executors:
    def __init__(self, cluster, job, slots, is_lost):
        self.cluster, self.job, self.slots = cluster, job, slots
        self._is_lost = is_lost or (lambda host, unanswered: None)
        self._raylets = {slot["host"]: cluster.raylets[slot["host"]] for slot in slots}
        # By host. The second has those that are still followed, and when each was last heard.
        self.shares, self._heard, self.waiters = {}, {}, []
        cluster.holders.update({slot["host"]: self for slot in slots if slot["gpus"]})
        # Ray ends a process's actors when that process ends.
        clock.process.on_exit[self.release] = None

    def open(self, lease=None):
        self.shares, self._lease = {}, lease
        clock.wait(0.2)
        for host, raylet in self._raylets.items():
            while not self.cluster.reaches(raylet):
                if reason := self._why_lost(host, 0):
                    raise NotReady(root_cause.of_host(host, reason))
                clock.wait(0.5)
            if self.job.id not in raylet.host.staged:
                raise NotReady(FailureRecord(f"it is not staged on {host}", "helper-ended", host))
            self.shares[host] = Share(self, raylet, lease)
        self._heard = dict.fromkeys(self.shares, clock.now)
        return 1

    def order(self, host, orders):
        share, [order] = self.shares[host], orders
        if order["do"] == "stop":
            self.cluster.when_reached(share.raylet, share.stop)
            return
        attempt = self.job.attempt_in(order["env"])
        self.cluster.when_reached(share.raylet, lambda: share.start(order["role"], attempt))
        if order["role"]["source"] == "driver" and share.is_running:
            self._start_actors(attempt)

    def events(self, seconds):
        # Few calls keep the simulation fast, and news cuts the wait short.
        if not (events := self._collect()):
            clock.wait(max(seconds, 0.7), self.waiters)
        return events or self._collect()

    def close(self):
        for share in self.shares.values():
            self.cluster.when_reached(share.raylet, share.kill)

    def health(self):
        return {host: HEALTHY for host, raylet in self._raylets.items() if self.cluster.reaches(raylet)}

    def release(self):
        self.close()
        for host in [host for host, holder in self.cluster.holders.items() if holder is self]:
            del self.cluster.holders[host]

    def _start_actors(self, attempt):
        for host, raylet in self.cluster.raylets.items():
            if host not in self.shares and self.cluster.reaches(raylet) and self.job.id in raylet.host.staged:
                self.shares[host] = Share(self, raylet, self._lease)
                self.shares[host].start(None, attempt)

    def _collect(self):
        events = []
        for host, heard in list(self._heard.items()):
            share = self.shares[host]
            if self.cluster.reaches(share.raylet):
                events += [(host, event) for event in share.unread]
                share.unread, self._heard[host] = [], clock.now
                if share.is_closed:
                    del self._heard[host]
            elif reason := self._why_lost(host, clock.now - heard):
                events.append((host, {"kind": "lost", "reason": reason}))
                del self._heard[host]
        return events

    def _why_lost(self, host, unanswered):
        return self._is_lost(host, unanswered) if self.cluster.has(self._raylets[host]) else "its node has died"
