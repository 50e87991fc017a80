"""Stands in for all that surrounds a job's controller: its hosts, Ray and the clock."""

from raybootstrap.core.diagnosis.report import Diagnosis
from raybootstrap.core.findings import error
from raybootstrap.onhost.controller.job_controller import JobController
from raybootstrap.onhost.controller.surroundings import NoRoom
from raybootstrap.onhost.jobs import job_files, log_segments
from raybootstrap.onhost.jobs.job_log import JobLog
from tests.bed.records import job_spec


class Clock:
    def __init__(self):
        self.now = 1000.0

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        self.now += seconds


class FakeExecutors:
    """Each attempt follows one script, which maps a host to what happens there, as (seconds, what).

    Text is a line that its rank prints, a number the rank's exit status, and a dict an event as it is. A rank that
    has not ended by itself ends at SIGTERM, unless its host is among `deaf`.
    """

    def __init__(self, around, slots):
        self._around, self.slots = around, slots

    def open(self):
        self._script = self._around.scripts.pop(0)
        self._due, self._running, self._gone = [], {}, set()
        return 20020

    def order(self, host, orders):
        now = self._around.clock.now
        for order in orders:
            self._around.orders.append((now, host, order))
            if order["do"] != "stop":
                self._running[host] = order["role"]
                self._due += [(now + seconds, host, what) for seconds, what in self._script.get(host, [])]
            elif host not in self._around.deaf:
                self._due += [(now, host, -15), (now, host, {"kind": "quiet"})]

    def events(self, seconds):
        self._around.clock.sleep(seconds)
        now = self._around.clock.now
        due = sorted((one for one in self._due if one[0] <= now), key=lambda one: one[0])
        self._due = [one for one in self._due if one[0] > now]
        return [(host, event) for _, host, what in due if (event := self._event(host, what))]

    def _event(self, host, what):
        if host in self._gone:
            return None
        if isinstance(what, dict):
            if what["kind"] in ("closed", "lost"):
                self._gone.add(host)
            return what
        if host not in self._running:
            return None
        if isinstance(what, str):
            return {"kind": "line", "role": self._running[host], "text": what}
        return {"kind": "exit", "role": self._running.pop(host), "status": what, "out_of_memory": False}

    def close(self):
        self._around.closed_at = self._around.clock.now
        self._due += [(0, slot["host"], {"kind": "closed"}) for slot in self.slots]

    def release(self):
        self._around.held -= 1


class FakeSurroundings:
    barrier_address = "10.0.0.1:1"
    recovery = checkpoints = None

    def __init__(self, clock, folder):
        self.clock, self.folder = clock, folder
        self.orders, self.acquired, self.held = [], [], 0
        self.deaf, self.down = set(), set()
        self.stops, self.busy_until = [], 0
        self.notifier, self.told = self, []

    def run(self, *scripts, **options):
        """Returns the job's last state, as it is on the disk."""
        self.scripts, self.spec, self.start = list(scripts), job_spec(**options), self.clock.now
        JobController(self.spec, JobLog(self.folder, self.folder), self).run()
        assert self.held == 0
        return job_files.read_state(self.folder)

    def log(self):
        return [record["text"] for record in log_segments.read(self.folder, 0)[0]]

    def prepare(self):
        pass

    end = prepare

    def tell(self, event, text, job, hosts):
        self.told.append(event)

    def subnets(self):
        return {}

    def acquire(self, candidates, on_wait):
        while self.clock.now - self.start < self.busy_until:
            on_wait("GPUs")
            self.clock.sleep(1)
        slots = [slot for slot in candidates if slot["host"] not in self.down][: self.spec["nodes"]]
        if len(slots) < self.spec["nodes"]:
            raise NoRoom("too few are up")
        self.acquired.append([slot["host"] for slot in slots])
        self.held += 1
        return FakeExecutors(self, slots)

    def stop_request(self):
        graces = [grace for seconds, grace in self.stops if self.clock.now - self.start >= seconds]
        return {"grace": graces[-1], "reason": "asked"} if graces else None

    def diagnose(self):
        return Diagnosis([error("odd-rank", ["b"], "Rank 1 is elsewhere.", "")], [])

    def second_look(self, lost):
        self.down.add(lost["host"])
        return lost
