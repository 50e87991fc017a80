"""`supervise`: watches the hosts, and runs `up` whenever the cluster needs it."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NoReturn

from raybootstrap.actions.checks import check, check_gpus
from raybootstrap.actions.lifecycle import up
from raybootstrap.actions.polling import poll
from raybootstrap.core import codec
from raybootstrap.core.cluster.supervision import Mandate, Pulse, Step, Supervision
from raybootstrap.core.findings import Failure, Finding, has_errors
from raybootstrap.core.gpu_test.burn_in import DEFAULT_SECONDS
from raybootstrap.core.gpu_test.outcomes import Device
from raybootstrap.core.nccl_test.options import QUICK_CHECK, CheckOptions
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.inventory import Inventory
from raybootstrap.onhost.head import notices
from raybootstrap.onhost.node import pulse
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.onhost.system.notify import Notifier
from raybootstrap.transport.fleet import Fleet

POLL_SECONDS = 2
# The inventory is reloaded this often, since discovered hosts come and go.
REREAD_SECONDS = 300
# A host that is still cordoned for having been away is tested again after this long.
RETEST_SECONDS = 600


class Supervisor:
    def __init__(self, load: Callable[[], Inventory], connect: Callable[[Inventory], Fleet], emit: Emit) -> None:
        self._load, self._connect, self._emit = load, connect, emit
        self._inventory, self._last_logged = load(), ""
        self._lost_head: str | None = None
        # By host: the start of its Ray node when it was last tested, or last seen without a cordon.
        self._known_starts: dict[str, float] = {}
        self._next_tests: dict[str, float] = {}

    def run(self) -> NoReturn:
        while True:
            inventory = self._inventory
            supervision = Supervision(inventory.names, inventory.head, inventory.head_may_move)
            with self._connect(inventory) as fleet:
                self._watch(fleet, supervision)

    def _watch(self, fleet: Fleet, supervision: Supervision) -> None:
        """Polls the hosts and acts on what they report. Returns when the inventory has changed."""

        def take_pulse(name: str) -> tuple[float, Pulse]:
            asked = time.monotonic()
            return asked, codec.decode(Pulse, fleet.call(name, pulse.take, head_address=supervision.head_address))

        next_reading, acted = time.monotonic() + REREAD_SECONDS, float("-inf")
        for outcomes in poll(fleet, take_pulse, POLL_SECONDS):
            # The answers may have been asked for before `up` ran.
            if any(asked < acted for asked, _ in outcomes.values.values()):
                continue
            pulses = {name: outcomes.values[name][1] for name in fleet.hosts if name in outcomes.values}
            step = supervision.decide(pulses, time.monotonic())
            self._log(step.words)
            self._notify_of_lost_head(step, pulses)
            if step.hosts:
                self._up(step, supervision.mandate, pulses)
                # `up` may have started a container, which these sessions are not in.
                for name in step.due if self._inventory.image else ():
                    fleet.logins.forget(name)
                acted = time.monotonic()
                supervision.note_try(step.due, acted)
            else:
                self._retest(supervision.mandate.head, pulses)
            if time.monotonic() > next_reading:
                next_reading = time.monotonic() + REREAD_SECONDS
                if self._has_changed():
                    return

    def _up(self, step: Step, mandate: Mandate, answering: Collection[str]) -> None:
        """Runs `up`. It never forces it, so it kills no job that runs."""
        inventory = self._inventory.only(step.hosts)
        assert inventory
        # A head that works is not left out for a fault that is seen from here.
        stays = {"head": step.head, "head_may_move": inventory.head_may_move and step.head in step.due}
        with self._connect(inventory.model_copy(update=stays)) as fleet:
            # A lost head that was heard of a moment ago would cost a login's deadline.
            lost = step.lost_head if step.lost_head not in step.hosts else None
            fleet.give_up_on(name for name in self._inventory.names if name not in answering or name == lost)
            try:
                findings = up.up(fleet, self._pass_on_notes, None, min_hosts=1, mandate=mandate).findings
            except Failure as failure:
                findings = failure.findings
        # A host that does not answer is taken back when it does.
        self._report(tuple(finding for finding in findings if finding.code != "host-left-running"))
        self._log("`up` has failed." if has_errors(findings) else "`up` is done.")

    def _retest(self, head: str | None, pulses: Mapping[str, Pulse]) -> None:
        """Checks a cordoned host when it comes back, unless a job that recovers is there to do that."""
        if not head or head not in pulses:
            return
        is_free = not any(host_pulse.jobs for host_pulse in pulses.values())
        for name in pulses[head].alive or ():
            if name not in pulses or not pulses[name].is_running:
                continue
            if name not in pulses[head].faulty:
                self._known_starts[name] = pulses[name].started
                continue
            # A host that was only cut off comes back with the node that it had.
            is_back = name in pulses[head].were_away and not pulses[name].unreachable_head
            is_due = is_back and time.monotonic() > self._next_tests.get(name, 0)
            if is_free and (is_due or self._known_starts.get(name) != pulses[name].started):
                self._known_starts[name] = pulses[name].started
                self._next_tests[name] = time.monotonic() + RETEST_SECONDS
                self._log(f"Testing {name}, which was cordoned and has come back.")
                in_background(partial(self._run_checks, head, name))

    def _run_checks(self, head: str, name: str) -> None:
        with self._connect(self._inventory.model_copy(update={"head": head})) as fleet:
            try:
                result = check.check(fleet, QUICK_CHECK._replace(hosts=(name,)), self._pass_on_notes, gloo_will_do=True)
                device: Device = "cuda" if result.backend == "nccl" else "cpu"
                options = CheckOptions(hosts=(name,))
                gpu_result = check_gpus.check_gpus(fleet, options, DEFAULT_SECONDS, device, self._pass_on_notes)
                self._report((*result.findings, *gpu_result.findings))
            except Failure as failure:
                self._report(failure.findings)

    def _notify_of_lost_head(self, step: Step, pulses: Mapping[str, Pulse]) -> None:
        if step.lost_head and step.lost_head != self._lost_head:
            own_line = self._inventory.notify
            notifier = Notifier(own_line, self._inventory.name, Path.cwd(), os.environ, self._log)
            notifier.tell("head-lost", step.words, hosts=[step.lost_head])
            # A job's line may be a colleague's, so it runs on a host. The last of these that has it is chosen.
            hosts = sorted(pulses, key=lambda name: (name != step.lost_head, pulses[name].is_running))
            lines = {job.id: (name, job.notify) for name in hosts for job in pulses[name].jobs}
            for job, (name, line) in lines.items():
                if line and line != own_line:
                    in_background(partial(self._notify_on_a_host, name, job, step.words, step.lost_head))
        has_a_head = any(host_pulse.alive for host_pulse in pulses.values())
        self._lost_head = step.lost_head or (None if has_a_head else self._lost_head)

    def _notify_on_a_host(self, name: str, job: str, text: str, head: str) -> None:
        with self._connect(self._inventory) as fleet:
            try:
                for complaint in fleet.call(name, notices.tell_of_lost_head, job=job, text=text, head=head):
                    self._log(f"{job} on {name}: {complaint}")
            except Failure as failure:
                self._log(f"The --notify line of {job} could not be run on {name}. {failure.findings[0].message}")

    def _has_changed(self) -> bool:
        try:
            before, self._inventory = self._inventory, self._load()
        except Failure as failure:
            self._report(failure.findings)
            return False
        return before.hosts != self._inventory.hosts

    def _report(self, findings: tuple[Finding, ...]) -> None:
        for finding in findings:
            if finding.severity != "info" or finding.code == "cordon-lifted":
                self._log(str(finding))

    def _pass_on_notes(self, event: object) -> None:
        if isinstance(event, Note) and not event.passing:
            self._log(event.text)

    def _log(self, text: str) -> None:
        if text != self._last_logged:
            self._last_logged = text
            self._emit(Note(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"))
