"""The head's view of the jobs that hold GPUs or wait for them. `core.jobs.line` has the rules."""

from __future__ import annotations

import time

from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs import line
from raybootstrap.core.jobs.line import Ticket
from raybootstrap.core.jobs.records import JobSpec, JobState, JobView
from raybootstrap.core.jobs.states import State
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.health import cordon_store
from raybootstrap.onhost.jobs import admission, job_copies, job_index, job_store
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Refusal, Session

NODES_SECONDS = 2


class Line:
    def __init__(self, node: NodeRecord) -> None:
        self._node, self._session = node, Session({}, node["cluster"], node["name"])
        # Those with no controller, which are read once: hundreds may wait.
        self.queued: dict[str, JobView] = {}
        self._gpus: dict[str, int] = {}
        self._gpus_at = float("-inf")

    def tickets(self) -> list[Ticket]:
        """Oldest first."""
        node, in_line = self._node, set(admission.in_line(self._node))
        jobs = job_index.maybe_live(node["cluster"], node["name"], node)
        views = [self.queued[job] if job in in_line and job in self.queued else self._describe(job) for job in jobs]
        job_index.note_ended(node, (one["id"] for one in views if one["exit_status"] is not None))
        live = sorted((one for one in views if one["exit_status"] is None), key=lambda one: one["submitted"])
        self.queued = {one["id"]: one for one in live if one["id"] in in_line}
        for one in self.queued.values():
            # Its place counts from the moment of that success, before the dispatcher has seen it.
            if one["message"].startswith(line.FOR_ANOTHER_JOB) and not self.awaited(one):
                one["message"] = ""
        return [line.ticket(one, one, one["id"] not in in_line) for one in live]

    def usable(self) -> dict[str, int]:
        """The GPUs of each host that is up and has no cordon."""
        if time.monotonic() > self._gpus_at + NODES_SECONDS:
            self._gpus = {one["name"]: one["gpus"] for one in dashboard_api.alive_nodes(self._session)}
            self._gpus_at = time.monotonic()
        barred = cordon_store.reasons(self._node["cluster"])
        return {host: count for host, count in self._gpus.items() if host not in barred}

    def why_not_now(self, spec: JobSpec) -> str | None:
        """For a job that has just been submitted."""
        if self.awaited(spec):
            return f"{line.ANOTHERS_SUCCESS} {spec['after']}"
        tickets = [one._replace(has_controller=one.id != spec["id"]) for one in self.tickets() if one.slots]
        turn = dict(line.turns(tickets, self.usable())).get(spec["id"]) if tickets[1:] else None
        return turn.waits_for if turn and not turn.may_start else None

    def promised(self, job: str) -> set[str]:
        """For a controller: the hosts that it must leave to earlier jobs."""
        with ignoring(Refusal, because="the job is then not held up"):
            tickets = self.tickets()
            if any(one.is_waiting and one.id != job for one in tickets):
                own = next((one for one in tickets if one.id == job), None)
                return line.promised(job, tickets, self.usable()) - set(own.holds) if own and own.is_waiting else set()
        return set()

    def awaited(self, spec: JobSpec) -> State | None:
        """The state of the job that must succeed first, unless it has."""
        state = self.state_of(spec["after"]) if spec["after"] else None
        if not spec["after"] or (state and state["state"] == "succeeded"):
            return None
        return state["state"] if state else "lost"

    def state_of(self, job: str) -> JobState | None:
        with ignoring(Refusal, because="it may have run under another head"):
            return self.queued.get(job) or self._describe(job)
        copy = job_copies.read(self._node["cluster"], self._node["name"], job)
        return copy["state"] if copy else None

    def _describe(self, job: str) -> JobView:
        return job_store.describe(self._session, job)
