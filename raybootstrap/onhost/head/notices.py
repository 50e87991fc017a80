"""Runs the `--notify` lines of jobs and of the inventory."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Callable

from raybootstrap.core import debug
from raybootstrap.core.cluster.outbox import RunNotify
from raybootstrap.core.jobs.records import JobSpec
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state, record_store
from raybootstrap.onhost.store.job_log import JobLog
from raybootstrap.onhost.system.notify import SECONDS, Notifier


class Notices:
    def __init__(self, node: NodeRecord, inventorys_line: str | None) -> None:
        self._node, self._inventorys_line = node, inventorys_line
        self._of_inventory = Notifier(inventorys_line, node["cluster"], Path.home(), os.environ, debug.note)
        # One for each job, which keeps its events in order.
        self._of_jobs: dict[str, Notifier] = {}

    def run(self, notice: RunNotify) -> None:
        spec, event, text, hosts = notice
        if not spec:
            self._of_inventory.tell(event, text, None, hosts)
        elif event != "cordoned" or spec.notify != self._inventorys_line:
            node, complain = self._node, partial(self._complain, spec.id)
            notifier = self._of_jobs.pop(spec.id, None) or _notifier(node["cluster"], node, spec, complain)
            notifier.tell(event, text, spec.id, hosts)
            if event not in ("failed", "succeeded"):
                self._of_jobs[spec.id] = notifier

    def _complain(self, job: str, text: str) -> None:
        JobLog(self._node, job).note(text)


@operation(2 * SECONDS)
def tell_of_lost_head(session: Session, *, job: str, text: str, head: str) -> list[str]:
    """Runs a job's line on this host, and returns what went wrong with it."""
    complaints: list[str] = []
    for record in record_store.live(session.cluster):
        if record.spec.id == job:
            notifier = _notifier(session.cluster, node_state.find(session), record.spec, complaints.append)
            notifier.tell("head-lost", text, job, [head])
            notifier.wait()
    return complaints


def _notifier(cluster: str, node: NodeRecord | None, spec: JobSpec, complain: Callable[[str], None]) -> Notifier:
    if node and job_files.is_staged(node, spec.id):
        env, folder = job_files.job_environment(node, spec.id), Path(job_files.staged(node, spec.id).folder)
    else:
        # The host has rebooted, or the job was lost with an earlier head. It is told of all the same.
        restaging = record_store.read_restaging(cluster, spec.id)
        env, folder = {**os.environ, **(restaging.env if restaging else {})}, job_files.submitted_dir(cluster, spec.id)
    return Notifier(spec.notify, cluster, folder if folder.is_dir() else Path.home(), env, complain)
