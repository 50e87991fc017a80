"""Work that takes long. It is asked after every few seconds, so that a dead host is not waited for."""

from __future__ import annotations

import threading

from raybootstrap.onhost.rpc.server import answer
from raybootstrap.onhost.rpc.session import Json, Refusal, Session


def begin(session: Session, operation: str, arguments: Json, seconds: float) -> Json | None:
    reply: Json = {}
    request = {"operation": operation, "arguments": arguments}
    thread = threading.Thread(target=lambda: reply.update(answer(session, request)), daemon=True)
    thread.start()
    session.errand = thread, reply
    return follow(session, seconds)


def follow(session: Session, seconds: float) -> Json | None:
    """None while it runs."""
    if not session.errand:
        raise Refusal("the connection dropped, and the work with it")
    thread, reply = session.errand
    thread.join(seconds)
    if "error" in reply:
        raise Refusal(reply["error"])
    return reply or None
