"""Answers the control machine's requests, one JSON line each, until it hangs up."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time

from raybootstrap.onhost.rpc.session import Json, Refusal, Session
from raybootstrap.onhost.system import timeouts

# Start-up files may print anything, so replies are marked.
REPLY_MARK = b"\x1eraybootstrap "


def serve(sources: dict[str, str]) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    session = Session(sources, **json.loads(sys.stdin.buffer.readline()))
    try:
        for line in sys.stdin.buffer:
            session.idle_since = None
            replies.write(b"\n" + REPLY_MARK + json.dumps(answer(session, json.loads(line))).encode() + b"\n")
            replies.flush()
            session.idle_since = time.monotonic()
            if session.takeover:
                session.takeover(sys.stdin.buffer, replies)
    finally:
        timeouts.kill_what_still_runs()
        # A thread stuck on a dead mount must not keep us here.
        os._exit(0)


def answer(session: Session, request: Json) -> Json:
    module, _, function = request["operation"].rpartition(".")
    try:
        operation = getattr(importlib.import_module(f"raybootstrap.onhost.{module}"), function)
        return {"value": operation(session, **request["arguments"])}
    except (Refusal, OSError) as error:
        return {"error": str(error)}
    except Exception:
        import traceback

        return {"error": traceback.format_exc()}
