"""After a failed attempt: sees to it that nothing of it still runs, finds the cause, and cordons the culprits."""

from __future__ import annotations

import time
from functools import partial
from typing import Collection

from raybootstrap.core.cluster.messages import AttemptEnd
from raybootstrap.core.health import cordons
from raybootstrap.core.health.symptoms import Symptom
from raybootstrap.core.jobs import causes, root_cause
from raybootstrap.core.jobs.causes import Judgement
from raybootstrap.core.jobs.records import AttemptRecord, FailureRecord, JobSpec
from raybootstrap.onhost.controller.executors import Executors
from raybootstrap.onhost.controller.head_link import HeadLink
from raybootstrap.onhost.controller.ports import Services
from raybootstrap.onhost.controller.workloads import Workload


class PostMortem:
    """Examines one attempt's failure. It is made as the attempt begins, to note how things were then."""

    def __init__(self, spec: JobSpec, head: HeadLink, services: Services, workload: Workload) -> None:
        self._spec, self._head, self._services, self._workload = spec, head, services, workload
        self._started, self._cordoned = time.monotonic(), set(head.cordoned)
        self._nodes = {name: node.id for name, node in services.ray.alive_nodes().items()} if spec.recover else {}

    def examine(
        self, attempt: AttemptRecord, failure: FailureRecord, lost: Collection[str], executors: Executors
    ) -> tuple[Judgement, FailureRecord]:
        """Returns the cause, and the failure to report, which may be a host's in place of a rank's."""
        head, hosts = self._services.head_name, self._workload.hosts_at_work(attempt)
        end = self._head.end_attempt([*hosts, head] if self._spec.may_restart else [head])
        expired = causes.expired_leases(end, time.monotonic() - self._started)
        if head in end.hosts and end.hosts[head].is_ray_dead:
            failure = FailureRecord(f"Ray died on the head, {head}", "head-lost", head)
        elif expired and failure.kind != "host-lost":
            failure = root_cause.of_expired_leases(expired)
        elif failure.kind == "host-lost" and failure.host != head:
            others = [host for host in self._head.view.members if host != head]
            reached = {host: host not in self._head.view.silent for host in others}
            failure = root_cause.seen_from_the_head(failure, head, reached)
        if not self._spec.recover:
            return causes.classify_without_probing(failure), failure
        found = self._judge_hosts(end, expired, hosts, lost) or self._judge_the_rest(failure, lost, executors)
        self._cordon(found)
        return found, failure

    def _judge_hosts(
        self, end: AttemptEnd, expired: Collection[str], hosts: list[str], lost: Collection[str]
    ) -> Judgement | None:
        alive, head = self._services.ray.alive_nodes(), self._services.head_name
        # A host that was out of use as the attempt began has no part in its failure.
        in_use = {host for host in hosts if host in self._nodes and (host in lost or host not in self._cordoned)}
        gone = [host for host in in_use if host not in alive or alive[host].id != self._nodes[host]]
        answers = {host: after for host, after in end.hosts.items() if host in in_use or host == head}
        of_those = AttemptEnd(answers, [host for host in end.lost if host in in_use], end.has_quorum, end.head_paused)
        others = [host for host in self._head.view.members if host != head]
        silent = [host for host in self._head.view.silent if host not in in_use] if end.lost else []
        if len(others) > 1 and {*silent, *end.lost}.issuperset(others):
            gone = others
        return causes.of_hosts(of_those, expired, gone, head, others, self._spec.lost_after)

    def _judge_the_rest(self, failure: FailureRecord, lost: Collection[str], executors: Executors) -> Judgement:
        if unhealthy := self._workload.judge_health(executors, time.monotonic() - self._started, self._cordoned):
            return unhealthy
        by_text = causes.of_error(failure)
        if by_text.cause != "unknown" or by_text.is_ours or lost:
            return by_text
        tested = self._workload.judge_by_test(executors, causes.suspect_of(failure), causes.points_at_a_gpu(failure))
        if tested and tested.cause == "unknown":
            return tested._replace(evidence=f"{by_text.evidence} {tested.evidence}")
        return tested or by_text

    def _cordon(self, found: Judgement) -> None:
        now, code = time.time(), cordons.LOST if found.were_lost else "job-failed"
        for host, why in found.culprits.items():
            fault = Symptom("error", code, self._spec.id, why, "").at(now)
            self._head.change_cordon(host, partial(cordons.for_faults, faults=[fault], now=now))
