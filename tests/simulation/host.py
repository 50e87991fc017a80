"""A machine: its clocks, its disk, its Ray node and its real service."""

import struct

from raybootstrap.core.health.records import ServiceSettings
from raybootstrap.onhost.service.host_service import HostService
from tests.simulation.disk import Disk
from tests.simulation.scheduler import Process, clock

# The daemon starts a service that was killed again within this time.
RESTART_SECONDS = 0.4
SETTINGS = ServiceSettings("", "", {"notify": None})


class Service(HostService):
    def _serve(self):
        clock.process.answer = lambda request, seconds: self._answer(None, request, seconds)
        clock.wait()


class Host:
    def __init__(self, world, name):
        self.world, self.name, self.disk = world, name, Disk()
        self.wall_clock_offset, self.frozen_until = 1.8e9, 0.0
        # The record of its Ray node, which outlasts a power cut.
        self.node = None
        self.is_on = False
        self.daemon = self.service = self.raylet = None
        # By job.
        self.controllers = {}
        # The jobs that its node can run, and those of their processes that run here.
        self.staged, self.shares = set(), []
        self.power_on()

    @property
    def is_frozen(self):
        return clock.now < self.frozen_until

    @property
    def is_ray_running(self):
        return bool(self.raylet and self.raylet.is_alive)

    def power_on(self):
        if not self.is_on:
            self.is_on, self.agent, self.switched_on = True, Process(self), clock.now
            self.monotonic_zero = clock.now - self.world.random.uniform(20, 10_000)

    def power_off(self):
        self.is_on, self.frozen_until = False, 0.0
        self.agent.kill()
        self.stop_node()

    def freeze(self, seconds):
        """Stops everything on it, as when a virtual machine is moved."""
        self.frozen_until = max(self.frozen_until, clock.now + seconds)
        for process in filter(None, [self.agent, self.service, self.raylet, *self.controllers.values()]):
            process.paused_until = max(process.paused_until, self.frozen_until)

    def start_node(self, node):
        self.node, self.daemon, self.started = node, Process(self), clock.now
        self.lease_memory = bytearray(struct.pack("dd", *[clock.now - self.monotonic_zero] * 2))
        self._start_service(self.daemon)

    def stop_node(self):
        for process in filter(None, [self.daemon, self.service, self.raylet, *self.controllers.values()]):
            process.kill()
        for share in list(self.shares):
            share.kill()
        self.daemon = self.service = self.raylet = None
        self.controllers, self.staged = {}, set()

    def kill_service(self):
        if self.service and not self.is_frozen:
            daemon, service, self.service = self.daemon, self.service, None
            service.kill()
            clock.after(RESTART_SECONDS, lambda: self._start_service(daemon))

    def _start_service(self, daemon):
        def run():
            process.real = Service(node, SETTINGS, 0)
            process.real.start()

        if daemon.is_alive:
            node, process = dict(self.node), Process(self)
            process.answer, process.paused_until, self.service = None, self.frozen_until, process
            clock.spawn(process, run)
