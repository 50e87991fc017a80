"""Tells the user what an attempt resumes from."""

from __future__ import annotations

import time
from typing import Callable, Collection

from raybootstrap.core.checkpoints.resuming import has_only_settings, headline
from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.core.host_ranges import fold
from raybootstrap.onhost.checkpoints.restoring import Restored
from raybootstrap.onhost.checkpoints.witnesses import PastAttempt
from raybootstrap.onhost.controller.ports import Resumption


def why_unheard_of(manifest: Manifest | None, last: PastAttempt, answering: Collection[str]) -> str:
    """Says so if the last attempt has saved, and no host that answers was told of that."""
    is_known = manifest and (manifest.order[:-1] >= last.order or manifest.digest == last.digest)
    if not last.digest or is_known or any(host in answering for host in last.hosts):
        return ""
    return f"{fold(last.hosts)} was lost before any later save was copied"


def announce(restored: Restored, is_restart: bool, was_warned: bool, say: Callable[[str], None]) -> Resumption:
    manifest, setback = restored.manifest, ""
    if manifest and (has_only_settings(manifest) or not (is_restart or manifest.needed)):
        manifest = None
    if manifest:
        saved = time.strftime("%b %d %H:%M:%S", time.localtime(manifest.saved))
        if restored.doubt:
            setback = f"resumes from {headline(manifest)}, saved {saved}. {restored.doubt}"
        elif restored.setback:
            setback = f"falls back to {headline(manifest)}, saved {saved}, since {restored.setback}"
        elif manifest.standing == "first":
            doubt = "That is its first save, so no other shows that it has all its files"
            setback = f"resumes from {headline(manifest)}, saved {saved}. {doubt}"
        say(f"the job {setback}" if setback else f"the job resumes from {headline(manifest)}, saved {saved}")
    elif restored.setback or (is_restart and restored.has_set_aside):
        setback = f"starts from nothing, since {restored.setback or 'it had no save that was proven whole'}"
        say(f"the job {setback}")
    elif is_restart and was_warned:
        # Its files were not named as a checkpoint's, or lay elsewhere, so it may have no need of one.
        setback = "restarts with no snapshot of its work"
        say(f"the job {setback}")
    return Resumption(manifest.saved if manifest else None, setback, relies_on_snapshots=bool(manifest or setback))
