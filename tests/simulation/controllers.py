"""Runs the real controller of a job as a process on the head, with stand-ins for its ports."""

from raybootstrap.core.cluster.job_requests import TOO_FEW_COPIES
from raybootstrap.core.cluster.messages import Describe
from raybootstrap.onhost.controller.job_controller import JobController
from raybootstrap.onhost.system.refusal import Refusal
from tests.simulation.fake_ray import RayPort
from tests.simulation.network import ServiceClient
from tests.simulation.scheduler import Process, clock
from tests.simulation.snapshots import Snapshots
from tests.simulation.threads import EXPECTED

START_SECONDS = 0.3


class Controllers:
    def __init__(self, node):
        self._node, self._host = node, clock.process.host
        self.running = {job: process for job, process in self._host.controllers.items() if process.is_alive}

    def start(self, spec, term):
        if spec.id not in self._host.staged:
            raise Refusal("it is not staged")
        process = self.running[spec.id] = self._host.controllers[spec.id] = Process(self._host)
        self._host.world.note(f"{spec.id} gets controller {term} on {self._host.name}")
        clock.spawn(process, lambda: self._run(spec.id, term))

    def kill(self, job):
        if process := self.running.pop(job, None):
            process.kill()

    def ended(self):
        gone = [job for job, process in self.running.items() if not process.is_alive]
        return {job: "its controller ended early" for job in gone if self.running.pop(job)}

    def _run(self, job, term):
        clock.wait(START_SECONDS)
        try:
            for record in ServiceClient.call_head_patiently(self._node, Describe(job)):
                if record.state.term == term and not record.state.has_ended:
                    JobController(record, Services(self._node, record.spec)).run()
        except EXPECTED as problem:
            self._host.world.note(f"the controller of {job} fails: {problem}")
        clock.process.kill()


class Services:
    barrier_address, monitor = "", None

    def __init__(self, node, spec):
        world = clock.process.host.world
        self.head_name, self.log = node["name"], JobLog(node, spec.id)
        self.ray = RayPort(world.ray_clusters[node["instance"]], world.jobs[spec.id])
        self.checkpoints = Snapshots(world, spec.id) if spec.recover else None
        self.ask_head = ServiceClient.of_head(node).call

    def borrow(self, hosts):
        pass

    def in_background(self, work):
        clock.spawn(clock.process, work)

    def subnets(self):
        return {}

    def diagnose(self):
        raise AssertionError("no simulated job asks for a diagnosis")


class JobLog:
    """Our own lines go to the list of events."""

    def __init__(self, node, job, epoch=None):
        self._job, self._host = job, clock.process.host

    def note(self, text):
        self._host.world.note(f"{self._job} logs on {self._host.name}: {' '.join(text.splitlines())}")
        if text == TOO_FEW_COPIES:
            self._host.world.invariants.warned.add(self._job)

    def write(self, records):
        pass

    show_bars = write

    def sync(self):
        pass


class Notices:
    def __init__(self, node, notify):
        self._world = clock.process.host.world

    def run(self, notice):
        if notice.event == "succeeded":
            self._world.invariants.note_ending(notice.spec.id, "succeeded")
        if notice.event in ("succeeded", "failed"):
            self._world.invariants.note_over(notice.spec.id, f"--notify said: {notice.text}")
        elif notice.event == "cordoned" and not notice.spec:
            self._world.note(notice.text)
