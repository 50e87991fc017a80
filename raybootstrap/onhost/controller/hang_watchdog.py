"""Watches an attempt's output. Long silence gets a diagnosis in the log, and may fail the attempt."""

from __future__ import annotations

import json
import threading
import time

from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.jobs.job_log import JobLog
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Json, finding
from raybootstrap.onhost.stacks import diagnosis
from raybootstrap.onhost.system import timeouts

DIAGNOSIS_SECONDS = 120
HUNG_STATUS = 124


class HangWatchdog:
    def __init__(self, node: Json, spec: Json, log: JobLog) -> None:
        self._node, self._spec, self._log = node, spec, log
        self._since = time.monotonic()
        self._inquiry: threading.Thread | None = None
        self._result: Json | None = None
        self._has_reported = False
        # The findings of this spell of silence.
        self._findings: list[Json] | None = None

    def write(self, records: list[Json]) -> None:
        self._since, self._findings = time.monotonic(), None
        self._log.write(records)

    def failure(self) -> Json | None:
        """To be called often. Never blocks."""
        seconds = time.monotonic() - self._since
        is_hung = bool(self._spec["hang_timeout"]) and seconds > self._spec["hang_timeout"]
        is_due = (
            bool(self._spec["diagnose_after"]) and seconds > self._spec["diagnose_after"] and not self._has_reported
        )
        if self._inquiry:
            if not self._inquiry.is_alive():
                self._report(seconds)
        elif self._findings is not None and is_hung:
            return self._hung(self._findings)
        elif is_hung or is_due:
            self._inquiry = threading.Thread(target=self._inquire, args=(self._since,), daemon=True)
            self._inquiry.start()
        return None

    def _inquire(self, since: float) -> None:
        job, node = self._spec["id"], self._node
        command = [node["python"], job_files.staged(node, job)["code"], "diagnose", job]
        outcome = timeouts.run(command, node_state.environment(node), DIAGNOSIS_SECONDS)
        try:
            result = json.loads(outcome["stdout"].splitlines()[-1])
        except (ValueError, IndexError):
            why = outcome["stderr"].strip().rpartition("\n")[2] or "it took too long"
            result = {"stacks": [], "findings": [finding("info", "no-stacks", [], f"The diagnosis failed: {why}.")]}
        self._result = {**result, "since": since}

    def _report(self, seconds: float) -> None:
        result, self._inquiry = self._result, None
        # A job that has spoken meanwhile was not stuck.
        if not result or result["since"] != self._since:
            return
        self._findings, self._has_reported = result["findings"], True
        lines = [f"The job has printed nothing for {seconds:.0f} s. Where it is:"]
        lines += [line for stack in result["stacks"] for line in diagnosis.stack_lines(stack)]
        for one in result["findings"]:
            blamed = f"{','.join(one['hosts'])}: " if one["hosts"] else ""
            lines.append(f"{blamed}{one['message']} {one['remedy']} [{one['code']}]")
        self._log.note("\n".join(lines))

    def _hung(self, findings: list[Json]) -> Json:
        cause = max(findings, key=lambda one: one["severity"] == "error")
        return {
            "host": cause["hosts"][0] if len(cause["hosts"]) == 1 else None,
            "rank": cause.get("ranks", [None])[0],
            "exit_status": HUNG_STATUS,
            "summary": f"it printed nothing for {self._spec['hang_timeout']:g} s. {cause['message'].rstrip('.')}",
            "last_lines": [],
        }
