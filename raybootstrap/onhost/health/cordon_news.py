"""Runs a `--notify` line for each host that becomes cordoned."""

from __future__ import annotations

import time

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.health import cordon_store
from raybootstrap.onhost.system.notify import Notifier

LOOK_SECONDS = 2


def tell_of_new_ones(cluster: str, notifier: Notifier, job: str | None = None) -> None:
    """Never returns."""
    known = cordon_store.reasons(cluster)
    while True:
        time.sleep(LOOK_SECONDS)
        with ignoring(OSError, because="it looks again in a moment"):
            before, known = known, cordon_store.reasons(cluster)
            for host in (host for host in known if host not in before):
                notifier.tell("cordoned", f"{host} is cordoned: {known[host]}", job, [host])
