"""The entry point that Ray's Jobs API runs. It shows Ray a job's log and end, and passes `ray job stop` on."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time

from raybootstrap.onhost.jobs import job_store, log_segments
from raybootstrap.onhost.jobs.job_log import labelled
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.ray_adapter import dashboard_api
from raybootstrap.onhost.rpc.session import Session

POLL_SECONDS = 30


def main() -> None:
    job, node = sys.argv[1], node_state.current()
    session = Session({}, node["cluster"], node["name"])

    def pass_the_stop_on(*_: object) -> None:
        job_store.request_stop(session, job, grace=job_store.describe(session, job)["grace"], reason="Ray stopped it")
        sys.exit(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, pass_the_stop_on)
    offset = 0
    # Ray's own copy of the log has no cap.
    while offset < log_segments.PART_BYTES:
        news = job_store.read_log(session, job, offset, POLL_SECONDS)
        with contextlib.suppress(OSError):
            os.write(1, "".join(labelled(one) + "\n" for one in news["records"]).encode(errors="replace"))
        offset = news["offset"]
        if news["complete"]:
            break
        # The head may be training too.
        time.sleep(0 if news["more"] else 1)
    while (state := job_store.describe(session, job)).get("exit_status") is None:
        time.sleep(1)
    if state["state"] == "stopped":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        dashboard_api.request(node, "POST", f"/api/jobs/{job}/stop")
        time.sleep(5)
    sys.exit(state["exit_status"])
